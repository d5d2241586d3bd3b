mod interval;
mod passages;
mod plot;
mod recall;
mod row;
mod scoring;
mod subject;
mod text;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tare_engine::{CacheType, Kernel, Machine, Options, Source, Spec, comparison_bytes};
use tare_formats::Mix;

use self::recall::RecallArgs;
use self::scoring::Work;
use self::subject::{BASELINE, Subject};
use crate::args::bound::BoundArgs;
use crate::args::cache::Kv;
use crate::args::flags::Flags;
use crate::model::ModelArg;
use crate::output::saving::{Inputs, Saving};
use crate::output::{self, note, notes};

const PASSAGE_TOKENS: usize = 1024;
const DEFAULT_TYPES: [CacheType; 4] = [CacheType::F16, CacheType::T8, CacheType::Q4_0, CacheType::T4];
const EXAMPLES: &str = "\
Examples:
  tare eval m.gguf --text book.txt --kv f16,q8_0,t4
  tare eval m.gguf --text code.rs --kv t8,t8/t4,t4 -c 8k --plot quality.svg      t8/t4 is t8 keys, t4 values
  tare eval m-bf16.gguf m-q8_0.gguf m-q4_k_m.gguf --text book.txt --passages 8 --json
  tare eval Qwen/Qwen3-0.6B --quant Q8_0,Q4_K_M --kv f16,t4 --text book.txt --plot quality.svg";

/// Measure what smaller weights and cache types cost in quality, on your own text
///
/// Reads passages of --ctx tokens [default: 1024] into a cache of each type in --kv [default: f16,t8,q4_0,t4, or with several
/// models f16], and scores the second half of each against the first model with an f16 cache. A token attends only to what
/// its cache has stored, as in decoding. Models are loaded one at a time.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUF files, checkpoint folders or hub names. The first is the base of every row
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// Also score the first model in these types, quantised as it loads
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    quant: Vec<Mix>,
    /// A UTF-8 file. Only as much is scored as the passages need
    #[arg(long, value_name = "F")]
    text: PathBuf,
    /// Score at most this many passages, from the start of the text
    #[arg(long, value_name = "N", default_value = "1")]
    passages: NonZeroUsize,
    /// Draw divergence against the cache's bits, or with several models against total bytes
    #[arg(long, value_name = "F.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    recall: RecallArgs,
    #[command(flatten)]
    bound: BoundArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let [plot, recall_plot] = [&self.plot, &self.recall.plot].map(|path| self.svg(path.as_deref()));
        let (plot, recall_plot) = (plot?, recall_plot?);
        ensure!(plot.is_none() || self.plot != self.recall.plot, "--plot and --pass-key-plot name the same file");
        let (subjects, work) = self.prepare(flags)?;
        let rows = scoring::score(subjects, &work)?;

        let subject = text::subject(&rows);
        // If one output fails, the others still hold the result.
        let printed = if flags.json { output::json(&rows) } else { output::line(text::report(&rows, &subject)) };
        let drawn = plot.map(|file| file.finish(plot::divergence(&subject, &rows)?.as_bytes())).transpose();
        let recalled = recall_plot.map(|file| file.finish(plot::recall(&subject, &rows)?.as_bytes())).transpose();
        printed.and(drawn).and(recalled).and(Ok(ExitCode::SUCCESS))
    }

    fn svg(&self, path: Option<&Path>) -> Result<Option<Saving>> {
        let models = Vec::from_iter(self.models.iter().map(String::as_str));
        path.map(|path| Saving::svg(path, &Inputs { models: &models, files: &[&self.text] })).transpose()
    }

    /// Everything that can be refused is refused here, before anything is scored.
    fn prepare(&self, flags: &Flags) -> Result<(Vec<Subject>, Work)> {
        let length = flags.ctx.unwrap_or(PASSAGE_TOKENS);
        let text = passages::read(&self.text, length.saturating_mul(self.passages.get()))?;
        let mut options = flags.options();
        // A token spans at least a byte, and a start token may come first.
        options.settings.context_tokens = length.min(text.len() + 1);
        self.bound.stream.apply(&mut options.settings);
        let mut models = self.read(flags)?;
        let asked = self.asked(flags, &models, &options)?;
        options.settings = options.settings.with_cache(BASELINE);
        if models.iter().any(|model| matches!(model.source, Source::Hub(_))) {
            // The whole plan needs the tokenizer. What does not fit with one cache is not downloaded for that.
            let admitted: Vec<_> = models.into_iter().map(|it| it.admit(&options, self.bound.memory)).try_collect()?;
            models = admitted.into_iter().map(|it| it.fetched(flags).map(|it| it.model)).try_collect()?;
        }

        let split = |tokenizer: &_| {
            passages::split(tokenizer, &text, length, self.passages.get())
                .with_context(|| self.text.display().to_string())
        };
        let tokenizer = models[0].tokenizer()?;
        let passages = split(&tokenizer)?;
        let trials = self.recall.trials(&tokenizer, &passages)?;
        drop(tokenizer);
        for other in models[1..].iter().filter(|it| it.quant.is_none() && it.spec.tokenizer_size != Some((0, 0))) {
            let is_same = split(&other.tokenizer()?)? == passages;
            ensure!(is_same, "{} splits the text into other tokens than {} does", other.name, models[0].name);
        }
        drop(text);
        tare_heap::give_back();
        let uses_gpu = Machine::here(&options, None)?.gpu_origin.is_some();
        let rounds = avoid_rounding(&mut options, &models[0].spec, uses_gpu);
        let work = Work { text: passages::Named::of(&self.text)?, passages, trials, asked, rounds };
        let context = work.context();
        if context <= tare_quant::tiers::WINDOW_TOKENS && work.asked.iter().flatten().any(|it| it.is_tiered()) {
            note(format!("warning: {context} tokens all stay in a tiered type's f16 window, so it is not tested"));
        }

        options.settings.context_tokens = context;
        let own_bytes = work.held_bytes(models.len()) + comparison_bytes(models[0].spec.vocab());
        let subject = |(index, model)| {
            let types = if index == 0 { subject::base_types(&work.asked, rounds) } else { work.asked.clone() };
            Subject::admit(model, types, &options, self.bound.memory, own_bytes)
        };
        Ok((models.into_iter().enumerate().map(subject).try_collect()?, work))
    }

    /// The base, the base in each other type, and the other models.
    fn read(&self, flags: &Flags) -> Result<Vec<ModelArg>> {
        let retyped = self.quant.iter().unique_by(|mix| mix.to_string()).map(|&mix| (&self.models[0], Some(mix)));
        let mut named = self.models.iter().map(|name| (name, None));
        let all = named.next().into_iter().chain(retyped).chain(named);
        let models: Vec<_> = all.map(|(name, quant)| ModelArg::to_generate(name, flags, quant)).try_collect()?;
        let base = &models[0];
        for other in &models {
            let [own, wanted] = [other, base].map(|model| model.spec.vocab());
            ensure!(own == wanted, "{} has a vocabulary of {own}, and {} one of {wanted}", other.name, base.name);
        }
        Ok(models)
    }

    /// The key and value types of each row, in the order given and without repeats.
    fn asked(&self, flags: &Flags, models: &[ModelArg], options: &Options) -> Result<Vec<[CacheType; 2]>> {
        let is_one_sided = flags.cache_type_k.or(flags.cache_type_v).is_some();
        let defaults = if is_one_sided || models.len() > 1 { &DEFAULT_TYPES[..1] } else { &DEFAULT_TYPES };
        let defaults = defaults.iter().map(|&kind| Kv::Types([kind; 2])).collect();
        let mut asked = Vec::new();
        for kv in flags.kv.as_ref().map_or(defaults, |list| list.0.clone()) {
            let mut settings = flags.with_one_of_each(kv, flags.threads.first().copied()).options().settings;
            if kv == Kv::Auto {
                settings.context_tokens = options.settings.context_tokens;
                settings.streaming = options.settings.streaming;
                let choice = Machine::here(options, self.bound.memory)?.plan([(&models[0].spec, &settings)])?;
                notes::of_choice(&choice);
                settings = choice.budget.plans[0].settings.clone();
            }
            if !asked.contains(&settings.cache_types()) {
                asked.push(settings.cache_types());
            }
        }
        Ok(asked)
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
