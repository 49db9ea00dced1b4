#!/usr/bin/env bash
# Builds sockaccel if need be, then becomes a program with its sockets accelerated.
#
# The functions run in subshells, so that their variables, options and directory do not reach
# the program.

usage() {
    cat <<USAGE
Usage: $0 [OPTIONS] [--] PROGRAM [ARGUMENT]...
       $0 --demo

Runs PROGRAM with its sockets accelerated, after building sockaccel if need be.
To accelerate a flow within one machine, start both of its ends this way.

  --demo              run a socket program with and without acceleration, and compare
  --profile NAME      balanced, latency, throughput or eco
  --config-file FILE  rules that choose which flows to accelerate
  -h, --help          show this text

docs/settings.md lists every option.
USAGE
}

complain() {
    printf 'run_with_accel.sh: %s\n' "$1" >&2
}

# Whether no source under the directory $1 is newer than the file $2.
unchanged_since() {
    [[ -z $(find "$1"/{Cargo.toml,Cargo.lock,core,shim,tools} -newer "$2" -print -quit) ]]
}

# Builds the sources in $1 into the target directory $2. Cargo leaves an output alone when a
# change does not affect it, so the stamp $3 records when the last good build began.
build() (
    mkdir -p -- "${3%/*}" && started=$(mktemp -- "$3.XXXXXX") || exit
    trap 'rm -f -- "$started"' EXIT
    cd -- "$1" &&
        LD_PRELOAD='' cargo build --release --locked --target-dir "$2" </dev/null >&2 &&
        mv -f -- "$started" "$3"
)

# Prints the path of an accel that is up to date.
current_accel() (
    script=$(readlink -f -- "${BASH_SOURCE[0]}") || exit
    root=${script%/*}
    target=${CARGO_TARGET_DIR:-$root/target}
    [[ $target == /* ]] || target=$PWD/$target
    accel=$target/release/accel
    library=$target/release/libsockaccel.so
    stamp=$target/release/.run_with_accel.stamp
    PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

    if [[ ! -x $accel || ! -f $library ]]; then
        state=missing
    elif [[ -f $stamp ]]; then
        unchanged_since "$root" "$stamp" && state=current || state=stale
    elif unchanged_since "$root" "$accel" && unchanged_since "$root" "$library"; then
        state=current
    else
        state=stale
    fi

    if [[ $state != current ]]; then
        if command -v cargo >/dev/null; then
            build "$root" "$target" "$stamp" || { complain 'the build failed'; exit 1; }
        elif [[ $state == stale ]]; then
            # As under sudo, where the user's cargo is out of reach.
            complain 'the sources have changed, but cargo was not found; using the last build'
        else
            complain 'building needs Rust, but cargo was not found'
            exit 1
        fi
    fi
    printf '%s\n' "$accel"
)

if (($# == 0)); then
    usage >&2
    exit 2
fi
case $1 in
-h | --help) usage; exit ;;
--demo) set -- demo "${@:2}" ;;
*) set -- run "$@" ;;
esac
sockaccel_binary=$(current_accel) || exit 1
exec "$sockaccel_binary" "$@"
