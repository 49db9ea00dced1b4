#!/usr/bin/env bash
# Runs one TCP scenario by hand, in new network namespaces: on loopback, or on a NIC ring.
# usage: tests/scenario.sh [--linux | --gdb | --strace] NAME [processes | threads | RING]
# RING is xdp, xdp_four_queues, model or model_ipoib.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
: "${RING_BUILD:=$target/release}"
# `accel run` also starts the guardian.
launcher=("$RING_BUILD/accel" run)
[[ $* != *_under_a_bare_preload* ]] || launcher=(env "LD_PRELOAD=$RING_BUILD/libsockaccel.so")
case ${1-} in
--linux) launcher=(env) && shift ;;
--gdb) launcher=(gdb -q -ex "set exec-wrapper ${launcher[*]@Q}" --args) && shift ;;
--strace) launcher=(strace -f "${launcher[@]}") && shift ;;
esac

# compile NAME ARGUMENT...: sets $program.
compile() {
    program=$target/$1
    [[ ! -x $program || $(find tests/{rings,scenarios,streams} -newer "$program") ]] || return 0
    mkdir -p "$target"
    cc -O1 -g -pthread -Wall -Wextra -o "$program" tests/scenarios/*.c "${@:2}"
}

if (($# == 1)) || [[ ${2-} == processes || ${2-} == threads ]]; then
    compile scenarios tests/scenarios/support/*.c
    namespaces=(--net)
    ((EUID == 0)) || namespaces+=(--map-root-user)
    PATH=$PATH:/usr/sbin:/sbin exec unshare "${namespaces[@]}" \
        sh -c 'ip link set lo up && exec "$@"' sh "${launcher[@]}" "$program" "$@"
fi

compile streams -no-pie tests/streams/{,support/}*.c tests/rings/support/*.c \
    tests/scenarios/support/{flow,peer,registry,sets,system,tasks,transcript}.c
if (($# != 2)); then
    sed -n '3,4s/^# //p' tests/scenario.sh >&2
    "$program" 2>/dev/null | sort
fi
if [[ $2 == model* ]]; then
    export RING_MODEL_NIC=$target/model-nic
    tests/model-nic/build.sh "$RING_MODEL_NIC"
fi
export ACCEL_BORROW_BULK=${ACCEL_BORROW_BULK-1} RING_HANG_SECONDS=${RING_HANG_SECONDS-20}
PATH=$RING_BUILD:$PATH exec tests/ring-hosts.sh "$2" "${launcher[@]}" "$program" "$1"
