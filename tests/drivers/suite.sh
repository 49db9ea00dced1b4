#!/usr/bin/env bash
# Runs one test of real-drivers.sh, in its guest and on the hosts of ring-hosts.sh.
# usage: suite.sh WORK MODE SCENARIO...
# WORK keeps Linux's transcripts from one test to the next.
set -uo pipefail
if [[ ! -e /run/job/stage2 ]]; then
    echo "$0 is only for the guest of real-drivers.sh" >&2
    exit 1
fi

work=$1 mode=$2
shift 2
export RING_MODE=$mode RING_HOSTS_ARE_MADE=1 RING_HANG_SECONDS=${RING_HANG_SECONDS-60}
export ACCEL_LOG=info ACCEL_LOG_FILE=$work/log ACCEL_XDP_MODE=auto
[[ $mode != copy ]] || ACCEL_XDP_MODE=copy
nics=("$RING_INTERFACE" ${RING_SECOND_INTERFACE:+"$RING_SECOND_INTERFACE"})
redirects=/sys/kernel/tracing/per_cpu/cpu0/stats
# The service has one and its steward two. Another watches over zero-copy queues.
idle_threads=3
[[ $mode != zero-copy ]] || idle_threads=4
failures=0
# A scenario of another folder, on hosts of its own, may be one that opens no ring.
is_any_scenario=false
[[ $# != 1 || $1 == drivers/* ]] || is_any_scenario=true

complain() {
    echo "$*"
    failures=$((failures + 1))
    return 1
}

# Starting a program takes the guest long, so loops use the shell's own commands.
await() {
    for _ in {1..1500}; do
        "$@" && return
        read -rt 0.02 <>"$work/silence"
    done
    complain "never true: $*"
}

# Counts the threads of the guardians, which have one for each process that they serve. Not every
# kernel lets the introducer run.
count_threads() {
    local process name task
    threads=0
    for process in /proc/[0-9]*; do
        read -r name 2>/dev/null <"$process/comm" || continue
        [[ $name == accel* ]] || continue
        for task in "$process"/task/*; do
            read -r name 2>/dev/null <"$task/comm" || continue
            [[ $name == introducer ]] || threads=$((threads + 1))
        done
    done
}
has_threads() { count_threads && ((threads <= $1)); }

describe_nics() {
    for nic in "${nics[@]}"; do ethtool -k "$nic" | grep vlan; done
    ip link | grep -o xdp
}

is_in_mode() {
    local log
    read -rd '' log <"$ACCEL_LOG_FILE"
    $is_any_scenario && [[ $log != *'XDP in'* ]] && return
    case $mode in
    zero-copy) [[ $log == *'XDP in zero-copy mode'* ]] ;;
    copy | shared) [[ $log == *'shared mode, native hook'* && $log != *'zero-copy mode'* ]] ;;
    generic) [[ $log == *'shared mode, generic hook'* ]] ;;
    kernel | linux) [[ $log != *'XDP in'* ]] ;;
    *) false ;;
    esac
}

# Leaves the scenario's transcript in $transcript, less its figures and repeats.
run() {
    local line status options=()
    [[ $mode != linux ]] || options=(--linux)
    : >"$ACCEL_LOG_FILE"
    timeout -s KILL $((RING_HANG_SECONDS + 10)) tests/scenario.sh "${options[@]}" "$1" xdp &>"$work/output"
    status=$? transcript=''
    while IFS= read -r line; do
        case $line in
        measured:* | repeated:*) echo "${line%%:*}: $1 on $RING_NICS, $mode:${line#*:}" ;;
        *) transcript+=$line$'\n' ;;
        esac
    done <"$work/output"
    ((status == 0)) || complain "$1 failed:"$'\n'"$transcript$(<"$ACCEL_LOG_FILE")" || return
    is_in_mode || complain "$1 was not in the mode $mode:"$'\n'"$(<"$ACCEL_LOG_FILE")"
}

compare() {
    local kept=$work/${1/\//.} expected
    run "$1" || return
    [[ $mode != linux ]] || printf %s "$transcript" >"$kept"
    [[ -f $kept ]] || return 0
    IFS= read -rd '' expected <"$kept"
    [[ $transcript == "$expected" ]] ||
        complain "$1, Linux < > the ring:"$'\n'"$(diff "$kept" - <<<"${transcript%$'\n'}")"
}

# The first attach may reset the link, and then loses datagrams. The service keeps the program.
start_service() {
    "$RING_BUILD/accel" guardian --listen "$ACCEL_GUARDIAN_DIR" &
    service=$!
    await is_listening
    run drivers/first_attach
}
is_listening() { [[ $(ss -Hxl) == *"$ACCEL_GUARDIAN_DIR"* ]]; }

start_bystander() {
    exec {leave}> >(exec tests/scenario.sh --linux drivers/bystander xdp &>"$work/bystander")
    bystander=$!
    await test -s "$work/bystander"
}

finish_bystander() {
    exec {leave}>&-
    wait "$bystander" || complain "$(<"$work/bystander")"
    sed -n "s/^measured:/& on $RING_NICS, $mode:/p" "$work/bystander"
}

# The kernel's own word that frames went to AF_XDP sockets, or did not.
check_redirects() {
    local count
    read -r _ count <$redirects
    if [[ $mode == zero-copy ]]; then ((count > 0)); else ((count == 0)); fi ||
        complain "the kernel redirected $count frames in the mode $mode"
}

mount -t tracefs tracefs /sys/kernel/tracing
: >/sys/kernel/tracing/trace
echo 1 >/sys/kernel/tracing/events/xdp/xdp_redirect/enable
before=$(describe_nics)
service='' bystander=''
if [[ $mode != linux ]] && [[ $# -gt 1 || ($is_any_scenario == true && $RING_NICS != virtio) ]]; then
    start_service
    (($# == 1)) || start_bystander
fi
for scenario; do
    # The zero-copy queues are free once the guardian has done with the last process.
    [[ ! $service ]] || await has_threads $idle_threads
    compare "$scenario"
done
[[ ! $bystander ]] || finish_bystander
[[ ! $service ]] || kill "$service"
await has_threads 0
$is_any_scenario || check_redirects
after=$(describe_nics)
[[ $after == "$before" ]] || complain "the NICs are left changed:"$'\n'"$(diff <(echo "$before") - <<<"$after")"
((failures == 0))
