//! The flags that every command takes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use itertools::Itertools;
use tare_engine::{CacheType, CpuExperts, Device, Kernel, Options, Pack, Spec, Split};

use crate::args::cache::{Kv, KvList};
use crate::args::images::ImageArgs;
use crate::args::numbers::{positive_tokens, yarn_factor};
use crate::template;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Shared options", next_display_order = 100)]
pub struct Flags {
    /// auto, cpu or cuda[:N]. A named device that is missing is an error
    #[arg(long, global = true, default_value = "auto")]
    pub device: Device,
    /// auto, reference, scalar, avx2, avx2-vnni, avx512, avx512-vnni, avx512-bf16, amx, neon, neon-dot or neon-i8mm. `auto` is the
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
    /// Cache type. f32, f16 and bf16 are floats. t8, t4, t3 and t2 keep the first and newest tokens in f16 and the rest in
    /// so many bits. s4, s3 and s2 take the same bytes and round with more care, but are slow on a GPU. q8_0, q5_0 and q4_0
    /// are llama.cpp's. KEYS/VALUES gives two, and `auto` takes the best that fits. `eval` and `bench` take a list [default: f16]
    #[arg(long = "kv", global = true, value_name = "TYPE")]
    every_kv: Vec<KvList>,
    /// Cache type of the keys alone
    #[arg(long, global = true, value_name = "TYPE")]
    pub cache_type_k: Option<CacheType>,
    /// Cache type of the values alone
    #[arg(long, global = true, value_name = "TYPE")]
    pub cache_type_v: Option<CacheType>,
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
    pub kv: Option<KvList>,
    /// Of the commands that take one.
    #[arg(skip)]
    pub mmproj: Option<PathBuf>,
}

impl Flags {
    /// Call it once they are parsed.
    pub fn with_last_values(self) -> Self {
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
    pub fn with_one_of_each(&self, kv: Kv, threads: Option<NonZeroUsize>) -> Self {
        Self { kv: Some(KvList(vec![kv])), threads: Vec::from_iter(threads), ..self.clone() }
    }

    /// For a command of so many models.
    pub fn with_mmproj(&self, images: &ImageArgs, models: usize) -> anyhow::Result<Self> {
        anyhow::ensure!(images.mmproj.is_none() || models == 1, "--mmproj goes with one MODEL, and no other");
        Ok(Self { mmproj: images.mmproj.clone(), ..self.clone() })
    }

    /// The model with the YaRN and the mmproj that the flags give, if any.
    pub fn applied_to(&self, mut spec: Spec) -> tare_formats::Result<Spec> {
        if let Some(path) = &self.mmproj {
            spec = spec.with_mmproj(path)?;
        }
        match self.yarn {
            Some(factor) => spec.with_yarn(factor, self.yarn_orig_ctx),
            None => Ok(spec),
        }
    }

    /// The keys' type and the values'. `auto` stands as the default until the planner decides it.
    pub fn cache_types(&self) -> [CacheType; 2] {
        let [keys, values] = match self.kv.as_ref().and_then(|list| list.0.first()) {
            Some(&Kv::Types(pair)) => pair,
            _ => Default::default(),
        };
        [self.cache_type_k.unwrap_or(keys), self.cache_type_v.unwrap_or(values)]
    }

    pub fn kv_is_auto(&self) -> bool {
        self.kv.as_ref().is_some_and(|list| list.0.contains(&Kv::Auto))
    }

    pub fn options(&self) -> Options {
        let mut options = Options { device: self.device, kernel: self.kernel, ..Options::default() };
        let settings = &mut options.settings;
        settings.context_tokens = self.ctx.unwrap_or(settings.context_tokens);
        [settings.key_type, settings.value_type] = self.cache_types();
        settings.auto.key_type = self.kv_is_auto() && self.cache_type_k.is_none();
        settings.auto.value_type = self.kv_is_auto() && self.cache_type_v.is_none();
        settings.chunk_tokens = self.chunk.unwrap_or(settings.chunk_tokens);
        settings.auto.chunk = self.chunk.is_none();
        settings.threads = self.threads.first().map_or(settings.threads, |threads| threads.get());
        settings.snapshots = self.snapshots.map_or(settings.snapshots, usize::from);
        settings.pack = self.pack;
        template::count_helper(settings);
        let cpu_experts = match self.n_cpu_moe {
            Some(layers) => CpuExperts::FirstLayers(layers),
            None if self.cpu_moe => CpuExperts::All,
            None => CpuExperts::None,
        };
        let split = Split { gpu_layers: self.gpu_layers, cpu_experts };
        settings.gpu = (split != Split::default()).then_some(split);
        options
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
