//! How long a wait spins before it sleeps.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spin {
    #[default]
    Never,
    /// For at most this long, and less when spinning does not pay.
    Adaptive(Duration),
    /// For up to this long, whether or not it pays.
    Fixed(Duration),
    Forever,
}

impl Spin {
    const BALANCED: Self = Self::Adaptive(Duration::from_micros(100));

    pub(super) fn of_profile(profile: &str) -> Option<Self> {
        match profile {
            "balanced" => Some(Self::BALANCED),
            "latency" => Some(Self::Forever),
            "throughput" => Some(Self::Adaptive(Duration::from_micros(200))),
            "eco" => Some(Self::Never),
            _ => None,
        }
    }

    pub(super) fn of_microseconds(text: &str) -> Option<Self> {
        match text {
            "adaptive" => Some(Self::BALANCED),
            "-1" => Some(Self::Forever),
            _ => Some(match text.parse::<u32>().ok()? {
                0 => Self::Never,
                micros => Self::Fixed(Duration::from_micros(micros.into())),
            }),
        }
    }
}
