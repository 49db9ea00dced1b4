#!/usr/bin/env bash
# Makes the guest of soft-roce-vm.sh behave as two hosts: whatever goes to one end of its veth pair
# leaves from the other. Soft-RoCE works only in the first network namespace, so there is just one.
set -euo pipefail
if [[ ! -e /run/job/stage2 ]]; then
    echo "$0 is only for the guest of soft-roce-vm.sh" >&2
    exit 1
fi

modprobe -a rdma_ucm sch_netem tcp_diag
# libibverbs would load every provider that is listed, from the host's slow file system.
find /etc/libibverbs.d -type f ! -name rxe.driver -delete
for family in -4 -6; do
    ip $family rule add priority 100 lookup local
    ip $family rule del priority 0
done
ip addr add 2001:db8::1/64 dev veth0 nodad
ip addr add 2001:db8::2/64 dev veth1 nodad
for from in 0 1; do
    to=$((1 - from))
    read -r mac <"/sys/class/net/veth$to/address"
    for hosts in '-4 192.0.2.' '-6 2001:db8::'; do
        read -r family prefix <<<"$hosts"
        ip "$family" -batch - <<END
rule add priority 10 iif lo to $prefix$((to + 1)) lookup 10
rule add priority 10 oif veth$from to $prefix$((to + 1)) lookup 10
route add $prefix$((to + 1)) dev veth$from src $prefix$((from + 1)) table 10
neighbour replace $prefix$((to + 1)) lladdr $mac dev veth$from
END
    done
done
