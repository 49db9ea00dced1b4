#!/usr/bin/env bash
# Installs the last commit with `cargo install` and the working tree as a Debian package, and runs
# Redis under each with the checkout hidden. The system's files change only in a mount namespace.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
checkout=$(dirname "$(readlink -f "$0")")/..

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

segments_sent() {
    awk '$1 == "Tcp:" && $2 ~ /^[0-9]/ { print $12 }' /proc/net/snmp
}

# expect_acceleration LAUNCHER...: with a server that it starts, and a client under $accel.
expect_acceleration() {
    local requests=20000 before server
    timeout 120 "$@" redis-server --port 6400 --save '' --dir / >"$work/server.log" 2>&1 &
    server=$!
    for _ in {1..600}; do
        [[ -z $(ss -Hltn 'sport = :6400') ]] || break
        sleep 0.05
    done
    before=$(segments_sent)
    timeout 100 "$accel" run redis-benchmark -p 6400 -t incr -c 2 -n "$requests" -q >/dev/null
    (($(segments_sent) - before < requests / 4)) || fail "the kernel carried the flows of: $*"
    [[ $(redis-cli -p 6400 get counter:__rand_int__) == "$requests" ]] || fail "requests were lost"
    redis-cli -p 6400 shutdown nosave
    wait "$server"
    ! grep -i preload "$work/server.log" || fail "the loader complained"
}

try_main_job() {
    local as_nobody=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    expect_acceleration "$accel" run
    expect_acceleration "$accel" run "${as_nobody[@]}"
    expect_acceleration "${as_nobody[@]}" env HOME="$work/home" "$accel" run
}

in_namespaces() {
    local directory
    ip link set lo up
    mount -t tmpfs changes "$work/changes"
    for directory in usr var etc; do
        mkdir "$work/changes/$directory"{,.work}
        mount -t overlay -o "lowerdir=/$directory,upperdir=$work/changes/$directory" \
            -o "workdir=$work/changes/$directory.work" overlay "/$directory"
    done
    mount -t tmpfs counters /dev/shm
    cd /
    mount -t tmpfs hidden "$checkout"

    accel=$work/cargo/bin/accel
    try_main_job
    [[ $(find /var/cache/sockaccel -name libsockaccel.so -user root ! -perm /022) ]] ||
        fail "root's library is not in /var/cache"
    [[ $(find "$work/home/.cache" -name libsockaccel.so -user 65534 ! -perm /022) ]] ||
        fail "a user's library is not in their home"

    dpkg --force-unsafe-io --path-include '/usr/share/*' --install "$work"/*.deb >/dev/null
    accel=/usr/bin/accel
    try_main_job
    expect_acceleration env LD_PRELOAD=libsockaccel.so
    zgrep -q '^\.TH accel-run' /usr/share/man/man1/accel-run.1.gz || fail "no manual page"
    bash -c '. /usr/share/bash-completion/completions/accel && complete -p accel' >/dev/null
    /usr/lib/sockaccel/vma_stats -h | grep -q vma_stats || fail "no vma_stats"
    grep -q "accel guardian --listen" /usr/lib/systemd/system/sockaccel-guardian.service || fail "no unit"
    gcc -o /dev/shm/gateway /usr/share/doc/sockaccel/examples/gateway.c || fail "no header"
    dpkg --purge sockaccel >/dev/null
    [[ ! -e /usr/lib/libsockaccel.so && ! -e /usr/lib/sockaccel ]] || fail "files were left behind"
}

if [[ ${1-} == --in-namespaces ]]; then
    work=$2
    in_namespaces
    exit
fi
# shellcheck source=tests/common.sh
source "$checkout/tests/common.sh"
{ ((EUID == 0)) && command -v dpkg >/dev/null; } || skip "installing needs root and dpkg"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
install -d -o 65534 "$work/home" "$work/changes"
"$checkout/tools/build-deb.sh" "$work" >/dev/null

# Cargo keeps its clone, so it gets a home of its own, with the usual one's crates and mirrors.
mkdir "$work/cargo-home"
for shared in "${CARGO_HOME:-$HOME/.cargo}"/{registry,config.toml,config}; do
    [[ ! -e $shared ]] || ln -s "$shared" "$work/cargo-home"
done
git init --quiet --initial-branch main "$work/source"
git -C "$checkout" archive HEAD | tar -x -C "$work/source"
git -C "$work/source" add --all
git -C "$work/source" -c user.name=test -c user.email=test@localhost commit --quiet --message source
# Optimising would take minutes, and is not what is tested.
(cd "$work" && env -u CARGO_TARGET_DIR CARGO_HOME="$work/cargo-home" CARGO_PROFILE_RELEASE_OPT_LEVEL=0 \
    CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
    cargo install --quiet --locked --root "$work/cargo" --git "file://$work/source" sockaccel)
rm -rf "$work/source" "$work/cargo-home"

unshare --mount --net "$BASH" "$0" --in-namespaces "$work"
echo "Both installations work."
