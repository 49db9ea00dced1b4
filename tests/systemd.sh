#!/usr/bin/env bash
# Boots systemd as pid 1 of new namespaces, and has it run systemd/trial.sh. Its root is an overlay
# that ends with it, the kernel's settings are read-only there, and it has a cgroup of its own.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
cd "$(dirname "$(readlink -f "$0")")/.."

# Of the root's mounts, only the root itself is seen.
make_root() {
    mount -t tmpfs changes "$work/changes"
    mkdir "$work/changes"/{upper,work,root}
    root=$work/changes/root
    mount -t overlay -o "lowerdir=/,upperdir=$work/changes/upper,workdir=$work/changes/work" overlay "$root"
    mount -t proc proc "$root/proc"
    for path in sys sysrq-trigger irq bus; do
        [[ ! -e $root/proc/$path ]] || mount --bind -o ro "$root/proc/$path" "$root/proc/$path"
    done
    mount -t sysfs -o ro sysfs "$root/sys"
    mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
    for path in dev run tmp; do mount -t tmpfs -o mode=755 "$path" "$root/$path"; done
    chmod 1777 "$root/tmp"
    cp -a /dev/{null,zero,full,random,urandom,tty} "$root/dev"
    ln -s /proc/self/fd "$root/dev/fd"
    ln -s pts/ptmx "$root/dev/ptmx"
    mkdir "$root/trial"
    mount --bind "$work/trial" "$root/trial"
}

# Nothing starts but what the trial asks for. It runs once the overlay is the root.
strip_units() {
    rm -rf /{etc,lib}/systemd/system/*.{wants,requires} /{etc,lib}/systemd/system-generators
    for unit in systemd-{sysctl,udevd,udev-trigger,modules-load,binfmt,journald,remount-fs,timesyncd}.service \
        systemd-tmpfiles-{setup,setup-dev,clean}.service systemd-journald{,-audit,-dev-log}.socket modprobe@.service; do
        ln -sf /dev/null "/etc/systemd/system/$unit"
    done
    mkdir -p /etc/systemd/system/service.d
    cat >/etc/systemd/system/service.d/log.conf <<EOF
[Service]
StandardOutput=append:/trial/%N.log
EOF
    cat >/etc/systemd/system/trial.service <<EOF
[Unit]
SuccessAction=exit-force
FailureAction=exit-force
[Service]
ExecStart=/trial/trial.sh
EOF
}

# As the package has them.
install_product() {
    install -t "$root/usr/bin" "$RING_BUILD/accel"
    install -m 644 -t "$root/usr/lib" "$RING_BUILD/libsockaccel.so"
    install -m 644 -t "$root/usr/lib/systemd/system" tools/sockaccel-guardian.service
}

if [[ ${1-} == --in-namespaces ]]; then
    (($$ == 1)) || exit 2
    work=$2
    make_root
    install_product
    cd "$root"
    pivot_root . mnt
    umount --lazy /mnt
    strip_units
    exec env -i container=sockaccel-test /usr/bin/setpriv \
        --bounding-set=-sys_module,-sys_time,-sys_rawio,-sys_boot,-syslog,-audit_control,-audit_read,-mac_admin \
        /lib/systemd/systemd --unit=trial.service --log-target=null
fi
# shellcheck source=tests/common.sh
source tests/common.sh
cgroups=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET || true)
{ ((EUID == 0)) && [[ -w $cgroups && -d /etc/postgresql/15/main && -x /lib/systemd/systemd ]]; } ||
    skip "the recipes need root, cgroup2, and Debian 12's systemd and PostgreSQL"
build_product

work=$(mktemp -d)
cgroup=$cgroups/sockaccel-test-$$
clean_up() {
    for _ in {1..100}; do
        grep -qs 'populated 1' "$cgroup/cgroup.events" || break
        sleep 0.1
    done
    rm -rf "$work"
    find "$cgroup" -depth -type d -delete
}
trap clean_up EXIT
mkdir "$cgroup" "$work"/{changes,trial}
cp tests/systemd/trial.sh docs/deployment.md "$work/trial"

(
    echo "$BASHPID" >"$cgroup/cgroup.procs"
    exec timeout --signal=KILL 300 unshare --pid --mount --net --cgroup --uts --ipc --kill-child \
        "$BASH" tests/systemd.sh --in-namespaces "$work" </dev/null
) || true
if [[ ! -e $work/trial/passed ]]; then
    tail -n 60 "$work"/trial/*.log >&2
    exit 1
fi
cat "$work/trial/trial.log"
