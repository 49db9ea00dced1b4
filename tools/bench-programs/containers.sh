# shellcheck shell=bash disable=SC2154 # Part of bench-programs.sh, which sets the options.
# The programs whose client and server are containers on a bridge, with the guardian's service.

readonly BRIDGE=bench-bridge BRIDGE_ADDRESS=10.9.0.254 SERVICE_ADDRESS=10.96.0.1

# plug_in PID ADDRESS
plug_in() {
    ip link add name "port$1" master "$BRIDGE" up type veth peer name "$VETH" netns "$1"
    nsenter --net --target "$1" ip -batch - <<EOF
address add $2/24 dev $VETH
link set $VETH up
link set lo up
route add default via $BRIDGE_ADDRESS
EOF
}

measure_redis_containers() {
    local -x ACCEL_GUARDIAN_DIR=$work/guardian
    "$accel" guardian --listen "$ACCEL_GUARDIAN_DIR" &
    guardian_pid=$!
    ip link add name "$BRIDGE" up type bridge
    ip address add "$BRIDGE_ADDRESS/24" dev "$BRIDGE"
    echo 1 >/proc/sys/net/ipv4/ip_forward
    nft "table ip services {
        chain in { type nat hook prerouting priority -100; ip daddr $SERVICE_ADDRESS dnat to $FAR_ADDRESS; }
        chain out { type nat hook postrouting priority 100; masquerade fully-random; }; }"
    hold_namespace far_pid
    hold_namespace near_pid
    plug_in "$far_pid" "$FAR_ADDRESS"
    plug_in "$near_pid" "$NEAR_ADDRESS"

    address=$FAR_ADDRESS service_address=$SERVICE_ADDRESS run_redis "$1-redis-containers" "$1" "$1" 50

    nft flush ruleset
    ip link delete "$BRIDGE"
    stop "$far_pid"
    stop "$near_pid"
    stop "$guardian_pid"
    far_pid='' near_pid='' guardian_pid=''
}
