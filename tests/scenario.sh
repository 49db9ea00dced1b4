#!/usr/bin/env bash
# Runs one scenario by hand, in a new network namespace.
# usage: tests/scenario.sh [--linux | --gdb | --strace] NAME [processes | threads]
set -euo pipefail
cd "$(dirname "$0")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
preload=LD_PRELOAD=$target/release/libsockaccel.so
case ${1-} in
--linux) launcher=(env) && shift ;;
--gdb) launcher=(gdb -q -ex "set exec-wrapper env '$preload'" --args) && shift ;;
--strace) launcher=(strace -f -E "$preload") && shift ;;
*) launcher=(env "$preload") ;;
esac

mkdir -p "$target"
cc -g -pthread -o "$target/scenarios" tests/scenarios/*.c tests/scenarios/support/*.c

namespaces=(--net)
((EUID == 0)) || namespaces+=(--map-root-user)
PATH=$PATH:/usr/sbin:/sbin exec unshare "${namespaces[@]}" \
    sh -c 'ip link set lo up && exec "$@"' sh "${launcher[@]}" "$target/scenarios" "$@"
