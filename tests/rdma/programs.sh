# Real programs on the rdma ring, and peers that cannot have it. Part of suite.sh.
# shellcheck shell=bash disable=SC2154 # the variables of suite.sh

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
