//! What `accel stats --json` shows.

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Stats {
    pub processes: Vec<ProcessStats>,
}

#[derive(Debug, Deserialize)]
pub struct ProcessStats {
    pub sockets: Vec<Socket>,
    pub closed: Counters,
}

#[derive(Debug, Deserialize)]
pub struct Socket {
    pub peer: Option<String>,
    pub path: String,
    pub reason: Option<String>,
    pub reason_code: Option<String>,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Debug, Deserialize)]
pub struct Counters {
    pub ring: Traffic,
    pub give_backs: u64,
}

#[derive(Debug, Deserialize)]
pub struct Traffic {
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub sends: u64,
}

impl Stats {
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.processes.iter().flat_map(|process| &process.sockets)
    }

    /// The sum of a counter over every socket, open or closed, of the living processes.
    pub fn total(&self, counter: impl Fn(&Counters) -> u64) -> u64 {
        let open = self.sockets().map(|socket| &socket.counters);
        let closed = self.processes.iter().map(|process| &process.closed);
        open.chain(closed).map(counter).sum()
    }
}
