#!/usr/bin/env bash
# Compares the UDP scenarios with Linux on two interfaces that are cabled to each other. The ring
# is on the first, and the peer on the second. They lose their addresses and are left down.
# usage: tests/rings-on-hardware.sh xdp|verbs INTERFACE PEER_INTERFACE [udp/NAME...]
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh
PATH=$PATH:/usr/sbin:/sbin

die() {
    printf '%s: %s\n' "${0##*/}" "$1" >&2
    exit 2
}

check_unused() {
    local link
    link=$(ip -json address show dev "$1") || die "${1@Q} is not an interface"
    jq -e '.[0] | .link_type == "ether" and .master == null
        and all(.addr_info[]; .scope == "link")' <<<"$link" >/dev/null ||
        die "$1 has to be an Ethernet interface with no address, and in no bond or bridge"
}

[[ $# -ge 3 && $1 =~ ^(xdp|verbs)$ && $2 != "$3" ]] ||
    die "usage: $0 xdp|verbs INTERFACE PEER_INTERFACE [udp/NAME...]"
((EUID == 0)) || die "moving interfaces takes root"
check_unused "$2"
check_unused "$3"

ring=$1 names=("${@:4}") failed=()
export RING_CABLED="$2 $3"
# Root seldom has cargo, so this takes the release as it is, unless a source is newer.
export RING_BUILD=${RING_BUILD:-$target/release}
[[ -f $RING_BUILD/libsockaccel.so && ! $(find {core,shim}/src -newer "$RING_BUILD/libsockaccel.so") ]] ||
    die "run \`cargo build --release\` first"
tests/build.sh udp.list
# What runs on both xdp and the model is tied to neither.
((${#names[@]})) || mapfile -t names < <(scenarios_on xdp udp |
    if [[ $ring == verbs ]]; then grep -Fxf <(scenarios_on model udp); else cat; fi)

for name in "${names[@]}"; do
    ours=
    if linux=$(timeout 120 tests/scenario.sh --linux "$name" "$ring" 2>&1) &&
        ours=$(timeout 120 tests/scenario.sh "$name" "$ring" 2>&1) && [[ $linux == "$ours" ]]; then
        echo "ok      $name"
    else
        echo "FAILED  $name"
        diff -u --label Linux --label "$ring" <(echo "$linux") <(echo "$ours") || true
        failed+=("$name")
    fi
done
echo "$((${#names[@]} - ${#failed[@]})) of ${#names[@]} passed"
((${#failed[@]} == 0))
