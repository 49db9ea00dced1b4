//! The first byte chooses how the frame is received, and the rest is the frame.

#![no_main]

use etherparse::{SlicedPacket, TransportSlice};
use sockaccel_core::proto::{Datagram, Framing, HeaderTemplate, parse_frame};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choices, ref frame @ ..] = *input else {
        return;
    };
    let framing = Framing {
        mac: [2, 0, 0, 0, 0, 1],
        vlan: (choices & 1 != 0).then_some(5),
        accepts_unfinished_checksum: choices & 2 != 0,
    };
    if let Ok(datagram) = parse_frame(frame, &framing, choices & 4 != 0) {
        let payload = &frame[datagram.payload.clone()];
        compare_with_etherparse(frame, payload);
        rebuild(&framing, datagram, payload);
    }
});

fn compare_with_etherparse(frame: &[u8], payload: &[u8]) {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    match packet.transport {
        Some(TransportSlice::Udp(udp)) => assert_eq!(udp.payload(), payload),
        // It stops at a few VLAN tags, where Linux goes on.
        _ => assert!(packet.link_exts.is_full()),
    }
}

fn rebuild(framing: &Framing, datagram: Datagram, payload: &[u8]) {
    let Datagram {
        source,
        destination,
        ttl,
        tos,
        ..
    } = datagram;
    let mut template =
        HeaderTemplate::new(framing, framing.mac, source, destination, ttl, tos, true);
    let mut frame = [&vec![0; template.len()], payload].concat();
    template.finish(&mut frame, false);
    let payload = template.len()..frame.len();
    assert_eq!(
        parse_frame(&frame, framing, false),
        Ok(Datagram {
            payload,
            ..datagram
        })
    );
}
