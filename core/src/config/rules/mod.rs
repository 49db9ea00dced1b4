//! The rules that choose which flows to accelerate. The language is libvma's: see docs/rules.md.

mod added;
mod block;
mod endpoint;
mod source;
mod statement;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::path::Path;

use log::Level;

pub use added::add_rule;
pub(super) use block::Application;
pub(super) use source::Source;

use super::ConfigError;
use block::{Block, Heading};
use endpoint::Endpoint;
use statement::Statement;

const MAX_RULES: usize = 10_000;
const MAX_WARNINGS: usize = 10;

/// For the log.
type Remarks = Vec<(Level, String)>;

/// What a socket does with a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    TcpServer,
    TcpClient,
    UdpReceiver,
    UdpSender,
    UdpConnect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    accelerate: bool,
    role: Role,
    local: Endpoint,
    remote: Endpoint,
}

/// The rules for one program, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    list: Vec<Rule>,
    /// A flow that none matches stays on the kernel.
    pub(super) needs_a_match: bool,
}

/// A flow, as a socket has it. A multicast group is a receiver's `local` and a sender's `remote`.
#[derive(Clone, Copy)]
pub struct Ends {
    /// The socket's own address, or its listener's, which may be the wildcard.
    pub bound: SocketAddr,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// The program has asked for the socket to be accelerated, unless a rule says otherwise.
    pub is_volunteered: bool,
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty() && added::oldest_first().next().is_none()
    }

    /// The first matching rule decides for each of a flow's `roles`, and any can keep it on the kernel.
    pub fn accelerates(&self, roles: &[Role], ends: Ends) -> bool {
        let is_local =
            |rule: &Rule| rule.local.contains(ends.local) || rule.local.contains(ends.bound);
        let is_remote = |rule: &Rule| {
            rule.remote == Endpoint::ANY || ends.remote.is_some_and(|it| rule.remote.contains(it))
        };
        let verdict = |&role: &Role| {
            let matches = |rule: &&Rule| rule.role == role && is_local(rule) && is_remote(rule);
            let first = (added::oldest_first().filter(matches).last())
                .or_else(|| self.list.iter().find(matches));
            first.map(|rule| rule.accelerate)
        };
        (roles.iter().filter_map(verdict).min())
            .unwrap_or(!self.needs_a_match || ends.is_volunteered)
    }

    /// Checks all of `source` and adds the rules of its first block that matches `application`.
    pub(super) fn append(
        &mut self,
        source: Source<'_>,
        application: Application<'_>,
    ) -> Result<Remarks, ConfigError> {
        let text = source.text()?;
        let (blocks, remarks) = parse(source, &text)?;
        if let Some(block) = blocks.iter().find(|b| b.heading.matches(application)) {
            self.list.extend_from_slice(&block.rules);
        }
        Ok(remarks)
    }
}

/// What a valid rule file holds.
pub struct Summary {
    /// Each block's heading, and its number of rules.
    pub blocks: Vec<(String, usize)>,
    pub remarks: Remarks,
}

pub fn check_file(path: &Path, named_by: &str) -> Result<Summary, ConfigError> {
    let source = Source::File { path, named_by };
    let text = source.text()?;
    let (blocks, remarks) = parse(source, &text)?;
    let describe = |Block { heading, rules, .. }: &Block<'_>| {
        (format!("{} {}", heading.program, heading.id), rules.len())
    };
    let blocks = blocks.iter().map(describe).collect();
    Ok(Summary { blocks, remarks })
}

fn remarks(source: Source<'_>, blocks: &[Block<'_>], first_log_line: Option<usize>) -> Remarks {
    let unreachable = block::unreachable(blocks).map(|(block, earlier)| {
        let (place, earlier) = (source.place(block.line), source.position(earlier.line));
        let cause = format!("the block that starts at {earlier} always matches first");
        let note = format!("{place}: this block can never apply: {cause}");
        (Level::Warn, note)
    });
    let ignored = first_log_line.map(|line| {
        let place = source.place(line);
        let note = format!("{place}: log lines are ignored; set ACCEL_LOG instead");
        (Level::Info, note)
    });
    unreachable.take(MAX_WARNINGS).chain(ignored).collect()
}

/// The blocks of `text`, and remarks on them.
fn parse<'a>(source: Source<'_>, text: &'a str) -> Result<(Vec<Block<'a>>, Remarks), ConfigError> {
    let mut blocks = Vec::new();
    let mut first_log_line = None;
    let (mut rule_count, mut warnings) = (0, Remarks::new());
    for (line, words) in (1..).zip(text.lines()) {
        let error = |cause| ConfigError::new(source.place(line), cause);
        let statement = Statement::parse(words).map_err(error)?;
        if let Statement::Ignored(why) | Statement::Rule(_, Some(why)) = statement
            && warnings.len() < MAX_WARNINGS
        {
            warnings.push((Level::Warn, format!("{}: {why}", source.place(line))));
        }
        match statement {
            Statement::Blank | Statement::Version | Statement::Ignored(_) => {}
            Statement::Log => first_log_line = first_log_line.or(Some(line)),
            Statement::Block(heading) => blocks.push(Block::new(line, heading)),
            Statement::Rule(rule, _) => {
                rule_count += 1;
                if rule_count > MAX_RULES {
                    return Err(error(format!("more than {MAX_RULES} rules")));
                }
                match blocks.last_mut() {
                    Some(block) => block.rules.push(rule),
                    None => blocks.push(Block {
                        rules: vec![rule],
                        ..Block::new(line, Heading::EVERYONE)
                    }),
                }
            }
        }
    }
    warnings.extend(remarks(source, &blocks, first_log_line));
    Ok((blocks, warnings))
}
