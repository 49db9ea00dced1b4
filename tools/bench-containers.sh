#!/usr/bin/env bash
# Measures the guardian's service under many containers, in namespaces that it makes. It needs root.
# Half of them run Redis, and the others a client that asks it over each of 100 connections in turn.
# usage: tools/bench-containers.sh [CONTAINERS [ACCEL]]    100, and this checkout's release build
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

readonly CONNECTIONS=100 IDLE_SECONDS=10
readonly CLIENT="
import socket, time
connections = [socket.create_connection(('10.9.0.1', 6379)) for _ in range($CONNECTIONS)]
for _ in range(1000):
    for connection in connections:
        connection.sendall(b'ping\r\n')
        assert connection.recv(99) == b'+PONG\r\n'
    time.sleep(0.3)
"
pairs=$((${1-100} / 2))
accel=$(realpath "${2-$(dirname "$0")/../target/release/accel}")

# Everything ends with the pid namespace.
[[ -v BENCH_IS_INSIDE ]] || BENCH_IS_INSIDE=1 exec unshare --net --pid --kill-child --mount-proc "$BASH" "$0" "$@"
mount -t tmpfs tmpfs /run
export ACCEL_GUARDIAN_DIR=/run/sockaccel ACCEL_STATS_DIR=/run/stats
mkdir -m 1777 "$ACCEL_STATS_DIR"
"$accel" guardian --listen "$ACCEL_GUARDIAN_DIR" &
front=$!

# start NAME BRIDGE ADDRESS COMMAND...
start() {
    ip netns add "$1"
    ip link add name "$1" master "$2" up type veth peer name eth0 netns "$1"
    ip -netns "$1" address add "$3/24" dev eth0
    ip -netns "$1" link set eth0 up
    ip -netns "$1" link set lo up
    nsenter --net="/run/netns/$1" setpriv --bounding-set -all "$accel" run "${@:4}" >/dev/null 2>&1 &
}

guardians() { echo "$front" "$(cat "/proc/$front/task/$front/children")"; }

# sum_of FILE AWK_PROGRAM
sum_of() {
    local pid
    for pid in $(guardians); do cat "/proc/$pid/$1"; done | awk "$2"' END { print sum }'
}

paired() {
    "$accel" stats --json | jq '[.processes[].sockets[] | select(.path == "local")] | length'
}

for ((pair = 0; pair < pairs; pair++)); do
    ip link add name "bridge$pair" up type bridge
    start "server$pair" "bridge$pair" 10.9.0.1 redis-server --protected-mode no --save '' --dir /run
done
sleep 1
clients=()
SECONDS=0
for ((pair = 0; pair < pairs; pair++)); do
    start "client$pair" "bridge$pair" 10.9.0.2 python3 -c "$CLIENT"
    clients+=($!)
done

wanted=$((2 * pairs * CONNECTIONS))
until ends=$(paired) && ((ends >= wanted || SECONDS > 120)); do sleep 1; done
echo "$ends of $wanted ends are on the ring, after $SECONDS s"
# shellcheck disable=SC2016 # The fields are awk's.
echo "the guardian's peak: $(sum_of status '/^VmHWM/ { sum += $2 / 1024 }') MiB"

kill -STOP "${clients[@]}"
sleep 3
# shellcheck disable=SC2016 # The same.
ticks() { sum_of stat '{ sum += $14 + $15 }'; }
busy=$(ticks)
sleep $IDLE_SECONDS
echo "its processor time: $((busy * 10)) ms, and $((($(ticks) - busy) * 10)) ms in $IDLE_SECONDS s afterwards"
