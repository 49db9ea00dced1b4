//! When a guardian starts and ends, and what the program sees of it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, getpid, getsid, kill_process, set_child_subreaper};
use sockaccel_core::guardian::door::VARIABLE;

use super::hosts::{NOBODY, eventually, is_possible, run_isolated};
use super::processes::{FRONT, STEWARD, beside, state_of};
use crate::{Install, outcome, start_in_state, stdout};

fn run_guarded(install: &Install, script: &str) -> Command {
    run_isolated(install, &["--xdp", "near", "sh", "-c", script])
}

/// Starts a script that prints a line, and ends with its input. Also gives the front and the steward.
fn start(command: &mut Command) -> (Child, [Pid; 2]) {
    let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut program = pipes.spawn().unwrap();
    let mut output = BufReader::new(program.stdout.as_mut().unwrap());
    output.read_line(&mut String::new()).unwrap();
    let guardian = [FRONT, STEWARD].map(|role| beside(&program.id().to_string(), role)[0]);
    (program, guardian)
}

#[test]
fn it_starts_only_where_it_can_be_of_use() {
    if !is_possible() {
        return;
    }
    let install = Install::new();
    let has_one = |command: &mut Command| outcome(command.args(["printenv", VARIABLE])).0 == 0;
    for (options, expected) in [
        (&["--xdp", "near"][..], true),
        (&["--verbs", "near"], true),
        (&["--verbs", "auto"], fs::exists("/dev/infiniband").unwrap()),
        (&["--verbs", "off"], false),
        (&["--xdp", "near", "--enable", "0"], false),
    ] {
        let mut run = run_isolated(&install, options);
        assert_eq!(has_one(&mut run), expected, "{options:?}");
    }
    assert!(!has_one(install.run(&["--xdp", "near"]).uid(NOBODY)));
}

#[test]
fn the_program_gets_one_high_descriptor_and_nothing_else() {
    if !is_possible() {
        return;
    }
    let install = Install::new();
    let run = |options: &[&str], probe: &[&str], unusual| {
        let mut run = run_isolated(&install, options);
        stdout(start_in_state(run.args(probe), unusual))
    };
    let (with, without) = (["--xdp", "near"], ["--verbs", "off"]);
    let accel = install.bin.join("accel");
    let nested = [&with[..], &[accel.to_str().unwrap(), "run"]].concat();
    for unusual in [false, true] {
        let signals = ["grep", "-E", "^S(ig|hd)(Pnd|Blk|Ign)", "/proc/self/status"];
        assert_eq!(
            run(&with, &signals, unusual),
            run(&without, &signals, unusual)
        );
        for options in [&with[..], &nested] {
            let descriptors = ["ls", "-v", "/proc/self/fd"];
            let listed = run(options, &descriptors, unusual);
            let (low, door) = listed.rsplit_once('\n').unwrap();
            assert_eq!(low, run(&without, &descriptors, unusual));
            assert!(door.parse::<u32>().unwrap() > 700);
        }
    }
}

#[test]
fn it_is_no_child_and_outlasts_all_but_the_last_process() {
    if !is_possible() {
        return;
    }
    let install = Install::new();
    let mut run = run_guarded(
        &install,
        "exec 3<&0; (read line <&3) >&- & echo; exec sleep 60",
    );
    // SAFETY: the call is async-signal-safe.
    unsafe { run.pre_exec(|| Ok(set_child_subreaper(Some(getpid()))?)) };
    let (mut program, [guardian, steward]) = start(&mut run);

    let status = fs::read_to_string(format!("/proc/{guardian}/status")).unwrap();
    assert!(!status.contains(&format!("PPid:\t{}\n", program.id())));
    assert_eq!(getsid(Some(guardian)), Ok(guardian));

    let input = program.stdin.take();
    program.kill().unwrap();
    program.wait().unwrap();
    // The output ends although the guardian lives on.
    (program.stdout.unwrap().read_to_end(&mut Vec::new())).unwrap();
    assert!(state_of(guardian).is_some());
    drop(input);
    eventually(|| state_of(guardian).or(state_of(steward)).is_none());
}

#[test]
fn it_holds_nothing_of_the_programs_and_the_steward_few_privileges() {
    if !is_possible() {
        return;
    }
    let install = Install::new();
    let mut run = install.shell(r#"exec 7</dev/zero; exec unshare --net "$@""#);
    run.arg(install.bin.join("accel"));
    run.args([
        "run",
        "--xdp",
        "near",
        "sh",
        "-c",
        "echo; read line; exit 42",
    ]);
    let (mut program, [front, steward]) = start(&mut run);

    // NET_BIND_SERVICE, NET_ADMIN, NET_RAW, IPC_LOCK, PERFMON and BPF.
    const NEEDED: u64 = 0xc0_0000_7400;
    let status = || fs::read_to_string(format!("/proc/{steward}/status")).unwrap();
    let permitted = u64::from_str_radix(&status().split_once("CapPrm:\t").unwrap().1[..16], 16);
    assert_eq!(permitted.unwrap() & !NEEDED, 0);
    for process in [front, steward] {
        let held = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
        for target in held.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()) {
            let target = target.to_str().unwrap();
            assert!(
                target != "/dev/zero" && !target.starts_with("pipe:"),
                "{target}"
            );
        }
        let folder = fs::read_link(format!("/proc/{process}/cwd")).unwrap();
        assert_eq!(folder.as_os_str(), "/");
    }

    kill_process(steward, Signal::TERM).unwrap();
    assert!(status().contains("ShdPnd:\t0000000000000000") && state_of(steward).is_some());
    assert_eq!(program.wait().unwrap().code(), Some(42));
    eventually(|| state_of(front).or(state_of(steward)).is_none());
}

#[test]
fn the_pid_and_the_status_are_the_programs() {
    if !is_possible() {
        return;
    }
    let install = Install::new();
    let mut run = run_guarded(&install, "echo $$; exit 42");
    let program = run.stdout(Stdio::piped()).spawn().unwrap();
    let pid = format!("{}\n", program.id());
    let output = program.wait_with_output().unwrap();
    assert_eq!(
        (output.stdout, output.status.code()),
        (pid.into(), Some(42))
    );
}
