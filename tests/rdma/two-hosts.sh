#!/usr/bin/env bash
# Runs Redis and its clients on the rdma ring between two virtual machines, with no setting but the
# key. In one machine the local ring has to be off, or it would take every flow.
# It needs what soft-roce.sh does.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/common.sh

build_product
accel=$RING_BUILD/accel
server=198.51.100.1 clients=100

# plug_in ADDRESS
plug_in() {
    [[ -e /run/job/stage2 ]]
    rdma link delete rxe0
    rdma link delete rxe1
    modprobe -a virtio_net rdma_ucm
    find /etc/libibverbs.d -type f ! -name rxe.driver -delete
    ip address add "$1/24" dev eth0
    ip link set eth0 up
    rdma link add rxe2 type rxe netdev eth0
}

# within TRIES COMMAND...
within() {
    for ((try = 0; try < $1; try++)); do
        "${@:2}" && return
        sleep 0.5
    done
    echo "never true: ${*:2}" >&2
    return 1
}

redis() { redis-cli -h $server "$@" 2>/dev/null; }

are_all_on_the_ring() {
    "$accel" stats --json | jq -e --argjson clients $clients '.processes[0]
        | (.rings | length) == 1 and (.sockets | map(select(.path == "rdma")) | length) == $clients'
} >/dev/null

is_the_kernel_idle() {
    local before segments requests
    before=$(redis get counter:__rand_int__)
    nstat -n
    sleep 2
    segments=$(nstat -z TcpOutSegs | awk 'NR > 1 {print $2}')
    requests=$(($(redis get counter:__rand_int__) - before))
    echo "$requests requests, $segments TCP segments"
    ((requests > 1000 && segments < 10))
}

case ${1-} in
server)
    plug_in $server
    exec "$accel" run redis-server --bind $server --protected-mode no --save '' --loglevel warning
    ;;
client)
    plug_in 198.51.100.2
    within 120 redis ping
    trap '(($? == 0)) || "$accel" stats; redis shutdown' EXIT
    "$accel" run redis-benchmark -h $server -c $clients -t incr -n 100000000 -q &>/dev/null &
    within 120 are_all_on_the_ring
    is_the_kernel_idle
    ;;
*)
    work=$(mktemp -d)
    trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT
    (umask 077 && head -c 32 /dev/urandom | base64 >"$work/key")
    export VM_CABLE=$work/cable
    guest="ACCEL_RDMA_KEY_FILE=$work/key RING_BUILD=$RING_BUILD tests/rdma/two-hosts.sh"
    tests/soft-roce-vm.sh "$guest server" &
    within 600 test -S "$VM_CABLE"
    tests/soft-roce-vm.sh "$guest client"
    wait $!
    ;;
esac
