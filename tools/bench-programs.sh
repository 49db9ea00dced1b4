#!/usr/bin/env bash
# Measures real programs on the kernel and under `accel run`, interleaved, in a network namespace
# that it makes. Progress goes to standard error, and the table to standard output.
set -euo pipefail
export LC_ALL=C
PATH=$PATH:/usr/sbin:/sbin

readonly ADDRESS=127.0.0.1
readonly ALL_PROGRAMS=(sockperf sockperf-blocking redis iperf3 nginx)
declare -rA COMMANDS_OF=(
    [sockperf]=sockperf [sockperf-blocking]=sockperf [redis]="redis-server redis-benchmark"
    [iperf3]=iperf3 [nginx]="nginx wrk"
)
declare -rA PACKAGE_OF=(
    [redis-benchmark]=redis-tools [ip]=iproute2 [ss]=iproute2
    [setpriv]=util-linux [taskset]=util-linux [unshare]=util-linux
)

port=5200
rounds=3
seconds=5
programs=()
accel=$(dirname "$(readlink -f "$0")")/../target/release/accel
server_pid=
client_pid=
declare -A redis_requests=()

usage() {
    cat <<EOF
Usage: ${0##*/} [OPTIONS] [PROGRAM...]

Runs the named programs, or all, and prints the medians of the rounds.
Programs: ${ALL_PROGRAMS[*]}

  --rounds N    runs of each program on the kernel and accelerated (1 to 999; default 3)
  --seconds N   length of a run (1 to 999; default 5)
  --accel PATH  the accel command (default: this checkout's release build)

The server runs on the first allowed CPU and the client on the second: choose them with taskset.
ACCEL_ variables reach the accelerated runs, and are shown above the table.
EOF
}

die() {
    printf '%s: %s\n' "${0##*/}" "$1" >&2
    exit 1
}

parse_arguments() {
    while (($#)); do
        case $1 in
        --rounds | --seconds)
            [[ ${2-} =~ ^[1-9][0-9]{0,2}$ ]] || die "$1 needs a whole number from 1 to 999"
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        --accel)
            accel=${2-}
            [[ $accel ]] || die "--accel needs a path"
            shift
            ;;
        sockperf | sockperf-blocking | redis | iperf3 | nginx) programs+=("$1") ;;
        -h | --help) usage && exit ;;
        *) die "unknown argument ${1@Q}; try --help" ;;
        esac
        shift
    done
    ((${#programs[@]})) || programs=("${ALL_PROGRAMS[@]}")
}

check_installed() {
    local program command commands="ip ss setpriv taskset unshare" missing=()
    for program in "${programs[@]}"; do
        commands+=" ${COMMANDS_OF[$program]}"
    done
    for command in $commands; do
        command -v "$command" >/dev/null || missing+=("${PACKAGE_OF[$command]-$command}")
    done
    ((${#missing[@]} == 0)) ||
        die "install these Debian packages first: $(printf '%s\n' "${missing[@]}" | sort -u | xargs)"
    [[ -f $accel && -x $accel ]] || die "${accel@Q} is not a program: run \`cargo build --release\`"
    accel=$(readlink -f "$accel")
    "$accel" run true || die "accel cannot start a program"
}

# Starts this script again in a new network namespace, unless that has just happened.
enter_namespace() {
    local here unshare=(unshare --net)
    here=$(readlink /proc/self/ns/net)
    [[ ${BENCH_PROGRAMS_LEFT-$here} == "$here" ]] || return 0
    ((EUID == 0)) || unshare+=(--map-current-user --keep-caps)
    "${unshare[@]}" ip link set lo up || die "cannot make a network namespace here; try as root"
    # Only raising lo needs the capabilities that a user namespace gives.
    BENCH_PROGRAMS_LEFT=$here exec "${unshare[@]}" sh -c \
        'ip link set lo up && exec setpriv --inh-caps=-all "$@"' sh "$BASH" "$0" "$@"
}

choose_cpus() {
    local range ranges cpus=()
    IFS=, read -ra ranges < <(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
    for range in "${ranges[@]}"; do
        mapfile -t -O "${#cpus[@]}" cpus < <(seq "${range%-*}" "${range#*-}")
    done
    server_cpu=${cpus[0]}
    client_cpu=${cpus[1]-$server_cpu}
}

# launch PATH CPU LOG COMMAND...: PATH is `kernel` or `accelerated`. `timeout` bounds the command's
# life, and passes a signal on to all its processes.
launch() {
    local path=$1 cpu=$2 log=$3 launcher=()
    shift 3
    [[ $path == kernel ]] || launcher=("$accel" run)
    timeout --kill-after=5 $((4 * seconds + 120)) taskset -c "$cpu" "${launcher[@]}" "$@" \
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
    rm -rf "$work"
}

fail_run() {
    tail -n 20 "$work"/*.log >&2
    die "$1"
}

start_server() {
    local path=$1
    shift
    rm -f "$work/client.log"
    launch "$path" "$server_cpu" server.log "$@"
    server_pid=$!
    for _ in {1..200}; do
        [[ -z $(ss -Hltn "sport = :$port") ]] || return 0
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

segments_sent() {
    awk '$1 == "Tcp:" {
        if (column) print $column
        for (i = 2; i <= NF; i++) if ($i == "OutSegs") column = i
    }' /proc/net/snmp
}

# Leaves the client's output in client.log, and the kernel's TCP segments in $segments.
run_client() {
    local path=$1 before status=0
    shift
    before=$(segments_sent)
    launch "$path" "$client_cpu" client.log "$@"
    client_pid=$!
    wait "$client_pid" || status=$?
    client_pid=
    ((status == 0)) || fail_run "$1 ended with status $status ($path)"
    # Most of these clients exit with 0 whatever happened.
    if grep -Eiq 'error|non-2xx|(dropped|duplicated|out-of-order) messages = [1-9]' "$work/client.log"; then
        fail_run "$1 reported errors ($path)"
    fi
    segments=$(($(segments_sent) - before))
}

# Sets $figure to what an awk program finds in the client's output.
read_figure() {
    figure=$(awk "$1" "$work/client.log")
    [[ $figure =~ ^[0-9.]+$ && $figure =~ [1-9] ]] || fail_run "the client printed no result"
}

# record SERIES AWK_PROGRAM: adds the last run to a series.
record() {
    read_figure "$2"
    echo "$figure $segments" >>"$work/$1.series"
}

# shellcheck disable=SC2016 # The fields are awk's.
run_sockperf() {
    local series=$1 path=$2 options=(--tcp -i "$ADDRESS" -p "$port" "${@:3}")
    start_server "$path" sockperf sr "${options[@]}"
    run_client "$path" sockperf pp "${options[@]}" -m 64 --full-rtt --mps 500000 -t "$seconds"
    stop_server
    record "$series-median-$path" '/percentile 50.000/ { print $NF }'
    record "$series-p99-$path" '/percentile 99.000/ { print $NF }'
}

measure_sockperf() {
    run_sockperf nonblocked "$1" --nonblocked
}

measure_sockperf_blocking() {
    run_sockperf blocking "$1"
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

# median SERIES FIELD
median() {
    cut -d ' ' -f "$2" "$work/$1.series" | sort -g |
        awk '{ v[NR] = $1 } END { printf "%f", (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'
}

# row LABEL UNIT SERIES [TARGET_RATIO]
row() {
    awk -v label="$1" -v unit="$2" -v target="${4-}" \
        -v kernel="$(median "$3-kernel" 1)" -v kernel_segments="$(median "$3-kernel" 2)" \
        -v ours="$(median "$3-accelerated" 1)" -v our_segments="$(median "$3-accelerated" 2)" 'BEGIN {
        figure = unit == "req/s" ? "%12.0f" : "%12.2f"
        ratio = unit == "us" ? kernel / ours : ours / kernel
        verdict = target ? sprintf("  %dx, %s", target, ratio >= target ? "met" : "missed") : ""
        printf "%-30s %-5s" figure figure "%12.0f%12.0f%8.2fx%s\n",
            label, unit, kernel, ours, kernel_segments, our_segments, ratio, verdict
    }'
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
    redis) row "redis-benchmark -t get -c 50" req/s redis 3 ;;
    iperf3) row "iperf3, one stream" Gb/s iperf3 3 ;;
    nginx) row "nginx, wrk -c 32" req/s nginx 2 ;;
    esac
}

print_table() {
    local program setting
    echo "Servers on CPU $server_cpu, clients on CPU $client_cpu."
    echo "Medians over interleaved rounds: $rounds of $seconds s each."
    for setting in "${!ACCEL_@}"; do
        echo "With $setting=${!setting@Q}"
    done
    printf '\n%84s\n' "TCP segments sent"
    printf '%48s%12s%12s%12s%9s  %s\n' kernel accelerated kernel accelerated ratio target
    for program in "${programs[@]}"; do
        print_rows "$program"
    done
}

main() {
    # The kernel runs have to be that, even when this script was started under `accel run`.
    unset LD_PRELOAD
    parse_arguments "$@"
    check_installed
    enter_namespace "$@"
    choose_cpus
    work=$(mktemp -d)
    trap clean_up EXIT

    local round program path paths=(kernel accelerated)
    for ((round = 1; round <= rounds; round++)); do
        for program in "${programs[@]}"; do
            for path in "${paths[@]}"; do
                echo "round $round of $rounds: $program, $path" >&2
                "measure_${program//-/_}" "$path"
            done
        done
        paths=("${paths[1]}" "${paths[0]}")
    done
    print_table
}

main "$@"
