# shellcheck shell=bash
# Part of bench-verbs.sh and bench-instructions.sh: runs a program on the model NIC, under our
# library or under libvma.

PATH=$PATH:/usr/sbin:/sbin
tools=$(dirname "$(readlink -f "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

declare -A library_of=([sockaccel]=$tools/../target/release/libsockaccel.so)
stacks=(sockaccel)

die() {
    echo "${0##*/}: $1" >&2
    exit 1
}

parse_arguments() {
    local stack
    if [[ ${1-} == --libvma && ${2-} ]]; then
        stacks+=(libvma)
        library_of[libvma]=$2
        shift 2
    fi
    [[ $# -le 1 && ${1-} != -* ]] || die "usage: ${0##*/} [--libvma LIBVMA.SO] [LIBSOCKACCEL.SO]"
    library_of[sockaccel]=${1-${library_of[sockaccel]}}
    [[ -f ${library_of[sockaccel]} ]] || die "there is no library: run \`cargo build --release\`"
    for stack in "${stacks[@]}"; do
        [[ -f ${library_of[$stack]} ]] || die "${library_of[$stack]@Q} is not a file"
        library_of[$stack]=$(readlink -f "${library_of[$stack]}")
    done
}

# compile SOURCE: the program gets its name, in $work.
compile() {
    gcc -O2 -Wall -Werror -o "$work/$(basename "$1" .c)" "$tools/$1"
}

# stand_in SONAME PREFIX: a library in which every function that libvma wants of it fails. The real
# one would look for a device of its own kind.
stand_in() {
    local name version result
    : >"$work/versions"
    while IFS=@ read -r name version; do
        # Those that return a pointer fail with NULL.
        result=-1
        [[ ! $name =~ _(create_event_channel|open_device|alloc_uar|event_str)$ ]] || result=0
        echo "long $name(void) { errno = ENODEV; return $result; }"
        echo "$version $name" >>"$work/versions"
    done < <(nm -D --undefined-only --format=just-symbols "${library_of[libvma]}" | grep "^$2") >"$work/stand-in.c"
    awk '{ names[$1] = names[$1] " " $2 ";" }
        END { for (version in names) print version " {" names[version] " };"; print "STAND_IN {};" }' \
        "$work/versions" >"$work/versions.map"
    gcc -shared -fPIC -include errno.h -o "$work/stand-ins/$1" "$work/stand-in.c" \
        "-Wl,-soname,$1,--version-script,$work/versions.map"
}

build_model() {
    ((EUID == 0)) || die "the model NIC needs root"
    [[ -x ${library_of[sockaccel]%/*}/accel ]] || die "there is no accel beside the library"
    export RING_MODEL_NIC=$work/model
    "$tools/../tests/model-nic/build.sh" "$RING_MODEL_NIC"
    [[ ${library_of[libvma]-} ]] || return 0
    mkdir "$work/stand-ins"
    stand_in librdmacm.so.1 rdma_
    stand_in libmlx5.so.1 mlx5dv_
}

# host_sockaccel WORK LIBRARY COMMAND...: under valgrind the library cannot start the guardian that
# TCP needs.
host_sockaccel() {
    local guardian status=0
    "${2%/*}/accel" guardian --listen "$ACCEL_GUARDIAN_DIR" >&2 &
    guardian=$!
    for _ in {1..500}; do
        ! compgen -G "$ACCEL_GUARDIAN_DIR/guardian-*" >/dev/null || break
        sleep 0.02
    done
    "${@:3}" || status=$?
    kill "$guardian"
    return "$status"
}

# The same for libvma, which finds a device's interface in sysfs, and with no connection manager
# cannot resolve a neighbour. The mounts are in the namespace of ring-hosts.sh.
host_libvma() {
    local port=/sys/class/infiniband/model0/device/net/$RING_INTERFACE peer_mac
    mkdir "$RING_DIRECTORY/class"
    cp -a /sys/class/net "$RING_DIRECTORY/class"
    mount --bind "$RING_DIRECTORY/class" /sys/class
    mkdir -p "$port"
    cat "/sys/class/net/$RING_INTERFACE/ifindex" >"$port/ifindex"
    read -r _ _ peer_mac _ < <(nsenter --net="$RING_PEER_NAMESPACE" ip -brief link show "$RING_PEER_INTERFACE")
    ip neighbour replace 10.9.0.2 lladdr "$peer_mac" dev "$RING_INTERFACE" nud permanent
    local -x VMA_STATS_SHMEM_DIR=$RING_DIRECTORY VMA_VMAD_NOTIFY_DIR=$RING_DIRECTORY
    LD_LIBRARY_PATH+=:$1/stand-ins "${@:3}"
}

host_local() { "${@:3}"; }
export -f host_sockaccel host_libvma host_local

# run_on RING STACK MOST_PACKETS COMMAND...: the command has to preload the stack's library itself.
# Its output goes to $work/output. It fails if the host's kernel has carried more packets.
run_on() {
    local carried host=host_$2
    [[ $1 != local ]] || host=host_local
    # shellcheck disable=SC2016 # The inner shell expands them.
    "$tools/../tests/ring-hosts.sh" "$1" bash -ec '"$@"; cat /proc/net/snmp >"$2/snmp"' bash \
        "$host" "$work" "${library_of[$2]}" "${@:4}" >"$work/output" 2>"$work/errors" ||
        die "$2 has failed: $(tail -n 20 "$work/errors")"
    # InSegs and OutSegs, InDatagrams and OutDatagrams.
    carried=$(awk '$2 ~ /^[0-9]/ { sum += $1 == "Tcp:" ? $11 + $12 : $1 == "Udp:" ? $2 + $5 : 0 }
        END { print sum }' "$work/snmp")
    ((carried <= $3)) || die "$2 has left $carried packets to the kernel: $(tail -n 20 "$work/errors")"
}

# side_by_side TITLE: prints the lines "LABEL<tab>FIGURE" of each $work/STACK.rows in columns.
side_by_side() {
    (cd "$work" && awk -F '\t' -v title="$1" -v stacks="${stacks[*]}" '
        !($1 in row) { order[++rows] = $1 }
        { row[$1] = row[$1] sprintf("%11s", $2) }
        NR == FNR { ours[$1] = $2 }
        NR != FNR && $2 > 0 { row[$1] = row[$1] sprintf("%8.2f", ours[$1] / $2) }
        END {
            count = split(stacks, names, " ")
            printf "%-34s%11s", title, names[1]
            print (count > 1 ? sprintf("%11s%8s", names[2], "ratio") : "")
            for (i = 1; i <= rows; i++) printf "%-34s%s\n", order[i], row[order[i]]
        }' "${stacks[@]/%/.rows}" && rm ./*.rows)
}
