//! Links the library with `start-up.ld`.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=start-up.ld");
    let variable = |name| env::var(name).expect("cargo sets it");
    // The default linkers can insert a section, but mold and gold cannot.
    if !variable("CARGO_ENCODED_RUSTFLAGS").contains("-fuse-ld") {
        let script = format!("{}/start-up.ld", variable("CARGO_MANIFEST_DIR"));
        println!("cargo::rustc-cdylib-link-arg=-T{script}");
    }
}
