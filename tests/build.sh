#!/usr/bin/env bash
# Brings targets of the Makefile up to date, in target/c.
# usage: tests/build.sh TARGET...
set -euo pipefail
cd "$(dirname "$0")/.."

# Relative, since make cannot take a space in a path.
out=$(realpath -m --relative-to tests "${CARGO_TARGET_DIR:-target}/c")
cd tests
mkdir -p "$out"
exec flock "$out" make --silent --no-builtin-rules --jobs "$(nproc)" OUT="$out" "${@/#/$out/}"
