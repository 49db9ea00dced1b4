#!/usr/bin/env bash
# Runs the rdma ring's tests, in the guest of soft-roce-vm.sh and after network.sh.
# usage: suite.sh BUILD SCENARIOS TEST...
# BUILD holds accel and the library, and SCENARIOS is a program. A test is what follows test_ in the name
# of a function of programs.sh, or a scenario's name, which :threads may follow.
set -uo pipefail
if [[ ! -e /run/job/stage2 ]]; then
    echo "$0 is only for the guest of soft-roce-vm.sh" >&2
    exit 1
fi

build=$1 scenarios=$2
shift 2
work=$(mktemp -d)
export ACCEL_STATS_DIR=$work/stats ACCEL_GUARDIAN_DIR=$work/guardian
export ACCEL_LOCAL=0 ACCEL_UNREAD_MS=600000 RDMA_ORDERS=$work/orders RDMA_ANSWERS=$work/answers
(umask 077 && head -c 32 /dev/urandom | base64 >"$work/key" && head -c 32 /dev/urandom | base64 >"$work/other")
mkfifo "$RDMA_ORDERS" "$RDMA_ANSWERS"
shim=(env "LD_PRELOAD=$build/libsockaccel.so")
keyed=("${shim[@]}" "ACCEL_RDMA_KEY_FILE=$work/key")
limit=(timeout -s KILL "${RDMA_TEST_SECONDS:-90}")
# Sums over a process's open and closed rings or sockets.
sums='def ring(f): [.rings[], .closed_rings | f] | add; def socket(f): [.sockets[], .closed | f] | add;'

stats() { "$build/accel" stats --json --pid "$1" | jq -ce "$sums .processes[0] | $2"; }

# Starting a program takes the guest long, so loops use the shell's own commands.
mkfifo "$work/silence"
nap() { read -rt "$1" <>"$work/silence" || true; }

here=$(dirname "$0")
# shellcheck source=tests/rdma/orders.sh
source "$here/orders.sh"
# shellcheck source=tests/rdma/programs.sh
source "$here/programs.sh"

declare -A differences
while IFS= read -r line; do
    case $line in
    [a-z]*) name=$line ;;
    [\<\>]*) differences[$name]+=$line$'\n' ;;
    esac
done <"$here/differences.txt"

run_scenario() {
    local words=("$scenarios" "${1%:*}")
    [[ $1 != *:* ]] || words+=("${1#*:}")
    [[ $1 != heals_* ]] || local -x ACCEL_UNREAD_MS=
    "${limit[@]}" "${words[@]}" >"$work/linux" 2>&1 || { cat "$work/linux" && return 1; }
    mend
    "${limit[@]}" "${keyed[@]}" "${words[@]}" >"$work/ring" 2>&1
    local status=$?
    mend
    if [[ $(<"$work/ring") == *repeated:* ]]; then
        sed -n "s/^repeated: /&rdma\/$1: /p" "$work/ring"
        sed -i '/^repeated: /d' "$work/ring"
    fi
    local found=''
    [[ $(<"$work/linux") == "$(<"$work/ring")" ]] ||
        found=$(diff "$work/linux" "$work/ring" | grep '^[<>]')$'\n'
    [[ $found == "${differences[${1%:*}]-}" ]] && return $status
    printf 'Linux < > the ring:\n%s' "$found"
    return 1
}

take_orders &
trap 'kill $orders; rm -rf "$work"' EXIT
orders=$!
failures=0
for name in "$@"; do
    started=$SECONDS
    if if declare -F "test_$name" >/dev/null; then "test_$name"; else run_scenario "$name"; fi; then
        echo "ok      $name ($((SECONDS - started)) s)"
    else
        echo "FAILED  $name ($((SECONDS - started)) s)"
        failures=$((failures + 1))
    fi
done
echo "rdma: $(($# - failures)) passed, $failures failed"
((failures == 0))
