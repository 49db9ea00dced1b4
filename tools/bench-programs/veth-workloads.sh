# shellcheck shell=bash disable=SC2154 # Part of bench-programs.sh, which sets the options.
# The programs whose server is across a veth pair, on the XDP ring.

# across_veth QUEUES COMMAND...
across_veth() {
    connect_far_namespace "$1"
    address=$FAR_ADDRESS ACCEL_XDP=$VETH ACCEL_GUARDIAN_DIR=$work/guardian "${@:2}"
    remove_far_namespace
}

measure_sockperf_xdp() {
    across_veth 1 run_sockperf "$1-xdp-1" "$1" --nonblocked
}

measure_sockperf_xdp_queues() {
    across_veth 4 run_sockperf "$1-xdp-4" "$1" --nonblocked
}

run_sockperf_on_group() {
    ip route add 224.0.0.0/4 dev "$VETH"
    at_server ip route add 224.0.0.0/4 dev "$VETH"
    address=239.1.1.1 run_sockperf "$1-group-xdp" "$1" --nonblocked
}

measure_sockperf_group_xdp() {
    across_veth 1 run_sockperf_on_group "$1"
}

measure_sockperf_tcp_xdp() {
    across_veth 1 run_sockperf "$1-tcp-xdp" "$1" --tcp --nonblocked
}

# shellcheck disable=SC2016 # The fields are awk's.
measure_xdp_floor() {
    if [[ $1 == accelerated ]]; then
        across_veth 1 run_sockperf accelerated-floor-udp "$1" --nonblocked
        across_veth 1 run_sockperf accelerated-floor-tcp "$1" --tcp --nonblocked
        return
    fi
    cargo bench --quiet --offline --manifest-path "$tools/../core/Cargo.toml" --bench xdp_floor \
        >"$work/client.log" 2>&1 || fail_run "the bare ping-pong failed"
    # shellcheck disable=SC2034 # `record` reads it.
    packets=0
    record kernel-floor-udp-median '/^bare/ { print $6 }'
    record kernel-floor-tcp-median '/^bare/ { print $6 }'
}

measure_redis_xdp() {
    across_veth 1 run_redis "$1-redis-xdp-1" "$1" kernel 1
    across_veth 1 run_redis "$1-redis-xdp-50" "$1" kernel 50
}

measure_nginx_xdp() {
    local -x ACCEL_TRUST_UNPRIVILEGED=1
    across_veth 1 run_nginx "$1-nginx-xdp" "$1" kernel
    across_veth 1 run_nginx "$1-nginx-xdp-short" "$1" kernel -H 'Connection: close'
}

measure_iperf3_xdp() {
    across_veth 1 run_iperf3 "$1-iperf3-xdp-out" "$1" kernel --reverse
    across_veth 1 run_iperf3 "$1-iperf3-xdp-in" "$1" kernel
}

expect_xdp_program() {
    [[ $(at_server ip link show dev "$VETH") == *prog/xdp* ]] || fail_run "no XDP program is attached"
}

# A second of traffic makes the server open its ring. After that it sleeps.
start_holder() {
    start_server accelerated sockperf sr -i "$address" -p "$port"
    run_client kernel sockperf pp -i "$address" -p "$port" -t 1
    holder_pid=$server_pid
    server_pid=
    ((++port))
    expect_xdp_program
}

stop_holder() {
    expect_xdp_program
    stop "$holder_pid"
    holder_pid=
}

run_bystanders() {
    [[ $1 == kernel ]] || start_holder
    run_sockperf "$1-bystander" kernel --tcp --nonblocked
    run_iperf3 "$1-bystander-out" kernel kernel --reverse
    run_iperf3 "$1-bystander-in" kernel kernel
    [[ $1 == kernel ]] || stop_holder
}

measure_xdp_bystander() {
    across_veth 1 run_bystanders "$1"
}
