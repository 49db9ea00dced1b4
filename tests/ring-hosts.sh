#!/usr/bin/env bash
# Makes the network namespaces for one kind of ring, and runs a command in the first of them with
# that ring's settings. The command is not preloaded.
# usage: tests/ring-hosts.sh RING COMMAND...
# RING is local, containers, containers_lossy, xdp, xdp_four_queues, model, model_ipoib or verbs.
# RING_CABLED="A B" lends two cabled interfaces to take the place of the veth pair; verbs needs them. With "A B C D" the
# second pair is lent too, and left as it is.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

die() {
    printf '%s: %s\n' "${0##*/}" "$1" >&2
    exit 2
}

on_host() { nsenter --net="$RING_HOST_NAMESPACE" "$@"; }
on_node() { nsenter --net="$RING_NODE_NAMESPACE" "$@"; }
on_peer() { nsenter --net="$RING_PEER_NAMESPACE" "$@"; }

create_namespace() {
    touch "$1"
    unshare --net="$1" sh -c 'ip link set lo up && echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad'
    # Whatever the machine's default is, Reno is allowed, and it never paces.
    nsenter --net="$1" sh -c 'echo reno >/proc/sys/net/ipv4/tcp_congestion_control'
}

# With equal indexes, Linux takes up to a second to notice the carrier.
create_veth() {
    local queues=(numrxqueues "$1" numtxqueues "$1")
    on_host ip link add name "$RING_INTERFACE" index 11 "${queues[@]}" type veth \
        peer name "$RING_PEER_INTERFACE" index 12 "${queues[@]}" netns "$RING_PEER_NAMESPACE"
}

# lend INTERFACE NAMESPACE: also records how to return it as it was.
lend() {
    [[ $(ip -oneline link show dev "$1") =~ (mtu [0-9]+).*link/[a-z]+\ ([^ ]+) ]] || die "$1 has no address"
    local restore="${BASH_REMATCH[1]} address ${BASH_REMATCH[2]}"
    ip link set dev "$1" netns "$2"
    echo "link set dev $1 down $restore"$'\n'"link set dev $1 netns $$" >>"$2.return"
}

# configure on_host|on_peer INTERFACE NUMBER
configure() {
    "$1" ip -batch - <<EOF
address add 10.9.0.$3/24 dev $2
address add fd09::$3/64 dev $2 nodad
link set dev $2 mtu 1500 up
route add 224.0.0.0/4 dev $2
EOF
}

# IPv6 adds the link-local address last, once it has seen the carrier.
await_link() {
    for _ in {1..1000}; do
        [[ -z $("$1" ip -6 address show dev "$2" scope link -tentative) ]] || return 0
        sleep 0.02
    done
    die "$2 has no link"
}

connect_hosts() {
    export RING_{,SECOND_}{,PEER_}INTERFACE
    read -r RING_{,SECOND_}{,PEER_}INTERFACE <<<"${RING_CABLED:-host0 peer0}"
    RING_PEER_NAMESPACE=$RING_DIRECTORY/peer
    create_namespace "$RING_PEER_NAMESPACE"
    if [[ ${RING_CABLED-} ]]; then
        lend "$RING_INTERFACE" "$RING_HOST_NAMESPACE"
        lend "$RING_PEER_INTERFACE" "$RING_PEER_NAMESPACE"
    else
        create_veth "$1"
    fi
    if [[ $RING_SECOND_INTERFACE ]]; then
        lend "$RING_SECOND_INTERFACE" "$RING_HOST_NAMESPACE"
        lend "$RING_SECOND_PEER_INTERFACE" "$RING_PEER_NAMESPACE"
    fi
    configure on_host "$RING_INTERFACE" 1
    configure on_peer "$RING_PEER_INTERFACE" 2
    await_link on_host "$RING_INTERFACE"
    await_link on_peer "$RING_PEER_INTERFACE"
    # sysfs shows the interfaces of the namespace that mounted it.
    on_host mount -t sysfs sysfs /sys
}

# A third namespace has the bridge and the guardian's service.
connect_containers() {
    export RING_NODE_NAMESPACE=$RING_DIRECTORY/node RING_INTERFACE=eth0 RING_PEER_INTERFACE=eth0
    RING_PEER_NAMESPACE=$RING_DIRECTORY/peer
    create_namespace "$RING_NODE_NAMESPACE"
    create_namespace "$RING_PEER_NAMESPACE"
    on_node ip -batch - <<EOF
link add name bridge0 up type bridge mcast_snooping 0
link add name host0 index 11 master bridge0 up type veth peer name eth0 index 12 netns $RING_HOST_NAMESPACE
link add name peer0 index 13 master bridge0 up type veth peer name eth0 index 14 netns $RING_PEER_NAMESPACE
EOF
    nsenter --net="$RING_NODE_NAMESPACE" "${RING_BUILD:?}/accel" guardian --listen "$ACCEL_GUARDIAN_DIR" &
    export RING_GUARDIAN_PID=$!
    # Its /proc has the peer's counters, whichever process dies.
    nsenter --net="$RING_PEER_NAMESPACE" tail --pid=$$ --follow /dev/null &
    export RING_PEER_WITNESS=$!
    configure on_host eth0 1
    configure on_peer eth0 2
    await_link on_host eth0
    await_link on_peer eth0
    for _ in {1..1000}; do
        ! compgen -G "$ACCEL_GUARDIAN_DIR/introductions-*" >/dev/null || return 0
        sleep 0.02
    done
    die "the guardian does not listen"
}

clean_up() {
    local namespace helpers
    mapfile -t helpers < <(jobs -pr)
    ((${#helpers[@]} == 0)) || kill "${helpers[@]}" || true
    wait
    for namespace in "$RING_DIRECTORY"/{host,peer}; do
        [[ ! -f $namespace.return ]] || nsenter --net="$namespace" ip -force -batch "$namespace.return" || true
    done
    umount --lazy "$RING_DIRECTORY"
    rmdir "$RING_DIRECTORY"
}

(($# >= 2)) || die "usage: $0 RING COMMAND..."
if [[ ${RING_HOSTS_PID-} != "$$" ]]; then
    namespaces=(--mount)
    ((EUID == 0)) || namespaces+=(--map-root-user)
    RING_HOSTS_PID=$$ exec unshare "${namespaces[@]}" "$BASH" "$0" "$@"
fi

RING_DIRECTORY=$(mktemp -d)
mount -t tmpfs tmpfs "$RING_DIRECTORY"
trap clean_up EXIT
export RING=$1 RING_DIRECTORY ACCEL_STATS_DIR=$RING_DIRECTORY/stats
export ACCEL_GUARDIAN_DIR=$RING_DIRECTORY/guardian
export RING_HOST_NAMESPACE=$RING_DIRECTORY/host RING_PEER_NAMESPACE=$RING_DIRECTORY/host
create_namespace "$RING_HOST_NAMESPACE"
mkdir -m 1777 "$ACCEL_STATS_DIR"

case $RING in
local) ;;
containers) connect_containers ;;
containers_lossy)
    connect_containers
    on_node nft 'table bridge loss { chain forward {
        type filter hook forward priority 0; meta l4proto tcp numgen random mod 100 < 2 drop; }; }'
    for port in host0 peer0; do on_node tc qdisc add dev $port root tbf rate 100mbit burst 2k latency 50ms; done
    ;;
xdp | xdp_four_queues)
    if [[ $RING == xdp ]]; then connect_hosts 1; else connect_hosts 4; fi
    export ACCEL_XDP=$RING_INTERFACE ACCEL_VERBS=off
    ;;
model | model_ipoib)
    connect_hosts 1
    export ACCEL_VERBS=$RING_INTERFACE
    export MODEL_NIC_INTERFACE=$RING_INTERFACE LD_LIBRARY_PATH=${RING_MODEL_NIC:?names no build of the model NIC}
    if [[ $RING == model_ipoib ]]; then
        export MODEL_NIC_LINK=infiniband MODEL_NIC_SUBNET=$RING_DIRECTORY/subnet
        set -- "$RING" "$RING_MODEL_NIC/as-ipoib" "${@:2}"
    fi
    ;;
verbs) connect_hosts 1 ;;
*) die "no ring is called ${RING@Q}" ;;
esac
on_host "${@:2}"
