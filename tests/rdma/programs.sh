# Real programs on the rdma ring, and peers that cannot have it. Part of suite.sh.
# shellcheck shell=bash disable=SC2154 # the variables of suite.sh

# Sets $segments to those that TCP has sent, and $packets to all that the server's link has received.
read_counters() {
    local lines line fields
    mapfile -t lines </proc/net/snmp
    for line in "${lines[@]}"; do
        [[ $line != Tcp:\ [0-9]* ]] || read -ra fields <<<"$line"
    done
    segments=${fields[11]}
    read -r packets </sys/class/net/veth0/statistics/rx_packets
}

# serve PORT COMMAND...: sets $server.
serve() {
    "${keyed[@]}" "${@:2}" >"$work/server" 2>&1 &
    server=$!
    local listener
    printf -v listener ':%04X 00000000:0000 0A' "$1"
    for ((try = 0; try < 300; try++)); do
        [[ $(</proc/net/tcp) != *"$listener"* ]] || return 0
        nap 0.2
    done
    cat "$work/server"
    return 1
}

stop() {
    kill "$@"
    wait "$@"
} 2>/dev/null

# watch_server PACKETS BYTES COMMAND...: runs a client until that many packets in a row have reached
# the server with next to no TCP segments. The ring must then have brought it that many bytes.
watch_server() {
    "${keyed[@]}" "${@:3}" >"$work/client" 2>&1 &
    local client=$! status=1 first_segment=-100 first_packet
    for ((end = SECONDS + 60; SECONDS < end && status != 0; )); do
        nap 0.1
        kill -0 $client || break
        read_counters
        if ((segments - first_segment > 10)); then
            first_segment=$segments first_packet=$packets
        elif ((packets - first_packet >= $1)); then
            echo "    $((packets - first_packet)) packets, $((segments - first_segment)) TCP segments"
            status=0
        fi
    done
    stop $client
    expect_stats "$server" "socket(.ring.bytes_received) >= $2" || status=1
    ((status == 0)) || cat "$work/client"
    stop "$server"
    return $status
}

test_sockperf() {
    local address=(--tcp -i 192.0.2.1 -p 11111)
    serve 11111 sockperf server "${address[@]}" &&
        watch_server 1000 $((64 * 400)) sockperf ping-pong "${address[@]}" -m 64 -t 70 --mps 2000 --data-integrity
}

test_iperf3() {
    serve 5201 iperf3 --server --bind 192.0.2.1 &&
        watch_server 5000 4000000 iperf3 --client 192.0.2.1 --time 70
}

redis=(redis-server --bind 192.0.2.1 --protected-mode no --save '')

test_redis() {
    serve 6379 "${redis[@]}" &&
        watch_server 1000 $((40 * 400)) redis-benchmark -h 192.0.2.1 -c 4 -t set -n 10000000 -q
}

# count_up NAME LAUNCHER...: starts a client that keeps incrementing a counter of its own.
count_up() {
    "${@:2}" stdbuf -oL redis-cli -h 192.0.2.1 -r 10000 -i 0.03 incr "$1" >"$work/$1" 2>"$work/$1.errors" &
    clients+=($!)
}

# Each client is served over TCP, and the server says why.
test_refusals() {
    local clients=() status=0 name
    local reasons='[.sockets[].reason_code | select(startswith("rdma"))] | sort
        == ["rdma_key_mismatch", "rdma_unanswered", "rdma_unanswered", "rdma_unanswered"]'
    install -m 644 "$work/key" "$work/public"
    serve 6379 "${redis[@]}" || return
    count_up no_shim env
    count_up no_key "${shim[@]}"
    count_up public_key "${shim[@]}" "ACCEL_RDMA_KEY_FILE=$work/public"
    count_up other_key "${shim[@]}" "ACCEL_RDMA_KEY_FILE=$work/other"
    for ((try = 0; try < 10; try++)); do
        nap 4
        stats "$server" "$reasons" >/dev/null && break
    done
    expect_stats "$server" "($reasons) and socket(.borrows) == 0" || status=1
    stop "${clients[@]}" "$server"
    grep -q 'others have access to the key' "$work/public_key.errors" || status=1
    for name in no_shim no_key public_key other_key; do
        awk '$1 != NR {wrong = 1} END {exit wrong || NR < 32}' "$work/$name" || status=1
    done
    return $status
}

# The first flow's call is accepted, and the others' are answered in rejections.
test_driver_quirks() {
    local keyed=(env "LD_PRELOAD=${scenarios%/*}/model-nic/rdma-quirks.so $build/libsockaccel.so"
        "ACCEL_RDMA_KEY_FILE=$work/key" "RDMA_QUIRKS=${RDMA_QUIRKS:-silent-refusal,one-segment,listener-resets,no-ibacm}")
    run_scenario flows_share_a_queue_pair
}
