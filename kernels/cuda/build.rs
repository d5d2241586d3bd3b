//! With the `cuda` feature, compiles the kernels.

mod grids;

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// Ampere: the first with bf16 on the tensor cores.
const OLDEST: u32 = 80;
/// Hopper. The driver compiles this one's PTX for any card from it on that the build has no machine code for.
const PORTABLE: u32 = 90;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=cu");
    for name in ["NVCC", "CUDA_COMPUTE_CAP", "TARE_CUDA_CAPS"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let number =
        |text: &str| text.parse::<u32>().map_err(|_| format!("`{text}` is not a compute capability, such as 86"));
    // Candle's kernels are PTX for this capability, and do not load on an older card.
    let candles = env::var("CUDA_COMPUTE_CAP").ok().and_then(|cap| cap.parse().ok()).unwrap_or(OLDEST).max(OLDEST);
    let capabilities = env::var("TARE_CUDA_CAPS").unwrap_or(candles.to_string());
    let capabilities = capabilities.split_whitespace().map(number).collect::<Result<Vec<_>, _>>()?;
    // Machine code loads on a card of its own major version, from its minor version on.
    let before_portable = capabilities.iter().copied().fold(PORTABLE, u32::min);
    println!("cargo::rustc-env=TARE_OLDEST_CAPABILITY={}", before_portable.max(candles));

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo sets OUT_DIR")?);
    grids::write_header(&out)?;
    let machine_code = capabilities.iter().map(|cap| format!("-gencode=arch=compute_{cap},code=sm_{cap}"));
    // Its report of each kernel's registers and spills lands in the build's `stderr` file, where `.ci/cuda` reads it.
    let status = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()))
        .args(["-std=c++17", "-O3", "--fatbin", "--threads=0", "-Xptxas=-v", "cu/kernels.cu"])
        .args(machine_code)
        .arg(format!("-gencode=arch=compute_{PORTABLE},code=compute_{PORTABLE}"))
        .arg("-I")
        .arg(&out)
        .arg("-o")
        .arg(out.join("kernels.fatbin"))
        .status()
        .map_err(|error| format!("cannot run nvcc ({error}); docs/cuda.md says how to install it"))?;
    Ok(status.success().then_some(()).ok_or(format!("nvcc failed ({status})"))?)
}
