//! The `tare` command.

mod args;
mod commands;
#[cfg(target_os = "linux")]
mod handover;
mod interrupt;
mod machine;
mod model;
mod output;
mod serving;
mod template;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tare_confine::{Fill, Handler, Render, TryGrammar};

use crate::args::flags::Flags;
use crate::args::usage;
use crate::output::advice::DoesNotFit;
use crate::output::hints;

#[global_allocator]
static ALLOCATOR: tare_heap::Metered = tare_heap::Metered;

const HELP: &str = "\
MODEL is any of:
  m.gguf                         a GGUF file; any shard names the whole set
  ./Qwen3-8B/                    a checkpoint folder, or a .safetensors file in it
  Qwen/Qwen3-8B                  a hub name, downloaded into the standard cache
  unsloth/Qwen3-8B-GGUF:Q4_K_M   one GGUF of a hub repository
  ollama:qwen2.5:7b              read in place from the Ollama store
  qwen3-8b                       short for one of the names that `tare list` shows
  https://host/m.gguf            headers only: choose, inspect, fit, and with --random-weights
  config.json                    the same, under any name

Examples:
  tare run Qwen/Qwen3-0.6B \"Why is the sky blue?\"
  tare choose --memory 16GB -c 32k
  tare fit Qwen/Qwen3-8B -c 32k --memory 24GB
  tare kv Qwen/Qwen3-0.6B \"The KV cache stores one key and one value per token.\"
  tare eval Qwen/Qwen3-0.6B --text book.txt --kv f16,q8_0,t4
  tare bench dense.gguf moe.gguf
  tare quantize Qwen/Qwen3-0.6B small.gguf --type Q4_K_M
  tare list
  tare check
  tare serve Qwen/Qwen3-0.6B --memory 4GB
  tare batch Qwen/Qwen3-0.6B in.jsonl --out out.jsonl

Results go to stdout; progress and warnings go to stderr.
Exit status: 0 is success, 1 is \"the answer is no\", 2 is bad usage or bad input.";

/// Runs Qwen3, dense and mixture-of-experts, and knows to the byte what that costs.
#[derive(Parser)]
#[command(name = "tare", version, after_help = HELP, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    flags: Flags,
}

fn command_line() -> clap::Command {
    usage::hiding_unused_flags(Cli::command())
}

fn main() -> ExitCode {
    tare_confine::serve_if_helper(&[Handler::of::<Render>(), Handler::of::<TryGrammar>(), Handler::of::<Fill>()]);
    let Cli { command, flags } = match command_line().try_get_matches().and_then(|found| Cli::from_arg_matches(&found))
    {
        Ok(parsed) => parsed,
        Err(error) => {
            let Some(message) = usage::reworded(&error) else { error.exit() };
            output::note(format!("error: {message}\n\nFor more information, try '--help'."));
            return ExitCode::from(2);
        }
    };
    let flags = flags.with_last_values();
    output::set_markdown(flags.markdown);
    output::show_library_warnings();
    tare_formats::exit_on_lost_file();
    #[cfg(target_os = "linux")]
    let no_gpu = if command.may_use_gpu() { handover::to_the_right_program(&flags) } else { None };
    command.run(&flags, command_line).unwrap_or_else(|error| {
        #[cfg(target_os = "linux")]
        let error = handover::with_real_cause(error, no_gpu);
        let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
        // An output file is a pipe whose reader has all that it wants.
        if causes.any(|cause| cause.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        output::note(format!("error: {}", hints::explain(&error)));
        if let Some(hint) = usage::llama_hint() {
            output::note(hint);
        }
        let status = if error.is::<DoesNotFit>() { 1 } else { 2 };
        ExitCode::from(if interrupt::raised() { interrupt::STATUS } else { status })
    })
}
