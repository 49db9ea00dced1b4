#!/usr/bin/env bash
# Runs one UDP scenario by hand, on one kind of ring.
# usage: tests/ring.sh [--linux | --gdb | --strace] local|xdp|xdp_four_queues|model|model_ipoib NAME
set -euo pipefail
cd "$(dirname "$0")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
preload=LD_PRELOAD=${RING_BUILD:=$target/release}/libsockaccel.so
case ${1-} in
--linux) launcher=(env) && shift ;;
--gdb) launcher=(gdb -q -ex "set exec-wrapper env '$preload'" --args) && shift ;;
--strace) launcher=(strace -f -E "$preload") && shift ;;
*) launcher=(env "$preload") ;;
esac

program=$target/rings
sources=(tests/rings/{,support/}*.c tests/scenarios/support/{peer,registry,sets,system,tasks,transcript}.c)
if [[ ! -x $program || $(find tests/rings tests/scenarios -newer "$program") ]]; then
    mkdir -p "$target"
    cc -g -pthread -no-pie -Wall -Wextra -o "$program" "${sources[@]}"
fi
(($# == 2)) || exec "$program"
if [[ $1 == model* ]]; then
    export RING_MODEL_NIC=$target/model-nic
    tests/model-nic/build.sh "$RING_MODEL_NIC"
fi
PATH=$RING_BUILD:$PATH exec tests/ring-hosts.sh "$1" "${launcher[@]}" "$program" "$2"
