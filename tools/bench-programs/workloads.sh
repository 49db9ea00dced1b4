# shellcheck shell=bash disable=SC2154 # Part of bench-programs.sh, which sets the options.
# One function for each program: measure_NAME PATH runs it once. The name of a series starts
# with the PATH whose column it fills.

declare -A redis_requests=()

# run_sockperf SERIES PATH [OPTION...]
# shellcheck disable=SC2016 # The fields are awk's.
run_sockperf() {
    local series=$1 path=$2 options=(-i "$address" -p "$port" "${@:3}")
    start_server "$path" sockperf sr "${options[@]}"
    run_client "$path" sockperf pp "${options[@]}" -m 64 --full-rtt --mps 500000 -t "$seconds"
    stop_server
    record "$series-median" '/percentile 50.000/ { print $NF }'
    record "$series-p99" '/percentile 99.000/ { print $NF }'
}

measure_sockperf() {
    run_sockperf "$1-nonblocked" "$1" --tcp --nonblocked
}

measure_sockperf_blocking() {
    run_sockperf "$1-blocking" "$1" --tcp
}

measure_sockperf_udp() {
    run_sockperf "$1-udp" "$1" --nonblocked
}

# run_redis SERIES SERVER_PATH CLIENT_PATH CLIENTS
# shellcheck disable=SC2016 # The fields are awk's.
run_redis() {
    local series=$1 client=("$3" redis-benchmark -h "${service_address-$address}" -p "$port" -t get -c "$4" --csv)
    local rate='/^"GET"/ { split($0, field, "\""); print field[4] }'
    start_server "$2" redis-server --bind "$address" --port "$port" --dir "$work" --save '' \
        --protected-mode no
    # The client takes a count, not a time: find the rate with trials, until one lasts 0.25 s.
    if [[ -z ${redis_requests[$series]-} ]]; then
        local requests
        for requests in 30000 100000 300000 1000000 3000000 10000000; do
            run_client "${client[@]}" -n "$requests"
            read_figure "$rate"
            ((${figure%.*} > 4 * requests)) || break
        done
        redis_requests[$series]=$((${figure%.*} * seconds))
    fi
    run_client "${client[@]}" -n "${redis_requests[$series]}"
    stop_server
    record "$series" "$rate"
    record_server_time "$series" "${redis_requests[$series]}"
}

measure_redis() {
    run_redis "$1-redis" "$1" "$1" 50
}

# run_iperf3 SERIES SERVER_PATH CLIENT_PATH [CLIENT_OPTION...]
# shellcheck disable=SC2016 # The fields are awk's.
run_iperf3() {
    start_server "$2" iperf3 -s -B "$address" -p "$port"
    run_client "$3" iperf3 -c "$address" -p "$port" -t "$seconds" -f m "${@:4}"
    stop_server
    record "$1" '$NF == "receiver" { print $(NF - 2) / 1000 }'
}

measure_iperf3() {
    run_iperf3 "$1-iperf3" "$1" "$1"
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
    open_file_cache ${file_cache-off};
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {
        listen $address:$port;
        root site;
    }
}
EOF
}

# run_nginx SERIES SERVER_PATH CLIENT_PATH [CLIENT_OPTION...]
# shellcheck disable=SC2016 # The fields are awk's.
run_nginx() {
    write_nginx_site
    start_server "$2" nginx -p "$work" -c nginx.conf -e stderr
    run_client "$3" wrk -c 32 -d "$seconds" "${@:4}" "http://$address:$port/index.html"
    stop_server
    record "$1" '/^Requests\/sec/ { print $2 }'
    read_figure '/ requests in / { print $1 }'
    record_server_time "$1" "$figure"
}

measure_nginx() {
    run_nginx "$1-nginx" "$1" "$1"
    file_cache=max=16 run_nginx "$1-nginx-cached" "$1" "$1"
}
