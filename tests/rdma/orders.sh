# What the scenarios here ask suite.sh to do for them, and how that is undone.
# shellcheck shell=bash disable=SC2016,SC2154 # jq's variables, and those of suite.sh

expect_stats() {
    stats "$1" "$2" >/dev/null && return
    echo "not true: $2"
    stats "$1" 'del(.. | select(. == 0))'
    return 1
}

lose() {
    : >"$work/upset"
    for link in veth0 veth1; do tc qdisc replace dev $link root netem limit 10000 loss "$1"; done
}

# For longer than a give-back waits for the peer.
lose_briefly() {
    lose 100%
    { nap 0.6 && lose 0%; } &
}

expect_losses() { tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]'; }

# Gives RoCE's UDP port a queue of its own. A new filter ends every borrow, so this comes first.
separate_rdma() {
    : >"$work/upset"
    for link in veth0 veth1; do
        tc -batch - <<END || return
qdisc replace dev $link root handle 1: prio
filter add dev $link parent 1: protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff flowid 1:3
END
    done
}

cut_rdma() {
    for link in veth0 veth1; do tc qdisc add dev $link parent 1:3 netem loss 100% || return; done
}

bar_port() {
    : >"$work/barred"
    modprobe nf_tables &&
        nft "table inet test { chain leaving { type filter hook output priority 0; tcp sport $1 drop; }; }"
}

# Soft-RoCE finishes going only once the processes that have it open have ended.
remove_device() {
    rdma link delete rxe0 &
    echo $! >"$work/removal"
}

# Prints the front of each guardian that this suite's programs have started.
guardians() {
    local process words
    for process in /proc/[0-9]*; do
        mapfile -d '' words 2>/dev/null <"$process/cmdline" || continue
        [[ ${words[*]} != "accel guardian --on-demand $ACCEL_GUARDIAN_DIR" ]] || echo "${process#/proc/}"
    done
}

# expect_guardians COUNT: an earlier one may take a moment to end.
expect_guardians() {
    local fronts try
    for ((try = 0; try < 50; try++)); do
        mapfile -t fronts < <(guardians)
        ((${#fronts[@]} != $1)) || return 0
        nap 0.1
    done
    echo "${#fronts[@]} guardians, not $1"
    return 1
}

# signal_guardians SIGNAL: the front first, or it would look after its steward.
signal_guardians() {
    local front stewards
    for front in $(guardians); do
        read -ra stewards <"/proc/$front/task/$front/children"
        kill -s "$1" "$front" "${stewards[@]}" || return
    done
}

# cost KIND MESSAGES PID PID: prints and checks what both processes have spent since `cost start`.
cost() {
    local totals='[ring(.work_requests), ring(.doorbells_rung), ring(.copies), ring(.copied_bytes), socket(.ring.bytes_sent)]'
    local now bounds
    now=$({ stats "$3" "$totals" && stats "$4" "$totals"; } | jq -sc 'transpose | map(add)')
    case $1 in
    start) echo "$now" >"$work/cost" && return ;;
    small) bounds='.work_requests == 1 and .doorbells == 1' ;;
    bulk) bounds='.copies_of_each_byte <= 2.01 and .work_requests < 4' ;;
    esac
    jq -c --argjson now "$now" --argjson messages "$2" '[$now, .] | transpose | map(.[0] - .[1]) | {
        bytes: (.[4] / $messages), work_requests: (.[0] / $messages), doorbells: (.[1] / $messages),
        copies_of_each_byte: (.[3] / .[4]) }' "$work/cost" >"$work/spent"
    echo "    each $1 message, both ends together: $(<"$work/spent")"
    jq -e "$bounds" "$work/spent" >/dev/null
}

take_orders() {
    local order
    while read -r order <"$RDMA_ORDERS"; do
        eval "$order"
        echo $? >"$RDMA_ANSWERS"
    done
}

mend() {
    if [[ -e $work/upset ]]; then
        rm "$work/upset"
        for link in veth0 veth1; do tc qdisc del dev $link root; done
    fi
    if [[ -e $work/barred ]]; then
        rm "$work/barred"
        nft flush ruleset
    fi
    if [[ -e $work/removal ]]; then
        "${limit[@]}" tail -s 0.1 --pid "$(<"$work/removal")" -f /dev/null
        rm "$work/removal"
        rdma link add rxe0 type rxe netdev veth0
    fi
}
