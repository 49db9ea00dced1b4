#!/usr/bin/env bash
# Installs the Debian packages that are missing, builds the release and runs every test.
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install-packages.sh binutils curl ethtool gcc iperf3 iproute2 jq libc6-dev libibverbs-dev \
    libjemalloc2 nftables nginx redis-server redis-tools sockperf tcpdump tshark util-linux wrk
tests/install-packages.sh haproxy libmemcached-tools liburing-dev memcached openssl postgresql \
    python3 socat
tests/install-packages.sh libcap2-bin librdmacm1 strace
command -v node >/dev/null || tests/install-packages.sh nodejs
command -v javac >/dev/null || tests/install-packages.sh default-jdk-headless
cargo build --release --locked
cargo test --workspace --locked --no-fail-fast
RUSTFLAGS="--cfg loom" cargo test -p sockaccel-core --locked --release --lib --target-dir target/loom loom
tests/soft-roce.sh
