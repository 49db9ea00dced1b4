# shellcheck shell=bash disable=SC2154 # Part of bench-programs.sh, which sets the options.
# One function for each program: measure_NAME PATH runs it once.

declare -A redis_requests=()

# shellcheck disable=SC2016 # The fields are awk's.
run_sockperf() {
    local series=$1 path=$2 options=(-p "$port" "${@:3}")
    start_server "$path" sockperf sr "${options[@]}"
    run_client "$path" sockperf pp "${options[@]}" -m 64 --full-rtt --mps 500000 -t "$seconds"
    stop_server
    record "$series-median-$path" '/percentile 50.000/ { print $NF }'
    record "$series-p99-$path" '/percentile 99.000/ { print $NF }'
}

measure_sockperf() {
    run_sockperf nonblocked "$1" --tcp -i "$ADDRESS" --nonblocked
}

measure_sockperf_blocking() {
    run_sockperf blocking "$1" --tcp -i "$ADDRESS"
}

measure_sockperf_udp() {
    run_sockperf udp "$1" -i "$ADDRESS" --nonblocked
}

# run_sockperf_on_veth QUEUES PATH
run_sockperf_on_veth() {
    connect_far_namespace "$1"
    ACCEL_XDP=$VETH run_sockperf "xdp-$1" "$2" -i "$FAR_ADDRESS" --nonblocked
    remove_far_namespace
}

measure_sockperf_xdp() {
    run_sockperf_on_veth 1 "$1"
}

measure_sockperf_xdp_queues() {
    run_sockperf_on_veth 4 "$1"
}

# shellcheck disable=SC2016 # The fields are awk's.
measure_redis() {
    local path=$1 client=(redis-benchmark -h "$ADDRESS" -p "$port" -t get -c 50 --csv)
    local rate='/^"GET"/ { split($0, field, "\""); print field[4] }'
    start_server "$path" redis-server --bind "$ADDRESS" --port "$port" --dir "$work" --save ''
    # The client takes a count, not a time: find the rate with trials, until one lasts 0.25 s.
    if [[ -z ${redis_requests[$path]-} ]]; then
        local requests
        for requests in 30000 100000 300000 1000000 3000000 10000000; do
            run_client "$path" "${client[@]}" -n "$requests"
            read_figure "$rate"
            ((${figure%.*} > 4 * requests)) || break
        done
        redis_requests[$path]=$((${figure%.*} * seconds))
    fi
    run_client "$path" "${client[@]}" -n "${redis_requests[$path]}"
    stop_server
    record "redis-$path" "$rate"
}

# shellcheck disable=SC2016 # The fields are awk's.
measure_iperf3() {
    start_server "$1" iperf3 -s -B "$ADDRESS" -p "$port"
    run_client "$1" iperf3 -c "$ADDRESS" -p "$port" -t "$seconds" -f m
    stop_server
    record "iperf3-$1" '$NF == "receiver" { print $(NF - 2) / 1000 }'
}

# Started by root, nginx runs its worker as www-data, as on Debian. That user has to reach the file.
write_nginx_site() {
    install -d -m 755 "$work" "$work/site"
    printf '%0600d' 0 >"$work/site/index.html"
    chmod 644 "$work/site/index.html"
    cat >"$work/nginx.conf" <<EOF
daemon off;
user www-data;
worker_processes 1;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {
        listen $ADDRESS:$port;
        root site;
    }
}
EOF
}

# shellcheck disable=SC2016 # The fields are awk's.
measure_nginx() {
    write_nginx_site
    start_server "$1" nginx -p "$work" -c nginx.conf -e stderr
    run_client "$1" wrk -c 32 -d "$seconds" "http://$ADDRESS:$port/index.html"
    stop_server
    record "nginx-$1" '/^Requests\/sec/ { print $2 }'
}
