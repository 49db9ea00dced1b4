//! Other people's programs: correct in every setup, and off the kernel when both ends are preloaded.

mod echo;
mod iperf3;
mod mariadb;
mod memcached;
mod nginx;
mod postgresql;
mod proxies;
mod quic;
mod redis;
mod sockperf;
mod trial;

/// Every test has a network namespace of its own, so they can all use one port.
const PORT: u16 = 7000;
/// For the server that stands behind a proxy or a replica.
const UPSTREAM_PORT: u16 = 7001;

/// Makes a test of each setup, for the `Workload` that is named.
macro_rules! in_every_setup {
    ($workload:ident) => {
        $crate::in_every_setup!($workload:
            both_ends Both,
            only_the_server ServerOnly,
            only_the_client ClientOnly,
            disabled Disabled,
            excluded_by_rule Excluded
        );
    };
    ($workload:ident: $($test:ident $setup:ident),*) => {
        $(#[test]
        fn $test() {
            $crate::trial::run(&$workload, $crate::trial::Setup::$setup);
        })*
    };
}
use in_every_setup;

/// The number that stands just before `label`.
fn number_before(label: &str, text: &str) -> u64 {
    text.split_once(label)
        .and_then(|(before, _)| before.rsplit([' ', '=']).next()?.parse().ok())
        .unwrap_or_else(|| panic!("no number before {label:?} in:\n{text}"))
}
