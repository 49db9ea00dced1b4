# shellcheck shell=bash disable=SC2154 # Part of bench-programs.sh, which sets the options.
# Prints the medians of the recorded series.

# median SERIES FIELD
median() {
    cut -d ' ' -f "$2" "$work/$1.series" | sort -g |
        awk '{ v[NR] = $1 } END { printf "%f", (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'
}

# row LABEL UNIT SERIES [TARGET_RATIO]
row() {
    awk -v label="$1" -v unit="$2" -v target="${4-}" \
        -v kernel="$(median "kernel-$3" 1)" -v kernel_packets="$(median "kernel-$3" 2)" \
        -v ours="$(median "accelerated-$3" 1)" -v our_packets="$(median "accelerated-$3" 2)" 'BEGIN {
        figure = unit == "req/s" ? "%12.0f" : "%12.2f"
        ratio = unit == "us" ? kernel / ours : ours / kernel
        verdict = target ? sprintf("  %gx, %s", target, ratio >= target ? "met" : "missed") : ""
        printf "%-30s %-5s" figure figure "%12.0f%12.0f%8.2fx%s\n",
            label, unit, kernel, ours, kernel_packets, our_packets, ratio, verdict
    }'
}

# served_row LABEL SERIES TARGET_RATIO [TARGET_CPU_RATIO]: a rate, and what a request costs the server.
served_row() {
    row "$1" req/s "$2" "$3"
    row "  server CPU for each" us "$2-cpu" "${4-}"
}

print_rows() {
    case $1 in
    sockperf)
        row "sockperf --nonblocked, median" us nonblocked-median 8
        row "sockperf --nonblocked, p99" us nonblocked-p99
        ;;
    sockperf-blocking)
        row "sockperf blocking, median" us blocking-median
        row "sockperf blocking, p99" us blocking-p99
        ;;
    sockperf-udp)
        row "sockperf UDP, median" us udp-median 8
        row "sockperf UDP, p99" us udp-p99
        ;;
    sockperf-xdp)
        row "sockperf XDP, median" us xdp-1-median 1.8
        row "sockperf XDP, p99" us xdp-1-p99
        ;;
    sockperf-xdp-queues)
        row "XDP on 4 queues, median" us xdp-4-median 1.8
        row "XDP on 4 queues, p99" us xdp-4-p99
        ;;
    sockperf-group-xdp)
        row "sockperf multicast XDP, median" us group-xdp-median
        row "sockperf multicast XDP, p99" us group-xdp-p99
        ;;
    sockperf-tcp-xdp)
        row "sockperf TCP XDP, median" us tcp-xdp-median 1.7
        row "sockperf TCP XDP, p99" us tcp-xdp-p99
        ;;
    xdp-floor)
        row "bare XDP, and sockperf UDP" us floor-udp-median 0.8
        row "bare XDP, and sockperf TCP" us floor-tcp-median 0.8
        ;;
    redis-xdp)
        served_row "Redis on XDP, -c 1" redis-xdp-1 1
        served_row "Redis on XDP, -c 50" redis-xdp-50 1 1.25
        ;;
    redis-containers) row "Redis between containers, -c 50" req/s redis-containers 6 ;;
    nginx-xdp)
        served_row "nginx on XDP, wrk -c 32" nginx-xdp 1 1.25
        served_row "the same, a connection each" nginx-xdp-short 0.9
        ;;
    iperf3-xdp)
        row "iperf3 on XDP, sending" Gb/s iperf3-xdp-out 0.9
        row "iperf3 on XDP, receiving" Gb/s iperf3-xdp-in
        ;;
    xdp-bystander)
        row "beside XDP: TCP median" us bystander-median
        row "beside XDP: iperf3 sending" Gb/s bystander-out
        row "beside XDP: iperf3 receiving" Gb/s bystander-in
        ;;
    redis) served_row "redis-benchmark -t get -c 50" redis 5 ;;
    iperf3) row "iperf3, one stream" Gb/s iperf3 5 ;;
    nginx)
        served_row "nginx, wrk -c 32" nginx 3
        row "the same, with open_file_cache" req/s nginx-cached
        ;;
    pgbench)
        row "pgbench -S -c 4" req/s pgbench 1.5
        row "the same, against Unix sockets" req/s pgbench-unix 1
        ;;
    memcached)
        row "memcached, memcaslap -c 32" req/s memcaslap 3
        row "memcslap -c 1" req/s memcslap 3
        row "the same, against Unix sockets" req/s memcslap-unix 1
        ;;
    esac
}

print_table() {
    local program setting
    echo "Servers on CPU $server_cpu, clients on CPU $client_cpu."
    echo "Medians over interleaved rounds: $rounds of $seconds s each."
    for setting in "${!ACCEL_@}"; do
        echo "With $setting=${!setting@Q}"
    done
    printf '\n%84s\n' "segments or datagrams"
    printf '%84s\n' "sent by the kernel"
    printf '%48s%12s%12s%12s%9s  %s\n' kernel accelerated kernel accelerated ratio target
    for program in "${programs[@]}"; do
        print_rows "$program"
    done
}
