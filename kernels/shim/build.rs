//! Compiles the CUDA kernels as plain C++, under the shim.

fn main() {
    println!("cargo::rerun-if-changed=src/shim.cpp");
    println!("cargo::rerun-if-changed=../cuda/cu");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .include("../cuda/cu")
        .flags(["-fno-strict-aliasing", "-ffp-contract=off", "-Wno-unknown-pragmas", "-Wno-deprecated-declarations"])
        // Hardened jumps refuse to change stacks.
        .flag("-U_FORTIFY_SOURCE")
        .flag_if_supported("-fcf-protection=none")
        .file("src/shim.cpp")
        .compile("shim");
}
