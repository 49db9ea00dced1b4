#!/usr/bin/env bash
# Runs random call sequences by hand, in new network namespaces.
# usage: tests/sequences/run.sh [--linux | --strace] RING tcp|udp SEED|FIRST-LAST
set -euo pipefail
cd "$(dirname "$0")/../.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
: "${RING_BUILD:=$target/release}"
launcher=("$RING_BUILD/accel" run)
case ${1-} in
--linux) launcher=(env) && shift ;;
--strace) launcher=(strace -f "${launcher[@]}") && shift ;;
esac
(($# == 3)) || { sed -n '3s/^# //p' tests/sequences/run.sh >&2 && exit 2; }

program=$target/sequences
if [[ ! -x $program || $(find tests/{rings,scenarios,sequences} -newer "$program") ]]; then
    mkdir -p "$target"
    cc -O1 -g -pthread -Wall -Wextra -no-pie -o "$program" tests/sequences/*.c tests/rings/support/*.c \
        tests/scenarios/support/{flow,loopback,peer,registry,sets,system,tasks,transcript}.c
fi
if [[ $1 == model ]]; then
    export RING_MODEL_NIC=$target/model-nic
    tests/model-nic/build.sh "$RING_MODEL_NIC"
fi
# With the default, each give-back from a NIC ring doubles the wait for the next borrow.
export ACCEL_BORROW_AFTER=${ACCEL_BORROW_AFTER-0} ACCEL_BORROW_BULK=1 SEQUENCE_SEEDS=$3
PATH=$RING_BUILD:$PATH exec tests/ring-hosts.sh "$1" "${launcher[@]}" "$program" "$2"
