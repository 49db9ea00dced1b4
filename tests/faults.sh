#!/usr/bin/env bash
# Runs fault trials in new network namespaces. RING is local, containers, containers_lossy, xdp or model.
# usage: tests/faults.sh RING signals TRIALS [FIRST_SEED]   SIGKILL or SIGSTOP at seeded moments
#        tests/faults.sh RING exhaust TRIALS [FIRST_SEED]   RLIMIT_DATA runs out at such moments
#        tests/faults.sh RING soak SECONDS                  connection churn
#        tests/faults.sh RING ACTION STEP [ONE_IN]          at each site, or at one in so many
# ACTION is fail, panic, late-panic or kill.
# STEP is allocation, mapping, rule, doorbell, descriptor, thread, socket, any or background.
set -euo pipefail
cd "$(dirname "$0")/.."

if (($# < 3)); then
    sed -n '2,8s/^# //p' tests/faults.sh >&2
    exit 2
fi
source tests/common.sh
tests/build.sh faults
[[ $1 != model ]] || tests/build.sh model-nic/libibverbs.so.1

# Renames it into place, since other runs may be using the old one.
put() {
    local file=$RING_BUILD/${1##*/}
    cmp -s "$1" "$file" || { cp "$1" "$file.new" && mv "$file.new" "$file"; }
}

if [[ ! ${RING_BUILD-} && $2 =~ ^(fail|panic|late-panic|kill)$ ]]; then
    build_product
    RING_BUILD=$target/faults
    mkdir -p "$RING_BUILD"
    exec {lock}<"$RING_BUILD"
    flock "$lock"
    cargo build --quiet --locked -p sockaccel-shim --features faults
    put "$target/release/accel"
    put "$target/debug/libsockaccel.so"
    exec {lock}<&-
fi
build_product

export ACCEL_BORROW_BULK=1 RING_HANG_SECONDS=${RING_HANG_SECONDS:-10}
PATH=$RING_BUILD:$PATH exec tests/ring-hosts.sh "$1" "$target/c/faults" "${@:2}"
