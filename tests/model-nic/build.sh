#!/usr/bin/env bash
# Builds the model NIC as libibverbs.so.1 and as-ipoib, in OUTPUT_DIRECTORY.
set -euo pipefail

if (($# != 1)); then
    echo "usage: $0 OUTPUT_DIRECTORY" >&2
    exit 2
fi
here=$(dirname "$0")
flags=(-g -Wall -Wextra ${CI:+-Werror} -D_GNU_SOURCE -pthread)
mkdir -p "$1"

# Renamed into place, so that a running program keeps the library that it mapped.
cc -O2 "${flags[@]}" -fPIC -shared "$here"/src/*.c \
    -Wl,-soname,libibverbs.so.1,-z,defs,-z,nodelete,--version-script,"$here/src/exports.map" \
    -o "$1/libibverbs.so.1.$$"
mv "$1/libibverbs.so.1.$$" "$1/libibverbs.so.1"
cc "${flags[@]}" "$here"/ipoib/*.c "$1/libibverbs.so.1" -o "$1/as-ipoib.$$"
mv "$1/as-ipoib.$$" "$1/as-ipoib"
