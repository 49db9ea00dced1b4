//! The input chooses an engine's terms and snapshot, and then segments, calls and times.

#![no_main]

#[path = "../../core/tests/tcp/hostile.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|input: &[u8]| hostile::drive(input));
