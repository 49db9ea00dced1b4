#!/usr/bin/env bash
# Measures the latency profile as a trading desk uses it, beside the spinning kernel. It needs root,
# two CPUs, gcc and the tracepoints of system calls.
# usage: tools/bench-desk.sh [xdp | model] [ROUND_TRIPS] [SILENCE_SECONDS]
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

ring=${1-xdp} round_trips=${2-1000000} silence=${3-30}
checkout=$(dirname "$(readlink -f "$0")")/..
accel=${RING_BUILD-$checkout/target/release}/accel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

gcc -O2 -Wall -Werror -I "$checkout/include" -o "$work/desk" "$checkout/tools/bench-desk/desk.c"
export RING_MODEL_NIC=$work/model
[[ $ring != model ]] || "$checkout/tests/model-nic/build.sh" "$RING_MODEL_NIC"
tracepoint=$(unshare --mount sh -c \
    'mount -t tracefs none /sys/kernel/tracing; cat /sys/kernel/tracing/events/raw_syscalls/sys_enter/id')

measure() {
    # shellcheck disable=SC2016 # The host's shell expands these.
    "$checkout/tests/ring-hosts.sh" "$ring" sh -ec '
        echo 1000 >/proc/sys/net/ipv4/igmp_max_memberships
        nsenter --net="$RING_PEER_NAMESPACE" "$0" --exchange | { read -r _ && "$@"; }
        awk '\''/^Tcp: [0-9]/ { print "The kernel sent", $12, "segments" }'\'' /proc/net/snmp' \
        "$work/desk" "$@"
}

echo "== kernel"
measure "$work/desk" "$tracepoint" "$round_trips" 0 | grep -v groups
echo "== $ring"
measure "$accel" run --profile latency "$work/desk" "$tracepoint" "$round_trips" "$silence"
