#!/usr/bin/env bash
# Counts the instructions of each hot call on the local ring, libc's included and the kernel's not.
# Unlike a time, the count hardly moves on a busy machine. It needs gcc, iproute2 and valgrind.
# usage: tools/bench-instructions.sh [LIBRARY]
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

readonly CALLS=20000
tools=$(dirname "$(readlink -f "$0")")
library=$(readlink -f "${1:-$tools/../target/release/libsockaccel.so}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

die() {
    echo "${0##*/}: $1" >&2
    exit 1
}

[[ -f $library ]] || die "there is no library: run \`cargo build --release\`"
gcc -O2 -Wall -Werror -o "$work/hot-paths" "$tools/bench-instructions/hot-paths.c"
unshare --net --map-root-user sh -ec 'ip link set lo up; "$@"; cat /proc/net/snmp' sh \
    env LD_PRELOAD="$library" ACCEL_STATS_DIR="$work" valgrind --quiet --tool=callgrind \
    --log-file="$work/log" --callgrind-out-file="$work/profile" --toggle-collect='counted_*' "$work/hot-paths" "$CALLS" >"$work/snmp"
sent=$(awk '$2 ~ /^[0-9]/ { sum += $1 == "Tcp:" ? $12 : $1 == "Udp:" ? $5 : 0 } END { print sum }' "$work/snmp")
((sent < CALLS / 10)) || die "the flows stayed on the kernel"

callgrind_annotate --inclusive=yes --threshold=100 --auto=no "$work/profile" | tr -d , |
    awk -v calls="$CALLS" 'match($0, /counted_[a-z_]+/) {
        printf "%-12s %6.0f\n", substr($0, RSTART + 8, RLENGTH - 8), $1 / calls
    }' | sort
