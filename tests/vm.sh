#!/bin/bash
# Run a shell command in a throw-away emulated machine.
#
#   VM_NICS=igb tests/vm.sh 'ethtool -i nic0'
#
# Prints the command's output (stdout and stderr merged) and returns its exit
# status; 124 means timeout, 125 that the machine could not be set up.
#
# The guest is a Debian kernel under software emulation, with no link to this
# machine's network. It sees this machine's files through a RAM overlay, so its
# writes are discarded. The command runs as root, in the current directory, with
# the current PATH.
#
# Needs Debian's busybox-static, kmod and iproute2. The first run downloads the
# kernel, and QEMU unless a good one is installed, from the mirror that apt uses.
#
# VM_NICS     up to ten of virtio, igb, vmxnet3, e1000e and tap, with spaces between.
#             The first is nic0, wired to the plain virtio device peer0, and so on.
#             tap is virtio as a hypervisor has it: with four queues, and with
#             offloads on the wire. It needs root and /dev/net/tun. QEMU properties
#             may follow a name after a comma.
# VM_KERNEL   the Debian suite whose kernel to run (default: this machine's)
# VM_CABLE    a path for a Unix socket. Two guests that are given the same one, the
#             second once it exists, are joined by their eth0.
# VM_CACHE    for the downloads (default ${TMPDIR:-/tmp}/sockaccel-vm)
# VM_CPUS     processors (default 1). The clock of just one counts its instructions,
#             so a busy host makes nothing in it late.
# VM_TIMEOUT  seconds before the machine is stopped (default 300)
set -Eeuo pipefail
die() { echo "vm.sh: $*" >&2; exit 125; }
trap 'die "failed at line $LINENO"' ERR
[ $# -eq 1 ] || die "usage: $0 'shell command'"
read -ra nics <<<"${VM_NICS-}"
[ ${#nics[@]} -le 10 ] || die "too many NICs"

for program in /bin/busybox /sbin/modprobe; do
    command -v "$program" >/dev/null || die "$program is missing"
done

cache=$(realpath -m "${VM_CACHE:-${TMPDIR:-/tmp}/sockaccel-vm}")
mkdir -p "$cache"
[ -O "$cache" ] || die "$cache belongs to another user"
job=$(mktemp -d "$cache/job.XXXXXX")
trap 'rm -rf "$job"' EXIT

# use_suites [SUITE...]: sets "${apt[@]}" to options that show apt only those, or else its own.
use_suites() {
    apt=()
    [ $# -gt 0 ] || return 0
    local home=$job/apt-$1 mirror suite
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [ -n "$mirror" ] || die "apt knows no Debian mirror (try apt-get update)"
    mkdir -p "$home"/{lists/partial,cache,none}
    for suite; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$home/sources.list"
    apt=(-o "Dir::Etc::sourcelist=$home/sources.list" -o "Dir::Etc::sourceparts=$home/none"
        -o "Dir::State::lists=$home/lists" -o "Dir::Cache=$home/cache" -o "APT::Default-Release=$1"
        -o Acquire::Languages=none -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false)
    apt-get "${apt[@]}" update --error-on=any >"$home/log" 2>&1 || die "cannot read $*: $(cat "$home/log")"
}

# unpack PACKAGE...: in $job/root. It installs nothing.
unpack() {
    local archive
    (cd "$job" && apt-get "${apt[@]}" download "$@" >log 2>&1) ||
        die "cannot download $* (try apt-get update): $(cat "$job/log")"
    for archive in "$job"/*.deb; do
        dpkg -x "$archive" "$job/root"
        rm "$archive"
    done
}

# A parallel run may be first.
keep_as() { mv -T "$job/root" "$1" 2>/dev/null || { [ -d "$1" ] && rm -r "$job/root"; }; }

kernel=$cache/kernel${VM_KERNEL:+-$VM_KERNEL}
if [ ! -d "$kernel" ]; then
    use_suites ${VM_KERNEL:+"$VM_KERNEL"}
    # Newer kernels have one package for the image and another for the modules.
    mapfile -t packages < <(apt-cache "${apt[@]}" -o Dir::State::status=/dev/null \
        depends --recurse --important linux-image-amd64 | grep -E '^linux-(image|binary|modules|base)-[0-9]')
    [ ${#packages[@]} -gt 0 ] || die "apt knows no kernel (try apt-get update)"
    unpack "${packages[@]}"
    [ -d "$job/root/lib/modules" ] || ln -s usr/lib "$job/root/lib"
    /sbin/depmod -b "$job/root" "$(ls "$job/root/lib/modules")"
    keep_as "$kernel"
fi
version=$(ls "$kernel/lib/modules")
image=$kernel/boot/vmlinuz-$version
[ -f "$image" ] || image=$kernel/lib/modules/$version/vmlinuz

# igb came with QEMU 8, and Debian 12 has that only in its backports.
# Installing QEMU would remove or downgrade a qemu-utils from there.
qemu=(qemu-system-x86_64) qemu_root=$cache/qemu suites=()
if [[ ${nics[*]} == *igb* ]] && grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    qemu_root+=-backports suites=(bookworm-backports bookworm)
fi
if [ ${#suites[@]} -gt 0 ] || ! command -v "${qemu[0]}" >/dev/null; then
    if [ ! -d "$qemu_root" ]; then
        use_suites "${suites[@]}"
        mapfile -t missing < <(apt-get "${apt[@]}" install --simulate --no-install-recommends qemu-system-x86 |
            awk '$1 == "Inst" {print $2}')
        unpack qemu-system-{x86,common,data} "${missing[@]}"
        keep_as "$qemu_root"
    fi
    usr=$qemu_root/usr libraries=lib/x86_64-linux-gnu
    qemu=(env "LD_LIBRARY_PATH=$usr/$libraries:$qemu_root/$libraries"
        "QEMU_MODULE_DIR=$usr/$libraries/qemu" "$usr/bin/qemu-system-x86_64"
        -L "$usr/share/qemu" -L "$usr/share/seabios" -L /usr/share/qemu -L /usr/share/seabios)
fi

# The initramfs holds busybox and the modules needed to mount the host's files.
mkdir -p "$job"/initramfs/{bin,boot,host,job,ram,new} "$job/share"
cp /bin/busybox "$job/initramfs/bin/"
n=100
for m in $(/sbin/modprobe -C /dev/null -d "$kernel" -S "$version" -aD virtio_pci 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
    case $m in
    *.xz) /bin/busybox xzcat "$m" ;;
    *) cat "$m" ;;
    esac >"$job/initramfs/boot/$((n++)).ko"
done
cat >"$job/initramfs/init" <<'INIT'
#!/bin/busybox sh
set -e # a failure panics the guest, which ends qemu
/bin/busybox --install -s /bin
export PATH=/bin
for m in /boot/*.ko; do insmod $m; done
o=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $o,ro,cache=loose host /host
mount -t 9p -o $o job /job
mount -t tmpfs ram /ram
mkdir /ram/upper /ram/work
mount -t overlay -o lowerdir=/host,upperdir=/ram/upper,workdir=/ram/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mount -t tmpfs run /new/run
mkdir -p /new/dev/shm /new/dev/pts /new/run/job /new/lib/modules
mount -t devpts pts /new/dev/pts
mount --bind /job /new/run/job
mount --bind "/host$(cat /job/modules)" /new/lib/modules
ln -s /proc/self/fd /new/dev/fd
exec switch_root /new /bin/bash /run/job/stage2
INIT
chmod +x "$job/initramfs/init"
(cd "$job/initramfs" && find . | busybox cpio -o -H newc >../initrd 2>/dev/null)

devices=() drivers=() tapped=()
if [ -n "${VM_CABLE:-}" ]; then
    server=on mac=02:00:00:00:00:01
    [ ! -S "$VM_CABLE" ] || server=off mac=02:00:00:00:00:02
    devices+=(-netdev "stream,id=cable,server=$server,addr.type=unix,addr.path=$VM_CABLE"
        -device "virtio-net-pci,netdev=cable,romfile=,mac=$mac")
fi

# Frames leave by the guest's clock, and not when the host next runs QEMU's main thread.
# 802.3ad takes only ports that have a speed.
virtio='virtio-net-pci,ioeventfd=off,tx=timer,x-txtimer=20000,speed=1000,duplex=full'
# The driver has zero-copy only if it uses the DMA API.
zero_copy=disable-legacy=on,iommu_platform=on
for i in "${!nics[@]}"; do
    nic=${nics[i]} wire=(-netdev "hubport,id=nic$i,hubid=$i" -netdev "hubport,id=peer$i,hubid=$i")
    drivers+=(virtio_net)
    case $nic in
    virtio*) nic=$virtio,$zero_copy${nic#virtio} ;;
    tap*)
        nic=$virtio,$zero_copy,mq=on,vectors=10${nic#tap} tapped+=("$i")
        wire=(-netdev "tap,id=nic$i,ifname=nic$i,queues=4,script=no,downscript=no"
            -netdev "tap,id=peer$i,ifname=peer$i,script=no,downscript=no")
        ;;
    *) drivers+=("${nic%%,*}") ;;
    esac
    devices+=("${wire[@]}" -device "$nic,netdev=nic$i,mac=02:00:00:00:01:0$i,romfile="
        -device "$virtio,netdev=peer$i,mac=02:00:00:00:02:0$i,romfile=,rx_queue_size=1024")
done
if [ ${#tapped[@]} -gt 0 ]; then
    cat >"$job/taps" <<'TAPS'
set -e
PATH=$PATH:/usr/sbin:/sbin
for i in $1; do
    ip tuntap add "nic$i" mode tap multi_queue
    ip tuntap add "peer$i" mode tap
    ip link add "wire$i" type bridge mcast_snooping 0
    for end in nic peer; do ip link set "$end$i" master "wire$i"; done
    for end in nic peer wire; do
        ip link set "$end$i" addrgenmode none mtu 9000
        ip link set "$end$i" up
    done
done
exec "${@:2}"
TAPS
    qemu=(unshare --net bash "$job/taps" "${tapped[*]}" "${qemu[@]}")
fi

realpath "$kernel/lib/modules" >"$job/share/modules"
echo "${drivers[*]}" >"$job/share/drivers"
printf 'export PATH=%q; cd %q || exit 125\n%s\n' "$PATH:/usr/sbin:/sbin" "$PWD" "$1" >"$job/share/command"
cat >"$job/share/stage2" <<'STAGE2'
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
ulimit -l unlimited
read -ra drivers </run/job/drivers
[ ${#drivers[@]} = 0 ] || modprobe -a "${drivers[@]}"
for path in /sys/class/net/*; do
    read -r mac <"$path/address"
    case $mac in
    00:00:00:00:00:00) echo "link set lo up" ;;
    02:00:00:00:01:0?) echo "link set ${path##*/} name nic${mac: -1}" ;;
    02:00:00:00:02:0?) echo "link set ${path##*/} name peer${mac: -1}" ;;
    esac
done | ip -batch -
set +e
bash /run/job/command </dev/null >>/run/job/output 2>&1
echo $? >/run/job/status
busybox poweroff -f
STAGE2
: >"$job/share/output"

processors=(-smp "${VM_CPUS:-1}")
[ "${processors[1]}" != 1 ] || processors+=(-icount shift=2)

# With ERMS the guest would copy and clear memory one emulated byte at a time.
# With random addresses, QEMU would translate each library anew for every process.
timeout --foreground "${VM_TIMEOUT:-300}" "${qemu[@]}" \
    -accel tcg -cpu max,-erms,-fsrm,-la57 "${processors[@]}" -m 2G \
    -nodefaults -nic none "${devices[@]}" -display none -no-reboot \
    -kernel "$image" -initrd "$job/initrd" -serial "file:$job/console" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$job/share,mount_tag=job,security_model=none" \
    </dev/null 2> >(sed '/is not connected to host network/d' >&2) &
vm=$!
trap 'kill $vm 2>/dev/null || :; rm -rf "$job"' EXIT
tail -n +1 -s 0.1 -f --pid=$vm "$job/share/output" &
follower=$!
rc=0
wait $vm || rc=$?
wait $follower

[ ! -s "$job/share/status" ] || exit "$(cat "$job/share/status")"
tail -n 40 "$job/console" >&2 || :
[ $rc -ne 124 ] || { echo "vm.sh: timed out" >&2; exit 124; }
die "the guest stopped before the command finished"
