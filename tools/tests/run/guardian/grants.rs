//! Who is lent privileges, and who may say so.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketType};
use sockaccel_core::guardian::message::{Order, Request};
use sockaccel_core::guardian::{NO_PRIVILEGE, Repair, Tuple, door};
use sockaccel_core::sys::Errno;
use sockaccel_core::sys::kernel_socket::{KernelSocket, OptionName};
use zerocopy::{IntoBytes, TryFromBytes};

use super::channel::{Channel, Outcome, own_door, request};
use super::flow::Flow;
use super::hosts::{guarded, on_peer, ungranted};
use super::processes::{FRONT, beside};
use super::sharing::Program;

const TRANSPARENT: OptionName = (libc::IPPROTO_IP, libc::IP_TRANSPARENT);
const EVERYTHING: &[u8] = br#""RingsEverywhere""#;

fn add_door(channel: &Channel, grant: &[u8], attached: [BorrowedFd<'_>; 2]) -> Outcome {
    let request = Request {
        deadline: u64::MAX,
        ..Request::new(Order::AddDoor, Tuple::default())
    };
    channel.say([request.as_bytes(), grant], &attached)
}

/// A proof of privilege has both.
fn socket_with(is_transparent: bool, repair: Repair) -> OwnedFd {
    let fd = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    let socket = KernelSocket(fd.as_raw_fd());
    socket
        .set_option(TRANSPARENT, i32::from(is_transparent))
        .unwrap();
    repair.apply(socket).unwrap();
    fd
}

#[test]
fn without_a_grant_every_lending_order_is_refused() {
    ungranted(|| {
        let (flow, channel) = (Flow::plain(), Channel::through(&own_door()));
        assert_eq!(channel.welcome(), Some(false));
        channel.enrol(&flow).unwrap();
        let orders = (1u32..).map_while(|code| Order::try_read_from_bytes(code.as_bytes()).ok());
        // The rdma ring takes no privilege.
        for order in orders.take_while(|&order| order != Order::EnrolControl) {
            let outcome = match order {
                Order::Enrol | Order::Release | Order::Watch | Order::AddDoor | Order::Anchor => {
                    continue;
                }
                // It only helps a socket out of repair mode.
                Order::Resume => continue,
                Order::ImportRing => channel.ask(order, &flow, &[flow.ours.as_fd()]),
                Order::Inject => channel.say(
                    [request(order, &flow).as_bytes(), &flow.packet([0, 0], b"")],
                    &[],
                ),
                _ => channel.ask(order, &flow, &[]),
            };
            assert_eq!(outcome, Err(NO_PRIVILEGE.into()), "{order:?}");
        }
        let notices = channel.ask(Order::LendNotices, &flow, &[]);
        assert_eq!(notices, Err(NO_PRIVILEGE.into()));
        let no_proof = channel.ask(Order::OpenRing, &flow, &[flow.ours.as_fd(); 2]);
        assert_eq!(no_proof, Err(NO_PRIVILEGE.into()));
        assert!(!flow.is_in_repair());
        flow.assert_carries_bytes();
        assert_eq!(channel.ask(Order::Release, &flow, &[]), Ok(()));
    });
}

#[test]
fn a_doors_grant_does_not_extend_to_others_that_share_the_guardian() {
    guarded(|| {
        let (flow, other) = (Flow::plain(), Program::start(&mut Program::command()));
        assert_eq!(beside("self", FRONT).len(), 1);
        for channel in [Channel::through(&other.door()), Channel::connect().unwrap()] {
            assert_eq!(channel.welcome(), Some(false));
            channel.enrol(&flow).unwrap();
            assert_eq!(
                channel.ask(Order::RepairOn, &flow, &[]),
                Err(NO_PRIVILEGE.into())
            );
            channel.ask(Order::Release, &flow, &[]).unwrap();
        }
        assert_eq!(Channel::through(&own_door()).welcome(), Some(true));
    });
}

#[test]
fn a_door_is_added_only_with_a_proof_of_privilege() {
    ungranted(|| {
        let (channel, (ours, theirs)) = (Channel::open(), door::socket_pair().unwrap());
        let add = |grant, door: &OwnedFd, proof: &OwnedFd| {
            add_door(&channel, grant, [door.as_fd(), proof.as_fd()])
        };
        for forgery in [
            socket_with(false, Repair::Off),
            socket_with(true, Repair::Off),
            socket_with(false, Repair::On),
            on_peer(|| socket_with(true, Repair::On)),
            own_door(),
        ] {
            assert_eq!(add(EVERYTHING, &theirs, &forgery), Err(Errno::PERM.into()));
        }
        let proof = socket_with(true, Repair::On);
        assert_eq!(add(b"nonsense", &theirs, &proof), Err(Errno::PROTO.into()));
        assert_eq!(add(EVERYTHING, &proof, &proof), Err(Errno::PROTO.into()));
        assert_eq!(add(EVERYTHING, &theirs, &proof), Ok(()));
        assert_eq!(Channel::through(&ours).welcome(), Some(true));
    });
}

#[test]
fn lent_repair_mode_does_not_make_a_proof() {
    guarded(|| {
        let (flow, channel) = (Flow::plain(), Channel::open());
        // As if it came from a listener that was opened before the privileges were dropped.
        flow.socket().set_option(TRANSPARENT, 1).unwrap();
        channel.enrol(&flow).unwrap();
        let _ = channel.ask(Order::RepairOn, &flow, &[]);
        let (_ours, theirs) = door::socket_pair().unwrap();
        let added = add_door(&channel, EVERYTHING, [theirs.as_fd(), flow.ours.as_fd()]);
        assert_eq!(added, Err(Errno::PERM.into()));
    });
}
