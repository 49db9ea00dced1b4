#!/usr/bin/env bash
# Runs one UDP scenario by hand, on one kind of ring.
# usage: tests/ring.sh [--linux | --gdb | --strace] local|xdp|xdp_four_queues|model|model_ipoib NAME
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh

preload=LD_PRELOAD=$RING_BUILD/libsockaccel.so
case ${1-} in
--linux) launcher=(env) && shift ;;
--gdb) launcher=(gdb -q -ex "set exec-wrapper env '$preload'" --args) && shift ;;
--strace) launcher=(strace -f -E "$preload") && shift ;;
*) launcher=(env "$preload") ;;
esac

compile rings -no-pie tests/rings/{,support/}*.c
(($# == 2)) || exec "$program"
become_hosts "$1" "${launcher[@]}" "$program" "$2"
