#!/usr/bin/env bash
# Counts the instructions of each hot call, libc's included and the kernel's not. Unlike a time, the
# count hardly moves on a busy machine. It needs gcc, iproute2 and valgrind. The verbs ring runs on
# the model NIC, whose own instructions are left out, and also needs root and libibverbs-dev.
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

# The library cannot start a guardian under valgrind, and TCP on a NIC ring needs one.
run_beside_guardian() {
    local guardian status=0
    "$1" guardian --listen "$ACCEL_GUARDIAN_DIR" >&2 &
    guardian=$!
    for _ in {1..500}; do
        ! compgen -G "$ACCEL_GUARDIAN_DIR/guardian-*" >/dev/null || break
        sleep 0.02
    done
    "${@:2}" || status=$?
    kill "$guardian"
    return "$status"
}
export -f run_beside_guardian

# count RING PREFIX PROGRAM [ARGUMENT]
count() {
    local carried launcher=()
    [[ $1 == local ]] || launcher=(run_beside_guardian "${library%/*}/accel")
    gcc -O2 -Wall -Werror -o "$work/$3" "$tools/bench-instructions/$3.c"
    "$tools/../tests/ring-hosts.sh" "$1" bash -ec '"$@"; cat /proc/net/snmp' bash "${launcher[@]}" \
        env LD_PRELOAD="$library" valgrind --quiet --tool=callgrind --fair-sched=yes --log-file="$work/log" \
        --callgrind-out-file="$work/profile" --toggle-collect='counted_*' --separate-callers=40 \
        --compress-strings=no --compress-pos=no "$work/$3" "${@:4}" "$CALLS" >"$work/snmp"
    # InSegs and OutSegs, InDatagrams and OutDatagrams. A flow on the kernel would have twice CALLS.
    carried=$(awk '$2 ~ /^[0-9]/ { sum += $1 == "Tcp:" ? $11 + $12 : $1 == "Udp:" ? $2 + $5 : 0 }
        END { print sum }' "$work/snmp")
    ((carried < CALLS / 10)) || die "the kernel carried $carried packets of ${*:3}"
    awk -v calls="$CALLS" -v prefix="$2" -f "$tools/bench-instructions/count.awk" "$work/profile"
}

[[ -f $library ]] || die "there is no library: run \`cargo build --release\`"
count local "local " hot-paths
if ((EUID != 0)); then
    echo "${0##*/}: the verbs ring is left out, since the model NIC needs root" >&2
    exit
fi
[[ -x ${library%/*}/accel ]] || die "there is no accel beside the library"
export RING_MODEL_NIC=$work/model
"$tools/../tests/model-nic/build.sh" "$RING_MODEL_NIC"
count model "verbs tcp_" ping-pong tcp
count model "verbs udp_" ping-pong udp
