#!/usr/bin/env bash
# Times 64-byte messages on the model NIC: the library's own share of each call, which is sampled,
# and whole round trips, with the memory that they take. It needs root, perf, gcc and libibverbs-dev.
# usage: tools/bench-verbs.sh [--libvma LIBVMA.SO] [LIBSOCKACCEL.SO]
set -euo pipefail

# shellcheck source=tools/bench-verbs/model.sh
source "$(dirname "$(readlink -f "$0")")/bench-verbs/model.sh"
# More frequent samples would slow the calls down.
readonly MESSAGES=1000000 SAMPLE_NS=500000 TRIPS=50000 ROUNDS=3

# own_time STACK PROTOCOL CALL: the samples start once the flow is warm.
own_time() {
    run_on model "$1" $((MESSAGES / 10)) perf record --quiet --clockid monotonic --event cpu-clock \
        --count "$SAMPLE_NS" --output "$work/samples" -- \
        env LD_PRELOAD="${library_of[$1]}" "$work/one-way" "$2" "$3" "$MESSAGES"
    perf script --input "$work/samples" --time "$(tail -n 1 "$work/output")" --fields ip,dso |
        awk -v label="Own time, $2 $3 (ns)" -v library="(${library_of[$1]})" \
            -v each="$SAMPLE_NS" -v messages="$MESSAGES" '
            index($0, library) { samples++ }
            END { printf "%s\t%.0f\n", label, samples * each / messages }'
}

# round_trip STACK PROTOCOL
round_trip() {
    local median resident
    run_on model "$1" $((TRIPS / 10)) env LD_PRELOAD="${library_of[$1]}" "$work/round-trip" "$2" "$TRIPS"
    read -r median resident < <(tail -n 1 "$work/output")
    printf 'Round trip, %s (ns)\t%s\nResident, %s (KiB)\t%s\n' "$2" "$median" "$2" "$resident"
}

parse_arguments "$@"
build_model
compile bench-verbs/one-way.c
compile bench-verbs/round-trip.c
for ((round = 1; round <= ROUNDS; round++)); do
    for protocol in udp tcp; do
        for stack in "${stacks[@]}"; do
            echo "round $round of $ROUNDS: $protocol, $stack" >&2
            {
                own_time "$stack" "$protocol" send
                own_time "$stack" "$protocol" recv
                round_trip "$stack" "$protocol"
            } >>"$work/$stack.rounds"
        done
    done
done
for stack in "${stacks[@]}"; do
    sort -t $'\t' -k 1,1 -k 2,2n "$work/$stack.rounds" |
        awk -v rounds="$ROUNDS" '(NR - 1) % rounds == int(rounds / 2)' >"$work/$stack.rows"
done
side_by_side "Medians of $ROUNDS rounds"
