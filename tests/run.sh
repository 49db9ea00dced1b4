#!/usr/bin/env bash
# Installs the Debian packages that are missing, builds the release and runs every test.
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install-packages.sh binutils curl ethtool gcc iperf3 iproute2 jq libc6-dev libibverbs-dev \
    libjemalloc2 nftables nginx redis-server redis-tools sockperf tshark util-linux wrk
cargo build --release --locked
cargo test --workspace --locked --no-fail-fast
RUSTFLAGS="--cfg loom" cargo test -p sockaccel-core --locked --release --lib --target-dir target/loom loom
tests/soft-roce.sh
