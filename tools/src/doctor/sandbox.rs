//! What the sandbox around this process forbids.

use sockaccel_core::config::Settings;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::seccomp::Allowance;
use sockaccel_core::sys::seccomp::survey::{self, Forbidden};
use sockaccel_core::sys::{Errno, proc};

use super::check::Verdict::{No, Partly};
use super::check::{Check, Role, Topic};

const SANDBOX: Topic = Topic("sandbox", Role::Detail);

pub struct Sandbox(Result<Vec<Forbidden>, Errno>);

impl Sandbox {
    /// It has to come before any other trial, for which a filter might kill us.
    pub fn survey() -> Self {
        Self(survey::forbidden())
    }

    /// Whether the library would try the rings of `allowance`.
    pub fn leaves(&self, allowance: Allowance) -> bool {
        let rules_out = |found: &Forbidden| found.is_final() && found.call.allowance <= allowance;
        self.0.as_ref().is_ok_and(|all| !all.iter().any(rules_out))
    }

    /// None appears outside a sandbox.
    pub fn checks(&self, settings: &Settings) -> Vec<Check> {
        self.filter(settings).into_iter().chain(users()).collect()
    }

    fn filter(&self, settings: &Settings) -> Option<Check> {
        let all = match &self.0 {
            Ok(all) => all,
            Err(error) => {
                let finding =
                    format!("there is a seccomp filter, and no child to try it in: {error}");
                let fix = "Allow `clone` and `wait4`, and one more process.";
                return Some(SANDBOX.is(No, finding).because(Reason::Sandboxed).fix(fix));
            }
        };
        let names = |is_meant: &dyn Fn(&Forbidden) -> bool| {
            let mut names: Vec<_> = all
                .iter()
                .filter(|it| is_meant(it))
                .map(|it| it.call.name)
                .collect();
            names.dedup();
            names
        };
        let local = names(&|it| it.call.allowance == Allowance::Local);
        let devices = names(&|it| it.call.allowance == Allowance::Everything);
        let parts = [
            (&local, "the local ring uses"),
            (&devices, "only the other rings use"),
        ];
        let parts = parts.iter().filter(|(names, _)| !names.is_empty());
        let parts: Vec<_> = parts
            .map(|(names, users)| format!("{}, which {users}", names.join(", ")))
            .collect();
        let mut finding = format!("a seccomp filter forbids {}", parts.join("; and "));
        if let fatal @ [_, ..] = &names(&|it| it.kills)[..] {
            finding += &format!(". It kills for {}", fatal.join(", "));
        }
        // Nobody should open a sandbox further than their rings need.
        let wants_devices = !settings.xdp.is_empty() || settings.rdma_key.is_some();
        let (verdict, wanted) = match (local.is_empty(), wants_devices) {
            _ if all.is_empty() => return None,
            (true, _) => (Partly, devices),
            (false, true) => (No, [local, devices].concat()),
            (false, false) => (No, local),
        };
        let purpose = if verdict == Partly {
            "For those rings, allow"
        } else {
            "Allow"
        };
        let fix = format!(
            "{purpose} that: under systemd, add {} where the unit has such a line.",
            directives(&wanted)
        );
        Some(
            SANDBOX
                .is(verdict, finding)
                .because(Reason::Sandboxed)
                .fix(fix),
        )
    }
}

fn directives(names: &[&str]) -> String {
    let (families, calls): (Vec<_>, Vec<_>) = names
        .iter()
        .copied()
        .partition(|name| name.starts_with("AF_"));
    let lines = [
        ("RestrictAddressFamilies", families),
        ("SystemCallFilter", calls),
    ];
    let lines = lines.iter().filter(|(_, names)| !names.is_empty());
    let lines: Vec<_> = lines
        .map(|(key, names)| format!("`{key}={}`", names.join(" ")))
        .collect();
    lines.join(" and ")
}

fn users() -> Option<Check> {
    let finding = "this user namespace hides other users, whose programs in this network namespace cannot be paired with";
    let fix = "Set `PrivateUsers=no` under systemd, or run both ends as users that it maps.";
    (!proc::maps_every_user()).then(|| {
        Topic("users", Role::Detail)
            .is(Partly, finding)
            .because(Reason::PartnerRefused)
            .fix(fix)
    })
}
