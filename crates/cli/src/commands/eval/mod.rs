mod interval;
mod passages;
mod plot;
mod row;
mod text;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tare_engine::{Device, Kernel, Options, PassKeyTest, Streaming, comparison_bytes, peak_rss_bytes};
use tare_plan::{Budget, CacheFormat, CacheType, FreeMemory, Plan, Settings};

use self::row::{Intervals, Recalled, Row, Run};
use crate::admission::DoesNotFit;
use crate::cache_choice::{self, Choice};
use crate::flags::Flags;
use crate::model::{Model, about, file_type};
use crate::output::{self, note};
use crate::saving::{Inputs, Saving};
use crate::streaming::{BoundArgs, Cost};
use crate::table::{count, size};

const PASSAGE_TOKENS: usize = 1024;
const DEFAULT_TYPES: [CacheType; 4] = [CacheType::F16, CacheType::T8, CacheType::Q4_0, CacheType::T4];
const BASELINE: [CacheFormat; 2] = [CacheFormat::plain(CacheType::F16); 2];
/// It holds more than the baseline does, so its divergence is the noise of the arithmetic.
const CONTROL: [CacheFormat; 2] = [CacheFormat::plain(CacheType::F32); 2];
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
    #[command(flatten)]
    bound: BoundArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let flags = &self.bound.planned(flags, Streaming::Off);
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
        options.settings = options.settings.with_cache(BASELINE);

        let mut model = Model::open_to_run(&self.model, flags, &options)?;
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
        tare_heap::give_back();
        if context <= tare_quant::tiers::WINDOW_TOKENS && asked.iter().flatten().any(|it| it.kind().is_tiered()) {
            note(format!("warning: {context} tokens all stay in a tiered type's f16 window, so it is not tested"));
        }

        if asked.iter().flatten().any(|format| format.is_shaped()) && options.resolved()?.settings.gpu.is_some() {
            // A GPU's tuned kernels lack those types.
            options.kernel = Kernel::Portable;
        }
        let rounds = avoid_rounding(&mut options, &model)?;
        let mut types = vec![BASELINE];
        for pair in asked.iter().copied().chain(rounds.then_some(CONTROL)) {
            types.extend((!types.contains(&pair)).then_some(pair));
        }
        (options.settings.context_tokens, options.settings.slots) = (context, types.len());
        let (plans, planned_bytes) = plan(&mut model, flags, &options, &types, text_bytes)?;
        let mut engine = model.engine(flags, &options)?;
        // Decode is timed.
        engine.finish_packing()?;
        let cache = |&formats| engine.sequence_as(formats);
        let mut caches = about(&self.model, types.iter().map(cache).collect::<Result<Vec<_>, _>>())?;

        let recalling = pass_keys.as_ref().map_or(0, |test| test.prompt.len() * asked.len());
        let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} tokens, {eta} left")?;
        let bar = ProgressBar::new((passages.len() * context * types.len() + recalling) as u64);
        let bar = bar.with_style(style).with_message("scoring").with_finish(ProgressFinish::AndClear);
        let progress = &mut |tokens: usize| {
            advance(&bar, tokens as u64);
            ControlFlow::Continue(())
        };
        let stretches = interval::stretches(passages.len());
        let scores = about(&self.model, engine.compare_in_stretches(&mut caches, &passages, stretches, progress))?;
        let place = |pair| types.iter().position(|&known| known == pair).expect("every type has a cache");
        let run = Run {
            context,
            passages: passages.len(),
            scored_tokens: scores[0].0.tokens,
            kl_floor: rounds.then(|| scores[place(CONTROL)].0.kl_mean),
            device: engine.device().to_string(),
            kernel: engine.kernel().to_string(),
            planned_bytes,
            peak_rss_bytes: 0,
            packed_bytes: engine.plan().packed_bytes(),
            expert_cache_bytes: engine.expert_cache_bytes(),
            streaming: Cost::so_far(&engine, passages.len() * context * types.len()),
            version: env!("CARGO_PKG_VERSION"),
        };
        let mut rows = Vec::new();
        bar.set_message("pass keys");
        for &pair in &asked {
            let (score, stretches) = &scores[place(pair)];
            let formula = &plans[place(pair)].cache;
            let mut recalls = Vec::new();
            if let Some(test) = &pass_keys {
                let found = about(&self.model, engine.recall(&mut caches[place(pair)], test, progress))?;
                let keys = test.keys.iter().zip(found);
                recalls.extend(keys.map(|(key, recalled)| Recalled { position: key.position, recalled }));
            }
            rows.push(Row {
                kv: cache_choice::name(pair),
                formats: pair,
                stretches: stretches.clone(),
                intervals: Intervals::of(stretches, &scores[0].1, passages.len()),
                too_close: Vec::new(),
                bits_per_value: formula.bits_per_value(context as u64)?,
                cache_bytes: formula.bytes(context as u64)?,
                perplexity: score.perplexity,
                kl_mean: score.kl_mean,
                kl_p99: score.kl_p99,
                top1_agreement: score.top1_agreement,
                decode_tokens_per_s: score.decode.tokens_per_s(),
                pass_keys: recalls,
                run: run.clone(),
            });
        }
        bar.finish_and_clear();
        rows.iter_mut().for_each(|row| row.run.peak_rss_bytes = peak_rss_bytes());
        row::compare(&mut rows);

        let text_name = self.text.file_name().unwrap_or_default().display();
        let subject = format!("{} in {}, on {text_name}", model.spec.name, file_type(&model.spec));
        // If either output fails, the other still holds the result.
        let printed = if flags.json { output::json(&rows) } else { output::line(text::report(&rows, &subject)) };
        if let Some(file) = plot {
            file.finish(plot::draw(&subject, &rows)?.as_bytes())?;
        }
        printed.and(Ok(ExitCode::SUCCESS))
    }

    /// The key and value types of each row, in the order given and without repeats.
    fn asked(&self, flags: &Flags, options: &Options) -> Result<Vec<[CacheFormat; 2]>> {
        let one_sided = flags.cache_type_k.or(flags.cache_type_v).is_some();
        let defaults = DEFAULT_TYPES[..if one_sided { 1 } else { DEFAULT_TYPES.len() }].iter();
        let defaults = defaults.map(|&kind| Choice::Types([CacheFormat::plain(kind); 2])).collect();
        let mut asked = Vec::new();
        for choice in flags.kv.as_ref().map_or(defaults, |choices| choices.0.clone()) {
            let pair = match choice {
                Choice::Types(pair) => flags.sides_over(pair),
                Choice::Auto => {
                    let mut options = options.clone();
                    options.settings = options.settings.with_cache(flags.sides_over(BASELINE));
                    let settings = cache_choice::for_model(flags, options, &self.model)?.settings;
                    flags.sides_over([settings.key_type, settings.value_type].map(CacheFormat::plain))
                }
            };
            asked.extend((!asked.contains(&pair)).then_some(pair));
        }
        Ok(asked)
    }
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

/// A plan for each cache alone, and the main memory that the run takes with all of them. Streamed experts get what those
/// leave.
fn plan(
    model: &mut Model,
    flags: &Flags,
    options: &Options,
    types: &[[CacheFormat; 2]],
    text_bytes: u64,
) -> Result<(Vec<Plan>, u64)> {
    let options = model.split.into_iter().fold(options.clone(), Options::with_split);
    let mut extras = flags.extras();
    extras.cpu_moe_layers = model.split.map_or(extras.cpu_moe_layers, |split| split.cpu_moe_layers);
    let whole = Plan::new(&model.spec, &options.resolved()?.settings)?.with_extras(extras)?;
    let alone = |&pair| whole.with(&Settings { slots: 1, ..whole.settings.clone().with_cache(pair) });
    let plans = types.iter().map(alone).collect::<Result<Vec<_>, _>>()?;
    let caches: u64 = plans.iter().map(Plan::kv_bytes).sum();
    let own_bytes = text_bytes + comparison_bytes(model.spec.vocab());
    let planned = whole.total_bytes() - whole.kv_bytes() + caches + own_bytes;
    let memory_bytes = flags.memory.or(FreeMemory::now().map(|free| free.bytes)).unwrap_or(u64::MAX);
    let can_page = flags.memory.is_none() && whole.stream().is_none();
    let Some(spare_bytes) = memory_bytes.checked_sub(planned - if can_page { whole.weights_bytes() } else { 0 }) else {
        let [planned, caches, memory] = [planned, caches, memory_bytes].map(size);
        bail!(DoesNotFit(format!(
            "{} does not fit: it needs {planned}, {caches} of it for {} caches side by side, and {memory} is {}; \
             give fewer types or a smaller --ctx",
            model.spec.name,
            types.len(),
            if flags.memory.is_some() { "given" } else { "free" }
        )));
    };
    let least_bytes = whole.total_bytes();
    let memory_bytes = least_bytes.saturating_add(spare_bytes);
    let budget = Budget { gpu_memory_bytes: whole.gpu_bytes(), plans: vec![whole], memory_bytes };
    let full = budget.with_full_expert_caches(flags.memory.is_some()).plans.remove(0);
    model.stream = full.extras().stream;
    Ok((plans, planned + (full.total_bytes() - least_bytes)))
}

/// Where no bar can be drawn, a line for each tenth of the work.
fn advance(bar: &ProgressBar, tokens: u64) {
    let all = bar.length().unwrap_or(1);
    let before = 10 * bar.position() / all;
    bar.inc(tokens);
    if bar.is_hidden() && 10 * bar.position() / all > before {
        note(format!("{}: {} of {} tokens", bar.message(), count(bar.position()), count(all)));
    }
}
