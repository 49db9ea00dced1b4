# shellcheck shell=bash disable=SC2154,SC2016 # Part of bench-programs.sh. The fields are awk's.
# PostgreSQL and memcached, which are also compared with themselves on a Unix socket.

# Leaves the command of a server in $postgres, and makes its cluster the first time.
prepare_cluster() {
    local bin as_owner=()
    bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
    ((EUID != 0)) || as_owner=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    postgres=("${as_owner[@]}" "$bin/postgres" -D "$work/cluster" -k "$work/cluster" -h "$address")
    [[ ! -d $work/cluster ]] || return 0
    install -d -m 755 "$work"
    install -d -m 700 ${as_owner:+-o 65534} "$work/cluster"
    "${as_owner[@]}" "$bin/initdb" --no-sync --auth trust --username bench "$work/cluster" \
        >"$work/server.log" 2>&1 || fail_run "initdb failed"
    start_postgres kernel
    run_client kernel pgbench -h "$address" -p "$port" -U bench --initialize postgres
    stop_server
}

start_postgres() {
    start_server "$1" "${postgres[@]}" -p "$port"
    for _ in {1..200}; do
        ! grep -q 'ready to accept' "$work/server.log" || break
        sleep 0.05
    done
}

# run_pgbench PATH HOST
run_pgbench() {
    run_client "$1" pgbench -h "$2" -p "$port" -U bench -n -S -c 4 -T "$seconds" postgres
}

measure_pgbench() {
    local rate='$1 == "tps" { print $3 }'
    prepare_cluster
    start_postgres "$1"
    run_pgbench "$1" "$address"
    record "$1-pgbench" "$rate"
    [[ $1 == accelerated ]] || run_pgbench kernel "$work/cluster"
    record "$1-pgbench-unix" "$rate"
    stop_server
}

# run_memcslap PATH SERVER
run_memcslap() {
    run_client "$1" memcslap --servers "$2" --test get --execute-number $((20000 * seconds))
}

# memcaslap cannot use a Unix socket, and memcslap has one request under way for each thread.
measure_memcached() {
    local server=(memcached --user "$(id -un)" --threads 1)
    local rate='/^Time to get/ { print $4 / $(NF - 1) }'
    start_server "$1" "${server[@]}" --listen "$address" --port "$port"
    run_client "$1" memcaslap -s "$address:$port" -T 1 -c 32 -X 64 -t "${seconds}s"
    record "$1-memcaslap" '/^Run time/ { print $7 }'
    run_memcslap "$1" "$address:$port"
    record "$1-memcslap" "$rate"
    stop_server
    if [[ $1 == kernel ]]; then
        start_server kernel "${server[@]}" --unix-socket "$work/$port"
        run_memcslap kernel "$work/$port"
        stop_server
    fi
    record "$1-memcslap-unix" "$rate"
}
