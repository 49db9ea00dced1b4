#!/usr/bin/env bash
# Runs random call sequences by hand, in new network namespaces.
# usage: tests/sequences/run.sh [--linux | --strace] RING tcp|udp SEED|FIRST-LAST
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/common.sh

launcher=("$RING_BUILD/accel" run)
case ${1-} in
--linux) launcher=(env) && shift ;;
--strace) launcher=(strace -f "${launcher[@]}") && shift ;;
esac
(($# == 3)) || { sed -n '3s/^# //p' tests/sequences/run.sh >&2 && exit 2; }

compile sequences -no-pie tests/{sequences,rings/support}/*.c tests/scenarios/support/{flow,loopback}.c
# With the default, each give-back from a NIC ring doubles the wait for the next borrow.
export ACCEL_BORROW_AFTER=${ACCEL_BORROW_AFTER-0} ACCEL_BORROW_BULK=1 SEQUENCE_SEEDS=$3
become_hosts "$1" "${launcher[@]}" "$program" "$2"
