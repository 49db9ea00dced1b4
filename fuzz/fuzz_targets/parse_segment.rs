//! The input is a frame, whose checksums count as verified so that more gets past them.

#![no_main]

use sockaccel_core::proto::Framing;
use sockaccel_core::proto::tcp::{SegmentTemplate, Transmit, complete_checksum, parse_segment};

const FRAMING: Framing = Framing {
    mac: [2, 0, 0, 0, 0, 1],
    vlan: None,
    accepts_unfinished_checksum: false,
};

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    complete_checksum(&mut frame.get(14..).unwrap_or_default().to_vec());
    let Ok(mut parsed) = parse_segment(frame, &FRAMING, true) else {
        return;
    };
    let (source, destination) = (parsed.source, parsed.destination);
    let mut template =
        SegmentTemplate::new(&FRAMING, FRAMING.mac, source, destination, 64, 0, true);
    let transmit = Transmit {
        header: parsed.segment.header.clone(),
        payload: [parsed.segment.payload, &[]],
    };
    let mut rebuilt = vec![0; template.frame_len(&transmit)];
    template.write(&transmit, &mut rebuilt, false);
    parsed.segment.has_unknown_option = false;
    assert_eq!(parse_segment(&rebuilt, &FRAMING, false), Ok(parsed));
});
