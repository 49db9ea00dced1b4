# shellcheck shell=bash disable=SC2154 # Part of bench-programs.sh, which sets the options.
# Starts and stops servers and clients, and records what they measured.

readonly VETH=bench0 NEAR_ADDRESS=10.9.0.1 FAR_ADDRESS=10.9.0.2

server_pid=
client_pid=
# An idle, accelerated server that keeps an XDP program attached.
holder_pid=
# Holds the servers' namespace, when they have one of their own.
far_pid=
# The same for the clients.
near_pid=
guardian_pid=

# launch PATH CPU LOG COMMAND...: PATH is `kernel` or `accelerated`. `timeout` bounds the command's
# life, and passes a signal on to all its processes.
launch() {
    local path=$1 cpu=$2 log=$3 launcher=() holder=$far_pid
    shift 3
    [[ $log != client.log ]] || holder=$near_pid
    [[ -z $holder ]] || launcher=(nsenter --net --target "$holder")
    [[ $path == kernel ]] || launcher+=("$accel" run)
    timeout --kill-after=5 $((8 * seconds + 120)) taskset -c "$cpu" "${launcher[@]}" "$@" \
        >"$work/$log" 2>&1 </dev/null &
}

stop() {
    [[ $1 ]] || return 0
    kill "$1" 2>/dev/null || true
    wait "$1" 2>/dev/null || true
}

clean_up() {
    stop "$client_pid"
    stop "$server_pid"
    stop "$holder_pid"
    stop "$far_pid"
    stop "$near_pid"
    stop "$guardian_pid"
    rm -rf "$work"
}

fail_run() {
    tail -n 20 "$work"/*.log >&2
    die "$1"
}

at_server() {
    if [[ $far_pid ]]; then nsenter --net --target "$far_pid" "$@"; else "$@"; fi
}

# hold_namespace VARIABLE: sets it to a process that has a new network namespace.
hold_namespace() {
    unshare --net sleep $((8 * seconds + 240)) &
    printf -v "$1" %s $!
    for _ in {1..200}; do
        [[ /proc/$!/ns/net -ef /proc/self/ns/net ]] || break
        sleep 0.01
    done
}

# connect_far_namespace QUEUES: until `remove_far_namespace`, servers run across a veth pair. Both
# of its ends are called VETH.
connect_far_namespace() {
    local queues=(numrxqueues "$1" numtxqueues "$1")
    hold_namespace far_pid
    # With equal indexes, Linux takes up to a second to notice the carrier.
    ip link add name "$VETH" index 11 "${queues[@]}" type veth \
        peer name "$VETH" index 12 "${queues[@]}" netns "$far_pid"
    ip address add "$NEAR_ADDRESS/24" dev "$VETH"
    ip link set "$VETH" up
    at_server ip address add "$FAR_ADDRESS/24" dev "$VETH"
    at_server ip link set "$VETH" up
}

remove_far_namespace() {
    ip link delete "$VETH"
    stop "$far_pid"
    far_pid=
}

start_server() {
    local path=$1
    shift
    rm -f "$work/client.log"
    launch "$path" "$server_cpu" server.log "$@"
    server_pid=$!
    for _ in {1..200}; do
        [[ -z $(at_server ss -Hltun "sport = :$port") && ! -S $work/$port ]] || return 0
        kill -0 "$server_pid" 2>/dev/null || break
        sleep 0.05
    done
    fail_run "$1 did not start ($path)"
}

stop_server() {
    kill -0 "$server_pid" 2>/dev/null || fail_run "the server ended early"
    stop "$server_pid"
    server_pid=
    # Connections in TIME_WAIT keep a server without SO_REUSEADDR from this port.
    ((++port))
}

# TCP segments and UDP datagrams that the kernel has sent, at both ends.
packets_sent() {
    awk '$1 == "Tcp:" || $1 == "Udp:" {
        if ($2 ~ /^[0-9]/) sum += $column
        for (i = 2; i <= NF; i++) if ($i == "OutSegs" || $i == "OutDatagrams") column = i
    } END { printf "%.0f\n", sum }' /proc/net/snmp ${far_pid:+"/proc/$far_pid/net/snmp"} \
        ${near_pid:+"/proc/$near_pid/net/snmp"}
}

# The microseconds that the server's threads have run. `timeout` has made them a process group.
server_time() {
    local pid
    for pid in $(pgrep -g "$server_pid"); do
        cat "/proc/$pid"/task/*/schedstat 2>/dev/null || true
    done | awk '{ sum += $1 } END { printf "%.0f\n", sum / 1000 }'
}

# Leaves the client's output in client.log, the kernel's count in $packets, and the server's
# processor time in $server_us.
run_client() {
    local path=$1 before status=0
    shift
    before=$(packets_sent)
    server_us=$(server_time)
    launch "$path" "$client_cpu" client.log "$@"
    client_pid=$!
    wait "$client_pid" || status=$?
    client_pid=
    server_us=$(($(server_time) - server_us))
    ((status == 0)) || fail_run "$1 ended with status $status ($path)"
    # Most of these clients exit with 0 whatever happened.
    if grep -Eiq 'error|non-2xx|(dropped|duplicated|out-of-order) messages = [1-9]' "$work/client.log"; then
        fail_run "$1 reported errors ($path)"
    fi
    packets=$(($(packets_sent) - before))
}

# Sets $figure to what an awk program finds in the client's output.
read_figure() {
    figure=$(awk "$1" "$work/client.log")
    [[ $figure =~ ^[0-9.]+$ && $figure =~ [1-9] ]] || fail_run "the client printed no result"
}

# record SERIES AWK_PROGRAM: adds the last run to a series.
record() {
    read_figure "$2"
    echo "$figure $packets" >>"$work/$1.series"
}

# record_server_time SERIES REQUESTS: adds the server's share of each to SERIES-cpu.
record_server_time() {
    awk -v time="$server_us" -v requests="$2" -v packets="$packets" \
        'BEGIN { print time / requests, packets }' >>"$work/$1-cpu.series"
}
