#!/usr/bin/env bash
# Counts the instructions of each hot call, libc's included and the kernel's not. Unlike a time, the
# count hardly moves on a busy machine. It needs gcc, iproute2 and valgrind. The verbs ring runs on
# the model NIC, whose own instructions are left out, and also needs root and libibverbs-dev.
# usage: tools/bench-instructions.sh [--libvma LIBVMA.SO] [LIBSOCKACCEL.SO]
set -euo pipefail

# shellcheck source=tools/bench-verbs/model.sh
source "$(dirname "$(readlink -f "$0")")/bench-verbs/model.sh"
readonly CALLS=20000

# count RING STACK PREFIX PROGRAM [ARGUMENT]
count() {
    run_on "$1" "$2" $((CALLS / 10)) env LD_PRELOAD="${library_of[$2]}" \
        valgrind --quiet --tool=callgrind --fair-sched=yes --log-file="$work/log" \
        --callgrind-out-file="$work/profile" --toggle-collect='counted_*' --separate-callers=40 \
        --compress-strings=no --compress-pos=no "$work/$4" "${@:5}" "$CALLS"
    awk -v calls="$CALLS" -v prefix="$3" -f "$tools/bench-instructions/count.awk" "$work/profile" \
        >>"$work/$2.rows"
}

parse_arguments "$@"
compile bench-instructions/hot-paths.c
count local sockaccel "local " hot-paths
if ((EUID == 0)); then
    build_model
    compile bench-instructions/ping-pong.c
    for stack in "${stacks[@]}"; do
        count model "$stack" "verbs tcp_" ping-pong tcp
        count model "$stack" "verbs udp_" ping-pong udp
    done
else
    echo "${0##*/}: the verbs ring is left out, since the model NIC needs root" >&2
    stacks=(sockaccel)
fi
side_by_side Instructions
