//! One line of the rule language.

use super::block::Heading;
use super::endpoint::Endpoint;
use super::{Role, Rule};
use crate::config::error::expected;

/// Of the language. Rules that state none are of version 1.
const VERSION: u64 = 1;

pub(super) enum Statement<'a> {
    Blank,
    Version,
    Log,
    Block(Heading<'a>),
    Rule(Rule),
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
            "use" => rule(rest).map(Self::Rule),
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

fn rule(text: &str) -> Result<Rule, String> {
    let (target, rest) = split_word(text);
    let accelerate = match target.to_ascii_lowercase().as_str() {
        "accel" | "vma" => true,
        "kernel" | "os" => false,
        _ => return Err(expected("accel, kernel, vma or os", target)),
    };
    let (role_name, endpoints) = split_word(rest);
    let role = role(role_name)?;
    let (first, rest) = Endpoint::parse(endpoints)?;
    let (local, remote) = match (role, rest) {
        (Role::TcpServer, None) => (first.as_listener(), Endpoint::ANY),
        (Role::UdpReceiver, None) => (first, Endpoint::ANY),
        (Role::TcpClient | Role::UdpSender | Role::UdpConnect, None) => (Endpoint::ANY, first),
        (Role::TcpClient | Role::UdpConnect, Some(rest)) => match Endpoint::parse(rest)? {
            (second, None) => (second, first),
            (_, Some(_)) => return Err(format!("{role_name} takes at most two endpoints")),
        },
        (_, Some(_)) => return Err(format!("{role_name} takes one endpoint")),
    };
    Ok(Rule {
        accelerate,
        role,
        local,
        remote,
    })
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
