#!/usr/bin/env bash
# Runs the tests that need the real libibverbs, 802.1Q or huge pages, in one virtual machine.
# usage: tests/soft-roce.sh [--all | TEST...]
# Of tests/scenarios, it runs those in rdma/spread.txt on the rdma ring, or with --all the rest too.
# A TEST is `verbs`, or one of rdma/suite.sh. It does not rebuild the library.
# Under CI=true it installs what it needs. Elsewhere it installs nothing, and may skip.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh

packages=(busybox-static ibverbs-providers kmod librdmacm1)

skip() {
    echo "skipped: the Soft-RoCE tests $*" >&2
    [[ ${CI:-} != true ]] || exit 1
    exit 0
}

if [[ $(uname -m) != x86_64 ]] || ! command -v apt-get >/dev/null; then
    skip "need Debian on x86-64"
fi
[[ ${CI:-} != true ]] || tests/install-packages.sh "${packages[@]}"
for file in /bin/busybox /sbin/modprobe /etc/libibverbs.d/rxe.driver \
    /usr/lib/x86_64-linux-gnu/librdmacm.so.1; do
    [[ -e $file ]] || skip "need $file (install ${packages[*]})"
done
apt-cache show linux-image-amd64 &>/dev/null || skip "need Debian's package lists (apt-get update)"

# Lists the scenarios in these files, in each of their layouts.
scenarios_in() {
    sed -nE 's/^(LOOPBACK_)?SCENARIO\((\w+)\).*/\2 \2:threads/p; s/^\w+_SCENARIO\((\w+)\).*/\1/p' "$@"
}

own="$(sed -nE 's/^test_(\w+)\(\).*/\1/p' tests/rdma/programs.sh) $(scenarios_in tests/rdma/*.c)"
case ${1-} in
'') names="verbs $own $(grep -v '^#' tests/rdma/spread.txt)" ;;
--all)
    # One needs loopback's addresses, and two move gigabytes.
    left_out='ipv4_between_two_addresses|gigabyte_back_and_forth|offsets_past_32_bits'
    names="verbs $own $(scenarios_in tests/scenarios/*.c | grep -vE "$left_out")"
    : "${SOFT_ROCE_VM_TIMEOUT:=7200}"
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
    tests=$(cargo test --workspace --locked --no-run --message-format json |
        jq -r 'select(.target.name == "sockaccel_core").executable // empty')
    model=$(dirname "$tests")/model-nic
    tests/model-nic/build.sh "$model"
    commands+="
        modprobe -a 8021q tun sch_ingress cls_bpf && echo 8 >/proc/sys/vm/nr_hugepages &&
            CI=true MODEL_NIC_DIRECTORY=${model@Q} ${tests@Q} --ignored --test-threads 1 \\
                verbs::tests::soft_roce || status=1"
done

if ((${#rdma_tests[@]} > 0)); then
    # The ring's librdmacm has to find the ibv_modify_qp of streams.c.
    compile rdma-scenarios -Wl,--export-dynamic-symbol=ibv_modify_qp tests/{rdma,scenarios}/*.c \
        tests/scenarios/support/{flow,main}.c
    commands+="
        tests/rdma/network.sh &&
            tests/rdma/suite.sh ${RING_BUILD@Q} ${program@Q} ${rdma_tests[*]@Q} || status=1"
fi
SOFT_ROCE_VM_TIMEOUT=${SOFT_ROCE_VM_TIMEOUT:-900} tests/soft-roce-vm.sh "$commands; exit \$status"
