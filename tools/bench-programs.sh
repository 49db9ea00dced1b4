#!/usr/bin/env bash
# Measures real programs on the kernel and under `accel run`, interleaved, in a network namespace
# that it makes. Progress goes to standard error, and the table to standard output.
set -euo pipefail
export LC_ALL=C
PATH=$PATH:/usr/sbin:/sbin

readonly ALL_PROGRAMS=(
    sockperf sockperf-blocking redis iperf3 nginx pgbench memcached sockperf-udp sockperf-xdp
    sockperf-xdp-queues sockperf-group-xdp sockperf-tcp-xdp xdp-floor redis-xdp nginx-xdp iperf3-xdp
    xdp-bystander redis-containers
)
declare -rA COMMANDS_OF=(
    [sockperf]=sockperf [sockperf-blocking]=sockperf [redis]="redis-server redis-benchmark"
    [iperf3]=iperf3 [nginx]="nginx wrk" [sockperf-udp]=sockperf
    [pgbench]=pgbench [memcached]="memcached memcaslap memcslap"
    [sockperf-xdp]=sockperf [sockperf-xdp-queues]=sockperf [sockperf-tcp-xdp]=sockperf
    [redis-xdp]="redis-server redis-benchmark" [nginx-xdp]="nginx wrk" [iperf3-xdp]=iperf3
    [xdp-bystander]="sockperf iperf3" [xdp-floor]="sockperf cargo" [sockperf-group-xdp]=sockperf
    [redis-containers]="redis-server redis-benchmark nft"
)
declare -rA PACKAGE_OF=(
    [redis-benchmark]=redis-tools [ip]=iproute2 [nft]=nftables [pgrep]=procps [ss]=iproute2 [pgbench]=postgresql
    [memcaslap]=libmemcached-tools [memcslap]=libmemcached-tools
    [nsenter]=util-linux [setpriv]=util-linux [taskset]=util-linux [unshare]=util-linux
)

address=127.0.0.1
port=5200
rounds=3
seconds=5
programs=()
tools=$(dirname "$(readlink -f "$0")")
accel=$tools/../target/release/accel

# shellcheck source=tools/bench-programs/runs.sh
source "$tools/bench-programs/runs.sh"
# shellcheck source=tools/bench-programs/workloads.sh
source "$tools/bench-programs/workloads.sh"
# shellcheck source=tools/bench-programs/databases.sh
source "$tools/bench-programs/databases.sh"
# shellcheck source=tools/bench-programs/veth-workloads.sh
source "$tools/bench-programs/veth-workloads.sh"
# shellcheck source=tools/bench-programs/containers.sh
source "$tools/bench-programs/containers.sh"
# shellcheck source=tools/bench-programs/table.sh
source "$tools/bench-programs/table.sh"

usage() {
    cat <<EOF
Usage: ${0##*/} [OPTIONS] [PROGRAM...]

Runs the named programs, or all, and prints the medians of the rounds.
Programs: ${ALL_PROGRAMS[*]}
The xdp ones run on a veth pair and need root. Of Redis, nginx and iperf3 they accelerate only the
server. xdp-bystander accelerates neither end: its second column is with another process's XDP
program attached to the server's interface. The first column of xdp-floor is a bare XDP ping-pong.
redis-containers needs root too. Its client reaches the server across a bridge, through NAT.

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
    local program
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
        -h | --help) usage && exit ;;
        *)
            [[ $1 =~ ^[a-z0-9-]+$ && ${COMMANDS_OF[$1]-} ]] || die "unknown argument ${1@Q}; try --help"
            [[ ! $1 =~ xdp|containers ]] || ((EUID == 0)) || die "$1 needs root"
            programs+=("$1")
            ;;
        esac
        shift
    done
    ((${#programs[@]} == 0)) || return 0
    for program in "${ALL_PROGRAMS[@]}"; do
        [[ $program =~ xdp|containers ]] && ((EUID != 0)) || programs+=("$program")
    done
}

check_installed() {
    local program command commands="ip nsenter pgrep ss setpriv taskset unshare" missing=()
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
