#!/usr/bin/env bash
# Runs one TCP scenario by hand, in new network namespaces: on loopback, or on a NIC ring.
# usage: tests/scenario.sh [--linux | --gdb | --strace] NAME [processes | threads | RING]
# RING is xdp, xdp_four_queues, model or model_ipoib.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh

# `accel run` also starts the guardian.
launcher=("$RING_BUILD/accel" run)
[[ $* != *_under_a_bare_preload* ]] || launcher=(env "LD_PRELOAD=$RING_BUILD/libsockaccel.so")
case ${1-} in
--linux) launcher=(env) && shift ;;
--gdb) launcher=(gdb -q -ex "set exec-wrapper ${launcher[*]@Q}" --args) && shift ;;
--strace) launcher=(strace -f "${launcher[@]}") && shift ;;
esac

if (($# == 1)) || [[ ${2-} == processes || ${2-} == threads ]]; then
    compile scenarios tests/scenarios/*.c tests/scenarios/support/{flow,loopback,main}.c
    namespaces=(--net)
    ((EUID == 0)) || namespaces+=(--map-root-user)
    PATH=$PATH:/usr/sbin:/sbin exec unshare "${namespaces[@]}" \
        sh -c 'ip link set lo up && exec "$@"' sh "${launcher[@]}" "$program" "$@"
fi

compile streams -no-pie tests/{scenarios,streams,streams/support,rings/support}/*.c \
    tests/scenarios/support/flow.c
if (($# != 2)); then
    sed -n '3,4s/^# //p' tests/scenario.sh >&2
    "$program" 2>/dev/null | sort
fi
export ACCEL_BORROW_BULK=${ACCEL_BORROW_BULK-1} RING_HANG_SECONDS=${RING_HANG_SECONDS-20}
become_hosts "$2" "${launcher[@]}" "$program" "$1"
