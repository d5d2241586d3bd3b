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
use tare_engine::{CacheType, Kernel, Machine, Options, PassKeyTest, Source, Spec, comparison_bytes, peak_rss_bytes};

use self::row::{Intervals, Recalled, Row, Run};
use crate::args::bound::BoundArgs;
use crate::args::cache::Kv;
use crate::args::flags::Flags;

use crate::model::{Admitted, ModelArg, about};
use crate::output::advice::{self, DoesNotFit};
use crate::output::plan::file_type;
use crate::output::saving::{Inputs, Saving};
use crate::output::streaming::Cost;
use crate::output::table::{count, size};
use crate::output::{self, note, notes};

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
    #[command(flatten)]
    bound: BoundArgs,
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
        self.bound.stream.apply(&mut options.settings);
        let mut model = ModelArg::to_generate(&self.model, flags)?;
        let asked = self.asked(flags, &model.spec, &options)?;
        options.settings = options.settings.with_cache(BASELINE);
        if matches!(model.source, Source::Hub(_)) {
            // The whole plan needs the tokenizer. What does not fit with one cache is not downloaded for that.
            model = model.admit(&options, self.bound.memory)?.fetched(flags)?.model;
        }
        let tokenizer = model.tokenizer()?;
        let passages = passages::split(&tokenizer, &text, length, self.passages.get())
            .with_context(|| self.text.display().to_string())?;
        let context = passages[0].len() - 1;
        let pass_keys = match self.pass_keys {
            0 => None,
            keys => PassKeyTest::new(&tokenizer, &passages[0][..context], keys.into())
                .inspect_err(|cause| note(format!("no pass-key test: {cause}")))
                .ok(),
        };
        // For each token: its text in three forms, then its id and a score for each type, with room to grow.
        let text_bytes =
            (passages.len() * context) as u64 * (3 * passages::TOKEN_BYTES + 16 * (asked.len() as u64 + 3));
        drop((tokenizer, text));
        tare_heap::give_back();
        if context <= tare_quant::tiers::WINDOW_TOKENS && asked.iter().flatten().any(|it| it.is_tiered()) {
            note(format!("warning: {context} tokens all stay in a tiered type's f16 window, so it is not tested"));
        }

        let uses_gpu = Machine::here(&options, None)?.gpu_origin.is_some();
        let rounds = avoid_rounding(&mut options, &model.spec, uses_gpu);
        let mut types = vec![BASELINE];
        for pair in asked.iter().copied().chain(rounds.then_some(CONTROL)) {
            if !types.contains(&pair) {
                types.push(pair);
            }
        }
        options.settings.context_tokens = context;
        options.settings.slots = types.len();
        options.settings.other_caches = types[1..].to_vec();
        let own_bytes = text_bytes + comparison_bytes(model.spec.vocab());
        let admitted = self.admit(model, &options, own_bytes)?;
        let mut engine = admitted.load()?;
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
            planned_bytes: admitted.plan.total_bytes() + own_bytes,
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
            let formula = admitted.plan.with(&admitted.plan.settings.clone().with_cache(pair))?.cache;
            let mut recalls = Vec::new();
            if let Some(test) = &pass_keys {
                let found = about(&self.model, engine.recall(&mut caches[place(pair)], test, progress))?;
                let keys = test.keys.iter().zip(found);
                recalls.extend(keys.map(|(key, recalled)| Recalled { position: key.position, recalled }));
            }
            rows.push(Row {
                kv: CacheType::pair_name(pair),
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
        let subject = format!("{} in {}, on {text_name}", admitted.model.spec.name, file_type(&admitted.model.spec));
        // If either output fails, the other still holds the result.
        let printed = if flags.json { output::json(&rows) } else { output::line(text::report(&rows, &subject)) };
        if let Some(file) = plot {
            file.finish(plot::draw(&subject, &rows)?.as_bytes())?;
        }
        printed.and(Ok(ExitCode::SUCCESS))
    }

    /// The key and value types of each row, in the order given and without repeats.
    fn asked(&self, flags: &Flags, spec: &Spec, options: &Options) -> Result<Vec<[CacheType; 2]>> {
        let is_one_sided = flags.cache_type_k.or(flags.cache_type_v).is_some();
        let defaults = if is_one_sided { &DEFAULT_TYPES[..1] } else { &DEFAULT_TYPES };
        let defaults = defaults.iter().map(|&kind| Kv::Types([kind; 2])).collect();
        let mut asked = Vec::new();
        for kv in flags.kv.as_ref().map_or(defaults, |list| list.0.clone()) {
            let mut settings = flags.with_one_of_each(kv, flags.threads.first().copied()).options().settings;
            if kv == Kv::Auto {
                settings.context_tokens = options.settings.context_tokens;
                settings.streaming = options.settings.streaming;
                let choice = Machine::here(options, self.bound.memory)?.plan([(spec, &settings)])?;
                notes::of_choice(&choice);
                settings = choice.budget.plans[0].settings.clone();
            }
            if !asked.contains(&settings.cache_types()) {
                asked.push(settings.cache_types());
            }
        }
        Ok(asked)
    }

    /// Plans the model with all of its caches, beside the text and the scores.
    fn admit(&self, model: ModelArg, options: &Options, own_bytes: u64) -> Result<Admitted> {
        let mut machine = Machine::here(options, self.bound.memory)?;
        machine.limits.add(move |_| own_bytes);
        let choice = machine.plan([(&model.spec, &options.settings)])?;
        notes::of_choice(&choice);
        let budget = choice.budget;
        let plan = budget.plans[0].clone();
        if !budget.is_admitted() {
            let (needed, caches, limit) = match &plan.gpu {
                Some(gpu) if budget.overfills_gpu() => (gpu.total_bytes(), gpu.kv_bytes, budget.limits.gpu_bytes),
                _ => (budget.total_bytes(), plan.kv_bytes(), budget.limits.host_bytes),
            };
            let [needed, caches, limit] = [needed, caches, limit].map(size);
            // The cache types and their count are what is being tested.
            let mut remedies = tare_engine::remedies(&[model.source], &budget);
            remedies.retain(|remedy| remedy.cache_type.is_none() && remedy.slots.is_none());
            let advice = if remedies.is_empty() { String::new() } else { format!("\n{}", advice::describe(&remedies)) };
            bail!(DoesNotFit(format!(
                "{} does not fit{}: it needs {needed}, {caches} of it for {} caches side by side, and {limit} is {}; \
                 give fewer types or a smaller --ctx{advice}",
                model.spec.name,
                if budget.overfills_gpu() { " the GPU" } else { "" },
                plan.settings.slots,
                if budget.limits.is_bound && !budget.overfills_gpu() { "given" } else { "free" }
            )));
        }
        Ok(Admitted { model, machine, plan })
    }
}

/// Rounding activations turns any change, however small, into noise of the rounding's size. This takes a kernel that
/// does not round, unless one was asked for, and returns whether the weights or the kernel still make it happen.
fn avoid_rounding(options: &mut Options, spec: &Spec, uses_gpu: bool) -> bool {
    if !uses_gpu && options.kernel == Kernel::Auto && Kernel::Auto.rounds_to_bf16() {
        options.kernel = Kernel::fastest_in_f32();
    }
    let in_blocks = spec.tensors.iter().any(|tensor| tensor.bytes < 2 * tensor.shape.iter().product::<u64>());
    options.kernel != Kernel::Reference && (in_blocks || options.kernel.rounds_to_bf16() || uses_gpu)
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
