#!/usr/bin/env bash
# Runs the tests that need the real libibverbs, 802.1Q or huge pages, in one virtual machine.
# usage: tests/soft-roce.sh [--all | TEST...]
# It runs the scenarios that name the rdma ring, or with --all those of the local ring too.
# A TEST is `verbs`, or one of rdma/suite.sh.
# Under CI=true it installs what it needs. Elsewhere it installs nothing, and may skip.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh

packages=(busybox-static ibverbs-providers kmod librdmacm1)

if [[ $(uname -m) != x86_64 ]] || ! command -v apt-get >/dev/null; then
    skip "the Soft-RoCE tests need Debian on x86-64"
fi
[[ ${CI:-} != true ]] || tests/install-packages.sh "${packages[@]}"
for file in /bin/busybox /sbin/modprobe /etc/libibverbs.d/rxe.driver \
    /usr/lib/x86_64-linux-gnu/librdmacm.so.1; do
    [[ -e $file ]] || skip "the Soft-RoCE tests need $file (install ${packages[*]})"
done
apt-cache show linux-image-amd64 &>/dev/null || skip "the Soft-RoCE tests need Debian's package lists (apt-get update)"

build_product
tests/build.sh rdma.list

# scenarios RING: the names that suite.sh takes, for the ring and for its form with threads.
scenarios() {
    scenarios_on "$1" rdma | sed 's|.*/||'
    scenarios_on "$1_threads" rdma | sed 's|.*/||; s/$/:threads/'
}

names="verbs $(sed -nE 's/^test_(\w+)\(\).*/\1/p' tests/rdma/programs.sh)"
case ${1-} in
'') names+=" $(scenarios rdma)" ;;
--all)
    # One needs loopback's addresses, two move gigabytes, and one has to outlive a killed peer.
    left_out='ipv4_between_two_addresses|gigabyte_back_and_forth|offsets_past_32_bits|child_carries_on_'
    # The guest has no disk, Linux's proof of a feed needs loopback, and these filters forbid devices.
    left_out+='|sendfile_from_a_disk|feed_that_never_waits|under_systemds_|mild_filter_|kills_any_one_call'
    # Only the local ring has shared queues, and can do without an end that is stopped or dead.
    left_out+="|idle_flow_returns_|queues_are_neither_|$(scenarios absent_ends | paste -sd '|')"
    names+=" $({ scenarios rdma && scenarios local; } | sort -u | grep -vE "$left_out")"
    : "${VM_TIMEOUT:=7200}"
    ;;
*) names=$* ;;
esac

commands='status=0' rdma_tests=()
for name in $names; do
    if [[ $name != verbs ]]; then
        rdma_tests+=("$name")
        continue
    fi
    # For the whole workspace, which is how run.sh has just built it.
    tests=$(cargo test --workspace --lib --locked --no-run --message-format json |
        jq -r 'select(.target.name == "sockaccel_core").executable // empty')
    tests/build.sh model-nic/libibverbs.so.1 udp.list
    commands+="
        modprobe bonding max_bonds=0 && modprobe -a 8021q tun sch_ingress cls_bpf && echo 8 >/proc/sys/vm/nr_hugepages &&
            CI=true MODEL_NIC_DIRECTORY=${RING_MODEL_NIC@Q} ${tests@Q} --ignored --test-threads 1 \\
                verbs::tests::soft_roce || status=1
        RING_BUILD=${RING_BUILD@Q} RING_C_IS_BUILT=1 tests/scenario.sh udp/new_vlan_ends_the_ring model || status=1"
done

if ((${#rdma_tests[@]} > 0)); then
    program=$target/c/rdma
    commands+="
        tests/rdma/network.sh &&
            tests/rdma/suite.sh ${RING_BUILD@Q} ${program@Q} ${rdma_tests[*]@Q} || status=1"
fi
VM_TIMEOUT=${VM_TIMEOUT:-900} tests/soft-roce-vm.sh "$commands; exit \$status"
