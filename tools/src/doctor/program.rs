//! Whether the library would be loaded into a program, and see its sockets. Nothing is run.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use elf::abi::{DT_NEEDED, EM_X86_64, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use elf::{ElfStream, ParseError};
use rustix::fs::StatVfsMountFlags;
use rustix::process::{getgid, getuid};
use rustix::thread::no_new_privs;
use sockaccel_core::stats::Reason;

use super::check::Verdict::{No, Partly, Yes};
use super::check::{Check, Role, Section, Topic, quoted};

/// Linux's own limits: the scripts in a chain, and the bytes of a first line.
const MOST_SCRIPTS: usize = 5;
const LONGEST_LINE: u64 = 256;

const LOADING: Topic = Topic("loading", Role::Essential);
const CALLS: Topic = Topic("calls", Role::Essential);
const SETUID: Topic = Topic("setuid", Role::Essential);

/// `running` is the file of a server with that name.
pub fn find(name: &OsStr, running: Option<&Path>) -> Result<PathBuf> {
    let found = which::which(name)
        .ok()
        .or_else(|| which::which(running?).ok());
    found.with_context(|| format!("{name:?} is neither an interface nor an executable file"))
}

pub fn examine(name: &Path) -> Result<Section> {
    let mut path = name.to_owned();
    let shown = path.to_string_lossy().into_owned();
    let mut title = format!("Program {shown}");
    for scripts in 0.. {
        let Some(interpreter) = interpreter_of(&path) else {
            break;
        };
        ensure!(scripts < MOST_SCRIPTS, "{name:?} has too many interpreters");
        path = which::which(&interpreter)
            .ok()
            .with_context(|| format!("the interpreter of {path:?} is missing: {interpreter:?}"))?;
        title += &format!(", a script for {}", path.display());
    }
    let mut checks = match open(&path) {
        Ok(file) => linking(file).unwrap_or_else(|error| vec![unknown(&error)]),
        Err(error) => vec![unknown(&error)],
    };
    checks.push(privilege(&path).with_context(|| format!("cannot look at {path:?}"))?);
    Ok(Section {
        kind: "program",
        name: Some(shown),
        title,
        checks,
    })
}

fn open(path: &Path) -> std::io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options().read(true).custom_flags(flags).open(path)
}

/// Looks past `env` to the program that it starts.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    let mut file = open(script).ok()?.take(LONGEST_LINE);
    file.read_to_end(&mut start).ok()?;
    let mut lines = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n');
    let line = lines.next()?;
    let mut words = (line.split(|byte| b" \t".contains(byte))).filter(|word| !word.is_empty());
    let path = |word| Path::new(OsStr::from_bytes(word));
    let first = path(words.next()?);
    let started = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
    let started = started.filter(|_| first.ends_with("env"));
    Some(started.map_or(first, path).into())
}

fn unknown(error: &dyn std::error::Error) -> Check {
    (LOADING.is(Partly, format!("it cannot be read as an ELF file: {error}")))
        .fix("Start it with `accel run --report`, which shows what happens.")
}

fn linking(file: File) -> Result<Vec<Check>, ParseError> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(file)?;
    let loader = (elf.segments().iter().copied()).find(|segment| segment.p_type == PT_INTERP);
    let loader = loader.map(|segment| elf.segment_data(&segment).map(Vec::from));
    let loading = match loader.transpose()? {
        _ if (elf.ehdr.class, elf.ehdr.e_machine) != (Class::ELF64, EM_X86_64) => {
            (LOADING.is(No, "it is not an x86-64 program")).fix("Use an x86-64 build.")
        }
        None => (LOADING.is(No, "it is static, so nothing can be preloaded into it"))
            .fix("Use a build that is linked dynamically with glibc."),
        Some(loader) if !String::from_utf8_lossy(&loader).contains("ld-linux-x86-64") => {
            let finding = "it is linked with another libc than glibc, such as musl";
            LOADING.is(No, finding).fix("Use a build for glibc.")
        }
        Some(_) => LOADING.is(Yes, "it is linked dynamically with glibc"),
    };
    let is_go = elf.section_header_by_name(".go.buildinfo")?.is_some()
        || elf.section_header_by_name(".note.go.buildid")?.is_some();
    let calls = if is_go {
        let finding = "it is written in Go, whose sockets do not go through libc";
        Some((CALLS.is(No, finding)).fix("No setting changes this: its flows stay on the kernel."))
    } else {
        needs_liburing(&mut elf)?.then(|| {
            let finding = "it is linked with liburing, and its flows stay on the kernel if its io_uring serves more than files";
            (CALLS.is(Partly, finding)).because(Reason::IoUring)
        })
    };
    Ok([loading].into_iter().chain(calls).collect())
}

fn needs_liburing(elf: &mut ElfStream<AnyEndian, File>) -> Result<bool, ParseError> {
    let Some(&names) = elf.section_header_by_name(".dynstr")? else {
        return Ok(false);
    };
    let entries = elf.dynamic()?.into_iter().flatten();
    let needed = entries.filter(|entry| entry.d_tag == DT_NEEDED);
    let offsets: Vec<_> = needed.map(|entry| entry.d_val() as usize).collect();
    let names = elf.section_data_as_strtab(&names)?;
    let needed: Result<Vec<_>, _> = offsets.iter().map(|&at| names.get(at)).collect();
    Ok(needed?.iter().any(|name| name.starts_with("liburing")))
}

/// The loader ignores LD_PRELOAD in a program that gains privileges by being started.
fn privilege(path: &Path) -> Result<Check> {
    let (status, user) = (path.metadata()?, getuid());
    let has = |bits| status.mode() & bits == bits;
    let mut capabilities = [0u8; 64];
    let has_capabilities =
        rustix::fs::getxattr(path, "security.capability", &mut capabilities).is_ok();
    // Their effective flag counts even where no privilege can be gained.
    let (are_effective, may_gain) = (capabilities[0] & 1 != 0, !no_new_privs()?);
    let (uid, gid) = (status.uid(), status.gid());
    let gains = [
        has(libc::S_ISUID).then(|| {
            let fix = format!("Start it as uid {uid}, or use a copy that is not setuid.");
            (may_gain && uid != user.as_raw(), "is setuid", fix)
        }),
        has(libc::S_ISGID | libc::S_IXGRP).then(|| {
            let fix = format!("Start it with gid {gid}, or use a copy that is not setgid.");
            (may_gain && gid != getgid().as_raw(), "is setgid", fix)
        }),
        has_capabilities.then(|| {
            let fix = format!(
                "Run `setcap -r {}`, and grant them with `AmbientCapabilities=` or `setpriv`.",
                quoted(&path.to_string_lossy())
            );
            let applies = !user.is_root() && (may_gain || are_effective);
            (applies, "has file capabilities", fix)
        }),
    ];
    let is_honoured = !(rustix::fs::statvfs(path)?.f_flag).contains(StatVfsMountFlags::NOSUID);
    let gravest = (gains.into_iter().flatten()).max_by_key(|&(applies, ..)| applies);
    Ok(match gravest {
        Some((true, what, fix)) if is_honoured => {
            (SETUID.is(No, format!("it {what}, so the loader ignores LD_PRELOAD"))).fix(fix)
        }
        Some((_, what, _)) => SETUID.is(Yes, format!("it {what}, to no effect here")),
        None => SETUID.is(Yes, "it gains no privilege by being started"),
    })
}
