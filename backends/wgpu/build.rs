//! The crate embeds every file under `src/kernels`, so it is built again when one is added or edited.

fn main() {
    println!("cargo::rerun-if-changed=src/kernels");
}
