//! A mock that breaks the local ring's protocol hurts only its own connection.

fn check(ring: &str, name: &str, _: &std::sync::OnceLock<String>) {
    let transcript = sockaccel_tests::Suite::new("bad_partner").transcript(ring, name, true);
    // A panic that the shim survives shows only on stderr, which would follow this line.
    assert!(
        transcript.ends_with("\nend\n") || transcript == "end\n",
        "{transcript}"
    );
}

include!(concat!(env!("OUT_DIR"), "/bad_partner.rs"));
