# shellcheck shell=bash disable=SC2034
# What the scripts share. They source it from the top of the checkout.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export RING_MODEL_NIC=$target/c/model-nic

# Rebuilds the library and `accel`, unless RING_BUILD names a directory to take them from.
build_product() {
    [[ ${RING_BUILD-} ]] || cargo build --quiet --release --locked
    export RING_BUILD=${RING_BUILD:-$target/release}
}

# scenarios_on RING PROGRAM: lists those that name the ring, each as FOLDER/NAME.
scenarios_on() { awk -v ring=" $1 " 'index($0 " ", ring) { print $1 }' "$target/c/$2.list"; }

skip() {
    echo "skipped: $*" >&2
    [[ ${CI-} != true ]] || exit 1
    exit 0
}
