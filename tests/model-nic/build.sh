#!/usr/bin/env bash
# Builds the model NIC as OUTPUT_DIRECTORY/libibverbs.so.1.
set -euo pipefail

if (($# != 1)); then
    echo "usage: $0 OUTPUT_DIRECTORY" >&2
    exit 2
fi
sources=$(dirname "$0")/src
mkdir -p "$1"

# Renamed into place, so that a running program keeps the library that it mapped.
cc -O2 -g -Wall -Wextra ${CI:+-Werror} -D_GNU_SOURCE -pthread -fPIC -shared "$sources"/*.c \
    -Wl,-soname,libibverbs.so.1,-z,defs,-z,nodelete,--version-script,"$sources/exports.map" \
    -o "$1/libibverbs.so.1.$$"
mv "$1/libibverbs.so.1.$$" "$1/libibverbs.so.1"
