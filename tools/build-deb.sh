#!/usr/bin/env bash
# Builds the Debian package, and prints its path. It needs cargo and dpkg-dev.
# usage: tools/build-deb.sh [DIRECTORY]
set -euo pipefail
umask 022

destination=${1:+$(realpath -m -- "$1")}
target=${CARGO_TARGET_DIR:+$(realpath -m -- "$CARGO_TARGET_DIR")}
cd "$(dirname "$(readlink -f "$0")")/.."
: "${target:=$PWD/target}" "${destination:=$target/debian}"

cargo build --release --locked --target-dir "$target" >&2
accel=$target/release/accel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/sockaccel
share=$root/usr/share

install -Ds -m 755 -t "$root/usr/bin" "$accel"
install -Ds -m 644 -t "$root/usr/lib" "$target/release/libsockaccel.so"
# Not in /usr/bin, so that libvma's own can stay installed.
install -d "$root/usr/lib/sockaccel" "$share/man/man1" "$root/DEBIAN"
ln -s ../../bin/accel "$root/usr/lib/sockaccel/vma_stats"
install -D -m 644 -t "$root/usr/lib/systemd/system" tools/sockaccel-guardian.service
install -D -m 644 -t "$root/usr/include" include/sockaccel.h
install -D -m 644 -t "$share/doc/sockaccel/examples" include/gateway.c

"$accel" manuals "$share/man/man1"
gzip -9n "$share/man/man1"/*
"$accel" completions bash | install -D -m 644 /dev/stdin "$share/bash-completion/completions/accel"
"$accel" completions zsh | install -D -m 644 /dev/stdin "$share/zsh/vendor-completions/_accel"
"$accel" completions fish | install -D -m 644 /dev/stdin "$share/fish/vendor_completions.d/accel.fish"
install -D -m 644 -t "$share/doc/sockaccel" README.md CHANGELOG.md LICENSE-MIT LICENSE-APACHE
install -D -m 644 -t "$share/doc/sockaccel/docs" docs/*
install -m 644 LICENSE-MIT "$share/doc/sockaccel/copyright"

# dpkg-shlibdeps insists on a source package's control file.
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/accel" "$root/usr/lib/libsockaccel.so")
version=$("$accel" --version | cut -d ' ' -f 2)
architecture=$(dpkg --print-architecture)
cat >"$root/DEBIAN/control" <<EOF
Package: sockaccel
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-Local build} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$root/usr" | cut -f 1)
Depends: ${libraries#*=}
Suggests: ibverbs-providers, librdmacm1
Section: net
Priority: optional
Description: kernel-bypass socket accelerator for unmodified programs
 A preloaded library moves busy TCP and UDP flows onto shared memory, XDP
 or a verbs NIC. The accel command starts programs with it and inspects them.
EOF
echo 'activate-noawait ldconfig' >"$root/DEBIAN/triggers"

package=$destination/sockaccel_${version}_$architecture.deb
mkdir -p "$destination"
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
