#!/usr/bin/env bash
# Runs the programs that are too large or slow for tests/run.sh: Go, and CPython's own tests.
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install-packages.sh gcc golang-go iproute2 libc6-dev make
cargo test -p sockaccel-tests --locked --test programs -- --ignored
tests/cpython.sh
