//! IPoIB's address handles. The model drops a packet if any field of its path is wrong.

use std::time::Duration;

use super::model::*;
use super::subnet::*;
use crate::ring::nic::device::Nic;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::network::Staleness;

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn a_handle_is_rebuilt_when_the_neighbour_changes() {
    let report = on_subnet(MLX5, "", |wire| {
        let (nic, peer) = (&mut open_ipoib(wire), wire.peer(FAR, NEAR));
        let number = far_number(nic, FAR);
        send(nic, number, (NEAR, FAR), &numbered(0));
        assert_eq!(from_kernel(&peer), numbered(0));

        wire.at_far_end(|| ip("link set far address 02:00:00:80:00:07"));
        ip("neighbour replace 10.0.0.2 lladdr 02:00:00:80:00:07 dev near");
        let moved = Some(host([2, 0, 0, 0x80, 0, 7]));
        assert_eq!(number_of(nic, ip_of(FAR), moved), Ok(number));
        // The model aborts if the old handle goes before its send is known to have ended.
        for sent in 1..600 {
            send(nic, number, (NEAR, FAR), &numbered(sent));
            assert_eq!(from_kernel(&peer), numbered(sent));
            settle(nic, Moment::now());
        }
    });
    report
        .inspect(|report| assert_eq!([report["handles_created"], report["path_queries"]], [2, 2]));
}

#[test]
fn handles_are_rebuilt_when_paths_change() {
    for is_announced in [true, false] {
        let refused = if is_announced { MLX5 } else { MLX4 };
        let report = on_subnet(refused, "reroute=1", |wire| {
            let (nic, peer) = (&mut open_ipoib(wire), wire.peer(FAR, NEAR));
            let number = far_number(nic, FAR);
            send(nic, number, (NEAR, FAR), b"on the old path");
            assert_eq!(from_kernel(&peer), b"on the old path");
            send(nic, number, (NEAR, FAR), b"lost");
            if is_announced {
                assert!(turns_readable(nic.alarms().unwrap()));
                assert_eq!(nic.check_health(), Ok(()));
            }
            settle(nic, Moment::now() + MINUTE * u32::from(!is_announced));
            send(nic, number, (NEAR, FAR), b"on the new path");
            assert_eq!(from_kernel(&peer), b"on the new path");
        });
        report.inspect(|report| {
            assert_eq!([report["handles_created"], report["send_drops"]], [2, 1])
        });
    }
}

#[test]
fn a_path_is_kept_while_it_is_used_and_then_forgotten() {
    let report = on_subnet(MLX5, "", |wire| {
        let (nic, peer) = (&mut open_ipoib(wire), wire.peer(FAR, NEAR));
        let (number, start) = (far_number(nic, FAR), Moment::now());
        for minutes in 1..=3 {
            send(nic, number, (NEAR, FAR), &numbered(0));
            assert_eq!(from_kernel(&peer), numbered(0));
            settle(nic, start + minutes * MINUTE);
        }
        settle(nic, start + 4 * MINUTE);
        send(nic, number, (NEAR, FAR), b"nowhere to go");
        assert_ne!(far_number(nic, FAR), number);
    });
    let counts =
        |report: Report| ["sent", "path_queries", "handles_created"].map(|name| report[name]);
    assert!(report.map(counts).is_none_or(|counts| counts == [3, 5, 1]));
}

#[test]
fn a_next_hop_without_a_usable_path_stays_on_the_kernel() {
    for (refused, next_hop, neighbour) in [
        ("paths", FAR, Some(host(FAR_MAC))),
        ("path-mtu", FAR, Some(host(FAR_MAC))),
        ("send-only", "239.1.2.3:1", None),
        ("inline", "10.0.0.3:1", Some(host(FAR_MAC))),
        // The path would lead to another port than the neighbour's.
        ("checksums", FAR, Some(host(NEAR_MAC))),
    ] {
        on_subnet(refused, "", |wire| {
            let nic = &mut open_ipoib(wire);
            let started = Moment::now();
            let outcome = number_of(nic, ip_of(next_hop), neighbour);
            // After a second it would be asked for again.
            let is_retried =
                outcome == Err(Reason::RingStarting) && started.elapsed().as_secs() > 0;
            assert!(
                outcome == Err(Reason::NoSubnetPath) || is_retried,
                "{outcome:?}"
            );
            // Its address is not an IPoIB one.
            let unknown = nic
                .next_hops()
                .unwrap()
                .address_of(ip_of(FAR), Staleness::Withheld);
            assert_eq!(unknown, Err(Reason::NoNextHop.into()));
        });
    }
}

#[test]
fn groups_past_the_limit_are_refused_until_others_are_forgotten() {
    on_subnet(MLX5, "", |wire| {
        let nic = &open_ipoib(wire);
        let path_to = |number: u8| directory(nic).await_group([239, 1, 2, number].into());
        let refusal = (0..=u8::MAX).find_map(|number| path_to(number).err().zip(Some(number)));
        assert_eq!(refusal, Some((Reason::OutOfResources, 64)));
        (1..=2).for_each(|minutes| settle(nic, Moment::now() + minutes * MINUTE));
        assert!(path_to(64).is_ok());
    });
}

#[test]
fn a_new_partition_table_has_the_ring_opened_again() {
    on_subnet(MLX5, "repartition=1", |wire| {
        let nic = &mut open_ipoib(wire);
        assert_eq!(nic.check_health(), Ok(()));
        let number = far_number(nic, FAR);
        send(nic, number, (NEAR, FAR), &numbered(0));
        assert!(turns_readable(nic.alarms().unwrap()));
        assert_eq!(
            nic.check_health().map_err(Reason::from),
            Err(Reason::RingStarting)
        );
    });
}
