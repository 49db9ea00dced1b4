//! The input chooses a grant, and what two clients say to the steward and do to their sockets before
//! they die. It runs in a new network namespace, which has only loopback.

#![no_main]

mod flow;
mod steward;

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::{LazyLock, mpsc};
use std::thread;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use sockaccel_core::guardian::door;
use sockaccel_core::guardian::message::{self, Attached, Order, Request};
use sockaccel_core::handover::Sight;
use zerocopy::{IntoBytes, TryFromBytes};

use flow::Flow;
use steward::grant::Grant;
use steward::reset_peer::{self, ResetQueue};
use steward::session::Session;
use steward::shared::Shared;

const MOST_STEPS: usize = 64;
const NOBODY: u32 = 65_534;

/// What outlasts an input.
struct Host {
    shared: Shared,
    listener: TcpListener,
    resets: ResetQueue,
    /// The steward's end, and the front's.
    link: (OwnedFd, OwnedFd),
    /// Descriptors that are neither a flow's nor a proof.
    others: [OwnedFd; 3],
}

static HOST: LazyLock<Host> = LazyLock::new(|| {
    // SAFETY: no descriptor table is unshared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }
        .expect("a network namespace takes root, or `unshare --map-root-user`");
    let up = Command::new("ip")
        .args(["link", "set", "lo", "up"])
        .status();
    assert!(up.expect("cannot run ip").success());
    let (resets, announced) = mpsc::sync_channel(reset_peer::BACKLOG);
    thread::spawn(|| reset_peer::deliver(announced));
    Host {
        shared: Shared::new(Sight::Open),
        listener: TcpListener::bind("[::]:80").unwrap(),
        resets,
        link: door::socket_pair().unwrap(),
        others: [
            door::socket_pair().unwrap().0,
            std::io::pipe().unwrap().0.into(),
            TcpListener::bind("127.0.0.1:81").unwrap().into(),
        ],
    }
});

/// A sound message about `flow`, with a few bytes changed and perhaps cut short.
fn compose(flow: &Flow, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let number = input.int_in_range(Order::Enrol as u16..=Order::LendNotices as u16)?;
    let order = Order::try_read_from_bytes(number.as_bytes()).unwrap();
    let request = Request {
        deadline: u64::MAX,
        interface: input.int_in_range(0..=2)?,
        ..Request::new(order, flow.tuple)
    };
    let mut message = request.as_bytes().to_vec();
    match order {
        Order::Inject => message.extend(flow.packet(input)?),
        Order::OpenRing => message.push(input.arbitrary()?),
        Order::FindProgram | Order::LendNotices => {}
        _ if number >= Order::ImportRing as u16 => {
            message.extend([input.int_in_range(0..=1u32)?, input.int_in_range(0..=1)?].as_bytes())
        }
        Order::AddDoor => message.extend(br#"{"Rings":["lo"]}"#),
        _ => {}
    }
    for _ in 0..input.int_in_range(0..=7u8)?.saturating_sub(3) {
        let at = input.choose_index(message.len())?;
        message[at] = input.arbitrary()?;
    }
    if input.arbitrary::<u8>()? == u8::MAX {
        message.resize(input.arbitrary::<u8>()?.into(), 0);
    }
    Ok(message)
}

fn say(
    session: &mut Session<'_>,
    grant: &Grant,
    flow: &Flow,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    const PROOF: usize = 2;
    let message = compose(flow, input)?;
    // A session that resumes a proof spoils it.
    let proof = Grant::proof_of_privilege().unwrap();
    let files = [flow.ours.as_fd(), flow.ledger.as_fd(), proof.as_fd()];
    let files = [files, HOST.others.each_ref().map(AsFd::as_fd)].concat();
    let chosen = (0..input.int_in_range(0..=3)?)
        .map(|_| input.choose_index(files.len()))
        .collect::<Result<Vec<_>>>()?;
    let copy = |&index: &usize| files[index].try_clone_to_owned().unwrap();
    let attached = Attached::from_iter(chosen.iter().map(copy));
    if session.answer(&message, attached).is_ok() {
        match Request::try_read_from_prefix(&message).unwrap().0.order {
            Order::Enrol | Order::Release | Order::Watch | Order::Anchor => {}
            Order::AddDoor => {
                assert_eq!(chosen[1], PROOF, "a door without a proof");
                message::receive(HOST.link.1.as_fd(), &mut []).unwrap();
            }
            order
                if (Order::EnrolControl as u16..Order::LendNotices as u16)
                    .contains(&(order as u16)) => {}
            // These only help a socket out of repair mode.
            order if order.is_vital() => {}
            order => assert!(grant.lends(), "{order:?} without a grant"),
        }
    }
    Ok(())
}

fn drive(input: &mut Unstructured<'_>) -> Result<()> {
    let host = &*HOST;
    // With no interface granted, no input waits for an XDP program to load.
    let grant = (input.choose(&[Grant::Nothing, Grant::Rings(Vec::new())])?).clone();
    let mut flows = [
        Flow::open(&host.listener, input)?,
        Flow::open(&host.listener, input)?,
    ];
    let (front, resets) = (host.link.0.as_fd(), &host.resets);
    let begin = || Session::new(&host.shared, grant.clone(), NOBODY, front, resets.clone());
    let mut sessions = [begin(), begin()];
    for _ in 0..MOST_STEPS {
        if input.is_empty() {
            break;
        }
        let step = usize::from(input.arbitrary::<u8>()?);
        let (session, flow) = (&mut sessions[step & 1], &mut flows[step >> 1 & 1]);
        let _ = match step >> 2 & 7 {
            0..5 => say(session, &grant, flow, input),
            5..7 => flow.disturb(input),
            _ => {
                // Its client dies, and another comes.
                *session = begin();
                Ok(())
            }
        };
        for flow in &mut flows {
            let is_lent = flow.is_parked_by_guardian();
            assert!(grant.lends() || !is_lent, "repair mode without a grant");
        }
    }
    drop(sessions);
    assert!(host.shared.in_custody.is_empty(), "a socket is kept");
    for flow in &mut flows {
        assert!(!flow.is_parked_by_guardian(), "a socket is left parked");
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = drive(&mut Unstructured::new(input));
});
