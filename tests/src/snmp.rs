//! What the kernel counts.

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
