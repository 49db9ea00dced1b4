#!/usr/bin/env bash
# Runs scenarios on the XDP ring of emulated NICs, with Linux's drivers for them, in one machine.
# usage: tests/real-drivers.sh [--long | --other-drivers | --linux-6.1 | --all | TEST...]
# A TEST is NIC[+NIC]:MODE:SCENARIO[,SCENARIO...], as tests/README.md explains.
# Under CI=true it installs what it needs. Elsewhere it installs nothing, and may skip.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh

# in_guest TEST...
in_guest() {
    local test nics mode scenarios nic work started failures=0
    local -A wires
    work=$(mktemp -d)
    mkfifo "$work/silence"
    modprobe bonding max_bonds=0
    # The guest's clock runs while it waits for the host's files, so those are read first.
    modprobe -a nf_tables tcp_diag udp_diag xfrm_user
    cat "$RING_BUILD"/{accel,libsockaccel.so} "$CARGO_TARGET_DIR"/c/{tcp_nic,udp,drivers} >/dev/null
    read -ra nics <<<"$VM_NICS"
    for nic in "${!nics[@]}"; do wires[${nics[nic]}]="nic$nic peer$nic"; done
    for test; do
        IFS=: read -r RING_NICS mode scenarios <<<"$test"
        RING_CABLED='' started=$SECONDS
        for nic in ${RING_NICS/+/ }; do RING_CABLED+="${wires[$nic]} "; done
        export RING_NICS RING_CABLED
        [[ $scenarios != spread ]] || scenarios=$spread
        IFS=, read -ra scenarios <<<"$scenarios"
        if tests/ring-hosts.sh xdp tests/drivers/suite.sh "$work" "$mode" "${scenarios[@]}"; then
            echo "ok      $test ($((SECONDS - started)) s)"
        else
            echo "FAILED  $test ($((SECONDS - started)) s)"
            failures=$((failures + 1))
        fi
    done
    if dmesg | grep -E -A 30 'WARNING:|BUG:|Oops'; then
        echo "FAILED  the kernel has warned"
        failures=$((failures + 1))
    fi
    echo "drivers of Linux $(uname -r): $# tests, $failures failed"
    ((failures == 0))
}

packages=(busybox-static debian-archive-keyring ethtool kmod)

if [[ $(uname -m) != x86_64 ]] || ! command -v apt-get >/dev/null; then
    skip "the tests of real drivers need Debian on x86-64"
fi
[[ ${CI:-} != true ]] || tests/install-packages.sh "${packages[@]}"
for file in /bin/busybox /sbin/modprobe /sbin/ethtool /usr/share/keyrings/debian-archive-keyring.gpg; do
    [[ -e $file ]] || skip "the tests of real drivers need $file (install ${packages[*]})"
done
apt-cache show linux-image-amd64 &>/dev/null ||
    skip "the tests of real drivers need Debian's package lists (apt-get update)"

build_product
tests/build.sh {tcp_nic,udp,drivers}.list

# listed FLAG: the scenarios that have it.
listed() { for program in tcp_nic udp drivers; do scenarios_on "$1" $program; done; }
spread=$(listed drivers | paste -sd ,)

# Zero-copy came to virtio_net and igb after the kernel of Debian 13.
: "${VM_KERNEL:=trixie-backports}"
case ${1-} in
'')
    tests=(virtio:linux:spread {virtio,igb}:{zero-copy,copy}:spread
        virtio:zero-copy:drivers/{latency_profile_polls_the_driver,mtu_grows_after_the_attach}
        virtio:shared:drivers/frames_in_parts
        igb:zero-copy:drivers/untagged_ring_takes_no_vlans_frames
        virtio+igb:shared:drivers/{vlan_on_a_bond,link_aggregation}
        virtio+igb:kernel:drivers/other_bond_stays_on_the_kernel)
    ;;
--long)
    # A hypervisor that cannot turn its offloads off, and one that has only that of checksums.
    fixed=tap,ctrl_guest_offloads=off
    checksums=$fixed$(printf ',guest_%s=off' tso4 tso6 ecn ufo uso4 uso6)
    tests=(igb:zero-copy:drivers/{latency_profile_polls_the_driver,slow_flow_never_resets_the_link}
        igb:zero-copy:drivers/{peer_hears_of_the_last_programs_death,largest_mtu_of_zero_copy}
        igb:zero-copy:drivers/long_receive_queue_stays_quiet
        {igb:generic,virtio:shared}:drivers/jumbo_frames
        {virtio:zero-copy,e1000e:generic}:drivers/doctor_knows_the_driver
        igb:shared:drivers/vlan_on_a_nic virtio+igb:{linux,shared}:drivers/active_backup
        virtio:kernel:drivers/bridge_stays_on_the_kernel
        tap:zero-copy:drivers/every_queue_reaches_the_ring
        "$fixed:kernel:drivers/device_that_always_merges_stays_on_the_kernel"
        "$checksums:"{linux,generic}":drivers/full_frames,udp/segments_from_the_peer")
    ;;
--other-drivers) tests=(virtio:linux:spread {vmxnet3:shared,e1000e:generic}:spread) ;;
--linux-6.1)
    VM_KERNEL=bookworm
    tests=(virtio:linux:spread {virtio,igb}:shared:spread virtio+igb:shared:drivers/vlan_on_a_bond)
    ;;
--all)
    : "${VM_TIMEOUT:=86400}"
    for scenario in $(listed xdp); do
        case $scenario in
        # One names the veth, and one is too long for an emulated processor.
        udp/one_group_on_two_interfaces | udp/a_million_*) ;;
        # Zero-copy drops what its queues cannot hold.
        udp/copy_mode | udp/burst_beyond_the_ring_*) tests+=(virtio:{linux,copy}:"$scenario") ;;
        *) tests+=(virtio:{linux,zero-copy,copy}:"$scenario") ;;
        esac
    done
    ;;
*) tests=("$@") ;;
esac

VM_NICS=$(printf '%s\n' "${tests[@]%%:*}" | tr + '\n' | sort -u | paste -sd ' ')
export VM_KERNEL VM_NICS VM_TIMEOUT=${VM_TIMEOUT:-900}
export CARGO_TARGET_DIR=$target FAILOVERS RING_HANG_SECONDS
exec tests/vm.sh "$(declare -p VM_NICS RING_BUILD CARGO_TARGET_DIR FAILOVERS RING_HANG_SECONDS spread)
$(declare -f in_guest)
RING_C_IS_BUILT=1 in_guest ${tests[*]@Q}"
