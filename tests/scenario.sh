#!/usr/bin/env bash
# Runs one scenario on one ring, in new network namespaces, and prints its transcript.
# usage: tests/scenario.sh [--linux | --gdb | --strace] FOLDER/NAME RING
# RING is local, local_threads, containers, containers_lossy, xdp, xdp_four_queues, model,
# model_ipoib, rdma or rdma_threads.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/common.sh

mode=
[[ ! ${1-} =~ ^--(linux|gdb|strace)$ ]] || { mode=$1 && shift; }
if (($# != 2)); then
    sed -n '3,5s/^# //p' tests/scenario.sh >&2
    tests/build.sh all
    cut -d ' ' -f 1,3- "$target"/c/*.list | sort -u
    exit 2
fi
scenario=$1 folder=${1%/*} ring=$2
program=$folder arguments=("${1#*/}")

case $folder:$ring in
tcp:rdma* | rdma:rdma*)
    [[ ! $mode ]] || { echo "$mode does not reach into the virtual machine" >&2 && exit 2; }
    exec tests/soft-roce.sh "${1#*/}$(tr _ : <<<"${ring#rdma}")"
    ;;
tcp:local_threads | bad_partner:local_threads) ring=local arguments+=(threads) ;;
tcp:local) ;;
tcp:containers* | containers:*) program=containers ;;
tcp:* | tcp_nic:* | drivers:*)
    [[ $folder == drivers ]] || program=tcp_nic
    # Otherwise the kernel would carry every long stream.
    export ACCEL_BORROW_BULK=${ACCEL_BORROW_BULK-1} RING_HANG_SECONDS=${RING_HANG_SECONDS-20}
    ;;
sequences:*)
    # With the default, each give-back from a NIC ring doubles the wait for the next borrow.
    export ACCEL_BORROW_AFTER=${ACCEL_BORROW_AFTER-0} ACCEL_BORROW_BULK=1
    export SEQUENCE_SEEDS=${SEQUENCE_SEEDS-1-16}
    ;;
esac

build_product
# `cargo test` builds once for all its scenarios.
if [[ ! ${RING_C_IS_BUILT-} ]]; then
    tests/build.sh "$program.list"
    [[ $ring != model* ]] || tests/build.sh model-nic/libibverbs.so.1
fi
if ! flags=$(grep "^$scenario " "$target/c/$program.list"); then
    echo "no scenario is called ${scenario@Q}: tests/scenario.sh lists them" >&2
    exit 2
fi
if ((EUID != 0)) && [[ $ring != local || "$flags " == *' needs_root '* ]]; then
    echo end
    skip "$scenario needs root on the $ring ring"
fi

[[ "$flags " == *' heals '* || $folder == sequences ]] || export ACCEL_UNREAD_MS=${ACCEL_UNREAD_MS-600000}
[[ "$flags " != *' trusted '* ]] || export ACCEL_TRUST_UNPRIVILEGED=1
launcher=("$RING_BUILD/accel" run)
[[ "$flags " != *' bare_preload '* ]] || launcher=(env "LD_PRELOAD=$RING_BUILD/libsockaccel.so")
# The mock starts its accelerated victim itself.
[[ $folder != bad_partner ]] || launcher=(env)
case $mode in
--linux) launcher=() ;;
--gdb) launcher=(gdb -q -ex "set exec-wrapper ${launcher[*]@Q}" --args) ;;
--strace) launcher=(strace -f "${launcher[@]}") ;;
esac
[[ $mode == --linux ]] || PATH=$RING_BUILD:$PATH
[[ ${RING_HOSTS_ARE_MADE-} ]] || launcher=(tests/ring-hosts.sh "$ring" "${launcher[@]}")
exec "${launcher[@]}" "$target/c/$program" "${arguments[@]}"
