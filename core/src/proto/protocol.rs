//! The transport protocols.

/// By its IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u16)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

impl Protocol {
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Tcp, Self::Udp]
            .into_iter()
            .find(|&known| known as u16 == code)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}
