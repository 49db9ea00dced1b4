#!/usr/bin/env bash
# Samples the time that the library itself spends on each message of the verbs ring. The device is
# the model NIC, whose own time is left out. It needs root, perf, gcc and libibverbs-dev.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# More frequent samples would slow the calls down.
readonly MESSAGES=1500000 SAMPLE_NS=500000
checkout=$(dirname "$(readlink -f "$0")")/..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

gcc -O2 -Wall -Werror -o "$work/one-way" "$checkout/tools/bench-verbs/one-way.c"
"$checkout/tests/model-nic/build.sh" "$work/model"
export RING_MODEL_NIC=$work/model

printf '%-9s %8s %12s %8s %10s %10s %10s\n' "" "ns" "system call" "ratio" "in socket" "in ring" "in verbs"
for call in {udp,tcp}\ {recv,send}; do
    read -ra arguments <<<"$call"
    "$checkout/tests/ring-hosts.sh" model sh -ec '"$@"; cat /proc/net/snmp' sh \
        perf record --quiet --event cpu-clock --count "$SAMPLE_NS" --output "$work/samples" -- \
        env LD_PRELOAD="$checkout/target/release/libsockaccel.so" \
        "$work/one-way" "${arguments[@]}" "$MESSAGES" >"$work/output"
    carried=$(awk '$2 ~ /^[0-9]/ { sum += $1 == "Tcp:" ? $11 + $12 : $1 == "Udp:" ? $2 + $5 : 0 }
        END { print sum }' "$work/output")
    ((carried < MESSAGES / 10)) || {
        echo "${0##*/}: the kernel carried $call" >&2
        exit 1
    }
    perf script --input "$work/samples" --fields ip,sym,dso |
        awk -v call="$call" -v each="$SAMPLE_NS" -v messages="$MESSAGES" -v bare="$(head -n 1 "$work/output")" '
            /libsockaccel/ {
                ours += each / messages
                layer[/::verbs::/ ? "verbs" : /::(ring|proto)::/ ? "ring" : "socket"] += each / messages
            }
            END {
                printf "%-9s %8.0f %12.0f %8.2f %10.0f %10.0f %10.0f\n",
                    call, ours, bare, ours / bare, layer["socket"], layer["ring"], layer["verbs"]
            }'
done
