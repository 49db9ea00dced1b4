//! Which file of the product names something that another defines. Test code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItemFn, Item, ItemImpl, ItemMod, ItemUse, Meta, Type, UseTree};

pub const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const CRATES: [(&str, &str, &str); 3] = [
    ("sockaccel_core", "core/src", "lib.rs"),
    ("the shim", "shim/src", "lib.rs"),
    ("the tools", "tools/src", "main.rs"),
];

pub type Graph = BTreeMap<String, BTreeSet<String>>;
type Path = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    /// What each `use` calls the path that it brings in.
    aliases: BTreeMap<String, Path>,
    mentions: Vec<Path>,
    /// The types that it has inherent `impl` blocks for.
    extends: Vec<Path>,
}

/// By their paths, which start with the crate's name.
type Modules = BTreeMap<Path, Module>;

pub fn graph() -> Graph {
    let mut modules = Modules::new();
    for (name, folder, root) in CRATES {
        let mut reader = Reader {
            modules: &mut modules,
            path: vec![name.into()],
            folder,
        };
        reader.read(format!("{folder}/{root}"));
    }
    let mut graph = Graph::from_iter(
        modules
            .values()
            .map(|module| (module.file.clone(), [].into())),
    );
    let mut add =
        |from: &String, to: &String| from != to && graph.get_mut(from).unwrap().insert(to.clone());
    for (place, module) in &modules {
        let file_of = |path: &Path| Some(&modules[&resolve(&modules, place, path)?].file);
        for file in module.mentions.iter().filter_map(file_of) {
            add(&module.file, file);
        }
        for file in module.extends.iter().filter_map(file_of) {
            add(file, &module.file);
        }
    }
    graph
}

/// The module that defines what `path` names in `place`. `None` if that is in a crate of others.
fn resolve(modules: &Modules, place: &[String], path: &[String]) -> Option<Path> {
    let mut at = place.to_vec();
    for (index, name) in path.iter().enumerate() {
        let (child, rest) = ([&at[..], &path[index..=index]].concat(), &path[index + 1..]);
        match (name.as_str(), modules[&at].aliases.get(name)) {
            ("crate", _) => at.truncate(1),
            ("super", _) => drop(at.pop()),
            ("self", _) => {}
            _ if index == 0 && modules.contains_key(&path[..1]) => at = vec![name.clone()],
            // A function may be re-exported under the name of its module.
            (_, alias) if modules.contains_key(&child) && (alias.is_none() || !rest.is_empty()) => {
                at = child
            }
            (_, Some(alias)) if alias[0] != *name || modules.contains_key(&child) => {
                return resolve(modules, &at, &[alias, rest].concat());
            }
            _ => return (index > 0).then_some(at),
        }
    }
    Some(at)
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string();
            condition.contains("test") && !condition.starts_with("not")
        }
        _ => false,
    })
}

fn names(path: &syn::Path) -> Path {
    path.segments
        .iter()
        .map(|part| part.ident.to_string())
        .collect()
}

struct Reader<'a> {
    modules: &'a mut Modules,
    path: Path,
    folder: &'a str,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.path.clone()).or_default()
    }

    fn read(&mut self, file: String) {
        let source = fs::read_to_string(format!("{WORKSPACE}/{file}")).expect(&file);
        self.module().file = file;
        self.visit_file(&syn::parse_file(&source).unwrap());
    }

    fn import(&mut self, mut path: Path, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree);
            }
            UseTree::Group(group) => {
                return (group.items.iter()).for_each(|tree| self.import(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.module().mentions.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        let alias = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        self.module().aliases.insert(alias, path.clone());
        self.module().mentions.push(path);
    }

    /// A macro's input has no syntax tree.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Path::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => colons += 1,
                TokenTree::Ident(name) => {
                    if std::mem::take(&mut colons) != 2 {
                        path.clear();
                    }
                    path.push(name.to_string());
                    if path.len() > 1 {
                        self.module().mentions.push(path.clone());
                    }
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => path.clear(),
            }
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Fn(syn::ItemFn { attrs, .. })
            | Item::Impl(ItemImpl { attrs, .. })
            | Item::Mod(ItemMod { attrs, .. })
            | Item::Use(ItemUse { attrs, .. })
                if is_for_tests(attrs) => {}
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item_fn(&mut self, item: &ImplItemFn) {
        if !is_for_tests(&item.attrs) {
            visit::visit_impl_item_fn(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        let outer = self.module().file.clone();
        self.path.push(item.ident.to_string());
        let stem = format!("{}/{}", self.folder, self.path[1..].join("/"));
        if item.content.is_some() {
            self.module().file = outer;
            visit::visit_item_mod(self, item);
        } else if fs::exists(format!("{WORKSPACE}/{stem}.rs")).unwrap() {
            self.read(format!("{stem}.rs"));
        } else {
            self.read(format!("{stem}/mod.rs"));
        }
        self.path.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(Path::new(), &item.tree);
    }

    fn visit_item_impl(&mut self, item: &ItemImpl) {
        if let (None, Type::Path(extended)) = (&item.trait_, &*item.self_ty) {
            self.module().extends.push(names(&extended.path));
        }
        visit::visit_item_impl(self, item);
    }

    /// A lone name is local, or has a `use`.
    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.module().mentions.push(names(path));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.scan(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    /// `pub(in crate::ring)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
