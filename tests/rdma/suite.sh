#!/usr/bin/env bash
# Runs the rdma ring's tests, in the guest of soft-roce-vm.sh and after network.sh.
# usage: suite.sh BUILD TEST...
# BUILD holds accel, libsockaccel.so and rdma-scenarios. A test is a function below that starts with
# test_, or a scenario's name, which :threads may follow.
# shellcheck disable=SC2016,SC2317 # jq's variables, and functions that are called by name
set -uo pipefail
if [[ ! -e /run/job/stage2 ]]; then
    echo "$0 is only for the guest of soft-roce-vm.sh" >&2
    exit 1
fi

build=$1
shift
work=$(mktemp -d)
export ACCEL_STATS_DIR=$work/stats ACCEL_LOCAL=0 RDMA_ORDERS=$work/orders RDMA_ANSWERS=$work/answers
(umask 077 && head -c 32 /dev/urandom | base64 >"$work/key" && head -c 32 /dev/urandom | base64 >"$work/other")
mkfifo "$RDMA_ORDERS" "$RDMA_ANSWERS"
shim=(env "LD_PRELOAD=$build/libsockaccel.so")
keyed=("${shim[@]}" "ACCEL_RDMA_KEY_FILE=$work/key")
limit=(timeout -s KILL "${RDMA_TEST_SECONDS:-90}")
# Sums over a process's open and closed rings or sockets.
sums='def ring(f): [.rings[], .closed_rings | f] | add; def socket(f): [.sockets[], .closed | f] | add;'

stats() { "$build/accel" stats --json --pid "$1" | jq -ce "$sums .processes[0] | $2"; }

# What scenarios ask for.

expect_stats() {
    stats "$1" "$2" >/dev/null && return
    echo "not true: $2"
    stats "$1" 'del(.. | select(. == 0))'
    return 1
}

lose() {
    : >"$work/upset"
    for link in veth0 veth1; do tc qdisc replace dev $link root netem limit 10000 loss "$1"; done
}

expect_losses() { tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]'; }

# Drops RoCE's UDP port, and nothing else.
cut_rdma() {
    : >"$work/upset"
    for link in veth0 veth1; do
        tc -batch - <<END || return
qdisc replace dev $link root handle 1: prio
qdisc add dev $link parent 1:3 netem loss 100%
filter add dev $link parent 1: protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff flowid 1:3
END
    done
}

# Soft-RoCE finishes going only once the processes that have it open have ended.
remove_device() {
    rdma link delete rxe0 &
    echo $! >"$work/removal"
}

# cost KIND MESSAGES PID PID: prints and checks what both processes have spent since `cost start`.
cost() {
    local totals='[ring(.work_requests), ring(.doorbells_rung), ring(.copies), ring(.copied_bytes), socket(.ring.bytes_sent)]'
    local now bounds
    now=$({ stats "$3" "$totals" && stats "$4" "$totals"; } | jq -sc 'transpose | map(add)')
    case $1 in
    start) echo "$now" >"$work/cost" && return ;;
    small) bounds='.work_requests == 1 and .doorbells == 1' ;;
    bulk) bounds='.copies_of_each_byte <= 2.01 and .work_requests < 3' ;;
    esac
    jq -c --argjson now "$now" --argjson messages "$2" '[$now, .] | transpose | map(.[0] - .[1]) | {
        bytes: (.[4] / $messages), work_requests: (.[0] / $messages), doorbells: (.[1] / $messages),
        copies_of_each_byte: (.[3] / .[4]) }' "$work/cost" >"$work/spent"
    echo "    each $1 message, both ends together: $(<"$work/spent")"
    jq -e "$bounds" "$work/spent" >/dev/null
}

take_orders() {
    local order
    while read -r order <"$RDMA_ORDERS"; do
        eval "$order"
        echo $? >"$RDMA_ANSWERS"
    done
}

mend() {
    if [[ -e $work/upset ]]; then
        rm "$work/upset"
        for link in veth0 veth1; do tc qdisc del dev $link root; done
    fi
    if [[ -e $work/removal ]]; then
        "${limit[@]}" tail -s 0.1 --pid "$(<"$work/removal")" -f /dev/null
        rm "$work/removal"
        rdma link add rxe0 type rxe netdev veth0
    fi
}

run_scenario() {
    local words=("$build/rdma-scenarios" "${1%:*}")
    [[ $1 != *:* ]] || words+=("${1#*:}")
    "${limit[@]}" "${words[@]}" >"$work/linux" 2>&1 || { cat "$work/linux" && return 1; }
    mend
    "${limit[@]}" "${keyed[@]}" "${words[@]}" >"$work/ring" 2>&1
    local status=$?
    mend
    [[ $(<"$work/linux") == "$(<"$work/ring")" ]] || diff "$work/linux" "$work/ring" || return
    return $status
}

# Programs.

segments() { awk '$1 == "Tcp:" && ++line == 2 {print $12}' /proc/net/snmp; }

# serve PORT COMMAND...: sets $server.
serve() {
    "${@:2}" >"$work/server" 2>&1 &
    server=$!
    for ((try = 0; try < 300; try++)); do
        [[ -z $(ss -Hltn "sport = $1") ]] || return 0
        sleep 0.1
    done
    cat "$work/server"
    return 1
}

# watch_server BYTES COMMAND...: while the client runs, looks for a stretch in which the ring brings
# the server that many bytes and the kernel sends next to nothing.
watch_server() {
    "${keyed[@]}" "${@:2}" >"$work/client" 2>&1 &
    local client=$! status=1 received='socket(.ring.bytes_received)' before=0 after sent start
    start=$(segments)
    for ((end = SECONDS + 60; SECONDS < end && status != 0; )); do
        sleep 0.5
        kill -0 $client || break
        after=$(stats "$server" "$received") sent=$(segments)
        if ((sent - start > 10)); then
            start=$(segments) before=$(stats "$server" "$received")
        elif ((after - before >= $1)); then
            echo "    $((after - before)) bytes on the ring, $((sent - start)) TCP segments"
            status=0
        fi
    done
    ((status == 0)) || { "$build/accel" stats && cat "$work/client"; }
    kill $client "$server"
    wait $client "$server"
    return $status
}

test_sockperf() {
    serve 11111 "${keyed[@]}" sockperf server --tcp -i 192.0.2.1 -p 11111 &&
        watch_server $((64 * 300)) sockperf ping-pong --tcp -i 192.0.2.1 -p 11111 -m 64 -t 70 --mps 2000 --data-integrity
}

test_iperf3() {
    serve 5201 "${keyed[@]}" iperf3 --server --bind 192.0.2.1 &&
        watch_server 4000000 iperf3 --client 192.0.2.1 --time 70
}

redis=(redis-server --bind 192.0.2.1 --protected-mode no --save '')

test_redis() {
    serve 6379 "${keyed[@]}" "${redis[@]}" &&
        watch_server 20000 redis-benchmark -h 192.0.2.1 -c 4 -t set -n 10000000 -q
}

# refused REASON LAUNCHER...: a client that is started that way is served, and the server says why
# it is on the kernel.
refused() {
    "${@:2}" redis-cli -h 192.0.2.1 -r 1000000 -i 0.002 incr "$1" >"$work/client" 2>&1 &
    local client=$! status=1
    for ((end = SECONDS + 60; SECONDS < end && status != 0; )); do
        sleep 0.5
        stats "$server" "any(.sockets[]; .reason_code == \"$1\")" >/dev/null && status=0
    done
    expect_stats "$server" 'socket(.borrows) == 0' || status=1
    ((status == 0)) || "$build/accel" stats
    kill $client
    wait $client
    # Every reply is one more than the last. The kill may have cut the last line.
    sed '$d' "$work/client" | awk 'NR > 1 && $1 != last + 1 {exit 1} {last = $1} END {exit NR < 16}' &&
        return $status
}

test_refusals() {
    serve 6379 "${keyed[@]}" "${redis[@]}" || return
    refused rdma_unanswered env && refused rdma_unanswered "${shim[@]}" &&
        refused rdma_key_mismatch "${shim[@]}" "ACCEL_RDMA_KEY_FILE=$work/other"
    local status=$?
    kill "$server"
    wait "$server"
    return $status
}

take_orders &
trap 'kill $orders; rm -rf "$work"' EXIT
orders=$!
failures=0
for name in "$@"; do
    started=$SECONDS
    if if declare -F "test_$name" >/dev/null; then "test_$name"; else run_scenario "$name"; fi; then
        echo "ok      $name ($((SECONDS - started)) s)"
    else
        echo "FAILED  $name ($((SECONDS - started)) s)"
        failures=$((failures + 1))
    fi
done
echo "rdma: $(($# - failures)) passed, $failures failed"
((failures == 0))
