use zerocopy::FromZeros;

use crate::ring::rdma::message::Window;
use crate::ring::rdma::proof::{Answer, Call, Role, Transcript, nonce};

const KEY: &[u8] = b"0123456789abcdef";
const LISTENER: &str = "192.0.2.1:40000";
const CALLER: &str = "192.0.2.2:80";
const WINDOW: Window = Window {
    address: 4096,
    key: 7,
};

fn start(key: &[u8], listener: &str, caller: &str) -> Transcript {
    Transcript::new(key, listener.parse().unwrap(), caller.parse().unwrap()).unwrap()
}

fn call() -> (Transcript, Vec<u8>) {
    let nonce = nonce().unwrap();
    start(KEY, LISTENER, CALLER).seal(&Call {
        nonce,
        ..Call::new_zeroed()
    })
}

fn answer(call: &[u8]) -> (Transcript, Vec<u8>) {
    let (transcript, _) = start(KEY, LISTENER, CALLER).open::<Call>(call).unwrap();
    let nonce = nonce().unwrap();
    transcript.seal(&Answer {
        nonce,
        ..Answer::new_zeroed()
    })
}

#[test]
fn a_call_is_good_only_for_its_key_and_flow() {
    let (_, mut call) = call();
    for other in [
        start(b"0123456789abcdeg", LISTENER, CALLER),
        start(KEY, "192.0.2.1:40001", CALLER),
        start(KEY, LISTENER, "192.0.2.3:80"),
        start(KEY, CALLER, LISTENER),
    ] {
        assert!(other.open::<Call>(&call).is_none());
    }
    let listener = start(KEY, LISTENER, CALLER);
    for index in 0..call.len() {
        assert!(listener.open::<Call>(&call[..index]).is_none());
        call[index] ^= 1;
        assert!(listener.open::<Call>(&call).is_none());
        call[index] ^= 1;
    }
    call.resize(56, 0);
    assert!(listener.open::<Call>(&call).is_some());
}

#[test]
fn a_replay_fails_at_both_ends() {
    let (caller, old_call) = call();
    let (listener, old_answer) = answer(&old_call);
    let (caller, _) = caller.open::<Answer>(&old_answer).unwrap();
    let mut old_join = caller.offer(Role::Caller, WINDOW);
    assert!(listener.accepts(Role::Caller, &old_join));

    assert!(!answer(&old_call).0.accepts(Role::Caller, &old_join));
    assert!(call().0.open::<Answer>(&old_answer).is_none());
    assert!(!caller.accepts(Role::Listener, &old_join));
    old_join.window.address += 1;
    assert!(!listener.accepts(Role::Caller, &old_join));
}

#[test]
fn a_call_that_someone_passes_on_fails() {
    let from = |source: &str| start(KEY, LISTENER, CALLER).with_address(source.parse().unwrap());
    let (_, call) = from("192.0.2.2:5000").seal(&Call::new_zeroed());
    assert!(from("192.0.2.2:5000").open::<Call>(&call).is_some());
    for other in ["192.0.2.2:5001", "192.0.2.1:5000"] {
        assert!(from(other).open::<Call>(&call).is_none());
    }
}
