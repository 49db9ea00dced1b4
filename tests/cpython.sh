#!/usr/bin/env bash
# Runs CPython's network tests on Linux and under the shim, and fails if a test passes only on Linux.
# usage: tests/cpython.sh [SUITE | SUITE.CLASS | SUITE.CLASS.TEST]...
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install-packages.sh iproute2 jq libpython3.11-testsuite python3 util-linux
source tests/common.sh
build_product
export CPYTHON_ACCEL=$RING_BUILD/accel PATH=$PATH:/usr/sbin:/sbin
runner=$PWD/tests/cpython/runner.py
results=$target/cpython
(($# > 0)) || set -- test_socket test_selectors test_epoll test_poll test_ssl test_httplib test_asyncio

# test_socket changes the host name.
namespaces=(--net --uts)
((EUID == 0)) || namespaces+=(--map-root-user)

# run SUITE SIDE [LAUNCHER...]
run() {
    local out=$results/$1.$2 work
    # A path under target/ may be too long for a Unix socket.
    work=$(mktemp -d)
    rm -f "$out" "$out.json"
    env -i -C "$work" PATH="$PATH" LANG=C.UTF-8 HOME="$work" TMPDIR="$work" \
        PYTHONDONTWRITEBYTECODE=1 CPYTHON_ACCEL="$CPYTHON_ACCEL" ACCEL_STATS_DIR="$work/stats" \
        ACCEL_GUARDIAN_DIR="$work/guardian" \
        timeout --kill-after 5 1500 unshare "${namespaces[@]}" \
        sh -c 'mkdir stats && ip link set lo up && exec "$@"' sh \
        "${@:3}" /usr/bin/python3 "$runner" "$out" "$1" </dev/null >"$out.log" 2>&1 || true
    rm -rf "$work"
}

# compare SUITE: prints its row, and then each test that fared worse under the shim.
compare() {
    local linux=$results/$1.linux shim=$results/$1.shim worse
    if [[ ! -s $linux.json || ! -s $shim.json ]] || ! grep -q ^passed "$linux"; then
        echo "$1 did not finish, or passed nothing: see $results/$1.*.log"
        return 1
    fi
    local counts=() outcome
    for outcome in passed skipped failed; do
        counts+=("$(grep -c "^$outcome" "$shim")")
    done
    counts+=("$(grep -c ^failed "$linux")")
    mapfile -t -O 4 counts < <(jq '[.processes[] | .closed, .sockets[]]
        | (map(.borrows) | add // 0), (map(.ring.bytes_sent) | add // 0)' "$shim.json")
    row "$1" "${counts[@]}"
    worse=$(
        comm -23 <(sort "$linux") <(sort "$shim") | sed -n 's/^passed/  passes only on Linux:/p'
        comm -13 <(sort "$linux") <(sort "$shim") | sed -n 's/^failed/  fails only under the shim:/p'
    )
    [[ -z $worse ]] || printf '%s\n  see %s\n' "$worse" "$shim.log"
    [[ -z $worse ]]
}

row() {
    printf '%-16s %7s %8s %7s %16s %8s %14s\n' "$@"
}

mkdir -p "$results"
for suite; do
    run "$suite" linux &
    run "$suite" shim "$CPYTHON_ACCEL" run --borrow-after 0 &
done
wait

row suite passed skipped failed 'failed on Linux' borrows 'bytes on ring'
status=0
for suite; do
    compare "$suite" || status=1
done
exit "$status"
