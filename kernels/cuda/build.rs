//! With the `cuda` feature, compiles the kernels to PTX.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// Ampere. Candle's bf16 kernels need it, and the driver compiles our PTX for anything newer.
const OLDEST: u32 = 80;

fn main() -> Result<(), String> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=cu");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
    // Candle's kernels are built for this capability, and do not load on an older card.
    let candle = env::var("CUDA_COMPUTE_CAP").ok().and_then(|cap| cap.parse().ok()).unwrap_or(OLDEST);
    println!("cargo::rustc-env=TARE_OLDEST_CAPABILITY={}", candle.max(OLDEST));

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo sets OUT_DIR")?);
    let nvcc = |arguments: &[&str], input: PathBuf, output: &str| {
        let status = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()))
            .args(["-std=c++17", "-O3", &format!("-arch=sm_{OLDEST}")])
            .args(arguments)
            .arg(input)
            .arg("-o")
            .arg(out.join(output))
            .status()
            .map_err(|error| format!("cannot run nvcc ({error}); docs/cuda.md says how to install it"))?;
        status.success().then_some(()).ok_or(format!("nvcc failed ({status})"))
    };
    nvcc(&["--ptx"], "cu/kernels.cu".into(), "kernels.ptx")?;
    // Assembling finds now what the driver would find at load, such as too much shared memory.
    nvcc(&["--cubin"], out.join("kernels.ptx"), "kernels.cubin")
}
