//! What `accel stats --json` shows, and what the kernel counts.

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

/// The TCP counters of one network namespace.
#[derive(Clone, Copy, Debug)]
pub struct TcpCounters {
    pub connections: u64,
    pub segments: u64,
}

impl TcpCounters {
    /// Reads the text of /proc/net/snmp.
    pub(crate) fn parse(snmp: &str) -> Self {
        let mut rows = snmp.lines().filter(|line| line.starts_with("Tcp:"));
        let (names, values) = (rows.next().unwrap(), rows.next().unwrap());
        let field = |name| {
            let mut columns = names.split(' ').zip(values.split(' '));
            let (_, value) = columns.find(|column| column.0 == name).unwrap();
            value.parse().unwrap()
        };
        Self {
            connections: field("ActiveOpens"),
            segments: field("OutSegs"),
        }
    }
}
