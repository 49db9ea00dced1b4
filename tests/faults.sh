#!/usr/bin/env bash
# Runs fault trials on one kind of ring (local, xdp or model), in new network namespaces.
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
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
out=$target/faults
mkdir -p "$out"

# is_stale FILE SOURCE...
is_stale() { [[ ! -e $1 || $(find "${@:2}" -newer "$1") ]]; }

# Renames it into place, since other runs may be using the old one.
put() { cp "$1" "$out/new" && mv "$out/new" "$out/${1##*/}"; }

exec {lock}>"$out/lock"
flock "$lock"
if is_stale "$out/faults" tests/faults; then
    cc -O2 -g -Wall -Wextra ${CI:+-Werror} -o "$out/faults" tests/faults/*.c -lm
fi
if [[ $1 == model ]]; then
    export RING_MODEL_NIC=$out/model-nic
    if is_stale "$RING_MODEL_NIC/libibverbs.so.1" tests/model-nic/src; then
        tests/model-nic/build.sh "$RING_MODEL_NIC"
    fi
fi
if [[ ! ${RING_BUILD-} && $2 =~ ^(fail|panic|late-panic|kill)$ ]]; then
    RING_BUILD=$out
    if is_stale "$out/libsockaccel.so" {core,shim}/src Cargo.lock "$target/release/accel"; then
        cargo build --quiet --locked -p sockaccel-shim --features faults
        put "$target/release/accel"
        put "$target/debug/libsockaccel.so"
    fi
fi
exec {lock}>&-

export RING_BUILD=${RING_BUILD:-$target/release} ACCEL_BORROW_BULK=1 RING_HANG_SECONDS=${RING_HANG_SECONDS:-10}
PATH=$RING_BUILD:$PATH exec tests/ring-hosts.sh "$1" "$out/faults" "${@:2}"
