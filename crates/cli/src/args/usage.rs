//! Help that lists only what a command uses, and usage errors in the user's words.

use std::error::Error;
use std::num::{IntErrorKind, ParseFloatError, ParseIntError};

use clap::Command;
use clap::error::{ContextKind, ErrorKind};

/// Every command accepts all of [`super::flags::Flags`]. These are the ones that a command uses, if it does not use all.
fn used_flags(command: &str) -> Option<Vec<&'static str>> {
    const PLANNING: [&str; 9] = [
        "threads",
        "every_ctx",
        "every_kv",
        "cache_type_k",
        "cache_type_v",
        "yarn",
        "yarn_orig_ctx",
        "snapshots",
        "chunk",
    ];
    const PLACING: [&str; 5] = ["device", "kernel", "cpu_moe", "n_cpu_moe", "gpu_layers"];
    let groups: &[&[&str]] = match command {
        "run" | "serve" | "batch" | "logits" => &[&PLANNING, &PLACING, &["pack", "json"]],
        "choose" => &[&PLANNING, &PLACING, &["json", "markdown"]],
        "pull" => &[&PLANNING, &PLACING, &["json"]],
        "inspect" => &[&PLANNING, &["json", "markdown"]],
        "quantize" => &[&["threads", "json"]],
        "check" => &[&["device", "kernel", "threads", "json", "markdown"]],
        "list" | "ps" => &[&["json", "markdown"]],
        "rm" | "tokenize" => &[&["json"]],
        "completions" => &[],
        _ => return None,
    };
    Some(groups.concat())
}

pub fn hiding_unused_flags(root: Command) -> Command {
    let shared = Vec::from_iter(root.get_arguments().filter(|flag| flag.is_global_set()).cloned());
    root.mut_subcommands(|command| {
        let Some(used) = used_flags(command.get_name()) else { return command };
        let unused = shared.iter().filter(|flag| !used.contains(&flag.get_id().as_str()));
        // A command's own flag takes the place of a shared one with its name.
        command.args(unused.map(|flag| flag.clone().hide(true)))
    })
}

/// llama.cpp's flags of one dash and several letters, which would be read as a flag of one letter and its value, and others
/// that tare spells differently.
const LLAMA_FLAGS: [(&[&str], &str); 10] = [
    (&["-ngl", "--n-gpu-layers"], "tare has --gpu-layers N, and without it takes as many layers as fit"),
    (&["-ctk"], "tare has --cache-type-k"),
    (&["-ctv"], "tare has --cache-type-v"),
    (&["-cmoe"], "tare has --cpu-moe"),
    (&["-ncmoe"], "tare has --n-cpu-moe"),
    (&["-np", "--parallel"], "tare has --slots"),
    (&["-ub", "--ubatch-size"], "tare has --chunk"),
    (&["-md", "--model-draft"], "tare has --draft MODEL"),
    (&["-fa", "--flash-attn"], "tare needs none, since its attention always works in tiles"),
    (&["-m", "--model", "-hf"], "tare takes the model as the command's first argument"),
];

/// What to use instead, if one of this process's arguments is such a flag.
pub fn llama_hint() -> Option<String> {
    let mut words = std::env::args_os().skip(1).take_while(|word| word != "--");
    words.find_map(|word| {
        let (_, advice) = LLAMA_FLAGS.iter().find(|(flags, _)| flags.iter().any(|flag| word == *flag))?;
        Some(format!("{} is a flag of llama.cpp; {advice}", word.display()))
    })
}

/// A better message for a usage error, where clap's own would speak of Rust's types or of a misread flag.
pub fn reworded(error: &clap::Error) -> Option<String> {
    let is_misread = matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::ValueValidation);
    if is_misread && let Some(hint) = llama_hint() {
        return Some(hint);
    }
    let cause = error.source()?;
    let expected = match cause.downcast_ref::<ParseIntError>().map(ParseIntError::kind) {
        Some(IntErrorKind::Zero) => "must be at least 1",
        Some(IntErrorKind::PosOverflow) => "is too large",
        Some(_) => "expected a whole number, with no sign",
        None if cause.is::<ParseFloatError>() => "expected a number, such as 0.7",
        None => return None,
    };
    let value = error.get(ContextKind::InvalidValue)?;
    let flag = error.get(ContextKind::InvalidArg)?;
    Some(format!("invalid value '{value}' for '{flag}': {expected}"))
}
