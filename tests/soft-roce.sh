#!/usr/bin/env bash
# Runs the verbs tests that need the real libibverbs, 802.1Q or huge pages, in a virtual machine.
# Under CI=true it installs what it needs. Elsewhere it installs nothing, and may skip.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(busybox-static ibverbs-providers kmod)

skip() {
    echo "skipped: the Soft-RoCE tests $*" >&2
    [[ ${CI:-} != true ]] || exit 1
    exit 0
}

if [[ $(uname -m) != x86_64 ]] || ! command -v apt-get >/dev/null; then
    skip "need Debian on x86-64"
fi
[[ ${CI:-} != true ]] || tests/install-packages.sh "${packages[@]}"
for program in /bin/busybox /sbin/modprobe; do
    command -v "$program" >/dev/null || skip "need $program (install ${packages[*]})"
done
[[ -e /etc/libibverbs.d/rxe.driver ]] || skip "need ibverbs-providers"
apt-cache show linux-image-amd64 &>/dev/null || skip "need Debian's package lists (apt-get update)"

tests=$(cargo test -p sockaccel-core --locked --lib --no-run --message-format json |
    jq -r '.executable // empty')
model=$(dirname "$tests")/model-nic
tests/model-nic/build.sh "$model"

printf -v run 'CI=true MODEL_NIC_DIRECTORY=%q %q --ignored --test-threads 1 verbs::tests::soft_roce' \
    "$model" "$tests"
tests/soft-roce-vm.sh "modprobe -a 8021q tun sch_ingress cls_bpf &&
    echo 8 >/proc/sys/vm/nr_hugepages && $run"
