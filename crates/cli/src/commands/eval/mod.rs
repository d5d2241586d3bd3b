mod passages;
mod plot;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tare_engine::{Device, Engine, Kernel, Options, PassKeyTest, comparison_bytes, peak_rss_bytes};
use tare_plan::{CacheType, FreeMemory, Plan, Settings};

use crate::admission::DoesNotFit;
use crate::cache_choice::{self, Choice};
use crate::flags::Flags;
use crate::model::{Model, about};
use crate::output::{self, note};
use crate::saving::{Inputs, Saving};
use crate::table::{count, size, table};

const PASSAGE_TOKENS: usize = 1024;
const DEFAULT_TYPES: [CacheType; 4] = [CacheType::F16, CacheType::T8, CacheType::Q4_0, CacheType::T4];
const BASELINE: [CacheType; 2] = [CacheType::F16; 2];
/// It holds more than the baseline does, so its divergence is the noise of the arithmetic.
const CONTROL: [CacheType; 2] = [CacheType::F32; 2];
const EXAMPLES: &str = "\
Examples:
  tare eval m.gguf --text book.txt --kv f16,q8_0,t4
  tare eval m.gguf --text code.rs --kv t8,t8/t4,t4 -c 8k --plot quality.svg      t8/t4 is t8 keys, t4 values
  tare eval m.gguf --text book.txt --passages 8 --pass-keys 0 --json";

/// Test cache types against f16 on your own model and text
///
/// Reads passages of --ctx tokens [default: 1024] into a cache of each type in --kv [default: f16,t8,q4_0,t4], and
/// scores the second half of each. A token attends only to what its cache has stored, as in decoding.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    /// A UTF-8 file. Only as much is read as the passages need
    #[arg(long, value_name = "F")]
    text: PathBuf,
    /// Score at most this many passages, from the start of the text
    #[arg(long, value_name = "N", default_value = "1")]
    passages: NonZeroUsize,
    /// Hide this many numbers at even depths of the first passage, and ask each cache for them. 0 skips the test
    #[arg(long, value_name = "N", default_value = "4")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=PassKeyTest::MOST_KEYS as i64))]
    pass_keys: u8,
    /// Draw divergence against bits
    #[arg(long, value_name = "F.svg")]
    plot: Option<PathBuf>,
}

#[derive(Serialize)]
struct Row {
    kv: String,
    #[serde(skip)]
    types: [CacheType; 2],
    bits_per_value: f64,
    cache_bytes: u64,
    perplexity: f64,
    kl_mean: f64,
    kl_p99: f64,
    top1_agreement: f64,
    decode_tokens_per_s: f64,
    pass_keys: Vec<Recalled>,
    #[serde(flatten)]
    run: Run,
}

#[derive(Serialize)]
struct Recalled {
    position: usize,
    recalled: bool,
}

/// What every row shares.
#[derive(Clone, Serialize)]
struct Run {
    context: usize,
    scored_tokens: usize,
    kl_floor: Option<f64>,
    device: String,
    kernel: String,
    planned_bytes: u64,
    peak_rss_bytes: u64,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let plot = self
            .plot
            .as_deref()
            .map(|path| Saving::svg(path, &Inputs { models: &[&self.model], files: &[&self.text] }))
            .transpose()?;
        let length = flags.ctx.unwrap_or(PASSAGE_TOKENS);
        let text = passages::read(&self.text, length.saturating_mul(self.passages.get()))?;
        let mut options = flags.options();
        // A token spans at least a byte, and a start token may come first.
        options.settings.context_tokens = length.min(text.len() + 1);
        let asked = self.asked(flags, &options)?;
        options.settings = typed(&options.settings, BASELINE);

        let model = Model::open_to_run(&self.model, flags, &options)?;
        let tokenizer = model.tokenizer()?;
        let passages = passages::split(&tokenizer, &text, length, self.passages.get())
            .with_context(|| self.text.display().to_string())?;
        let context = passages[0].len() - 1;
        let pass_keys = (self.pass_keys > 0)
            .then(|| PassKeyTest::new(&tokenizer, &passages[0][..context], self.pass_keys.into()))
            .and_then(|test| test.inspect_err(|cause| note(format!("no pass-key test: {cause}"))).ok());
        // For each token: its text in three forms, then its id and a score for each type, with room to grow.
        let text_bytes =
            (passages.len() * context) as u64 * (3 * passages::TOKEN_BYTES + 16 * (asked.len() as u64 + 3));
        drop((tokenizer, text));
        if context <= tare_quant::tiers::WINDOW_TOKENS && asked.iter().flatten().any(|kind| kind.is_tiered()) {
            note(format!("warning: {context} tokens all stay in a tiered type's f16 window, so it is not tested"));
        }

        let rounds = avoid_rounding(&mut options, &model)?;
        let mut types = vec![BASELINE];
        for pair in asked.iter().copied().chain(rounds.then_some(CONTROL)) {
            types.extend((!types.contains(&pair)).then_some(pair));
        }
        (options.settings.context_tokens, options.settings.slots) = (context, types.len());
        let (plans, planned_bytes) = plan(&model, flags, &options, &types, text_bytes)?;
        let mut engine = model.engine(flags, &options)?;
        let cache = |&[keys, values]: &[CacheType; 2]| engine.sequence_in(keys, values);
        let mut caches = about(&self.model, types.iter().map(cache).collect::<Result<Vec<_>, _>>())?;

        let recalling = pass_keys.as_ref().map_or(0, |test| test.prompt.len() * asked.len());
        let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} tokens, {eta} left")?;
        let bar = ProgressBar::new((passages.len() * context * types.len() + recalling) as u64);
        let bar = bar.with_style(style).with_message("scoring").with_finish(ProgressFinish::AndClear);
        let progress = &mut |tokens: usize| {
            bar.inc(tokens as u64);
            ControlFlow::Continue(())
        };
        let scores = about(&self.model, engine.compare(&mut caches, &passages, progress))?;
        let place = |pair| types.iter().position(|&known| known == pair).expect("every type has a cache");
        let mut rows = Vec::new();
        bar.set_message("pass keys");
        for &pair in &asked {
            let (score, formula, mut recalls) = (&scores[place(pair)], &plans[place(pair)].cache, Vec::new());
            if let Some(test) = &pass_keys {
                let found = about(&self.model, engine.recall(&mut caches[place(pair)], test, progress))?;
                let keys = test.keys.iter().zip(found);
                recalls.extend(keys.map(|(key, recalled)| Recalled { position: key.position, recalled }));
            }
            rows.push(Row {
                kv: cache_choice::name(pair),
                types: pair,
                bits_per_value: formula.bits_per_value(context as u64)?,
                cache_bytes: formula.bytes(context as u64)?,
                perplexity: score.perplexity,
                kl_mean: score.kl_mean,
                kl_p99: score.kl_p99,
                top1_agreement: score.top1_agreement,
                decode_tokens_per_s: score.decode.tokens_per_s(),
                pass_keys: recalls,
                run: Run::of(&engine, score.tokens, rounds.then(|| scores[place(CONTROL)].kl_mean), planned_bytes),
            });
        }
        bar.finish_and_clear();
        rows.iter_mut().for_each(|row| row.run.peak_rss_bytes = peak_rss_bytes());

        // If either output fails, the other still holds the result.
        let printed = if flags.json { output::json(&rows) } else { output::line(report(&rows, passages.len())) };
        if let Some(file) = plot {
            let svg = plot::draw(&format!("{}, {} tokens", model.spec.name, count(context as u64)), &rows)?;
            file.finish(svg.as_bytes())?;
        }
        printed.and(Ok(ExitCode::SUCCESS))
    }

    /// The key and value types of each row, in the order given and without repeats.
    fn asked(&self, flags: &Flags, options: &Options) -> Result<Vec<[CacheType; 2]>> {
        let one_sided = flags.cache_type_k.or(flags.cache_type_v).is_some();
        let defaults = DEFAULT_TYPES[..if one_sided { 1 } else { DEFAULT_TYPES.len() }].iter();
        let defaults = defaults.map(|&kind| Choice::Types([kind; 2])).collect();
        let mut asked = Vec::new();
        for choice in flags.kv.as_ref().map_or(defaults, |choices| choices.0.clone()) {
            let pair = match choice {
                Choice::Types(pair) => flags.sides_over(pair),
                Choice::Auto => {
                    let mut options = options.clone();
                    options.settings = typed(&options.settings, flags.sides_over(BASELINE));
                    let settings = cache_choice::for_model(flags, options, &self.model)?.settings;
                    [settings.key_type, settings.value_type]
                }
            };
            asked.extend((!asked.contains(&pair)).then_some(pair));
        }
        Ok(asked)
    }
}

impl Run {
    fn of(engine: &Engine, scored_tokens: usize, kl_floor: Option<f64>, planned_bytes: u64) -> Self {
        let (device, kernel) = (engine.device().to_string(), engine.kernel().to_string());
        let context = engine.plan().settings.context_tokens;
        Self { context, scored_tokens, kl_floor, device, kernel, planned_bytes, peak_rss_bytes: 0 }
    }
}

fn typed(settings: &Settings, [key_type, value_type]: [CacheType; 2]) -> Settings {
    Settings { key_type, value_type, ..settings.clone() }
}

/// Rounding activations turns any change, however small, into noise of the rounding's size. This takes a kernel that
/// does not round, unless one was asked for, and returns whether the weights or the kernel still make it happen.
fn avoid_rounding(options: &mut Options, model: &Model) -> Result<bool> {
    let to_bf16 = |kernel: Kernel| kernel.to_string().ends_with("bf16");
    let on_cpu =
        options.resolved().map(|resolved| resolved.device == Device::Cpu && resolved.settings.gpu.is_none())?;
    if on_cpu && options.kernel == Kernel::Auto {
        options.kernel = Kernel::available().filter(|&kernel| !to_bf16(kernel)).last().unwrap_or_default();
    }
    let in_blocks = model.spec.tensors.iter().any(|tensor| tensor.bytes < 2 * tensor.shape.iter().product::<u64>());
    Ok(options.kernel != Kernel::Reference && (in_blocks || to_bf16(options.kernel) || !on_cpu))
}

/// A plan for each cache alone, and the main memory that the run takes with all of them.
fn plan(
    model: &Model,
    flags: &Flags,
    options: &Options,
    types: &[[CacheType; 2]],
    text_bytes: u64,
) -> Result<(Vec<Plan>, u64)> {
    let options = model.split.into_iter().fold(options.clone(), Options::with_split);
    let mut extras = flags.extras();
    extras.cpu_moe_layers = model.split.map_or(extras.cpu_moe_layers, |split| split.cpu_moe_layers);
    let whole = Plan::new(&model.spec, &options.resolved()?.settings)?.with_extras(extras)?;
    let alone = |&pair| whole.with(&Settings { slots: 1, ..typed(&whole.settings, pair) });
    let plans = types.iter().map(alone).collect::<Result<Vec<_>, _>>()?;
    let caches: u64 = plans.iter().map(Plan::kv_bytes).sum();
    let own_bytes = text_bytes + comparison_bytes(model.spec.vocab());
    let planned = whole.total_bytes() - whole.kv_bytes() + caches + own_bytes;
    if let Some(free) = FreeMemory::now().filter(|free| planned - whole.weights_bytes() > free.bytes) {
        let ([planned, caches, free], name) = ([planned, caches, free.bytes].map(size), &model.spec.name);
        bail!(DoesNotFit(format!(
            "{name} does not fit: it needs {planned}, {caches} of it for {} caches side by side, and {free} is free; \
             give fewer types or a smaller --ctx",
            types.len()
        )));
    }
    Ok((plans, planned))
}

fn report(rows: &[Row], passages: usize) -> String {
    let mut headings = vec![
        "cache",
        ">bits a value\ncomputed",
        ">bytes\ncomputed",
        ">perplexity\nmeasured",
        ">mean KL\nmeasured",
        ">99% KL\nmeasured",
        ">same top-1\nmeasured",
        ">decode/s\nmeasured",
    ];
    let Row { pass_keys, run, .. } = &rows[0];
    headings.extend((!pass_keys.is_empty()).then_some("pass keys\nmeasured"));
    let cells = rows.iter().map(|row| {
        let mut cells = vec![
            row.kv.clone(),
            format!("{:.2}", row.bits_per_value),
            count(row.cache_bytes),
            format!("{:.3}", row.perplexity),
            format!("{:.6}", row.kl_mean),
            format!("{:.6}", row.kl_p99),
            format!("{:.1}%", 100.0 * row.top1_agreement),
            format!("{:.1}", row.decode_tokens_per_s),
        ];
        let marks: Vec<_> = row.pass_keys.iter().map(|key| if key.recalled { "yes" } else { "no " }).collect();
        cells.extend((!marks.is_empty()).then(|| marks.join(" ")));
        cells
    });
    let mut lines = vec![
        table(&headings, cells),
        String::new(),
        format!(
            "Scored {} tokens, the second half of {passages} × {}. KL is from the f16 cache, in nats.",
            count(run.scored_tokens as u64),
            count(run.context as u64)
        ),
    ];
    if !pass_keys.is_empty() {
        let positions: Vec<_> = pass_keys.iter().map(|key| key.position.to_string()).collect();
        lines.push(format!("The pass keys are at tokens {}.", positions.join(", ")));
    }
    lines.extend(run.kl_floor.map(|floor| {
        format!("This run rounds activations, so even an f32 cache has a mean KL of {floor:.6}; less is only noise.")
    }));
    let [planned, peak] = [run.planned_bytes, run.peak_rss_bytes].map(size);
    lines.push(format!("{} {}; {planned} planned, {peak} measured peak.", run.device, run.kernel));
    lines.join("\n")
}
