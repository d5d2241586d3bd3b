//! Compiles the CUDA kernels as plain C++, under the shim.

#[path = "../cuda/grids.rs"]
mod grids;

fn main() {
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    grids::write_header(&out).expect("the grids are in the repository");
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=../cuda/cu");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .include("../cuda/cu")
        .include(out)
        .flags(["-fno-strict-aliasing", "-ffp-contract=off", "-Wno-unknown-pragmas", "-Wno-deprecated-declarations"])
        // Hardened jumps refuse to change stacks.
        .flag("-U_FORTIFY_SOURCE")
        .flag_if_supported("-fcf-protection=none")
        .file("src/shim.cpp")
        .compile("shim");
}
