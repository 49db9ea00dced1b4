//! libc's own definitions, whatever other libraries have put in front of them.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::{ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use rustix::mm::MprotectFlags;

use super::Result;
use super::mapping::PAGE;

/// A loaded object that is never unloaded.
#[derive(Clone, Copy)]
pub struct Object {
    base: usize,
    headers: &'static [Elf64_Phdr],
    pub path: &'static CStr,
}

impl Object {
    pub fn libc() -> Option<Self> {
        Self::containing(libc::gnu_get_libc_version as *const c_void)
    }

    /// Call it only for an address in an object that was loaded with the program.
    pub fn containing(address: *const c_void) -> Option<Self> {
        Self::find(&mut |object| object.contains(address))
    }

    /// The first that is wanted, in the order of loading.
    fn find(is_wanted: &mut dyn FnMut(Object) -> bool) -> Option<Self> {
        type Search<'a> = (&'a mut dyn FnMut(Object) -> bool, Option<Object>);
        unsafe extern "C" fn visit(
            info: *mut dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes an object, and passes on the search below.
            let (object, (is_wanted, found)) = unsafe {
                let object = Object {
                    base: (*info).dlpi_addr as usize,
                    headers: slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
                    path: CStr::from_ptr((*info).dlpi_name),
                };
                (object, &mut *search.cast::<Search<'_>>())
            };
            *found = is_wanted(object).then_some(object);
            found.is_some().into()
        }
        let mut search: Search<'_> = (is_wanted, None);
        // SAFETY: `visit` takes a search of this type.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    pub fn contains(self, address: *const c_void) -> bool {
        self.segment_at(address.addr()).is_some()
    }

    fn range_of(self, header: &Elf64_Phdr) -> Range<usize> {
        let start = self.base.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    }

    fn segment_at(self, address: usize) -> Option<&'static Elf64_Phdr> {
        (self.headers.iter())
            .find(|it| it.p_type == libc::PT_LOAD && self.range_of(it).contains(&address))
    }

    /// The address that an entry of the dynamic section gives, as the loader has relocated it.
    fn table(self, tag: usize) -> Option<usize> {
        let dynamic = self.range_of(
            self.headers
                .iter()
                .find(|it| it.p_type == libc::PT_DYNAMIC)?,
        );
        let start = ptr::with_exposed_provenance::<[usize; 2]>(dynamic.start);
        // SAFETY: the segment is an array of tags and values.
        let entries =
            unsafe { slice::from_raw_parts(start, dynamic.len() / size_of::<[usize; 2]>()) };
        let [_, address] = *entries.iter().find(|entry| entry[0] == tag)?;
        self.segment_at(address).map(|_| address)
    }

    /// Passes each version of the function `name`, by the GNU hash table.
    fn each_symbol(self, name: &CStr, mut visit: impl FnMut(*mut Elf64_Sym)) -> Option<()> {
        const FUNCTION: u8 = 2;
        let [strings, symbols, table] = [5, 6, 0x6fff_fef5].map(|tag| self.table(tag));
        let (strings, symbols, table) = (strings?, symbols?, table?);
        let hash = (name.to_bytes().iter()).fold(5381_u32, |hash, &byte| {
            hash.wrapping_mul(33).wrapping_add(byte.into())
        });
        // SAFETY: these are the tables that the loader itself looks names up in, read the same way.
        unsafe {
            let word =
                |index: usize| *ptr::with_exposed_provenance::<u32>(table + 4 * index) as usize;
            let (bucket_count, first_hashed, buckets) = (word(0), word(1), 4 + 2 * word(2));
            let mut index = word(buckets + hash as usize % bucket_count);
            while index != 0 {
                let symbol = ptr::with_exposed_provenance_mut::<Elf64_Sym>(symbols).add(index);
                let text = ptr::with_exposed_provenance(strings + (*symbol).st_name as usize);
                if (*symbol).st_info & 0xf == FUNCTION && CStr::from_ptr(text) == name {
                    visit(symbol);
                }
                let is_last = word(buckets + bucket_count + index - first_hashed) & 1 != 0;
                index = if is_last { 0 } else { index + 1 };
            }
        }
        Some(())
    }

    fn address_of(self, symbol: *const Elf64_Sym) -> *mut c_void {
        // SAFETY: it is one of this object's symbols.
        ptr::with_exposed_provenance_mut(
            self.base
                .wrapping_add(unsafe { (*symbol).st_value } as usize),
        )
    }

    pub fn function(self, name: &CStr) -> Option<*mut c_void> {
        let mut found = None;
        self.each_symbol(name, |symbol| found = Some(self.address_of(symbol)));
        found
    }

    /// Makes later look-ups in this object find each `new` in place of the `old` of its name.
    ///
    /// # Safety
    /// Each `new` must do for a caller what its `old` does, and stay loaded.
    pub unsafe fn redirect<'a>(
        self,
        changes: impl Iterator<Item = (&'a CStr, [*mut c_void; 2])>,
    ) -> Result<()> {
        let Some(segment) = self.table(6).and_then(|symbols| self.segment_at(symbols)) else {
            return Ok(());
        };
        let mut usual = MprotectFlags::READ;
        usual.set(MprotectFlags::EXEC, segment.p_flags & libc::PF_X != 0);
        usual.set(MprotectFlags::WRITE, segment.p_flags & libc::PF_W != 0);
        let range = self.range_of(segment);
        let start = range.start / PAGE * PAGE;
        let (pages, len) = (ptr::with_exposed_provenance_mut(start), range.end - start);
        // SAFETY: the pages lose no access, and each value changes in one aligned store.
        unsafe {
            rustix::mm::mprotect(pages, len, usual | MprotectFlags::WRITE)?;
            for (name, [old, new]) in changes {
                self.each_symbol(name, |symbol| {
                    if self.address_of(symbol) == old {
                        let value = new.expose_provenance().wrapping_sub(self.base) as u64;
                        (&raw mut (*symbol).st_value).write_volatile(value);
                    }
                });
            }
            rustix::mm::mprotect(pages, len, usual)
        }
    }
}

/// The address of a variable or function, wherever the program would find it.
pub fn global(name: &CStr) -> Option<ptr::NonNull<c_void>> {
    look_up(libc::RTLD_DEFAULT, name)
}

/// The address that ours hides.
pub fn next(name: &CStr) -> Option<ptr::NonNull<c_void>> {
    look_up(libc::RTLD_NEXT, name)
}

/// The same for a function of a library that may have been loaded late, and out of everyone's
/// sight. That library then stays loaded.
pub fn next_anywhere(name: &CStr) -> Option<ptr::NonNull<c_void>> {
    let own = next_anywhere as *const c_void;
    let (visible, mut is_past_ours) = (next(name).map(ptr::NonNull::as_ptr), false);
    let object = Object::find(&mut |object| match visible {
        Some(address) => object.contains(address),
        None if is_past_ours => object.function(name).is_some(),
        None => (is_past_ours = object.contains(own), false).1,
    })?;
    // SAFETY: the path is a C string, and nothing is loaded.
    unsafe { libc::dlopen(object.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    ptr::NonNull::new(visible.or_else(|| object.function(name))?)
}

/// It leaves no error for dlerror.
fn look_up(scope: *mut c_void, name: &CStr) -> Option<ptr::NonNull<c_void>> {
    // SAFETY: the names are C strings. Unlike dlerror, a success clears the error unformatted.
    unsafe {
        let found = ptr::NonNull::new(libc::dlsym(scope, name.as_ptr()));
        found.or_else(|| (libc::dlsym(scope, c"close".as_ptr()), None).1)
    }
}

/// Whether a sanitizer is watching that would take our locks, which it cannot see, for races.
pub fn has_race_detector(libc: Object) -> bool {
    !libc.contains(libc::memcpy as *const c_void)
        && [c"__tsan_init", c"__msan_init"]
            .into_iter()
            .any(|name| global(name).is_some())
}
