# shellcheck shell=bash disable=SC2034
# What the scripts that run C scenarios share. They source it from the top of the checkout.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
: "${RING_BUILD:=$target/release}"
support=(tests/scenarios/support/{peer,registry,sets,system,tasks,transcript}.c)

# compile NAME ARGUMENT...: sets $program, and builds it with $support if any C file is newer.
compile() {
    program=$target/$1
    [[ ! -x $program || $(find tests -name '*.[ch]' -newer "$program") ]] || return 0
    mkdir -p "$target"
    cc -O1 -g -pthread -Wall -Wextra ${CI:+-Werror} -o "$program" "${@:2}" "${support[@]}"
}

# become_hosts RING COMMAND...
become_hosts() {
    if [[ $1 == model* ]]; then
        export RING_MODEL_NIC=$target/model-nic
        tests/model-nic/build.sh "$RING_MODEL_NIC"
    fi
    PATH=$RING_BUILD:$PATH exec tests/ring-hosts.sh "$@"
}
