#!/usr/bin/env bash
# Runs one scenario of the bad partner by hand, in a new network namespace.
# usage: tests/partners/run.sh NAME epoll|threads
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/common.sh

compile partners -no-pie tests/partners/*.c tests/scenarios/support/{flow,loopback}.c
become_hosts local "$program" "$@"
