#!/usr/bin/env bash
# Installs the Debian packages that are missing, builds the release and runs the tests.
# It ends with a count of the skipped tests and the repeated tries.
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install-packages.sh binutils curl ethtool gcc haproxy iperf3 iproute2 ipset iptables jq \
    libc6-dev libcap2-bin libibverbs-dev libjemalloc2 libmemcached-tools librdmacm1 liburing-dev \
    make mariadb-client mariadb-server-core memcached nftables nginx openssl php-cli postgresql \
    python3 python3-grpcio redis-server redis-tools socat sockperf strace tcpdump tshark \
    util-linux wrk
tests/install-packages.sh conntrack ngtcp2-client ngtcp2-server
command -v node >/dev/null || tests/install-packages.sh nodejs
command -v javac >/dev/null || tests/install-packages.sh default-jdk-headless

run_tests() {
    cargo build --release --locked
    # Most scenarios sleep more than they compute.
    RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((2 * $(nproc)))} cargo test --workspace --locked --no-fail-fast
    RUSTFLAGS="--cfg loom" cargo test -p sockaccel-core --locked --lib --target-dir target/loom loom
    run_machines
}

# Each emulated machine has one processor, so the two run side by side.
run_machines() {
    local output status=0
    # Otherwise both would call apt at once.
    [[ ${CI-} != true ]] ||
        tests/install-packages.sh busybox-static debian-archive-keyring ibverbs-providers kmod
    output=$(mktemp)
    tests/real-drivers.sh >"$output" 2>&1 &
    tests/soft-roce.sh || status=$?
    wait $! || status=$?
    cat "$output"
    rm "$output"
    return "$status"
}

summarise() {
    for word in skipped repeated; do
        echo "$(grep -c "$word: " "$log") $word"
        grep -o "$word: .*" "$log" | sort | uniq -c || true
    done
    rm "$log"
}

log=$(mktemp)
trap summarise EXIT
run_tests 2>&1 | tee "$log"
