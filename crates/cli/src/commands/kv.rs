use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use tare_engine::{Backing, CacheCheck, CacheType, Engine, LayerKind, Machine, Options, Plan, Sequence, Tokenizer};
use tare_plan::{CacheFormula, Held, Side, StateShape, Term};
use tare_quant::BlockType;
use tare_quant::tiers::{self, BLOCK_TOKENS, FIRST_TOKENS, MEAN, WINDOW_TOKENS};

use crate::args::bound::BoundArgs;
use crate::args::flags::Flags;
use crate::args::numbers;
use crate::args::prompt::{PromptArgs, PromptText};
use crate::args::quant::QuantArg;

use crate::model::{ModelArg, about};
use crate::output;
use crate::output::notes;
use crate::output::streaming::Cost;
use crate::output::table::{count, table};

/// Enough for a tiered type to retire a block.
const RANDOM_TOKENS: usize = 200;
const EXAMPLES: &str = "\
Examples:
  tare kv Qwen/Qwen3-0.6B \"The KV cache stores one key and one value per token.\"
  tare kv m.gguf --file story.txt -c 32k --cache-type-k q8_0 --json
  tare kv Qwen/Qwen3.5-122B-A10B --random-weights --kv t4      with no download";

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
    /// Fetch only headers, and feed random tokens to random weights. All that the cache does not depend on is narrowed,
    /// so that any shape fits
    #[arg(long)]
    random_weights: bool,
    /// With --random-weights and no prompt: how many tokens to feed [default: 200, or --ctx if that is less]
    #[arg(long, value_name = "N", requires = "random_weights", conflicts_with_all = ["prompt", "file"])]
    #[arg(value_parser = numbers::positive_tokens)]
    tokens: Option<usize>,
    #[command(flatten)]
    quant: QuantArg,
    #[command(flatten)]
    bound: BoundArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let text = if self.random_weights && !self.prompt.is_given() { None } else { self.prompt.open()? };
        ensure!(text.is_some() || self.random_weights, "give a PROMPT or --file, or --random-weights");
        let mut options = flags.options();
        options.settings.context_tokens =
            flags.ctx.unwrap_or(options.settings.context_tokens.max(self.tokens.unwrap_or(0)));
        self.bound.stream.apply(&mut options.settings);
        let Loaded { mut engine, plan, tokens } = match text {
            Some(text) if !self.random_weights => self.real(text, flags, &options)?,
            text => about(&self.model, self.random(text, flags, &options))?,
        };
        let mut sequence = engine.sequence()?;
        about(&self.model, engine.feed(&mut sequence, &tokens))?;

        let check = CacheCheck::new(&plan, &sequence);
        if flags.json {
            print_json(&engine, &plan, &check, &sequence, self.random_weights)?;
        } else {
            let mut sections = vec![formula_table(&plan.cache, &check)?, live_table(&check, sequence.layer_kinds())];
            sections.extend(window_note(&plan.cache, check.tokens));
            let narrowed =
                "The weights are random, and narrowed but for each layer's heads; the formula is the whole model's.";
            sections.extend(self.random_weights.then(|| narrowed.into()));
            sections.push(verdict(&plan.cache, &check, sequence.capacity())?);
            output::line(sections.join("\n\n"))?;
        }
        Ok(if check.matches() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn real(&self, text: PromptText, flags: &Flags, options: &Options) -> Result<Loaded> {
        let admitted = ModelArg::to_generate(&self.model, flags, self.quant.mix)?
            .admit(options, self.bound.memory)?
            .fetched(flags)?;
        let tokens = text.raw(&admitted.model.tokenizer()?, options.settings.context_tokens)?.tokens;
        let engine = admitted.load()?;
        Ok(Loaded { plan: engine.plan().clone(), engine, tokens })
    }

    fn random(&self, text: Option<PromptText>, flags: &Flags, options: &Options) -> Result<Loaded> {
        let mut model = ModelArg::read(&self.model, flags, None)?;
        let whole = model.spec;
        let capacity = options.settings.context_tokens;
        let count = match text {
            Some(text) => {
                let tokenizer =
                    Tokenizer::load(&whole).context("a prompt needs the model's tokenizer; give --tokens")?;
                text.raw(&tokenizer, capacity)?.tokens.len()
            }
            None => self.tokens.unwrap_or(RANDOM_TOKENS.min(capacity)),
        };
        let mut options = options.clone();
        if flags.kv_is_auto() {
            // The type is the one that the whole model would get.
            let choice = Machine::here(&options, self.bound.memory)?.plan([(&whole, &options.settings)])?;
            notes::of_choice(&choice);
            options.settings = options.settings.with_cache(choice.budget.plans[0].settings.cache_types());
        }
        options.settings.backing = Backing::Random;
        model.spec = whole.narrowed()?;
        let engine = model.admit(&options, self.bound.memory)?.load()?;
        ensure!(count <= capacity, tare_engine::Error::PromptTooLong { tokens: count, capacity_tokens: capacity });
        let mut random = StdRng::seed_from_u64(1);
        let tokens = (0..count).map(|_| random.random_range(0..engine.vocab() as u32)).collect();
        // The cache does not depend on how the weights are packed, and not every packing can be planned.
        let plan = Plan::new(&whole.with_only(BlockType::F16)?, &engine.plan().settings)?;
        Ok(Loaded { engine, plan, tokens })
    }
}

struct Loaded {
    engine: Engine,
    /// From the model's own headers.
    plan: Plan,
    tokens: Vec<u32>,
}

fn print_json(
    engine: &Engine,
    plan: &Plan,
    check: &CacheCheck,
    sequence: &Sequence,
    random_weights: bool,
) -> Result<()> {
    let formula = &plan.cache;
    let cost = Cost::so_far(engine, check.tokens);
    let kinds = sequence.layer_kinds();
    let layers = izip!(&check.layers, kinds, LayerKind::layer_numbers(kinds)).map(|(layer, kind, number)| {
        json!({
            "layer": number,
            "kind": kind.name(),
            "k_shape": layer.k_shape,
            "v_shape": layer.v_shape,
            "bytes": layer.used_bytes,
            "allocated_bytes": layer.allocated_bytes,
            "on_gpu": layer.on_gpu,
        })
    });
    output::json(&json!({
        "kv": CacheType::pair_name(plan.settings.cache_types()),
        "random_weights": random_weights,
        "tokens": check.tokens,
        "capacity_tokens": sequence.capacity(),
        "bytes_per_token": formula.per_token()?.total(),
        "state_bytes": formula.state_bytes()?,
        "formula_bytes": check.formula_bytes,
        "parts": formula.parts(check.tokens as u64)?,
        "bits_per_value": formula.bits_per_value(check.tokens as u64)?,
        "used_bytes": check.used_bytes,
        "allocated_bytes": check.allocated_bytes,
        "packed_bytes": engine.plan().packed_bytes(),
        "expert_cache_bytes": engine.expert_cache_bytes(),
        "expert_hit_rate": cost.expert_hit_rate,
        "disk_bytes_per_token": cost.disk_bytes_per_token,
        "match": check.matches(),
        "layers": layers.collect::<Vec<_>>(),
    }))
}

/// A term as products that are each exact: a name, values a head, bytes a value, and how many times.
fn products(term: &Term, tokens: u64) -> Result<Vec<(&'static str, usize, f64, u64)>> {
    let kind = term.kind;
    let dim = term.head_dim;
    let side = if term.held == Held::Values { Side::Value } else { Side::Key };
    let row = kind.growth(dim)?;
    let head = kind.head_bytes(side, dim, term.kept(tokens))?;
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
    for term in formula.terms.iter().filter(|term| term.state.is_none()) {
        for (part, values, value_bytes, times) in products(term, check.tokens as u64)? {
            let name =
                if part.is_empty() { format!("{}, {}", term.held.name(), term.kind) } else { format!("  {part}") };
            let bytes = (term.layers * term.heads) as u64 * (values as f64 * value_bytes) as u64 * times;
            let mut row = vec![name];
            row.extend([term.layers, term.heads, values].map(|factor| factor.to_string()));
            let times = match term.held {
                Held::Index => format!("{} groups of {}", count(times), term.row_tokens),
                _ => count(times),
            };
            row.extend([value_bytes.to_string(), times, count(bytes)]);
            rows.push(row);
        }
    }
    for term in &formula.terms {
        let name = match term.state {
            None => continue,
            Some(StateShape::Matrix { key_dim, value_dim }) => {
                format!("state: {} matrices of {key_dim} × {value_dim}", term.heads)
            }
            Some(StateShape::PastInputs { tokens, channels }) => format!("state: {tokens} past inputs of {channels}"),
        };
        let bytes = count(term.bytes(check.tokens as u64)?.total());
        rows.push([&name, &term.layers.to_string(), "", "", "4", "once", &bytes].map(String::from).to_vec());
    }
    rows.push(["total", "", "", "", "", "", &count(check.formula_bytes)].map(String::from).to_vec());
    let headings =
        ["formula (computed)", ">layers", ">× KV heads", ">× head size", ">× bytes a value", ">× tokens", ">= bytes"];
    Ok(table(&headings, rows))
}

/// Equal layers share a row.
fn live_table(check: &CacheCheck, kinds: &[LayerKind]) -> String {
    let key = |index: usize| {
        let layer = &check.layers[index];
        (kinds[index].name(), layer.on_gpu, &layer.k_shape, &layer.v_shape, layer.used_bytes, layer.allocated_bytes)
    };
    let numbers = LayerKind::layer_numbers(kinds);
    let rows = (0..kinds.len()).unique_by(|&index| key(index)).map(|first| {
        let equal =
            Vec::from_iter((0..kinds.len()).filter(|&index| key(index) == key(first)).map(|index| numbers[index]));
        let layer = &check.layers[first];
        let kind =
            if kinds[first] == LayerKind::Attention { String::new() } else { format!(", {}", kinds[first].name()) };
        let name = format!("{}{kind}{}", layer_names(&equal), if layer.on_gpu { ", GPU" } else { "" });
        let [keys, values] = [&layer.k_shape, &layer.v_shape]
            .map(|shape| if shape.iter().all(|&size| size == 0) { String::new() } else { format!("{shape:?}") });
        let all = |bytes: u64| count(bytes * equal.len() as u64);
        [
            name,
            equal.len().to_string(),
            keys,
            values,
            count(layer.used_bytes),
            all(layer.used_bytes),
            all(layer.allocated_bytes),
        ]
    });
    let mut total = <[String; 7]>::default();
    total[0] = "total".into();
    total[5..].clone_from_slice(&[check.used_bytes, check.allocated_bytes].map(count));
    let is_hybrid = kinds.contains(&LayerKind::Recurrent);
    let [first, second] = if is_hybrid { ["keys, or matrices", "values, or past inputs"] } else { ["keys", "values"] };
    let headings =
        ["live cache (measured)", ">layers", first, second, ">bytes each", ">bytes in use", ">bytes allocated"];
    table(&headings, rows.chain([total]))
}

/// `layers 0–2, 4–6, …, 20–22`
fn layer_names(layers: &[usize]) -> String {
    let name =
        |run: &[usize]| if let [first, .., last] = run { format!("{first}–{last}") } else { run[0].to_string() };
    let mut runs = Vec::from_iter(layers.chunk_by(|one, next| one + 1 == *next).map(name));
    if runs.len() > 4 {
        runs.splice(2..runs.len() - 1, ["…".into()]);
    }
    format!("{} {}", if layers.len() == 1 { "layer" } else { "layers" }, runs.join(", "))
}

/// Why a tiered cache's shapes and terms do not show the tokens that were fed.
fn window_note(formula: &CacheFormula, tokens: usize) -> Option<String> {
    let retired = tiers::blocks(tokens) * BLOCK_TOKENS;
    formula.terms.iter().any(|term| term.kind.is_tiered()).then(|| {
        format!(
            "A tiered cache keeps its first {FIRST_TOKENS} tokens and its newest in an f16 window of {WINDOW_TOKENS}, which \
             counts whole once it has filled.\nThe rest leave it {BLOCK_TOKENS} at a time, and only they are in the shapes: \
             {} of these {}. A shape's last figure is a row's bytes.",
            count(retired as u64),
            count(tokens as u64),
        )
    })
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
