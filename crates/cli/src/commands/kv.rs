use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use tare_engine::{CacheCheck, LayerKind, Sequence};
use tare_plan::{CacheFormula, CacheType, Held, Side, Term};
use tare_quant::tiers::{BLOCK_TOKENS, MEAN};

use crate::cache_choice;
use crate::flags::Flags;
use crate::model::{Model, about};
use crate::output;
use crate::prompt::PromptArgs;
use crate::table::{count, table};

const EXAMPLES: &str = "\
Examples:
  tare kv Qwen/Qwen3-0.6B \"The KV cache stores one key and one value per token.\"
  tare kv m.gguf --file story.txt -c 32k --cache-type-k q8_0 --json";

/// Feed a prompt, then set the cache formula beside the live cache
///
/// The prompt is raw: no chat template is applied. The formula comes from the model's headers, and the live side from
/// each layer's storage. The exit status is 1 if they differ.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    #[command(flatten)]
    prompt: PromptArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let text = self.prompt.open()?.context("give a PROMPT or --file")?;
        let options = cache_choice::for_model(flags, flags.options(), &self.model)?;
        let model = Model::open_to_run(&self.model, flags, &options)?;
        let prompt = text.raw(&model.tokenizer()?, options.settings.context_tokens)?;
        let mut engine = model.engine(flags, &options)?;
        let mut sequence = engine.sequence()?;
        about(&self.model, engine.feed(&mut sequence, &prompt.tokens))?;

        let (formula, check) = (&engine.plan().cache, CacheCheck::new(engine.plan(), &sequence));
        if flags.json {
            print_json(formula, &check, &sequence, [options.settings.key_type, options.settings.value_type])?;
        } else {
            output::line(format!(
                "{}\n\n{}\n",
                formula_table(formula, &check)?,
                live_table(&check, sequence.layer_kinds())
            ))?;
            output::line(verdict(formula, &check, sequence.capacity())?)?;
        }
        Ok(if check.matches() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn print_json(formula: &CacheFormula, check: &CacheCheck, sequence: &Sequence, types: [CacheType; 2]) -> Result<()> {
    let layers = check.layers.iter().zip(sequence.layer_kinds()).map(|(layer, kind)| {
        json!({
            "kind": kind.name(),
            "k_shape": layer.k_shape,
            "v_shape": layer.v_shape,
            "bytes": layer.used_bytes,
            "allocated_bytes": layer.allocated_bytes,
            "on_gpu": layer.on_gpu,
        })
    });
    output::json(&json!({
        "kv": cache_choice::name(types),
        "tokens": check.tokens,
        "capacity_tokens": sequence.capacity(),
        "bytes_per_token": formula.per_token()?.total(),
        "state_bytes": formula.state_bytes()?,
        "formula_bytes": check.formula_bytes,
        "parts": formula.parts(check.tokens as u64)?,
        "bits_per_value": formula.bits_per_value(check.tokens as u64)?,
        "used_bytes": check.used_bytes,
        "allocated_bytes": check.allocated_bytes,
        "match": check.matches(),
        "layers": layers.collect::<Vec<_>>(),
    }))
}

/// A term as products that are each exact: a name, values a head, bytes a value, and how many times.
fn products(term: &Term, tokens: u64) -> Result<Vec<(&'static str, usize, f64, u64)>> {
    let (kind, dim) = (term.kind, term.head_dim);
    let side = if term.held == Held::Values { Side::Value } else { Side::Key };
    let (row, head) = (kind.growth(dim)?, kind.head_bytes(side, dim, term.kept(tokens))?);
    let rows = head.payload / row.payload;
    let mut products = vec![("", dim, row.payload as f64 / dim as f64, rows)];
    if kind.is_quantized() {
        products.push(("scales", row.scales as usize / 2, 2.0, rows));
    }
    if kind.is_tiered() {
        products.push(("f16 window", dim, 2.0, head.windows / (2 * dim as u64)));
        products.push(("statistics: means, by block", MEAN.bytes(dim), 1.0, rows / BLOCK_TOKENS as u64));
        products.extend((side == Side::Key).then_some(("statistics: balance, once", 2 * dim, 4.0, 1)));
    }
    Ok(products)
}

fn formula_table(formula: &CacheFormula, check: &CacheCheck) -> Result<String> {
    let mut rows = Vec::new();
    for term in &formula.terms {
        for (part, values, value_bytes, times) in products(term, check.tokens as u64)? {
            let name =
                if part.is_empty() { format!("{}, {}", term.held.name(), term.kind) } else { format!("  {part}") };
            let bytes = (term.layers * term.heads) as u64 * (values as f64 * value_bytes) as u64 * times;
            let mut row = vec![name];
            row.extend([term.layers, term.heads, values].map(|factor| factor.to_string()));
            let times = if term.held == Held::State { "once".into() } else { count(times) };
            row.extend([value_bytes.to_string(), times, count(bytes)]);
            rows.push(row);
        }
    }
    rows.push(["total", "", "", "", "", "", &count(check.formula_bytes)].map(String::from).to_vec());
    let headings =
        ["formula (computed)", ">layers", ">× KV heads", ">× head size", ">× bytes a value", ">× tokens", ">= bytes"];
    Ok(table(&headings, rows))
}

fn live_table(check: &CacheCheck, kinds: &[LayerKind]) -> String {
    let layers = check.layers.iter().zip(kinds).enumerate().map(|(index, (layer, &kind))| {
        let kind = if kind == LayerKind::Attention { String::new() } else { format!(", {}", kind.name()) };
        let [keys, values] = [&layer.k_shape, &layer.v_shape].map(|shape| format!("{shape:?}"));
        let place = if layer.on_gpu { ", GPU" } else { "" };
        [format!("layer {index}{kind}{place}"), keys, values, count(layer.used_bytes), count(layer.allocated_bytes)]
    });
    let total = ["total".into(), String::new(), String::new(), count(check.used_bytes), count(check.allocated_bytes)];
    let is_hybrid = kinds.contains(&LayerKind::Recurrent);
    let [first, second] = if is_hybrid { ["keys, or matrices", "values, or past inputs"] } else { ["keys", "values"] };
    table(&["live cache (measured)", first, second, ">bytes in use", ">bytes allocated"], layers.chain([total]))
}

fn verdict(formula: &CacheFormula, check: &CacheCheck, capacity: usize) -> Result<String> {
    let rate = match formula.terms.iter().any(|term| term.kind.is_tiered()) {
        true => format!("{:.2} bits a value", formula.bits_per_value(check.tokens as u64)?),
        false => format!("{} bytes a token", count(formula.per_token()?.total())),
    };
    let state = match formula.state_bytes()? {
        0 => String::new(),
        bytes => format!(" and {} bytes of recurrent state", count(bytes)),
    };
    Ok(format!(
        "{}: {} bytes computed and {} measured, for {} of {} tokens at {rate}{state}.",
        if check.matches() { "Match" } else { "MISMATCH" },
        count(check.formula_bytes),
        count(check.used_bytes),
        count(check.tokens as u64),
        count(capacity as u64),
    ))
}
