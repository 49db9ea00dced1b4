#!/usr/bin/env bash
# Runs one scenario of the bad partner by hand, in a new network namespace.
# usage: tests/partners/run.sh NAME epoll|threads
set -euo pipefail
cd "$(dirname "$0")/../.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
program=$target/partners
if [[ ! -x $program || $(find tests/{partners,scenarios} -newer "$program") ]]; then
    mkdir -p "$target"
    cc -O1 -g -pthread -Wall -Wextra -no-pie -o "$program" tests/partners/*.c \
        tests/scenarios/support/{flow,loopback,peer,registry,sets,system,tasks,transcript}.c
fi
PATH=${RING_BUILD:-$target/release}:$PATH exec tests/ring-hosts.sh local "$program" "$@"
