#!/usr/bin/env bash
# What systemd.sh's systemd runs: the recipes of deployment.md, and the mistakes that they prevent.
set -Eeuo pipefail
[[ $PWD == / && -e /trial/deployment.md ]] || exit 2
as_nobody=(setpriv --reuid=nobody --regid=nogroup --clear-groups)

fail() {
    echo "failed: $*"
    accel stats
    systemctl status --no-pager --full redis-server nginx 'postgresql@*' 'sockaccel-*' 'container-*' || true
    exit 1
}
trap 'fail "$BASH_COMMAND"' ERR

await() {
    for _ in {1..600}; do
        ! "$@" || return 0
        sleep 0.05
    done
    fail "waiting for: $*"
}

# add_to FILE: appends standard input.
add_to() {
    mkdir -p "$(dirname "$1")"
    cat >>"$1"
    systemctl daemon-reload
}

# recipe FILE: prints the block of the manual that starts by naming it.
recipe() { sed -n "\\|^# $1\$|,/^\`\`\`/p" /trial/deployment.md | grep -v '^```'; }

# In the network namespace of the process $watched, or in this one.
segments_sent() { awk '$1 == "Tcp:" && $2 ~ /^[0-9]/ { print $12 }' "/proc/${watched:-self}/net/snmp"; }

# expect_off_kernel NAME REQUESTS COMMAND...: the kernel would send two segments for each request.
expect_off_kernel() {
    local name=$1 requests=$2 before segments
    shift 2
    before=$(segments_sent)
    "$@" || fail "$name: the client"
    segments=$(($(segments_sent) - before))
    ((segments < requests / 4)) || fail "$name: $segments segments for $requests requests"
    echo "$name: $segments segments for $requests requests"
}

# expect_doctor NAME VERDICT WORDS [SUBJECT]
expect_doctor() {
    local found
    found=$(accel doctor --json "${@:4}") || true
    jq -e --arg name "$1" --arg verdict "$2" --arg words "$3" \
        'any(.sections[].checks[]; .name == $name and .verdict == $verdict and (.finding | contains($words)))' \
        <<<"$found" >/dev/null || fail "the doctor does not say '$*': $found"
}

# count_in_redis HOST LAUNCHER...
count_in_redis() {
    "${@:2}" redis-benchmark -h "$1" -t incr -c 2 -n 10000 -q >/dev/null &&
        [[ $("${@:2}" redis-cli -h "$1" getdel counter:__rand_int__) == 10000 ]]
}

try_redis() {
    local file=/etc/systemd/system/redis-server.service.d/sockaccel.conf words
    # The doctor, in Debian's sandbox as it comes.
    { echo '[Service]' && grep '^ExecStartPre=\|^ExecPaths=' /trial/deployment.md; } | add_to "$file"
    systemctl start redis-server
    for words in RestrictAddressFamilies=AF_NETLINK PrivateUsers=no; do
        grep -qF "$words" /trial/redis-server.log || fail "the doctor does not name $words"
    done
    rm "$file"
    recipe "$file" | add_to "$file"
    systemctl restart redis-server
    expect_off_kernel Redis 10000 count_in_redis 127.0.0.1 "${as_nobody[@]}" accel run
    expect_doctor servers yes redis
    systemctl stop redis-server
}

try_redis_on_xdp() {
    local file=/etc/systemd/system/redis-server.service.d/sockaccel.conf
    ip netns add remote
    ip link add eth1 type veth peer name eth0 netns remote
    ip address add 10.8.0.1/24 dev eth1
    ip link set eth1 up
    ip -n remote -batch - <<<$'address add 10.8.0.2/24 dev eth0\nlink set eth0 up'
    sed -n '/^Environment=ACCEL_XDP/,/^```/p' /trial/deployment.md | grep -v '^```' | add_to "$file"
    printf 'bind 10.8.0.1\nprotected-mode no\n' >>/etc/redis/redis.conf
    systemctl start sockaccel-guardian redis-server
    # The ring opens in the background, meanwhile.
    count_in_redis 10.8.0.1 nsenter --net=/run/netns/remote
    expect_off_kernel "Redis on XDP" 10000 count_in_redis 10.8.0.1 nsenter --net=/run/netns/remote
    systemctl stop redis-server sockaccel-guardian
}

fetch_pages() {
    [[ $("${as_nobody[@]}" accel run curl --silent 'http://127.0.0.1/page.txt?[1-900]' | grep -c '^page$') == 900 ]]
}

# As the package does after an upgrade.
upgrade_nginx() {
    local old
    old=$(</run/nginx.pid)
    /etc/init.d/nginx upgrade >/dev/null
    await test ! -e "/proc/$old"
    systemctl is-active --quiet nginx || fail "nginx has ended"
}

try_nginx() {
    local file=/etc/systemd/system/nginx.service.d/sockaccel.conf
    echo page >/var/www/html/page.txt
    recipe "$file" | sed 's/ env LD_PRELOAD;//' | add_to "$file"
    systemctl start nginx
    expect_doctor servers yes nginx
    upgrade_nginx
    expect_doctor lost no "nginx (pid $(</run/nginx.pid))"
    rm "$file"
    recipe "$file" | add_to "$file"
    systemctl restart nginx
    expect_off_kernel nginx 900 fetch_pages
    systemctl reload nginx
    upgrade_nginx
    expect_off_kernel "nginx, reloaded and upgraded" 900 fetch_pages
    systemctl stop nginx
}

select_rows() {
    PGPASSWORD=trial "${as_nobody[@]}" accel run pgbench -h 127.0.0.1 -U trial -n -f /trial/query.sql -t 3000 postgres |
        grep -q 'processed: 3000/3000'
}

has_counted_workers() {
    accel stats --prometheus | awk '/sockets_ring_sends_total.*"postgres"/ { sends = $NF } END { exit sends < 2500 }'
}

try_postgresql() {
    local unit=postgresql@15-main file=/etc/postgresql/15/main/environment
    local mistake=/etc/systemd/system/postgresql@.service.d/sockaccel.conf
    # tmpfiles would have made it.
    install -d -o postgres -g postgres /run/postgresql
    echo 'SELECT 1' >/trial/query.sql
    add_to "$mistake" <<EOF
[Service]
ExecStart=
ExecStart=/usr/bin/accel run /usr/bin/pg_ctlcluster --skip-systemctl-redirect %i start
EOF
    systemctl start "$unit"
    expect_doctor lost no "$mistake asks for it" postgres
    rm "$mistake"
    recipe "$file" | add_to "$file"
    systemctl restart "$unit"
    setpriv --reuid=postgres --regid=postgres --clear-groups psql -qc "CREATE USER trial PASSWORD 'trial'"
    expect_off_kernel PostgreSQL 3000 select_rows
    has_counted_workers || fail "the ended worker's sends are not counted"
    systemctl stop "$unit"
}

# start_container NAME ADDRESS UID COMMAND...: as an engine would, on the bridge, with a read-only root,
# no capability and only the guardian's directory in /run.
start_container() {
    ip netns add "$1"
    ip link add "$1" master bridge0 up type veth peer name eth0 netns "$1"
    printf 'address add %s/24 dev eth0\nlink set eth0 up\nlink set lo up\n' "$2" | ip -n "$1" -batch -
    add_to "/etc/systemd/system/container-$1.service" <<EOF
[Service]
Type=exec
NetworkNamespacePath=/run/netns/$1
ProtectSystem=strict
TemporaryFileSystem=/run /dev/shm:mode=1777
BindReadOnlyPaths=/run/sockaccel
KillSignal=SIGKILL
ExecStart=unshare --pid --kill-child --mount-proc setpriv --reuid=$3 --regid=$3 --clear-groups \\
    --bounding-set=-all --no-new-privs env LD_PRELOAD=/usr/lib/libsockaccel.so ${*:4}
EOF
    systemctl start "container-$1"
    await first_process "$1" >/dev/null
}

first_process() { pgrep --parent "$(systemctl show --value --property MainPID "container-$1")"; }

in_client() {
    nsenter --target "$(first_process client)" --net --mount --pid "${as_nobody[@]}" --bounding-set=-all \
        env LD_PRELOAD=/usr/lib/libsockaccel.so "$@"
}

guardian_is() {
    in_client accel doctor --json lo | jq -e --arg verdict "$1" \
        'any(.sections[].checks[]; .name == "guardian" and .verdict == $verdict)' >/dev/null
}

expect_containers_to_pair() {
    await guardian_is yes
    watched=$(first_process client) expect_off_kernel "$1" 10000 count_in_redis 10.7.0.1 in_client
}

try_containers() {
    local capabilities
    systemctl start sockaccel-guardian
    ip link add bridge0 up type bridge
    start_container server 10.7.0.1 1000 redis-server --protected-mode no
    start_container client 10.7.0.2 65534 sleep 300
    await in_client redis-cli -h 10.7.0.1 ping &>/dev/null
    expect_containers_to_pair "Two containers"
    systemctl stop sockaccel-guardian
    await guardian_is no
    systemctl start sockaccel-guardian
    expect_containers_to_pair "The same, after a restart of the guardian"
    systemctl stop sockaccel-guardian

    capabilities=$(recipe guardian.yaml | sed -n 's/.*add: \[\(.*\)\].*/,\L\1/p' | sed 's/, */,+/g')
    add_to /etc/systemd/system/container-guardian.service <<EOF
[Service]
ProtectSystem=strict
ReadWritePaths=/run/sockaccel
KillSignal=SIGKILL
ExecStart=unshare --pid --kill-child --mount-proc setpriv --bounding-set=-all$capabilities \\
    accel guardian --listen /run/sockaccel
EOF
    systemctl start container-guardian
    expect_containers_to_pair "The same, under a guardian that is confined as in the DaemonSet"
    systemctl stop container-{server,client,guardian}
}

try_redis
try_redis_on_xdp
try_nginx
try_postgresql
try_containers
touch /trial/passed
