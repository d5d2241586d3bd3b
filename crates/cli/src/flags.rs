//! The flags that every command takes.

use std::num::NonZeroUsize;

use itertools::Itertools;
use tare_engine::{Builder, Device, Draft, Engine, Kernel, Options, Spec, Stream, Streaming};
use tare_formats::{Mix, Source};
use tare_plan::{CacheFormat, Extras, Offload, Pack, Plan, Settings};

use crate::cache_choice::{Choice, Choices};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Options for every command", next_display_order = 100)]
pub struct Flags {
    /// auto, cpu or cuda[:N]. A named device that is missing is an error
    #[arg(long, global = true, default_value = "auto")]
    pub device: Device,
    /// auto, reference, scalar, avx2, avx2-vnni, avx512, avx512-vnni, avx512-bf16, neon or neon-dot. `auto` is the
    /// fastest that this machine has; `reference` is plain Candle in f32. On a GPU: tuned or portable
    #[arg(long, global = true, default_value = "auto")]
    pub kernel: Kernel,
    /// auto, on or off. Packed weights are faster, in the same bytes. `off` leaves them in the mapped file, which
    /// processes share, and so does `auto` for a model that has to page
    #[arg(long, global = true, default_value = "auto", value_name = "WHEN")]
    pub pack: Pack,
    /// With a GPU: keep the experts in main memory and run them on the CPU
    #[arg(long, global = true)]
    pub cpu_moe: bool,
    /// With a GPU: the same for the first N layers alone
    #[arg(long, global = true, value_name = "N", conflicts_with = "cpu_moe")]
    pub n_cpu_moe: Option<usize>,
    /// With a GPU: put only the last N layers on it, with their caches and the head [default: all]
    #[arg(long, global = true, value_name = "N")]
    pub gpu_layers: Option<usize>,
    /// `bench` takes a list [default: the fast physical cores that this process may use]
    #[arg(short, long, global = true, value_name = "N", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub threads: Vec<NonZeroUsize>,
    /// Cache capacity in tokens; 32k is 32768 [default: 4096; for `run`, up to 32k as the model and memory allow]
    #[arg(short = 'c', long = "ctx", visible_alias = "ctx-size", global = true, value_name = "N")]
    #[arg(value_parser = positive_tokens)]
    every_ctx: Vec<usize>,
    /// Cache type: f32, f16, bf16; t8, t4, t3, t2; s4, s3, s2; or llama.cpp's q8_0, q5_0, q4_0. KEYS/VALUES gives two, and
    /// `auto` takes the best that fits. `eval` and `bench` take a list [default: f16]
    #[arg(long = "kv", global = true, value_name = "TYPE")]
    every_kv: Vec<Choices>,
    /// Cache type of the keys alone
    #[arg(long, global = true, value_name = "TYPE")]
    pub cache_type_k: Option<CacheFormat>,
    /// Cache type of the values alone
    #[arg(long, global = true, value_name = "TYPE")]
    pub cache_type_v: Option<CacheFormat>,
    /// Stretch the model's window by this factor, with YaRN. It costs some quality at any length
    #[arg(long, global = true, value_name = "FACTOR", value_parser = yarn_factor)]
    pub yarn: Option<f64>,
    /// The window that --yarn stretches [default: the one that the model was trained on]
    #[arg(long, global = true, value_name = "N", value_parser = positive_tokens, requires = "yarn")]
    pub yarn_orig_ctx: Option<usize>,
    /// Saved states that each conversation with a hybrid or gpt-oss may hold, so that its next prompt is not read from
    /// the start [default: 3]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(..=1024))]
    pub snapshots: Option<u16>,
    /// Tokens per prefill step. 1 sends every token down the decode path
    #[arg(long, global = true, value_name = "N", value_parser = positive_tokens)]
    pub chunk: Option<usize>,
    /// Print one JSON value on stdout, and nothing else there
    #[arg(long, global = true)]
    pub json: bool,
    /// Print tables in Markdown, ready to paste
    #[arg(long, global = true, conflicts_with = "json")]
    pub markdown: bool,
    /// The last that was given of each.
    #[arg(skip)]
    pub ctx: Option<usize>,
    #[arg(skip)]
    pub kv: Option<Choices>,
    /// Set by a command that keeps prefixes on disk.
    #[arg(skip)]
    uses_disk: bool,
    /// Set by a command that speculates.
    #[arg(skip)]
    pub draft: Draft,
    #[arg(skip)]
    pub draft_tokens: Option<usize>,
    /// Set by a command that can stream experts, and by one that runs within a bound.
    #[arg(skip)]
    pub streaming: Streaming,
    #[arg(skip)]
    pub memory: Option<u64>,
}

impl Flags {
    /// Call it once they are parsed.
    pub fn settled(self) -> Self {
        Self { ctx: self.every_ctx.last().copied(), kv: self.every_kv.last().cloned(), ..self }
    }

    /// Those that were given with several values, each with its key in `--for`.
    pub fn repeated(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let context = (!self.every_ctx.iter().all_equal()).then_some(("--ctx", "ctx"));
        context.into_iter().chain((!self.every_kv.iter().all_equal()).then_some(("--kv", "kv")))
    }

    /// Those of the list, or else the default.
    pub fn thread_counts(&self) -> Vec<Option<NonZeroUsize>> {
        if self.threads.is_empty() { vec![None] } else { self.threads.iter().copied().map(Some).collect() }
    }

    /// With one member of each list.
    pub fn with_one_of_each(&self, kv: Choice, threads: Option<NonZeroUsize>) -> Self {
        Self { kv: Some(Choices(vec![kv])), threads: Vec::from_iter(threads), ..self.clone() }
    }

    /// A model's headers, with any YaRN, and as a GGUF of another type if that is given.
    pub fn read(&self, source: &Source, quant: Option<Mix>) -> anyhow::Result<Spec> {
        let spec = self.scaled(Spec::read(source)?)?;
        Ok(quant.map(|mix| spec.with_mix(mix)).transpose()?.unwrap_or(spec))
    }

    /// With any YaRN.
    pub fn scaled(&self, spec: Spec) -> tare_formats::Result<Spec> {
        self.yarn.map_or(Ok(spec.clone()), |factor| spec.with_yarn(factor, self.yarn_orig_ctx))
    }

    /// The keys' type and the values'. `auto` stands as the default until [`crate::cache_choice`] decides it.
    pub fn cache_formats(&self) -> [CacheFormat; 2] {
        match self.kv.as_ref().and_then(|choices| choices.0.first()) {
            Some(&Choice::Types(pair)) => self.sides_over(pair),
            _ => self.sides_over(Default::default()),
        }
    }

    /// `pair`, but for a side that has a flag of its own.
    pub fn sides_over(&self, [keys, values]: [CacheFormat; 2]) -> [CacheFormat; 2] {
        [self.cache_type_k.unwrap_or(keys), self.cache_type_v.unwrap_or(values)]
    }

    pub fn kv_is_auto(&self) -> bool {
        self.kv.as_ref().is_some_and(|choices| choices.0.contains(&Choice::Auto))
    }

    pub fn options(&self) -> Options {
        let mut options = Options { device: self.device, kernel: self.kernel, ..Options::default() };
        let settings = &mut options.settings;
        settings.context_tokens = self.ctx.unwrap_or(settings.context_tokens);
        [settings.key_type, settings.value_type] = self.cache_formats().map(CacheFormat::kind);
        settings.chunk_tokens = self.chunk.unwrap_or(settings.chunk_tokens);
        settings.threads = self.threads.first().map_or(settings.threads, |threads| threads.get());
        let offload = Offload {
            layers: self.gpu_layers,
            cpu_moe: self.cpu_moe || self.n_cpu_moe.is_some_and(|layers| layers > 0),
        };
        settings.gpu = (offload != Offload::default() || self.n_cpu_moe.is_some()).then_some(offload);
        options
    }

    pub fn extras(&self) -> Extras {
        let mut extras = Extras::default().with_cache(self.cache_formats());
        extras.snapshots = self.snapshots.map_or(extras.snapshots, usize::from);
        extras.cpu_moe_layers = self.n_cpu_moe;
        extras.pack = if self.kernel == Kernel::Reference { Pack::Off } else { self.pack };
        extras.uses_disk = self.uses_disk;
        extras.stream = (self.streaming == Streaming::On).then(|| Stream::least(self.chunk.is_some()));
        extras
    }

    pub fn with_disk(&self, uses_disk: bool) -> Self {
        Self { uses_disk, ..self.clone() }
    }

    pub fn with_draft(&self, draft: Draft, draft_tokens: Option<usize>) -> Self {
        Self { draft, draft_tokens, ..self.clone() }
    }

    /// With the flags that `settings` has no field for.
    pub fn plan(&self, spec: &Spec, settings: &Settings) -> tare_plan::Result<Plan> {
        Plan::new(spec, settings)?.with_extras(self.extras())?.with_draft(&self.draft, self.draft_tokens)
    }

    /// With the flags that `options` has no field for.
    pub fn builder<'a>(&self, spec: &'a Spec, options: &Options) -> Builder<'a> {
        let builder = Engine::builder(spec).options(options.clone()).extras(self.extras()).draft(self.draft.clone());
        let builder = self.chunk.into_iter().fold(builder.stream_experts(self.streaming), Builder::chunk_tokens);
        let builder = self.memory.into_iter().fold(builder, Builder::memory_bytes);
        self.draft_tokens.into_iter().fold(builder, Builder::draft_tokens)
    }

    /// For a command that knows how many tokens it will feed: a cache of just that size, unless `--ctx` says more.
    pub fn options_for(&self, tokens: usize) -> anyhow::Result<Options> {
        let mut options = self.options();
        let capacity = self.ctx.unwrap_or(tokens);
        anyhow::ensure!(tokens <= capacity, "{tokens} tokens do not fit a context of {capacity}; raise --ctx");
        options.settings.context_tokens = capacity;
        Ok(options)
    }
}

/// A count of tokens, where `32k` is 32,768.
pub fn tokens(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let count = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    count.map(|count| count as usize).ok_or_else(|| "expected a count of tokens, such as 4096 or 32k".into())
}

pub fn positive_tokens(text: &str) -> Result<usize, String> {
    tokens(text).and_then(|count| if count == 0 { Err("must be at least 1".into()) } else { Ok(count) })
}

pub fn yarn_factor(text: &str) -> Result<f64, String> {
    let factor = text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 1.0);
    factor.ok_or_else(|| "expected a factor of at least 1, such as 4".into())
}
