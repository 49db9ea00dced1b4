//! One line of the rule language.

use super::block::Heading;
use super::endpoint::Endpoint;
use super::{Role, Rule};
use crate::config::error::expected;

/// Of the language. Rules that state none are of version 1.
const VERSION: u64 = 1;
const ASSIGNMENT: &str = "a variable has no effect here: set it in the environment";

pub(super) enum Statement<'a> {
    Blank,
    Version,
    Log,
    /// libvma passes over it. This says why.
    Ignored(&'static str),
    Block(Heading<'a>),
    /// With a warning, if part of it has no effect.
    Rule(Rule, Option<&'static str>),
}

impl<'a> Statement<'a> {
    pub fn parse(line: &'a str) -> Result<Self, String> {
        if line.contains('\0') {
            return Err("this is not UTF-8 text".to_owned());
        }
        let code = line.split_once('#').map_or(line, |(code, _comment)| code);
        let (keyword, rest) = split_word(code);
        match keyword.to_ascii_lowercase().as_str() {
            "" => Ok(Self::Blank),
            "version" => check_version(rest).map(|()| Self::Version),
            "log" => Ok(Self::Log),
            "application-id" => heading(rest).map(Self::Block),
            "use" => rule(rest),
            "export" if is_assignment(rest) => Ok(Self::Ignored(ASSIGNMENT)),
            _ if is_assignment(code) => Ok(Self::Ignored(ASSIGNMENT)),
            _ => Err(expected("use, application-id or version", keyword)),
        }
    }
}

/// The first word and the rest, both trimmed.
fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn is_assignment(code: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty()
            && name
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || it == '_')
    };
    code.split_once('=')
        .is_some_and(|(name, _)| is_name(name.trim()))
}

fn check_version(text: &str) -> Result<(), String> {
    match text.parse::<u64>() {
        Ok(1..=VERSION) => Ok(()),
        Ok(0) | Err(_) => Err(expected("a version number, such as 1", text)),
        Ok(later) => Err(format!(
            "version {later} needs a newer sockaccel; this one reads version {VERSION}"
        )),
    }
}

fn heading(text: &str) -> Result<Heading<'_>, String> {
    let (program, rest) = split_word(text);
    let (id, extra) = split_word(rest);
    if id.is_empty() || !extra.is_empty() {
        return Err(expected("a program and an id (either may be *)", text));
    }
    if program.contains('/') {
        return Err(expected("a program's name without its directory", program));
    }
    Ok(Heading { program, id })
}

fn rule(text: &str) -> Result<Statement<'_>, String> {
    let (target, rest) = split_word(text);
    let accelerate = match target.to_ascii_lowercase().as_str() {
        "accel" | "vma" | "xlio" | "*" => Some(true),
        "kernel" | "os" => Some(false),
        "sdp" | "sa" => None,
        _ => return Err(expected("accel, kernel, vma or os", target)),
    };
    let (role_name, endpoints) = split_word(rest);
    let role = role(role_name)?;
    let (first, rest) = Endpoint::parse(endpoints)?;
    let second = match rest.map(Endpoint::parse).transpose()? {
        Some((_, Some(_))) => return Err(format!("{role_name} takes at most two endpoints")),
        second => second.map_or(Endpoint::ANY, |(second, _)| second),
    };
    // As in libvma, a role with one endpoint does not look at a second.
    let is_cut = second != Endpoint::ANY && !matches!(role, Role::TcpClient | Role::UdpConnect);
    let (local, remote) = match role {
        Role::TcpServer => (first.as_listener(), Endpoint::ANY),
        Role::UdpReceiver => (first, Endpoint::ANY),
        Role::UdpSender => (Endpoint::ANY, first),
        Role::TcpClient | Role::UdpConnect => (second, first),
    };
    let Some(accelerate) = accelerate else {
        return Ok(Statement::Ignored("this rule is for another library"));
    };
    let rule = Rule {
        accelerate,
        role,
        local,
        remote,
    };
    Ok(Statement::Rule(
        rule,
        is_cut.then_some("this role's second endpoint is ignored"),
    ))
}

fn role(name: &str) -> Result<Role, String> {
    const ROLES: &str = "tcp_server, tcp_client, udp_receiver, udp_sender or udp_connect";
    match name.to_ascii_lowercase().as_str() {
        "tcp_server" => Ok(Role::TcpServer),
        "tcp_client" => Ok(Role::TcpClient),
        "udp_receiver" => Ok(Role::UdpReceiver),
        "udp_sender" => Ok(Role::UdpSender),
        "udp_connect" => Ok(Role::UdpConnect),
        _ => Err(expected(ROLES, name)),
    }
}
