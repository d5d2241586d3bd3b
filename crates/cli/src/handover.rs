//! One command for machines with a GPU and without.
//!
//! A build with CUDA cannot even start where there is no driver. So the GPU packages have two programs: `tare` hands over to
//! the `tare-cuda` beside it if that starts, and `tare-cuda` hands back if the card cannot be used.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::anyhow;
use tare_engine::{Device, Error, Kernel, card};

use crate::args::flags::Flags;
use crate::output::note;

const WITH_CUDA: &str = "tare-cuda";
/// The program to hand back to.
const HANDED_OVER_BY: &str = "TARE_HANDED_OVER_BY";
/// Why the GPU cannot be used.
const HANDED_BACK_FOR: &str = "TARE_HANDED_BACK_FOR";

/// Returns only in the program that is to run the command, and then with why a `tare-cuda` is of no use, if there is one.
pub fn to_the_right_program(flags: &Flags) -> Option<String> {
    let wants_cpu = flags.device == Device::Cpu || matches!(flags.kernel, Kernel::Reference | Kernel::Cpu(_));
    if wants_cpu && !matches!(flags.device, Device::Cuda(_)) {
        return None;
    } else if cfg!(feature = "cuda") {
        return hand_back(flags.device);
    } else if let Ok(cause) = env::var(HANDED_BACK_FOR) {
        return Some(cause);
    }
    let own = env::current_exe().ok()?;
    let other = own.with_file_name(WITH_CUDA);
    if !other.exists() {
        return None;
    }
    let (cause, is_a_fault) = match try_to_start(&other) {
        Ok(()) => (
            format!("{} does not start: {}", other.display(), same_command(&other).env(HANDED_OVER_BY, own).exec()),
            true,
        ),
        Err(complaint) if complaint.contains("libcuda.so.1: cannot open") => (
            "NVIDIA's driver is not installed, or its libcuda.so.1 cannot be found".into(),
            tare_system::has_nvidia_gpu(),
        ),
        Err(complaint) => (format!("{WITH_CUDA} does not start: {complaint}"), true),
    };
    warn(&cause, is_a_fault, flags.device);
    Some(cause)
}

fn hand_back(device: Device) -> Option<String> {
    let plain = PathBuf::from(env::var_os(HANDED_OVER_BY)?);
    let ordinal = if let Device::Cuda(ordinal) = device { ordinal } else { 0 };
    let Err(Error::NoCuda { cause, .. }) = card(ordinal) else { return None };
    warn(&cause.to_string(), cause.is_a_fault(), device);
    // Should that fail, this program has the CPU's kernels too.
    let _ = same_command(&plain).env_remove(HANDED_OVER_BY).env(HANDED_BACK_FOR, cause.to_string()).exec();
    None
}

/// A program that its loader refuses has already replaced this one, so a child tries first. The error is what it said.
fn try_to_start(program: &Path) -> Result<(), String> {
    let ran =
        Command::new(program).arg("--version").stdin(Stdio::null()).output().map_err(|error| error.to_string())?;
    match String::from_utf8_lossy(&ran.stderr).trim() {
        _ if ran.status.success() => Ok(()),
        "" => Err(ran.status.to_string()),
        complaint => Err(complaint.into()),
    }
}

fn same_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(env::args_os().skip(1));
    command
}

/// A device that was named gets an error instead.
fn warn(cause: &str, is_a_fault: bool, device: Device) {
    if is_a_fault && device == Device::Auto {
        note(format!("warning: the GPU cannot be used: {cause}; using the CPU"));
    }
}

/// The plain program's own error would say that it was built without CUDA.
pub fn with_real_cause(error: anyhow::Error, no_gpu: Option<String>) -> anyhow::Error {
    match (error.chain().find_map(|cause| cause.downcast_ref()), no_gpu) {
        (Some(Error::NoCuda { device, .. }), Some(cause)) => anyhow!("{device} cannot be used: {cause}"),
        _ => error,
    }
}
