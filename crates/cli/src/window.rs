//! A context against the window that its model was made for.

use anyhow::Result;
use tare_engine::{Memory, Options, Streaming};
use tare_formats::Spec;
use tare_plan::Budget;

use crate::flags::Flags;
use crate::output::note;
use crate::table::count;

/// The most that a conversation gets unasked.
const ROOMY_TOKENS: usize = 32 << 10;
const TOKEN_STEP: usize = 1024;

/// Where no context is given: the longest that the model and the bound, or nine tenths of free memory, allow, from the
/// default up to [`ROOMY_TOKENS`], and never past the window. A cache's pages cost nothing until tokens reach them.
pub fn roomy_context(spec: &Spec, flags: &Flags, options: &Options) -> Result<usize> {
    let usual = options.settings.context_tokens;
    let most = spec.window_tokens().unwrap_or(usual).min(ROOMY_TOKENS);
    let least = usual.min(most);
    let free = Memory::free(options)?;
    let plans = vec![flags.plan(spec, &options.resolved()?.settings)?];
    let memory_bytes = flags.memory.unwrap_or(free.host_bytes);
    let whole = Budget { plans, memory_bytes, gpu_memory_bytes: free.gpu_bytes };
    let streams = flags.streaming == Streaming::On || !whole.fits() && whole.fastest_split().is_none();
    let mut budget = match whole.streaming(false).filter(|_| streams) {
        Some(least) => Budget { memory_bytes: least.memory_beside_experts(), ..least },
        None => Budget { memory_bytes: flags.memory.unwrap_or(memory_bytes / 10 * 9), ..whole },
    };
    budget.gpu_memory_bytes = free.gpu_bytes / 10 * 9;
    let fitting = budget.max_context();
    let tokens = if fitting >= most { most } else { least.max(fitting / TOKEN_STEP * TOKEN_STEP) };
    let limit = match spec.window_tokens() {
        _ if tokens < most => ", for want of memory",
        Some(window) if window == tokens => ", the model's whole window",
        _ => "",
    };
    note(format!("context: {} tokens{limit}; -c sets another", count(tokens as u64)));
    Ok(tokens)
}

/// The smallest whole factor of YaRN that reaches `context`, where the window does not.
pub fn yarn_factor(spec: &Spec, context: usize) -> Option<usize> {
    let is_past = spec.window_tokens()? < context && !spec.embeds();
    Some(context.div_ceil(spec.yarn_original_tokens()?)).filter(|_| is_past)
}

/// The end of a sentence that says that `context` is past the window. `number` counts among several models.
pub fn offer(spec: &Spec, context: usize, number: Option<usize>) -> String {
    let Some((factor, original)) = yarn_factor(spec, context).zip(spec.yarn_original_tokens()) else {
        return String::new();
    };
    let flag = number.map_or(format!("--yarn {factor}"), |number| format!("--for {number}:yarn={factor}"));
    format!("; {flag} stretches it to {}, at some cost in quality", count((factor * original) as u64))
}
