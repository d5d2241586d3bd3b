//! One row's model, loaded and filled to its depth, from which samples are taken.

use std::time::Instant;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_engine::{Backing, CacheType, Device, Engine, ExpertReads, Feed, Sequence, Tokenizer};
use tare_engine::{card, measure_bandwidth, measure_gpu_bandwidth, peak_rss_bytes, processor_name};
use tare_formats::Mix;
use tare_plan::{GpuPlan, Parameters};

use super::profile::Profiles;
use super::row::{Phase, Row, Sample};
use crate::args::bound::BoundArgs;
use crate::args::flags::Flags;
use crate::machine;
use crate::model::{Admitted, ModelArg, about};
use crate::output::plan::file_type;
use crate::output::streaming::Cost;

const WARM_UP_TOKENS: usize = 64;
/// A smaller model may sit in the processor's caches, and memory bandwidth then says nothing of it.
const SMALLEST_PROBE_BYTES: u64 = 128_000_000;

/// One combination of the lists.
pub(super) struct Case<'a> {
    pub model: &'a str,
    pub flags: Flags,
    pub bound: &'a BoundArgs,
    pub batch: usize,
    pub depth: usize,
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    pub random_weights: bool,
    pub quant: Option<Mix>,
    pub profile: bool,
}

pub(super) struct Run<'a> {
    case: &'a Case<'a>,
    engine: Engine,
    sequences: Vec<Sequence>,
    /// Unused, but a real run pays for it in time and memory. A model that has none can still be timed.
    tokenizer: Option<Tokenizer>,
    random: StdRng,
    first_token_s: f64,
    packing_s: f64,
    samples: Vec<Sample>,
    /// Prefill's and decode's.
    profiles: [Profiles; 2],
    prefill_reads: ExpertReads,
    decode_reads: ExpertReads,
}

impl Case<'_> {
    /// Holds the row against the memory, and then fetches what it needs.
    pub fn admit(&self) -> Result<Admitted> {
        let flags = &self.flags;
        let mut options = flags.options_for((self.depth + self.prompt_tokens.max(self.decode_tokens)).max(1))?;
        options.settings.slots = self.batch;
        self.bound.stream.apply(&mut options.settings);
        if self.random_weights {
            options.settings.backing = Backing::Random;
            ModelArg::read(self.model, flags, self.quant)?.admit(&options, self.bound.memory)
        } else {
            ModelArg::to_generate(self.model, flags, self.quant)?.admit(&options, self.bound.memory)?.fetched(flags)
        }
    }
}

impl<'a> Run<'a> {
    pub fn load(case: &'a Case) -> Result<Self> {
        let admitted = case.admit()?;
        let started = Instant::now();
        let tokenizer = admitted.model.tokenizer().ok();
        let engine = admitted.load()?;
        let mut run = Self {
            case,
            sequences: (0..case.batch).map(|_| engine.sequence()).collect::<Result<_, _>>()?,
            engine,
            tokenizer,
            random: StdRng::seed_from_u64(1),
            first_token_s: 0.0,
            packing_s: 0.0,
            samples: Vec::new(),
            profiles: [Phase::Prefill, Phase::Decode].map(Profiles::new),
            prefill_reads: ExpertReads::default(),
            decode_reads: ExpertReads::default(),
        };
        run.feed(0..1, 0, 1, 1)?;
        run.first_token_s = started.elapsed().as_secs_f64();
        about(case.model, run.engine.finish_packing())?;
        run.packing_s = started.elapsed().as_secs_f64() - run.first_token_s;
        let warm_up =
            if case.depth > 0 { case.depth } else { WARM_UP_TOKENS.min(admitted.plan.settings.context_tokens) };
        for sequence in 0..case.batch {
            run.feed(sequence..sequence + 1, 0, warm_up, warm_up)?;
        }
        Ok(run)
    }

    /// Feeds some sequences `count` random tokens after their first `depth`, `step` a call, and returns the tokens a second
    /// and what streamed experts cost.
    fn feed(
        &mut self,
        which: std::ops::Range<usize>,
        depth: usize,
        count: usize,
        step: usize,
    ) -> Result<(f64, ExpertReads)> {
        let sequences = &mut self.sequences[which];
        for sequence in sequences.iter_mut() {
            sequence.truncate(depth);
            self.engine.resume(sequence)?;
            if depth > 0 {
                sequence.snapshot()?;
            }
        }
        if self.case.profile {
            self.engine.take_profile();
        }
        let vocab = self.engine.vocab() as u32;
        let tokens = Vec::from_iter((0..sequences.len() * count).map(|_| self.random.random_range(0..vocab)));
        let earlier_reads = self.engine.expert_reads();
        let begun = Instant::now();
        for piece in tokens.chunks(sequences.len() * step) {
            about(self.case.model, advance(&mut self.engine, sequences, piece))?;
        }
        let rate = tokens.len() as f64 / begun.elapsed().as_secs_f64();
        Ok((rate, self.engine.expert_reads().since(earlier_reads)))
    }

    pub fn sample(&mut self) -> Result<()> {
        let prefill_tokens_per_s = self.time(Phase::Prefill)?;
        let decode_tokens_per_s = self.time(Phase::Decode)?;
        self.samples.push(Sample { prefill_tokens_per_s, decode_tokens_per_s });
        Ok(())
    }

    fn time(&mut self, phase: Phase) -> Result<Option<f64>> {
        let case = self.case;
        let (batch, count, step) = match phase {
            Phase::Prefill => (1, case.prompt_tokens, case.prompt_tokens),
            Phase::Decode => (case.batch, case.decode_tokens, 1),
        };
        if count == 0 {
            return Ok(None);
        }
        let (rate, reads) = self.feed(0..batch, case.depth, count, step)?;
        match phase {
            Phase::Prefill => self.prefill_reads += reads,
            Phase::Decode => self.decode_reads += reads,
        }
        if case.profile {
            self.profiles[phase as usize].add(self.engine.take_profile(), batch * count);
        }
        Ok(Some(rate))
    }

    pub fn finish(self) -> Result<Row> {
        let Self {
            case,
            engine,
            sequences,
            tokenizer,
            first_token_s,
            packing_s,
            samples,
            profiles,
            prefill_reads,
            decode_reads,
            ..
        } = self;
        let prefill_streaming = Cost::of(prefill_reads, samples.len() * case.prompt_tokens);
        let decode_streaming = Cost::of(decode_reads, samples.len() * case.batch * case.decode_tokens);
        let plan = engine.plan();
        let parameters = Parameters::count(plan.spec());
        // A recurrent state counts once, though it is written as well as read.
        let cache_bytes = plan.cache.bytes((case.depth + case.decode_tokens / 2) as u64)? * case.batch as u64;
        let is_step_known = case.batch == 1 || parameters.active == parameters.total;
        let mut row = Row {
            model: case.model.into(),
            prefill_tokens_per_s: None,
            decode_tokens_per_s: None,
            samples,
            quant: file_type(plan.spec()),
            random_weights: case.random_weights,
            kv: CacheType::pair_name(plan.settings.cache_types()),
            depth: case.depth,
            batch: case.batch,
            prompt_tokens: case.prompt_tokens,
            decode_tokens: case.decode_tokens,
            context: plan.settings.context_tokens,
            chunk: plan.pass_tokens(),
            packed_bytes: engine.packed_bytes(),
            expert_cache_bytes: engine.expert_cache_bytes(),
            streaming: decode_streaming.or(prefill_streaming).unwrap_or_default(),
            prefill_streaming,
            first_token_s,
            packing_s,
            read_bytes_per_token: plan.read_bytes_per_token(),
            read_bytes_per_step: is_step_known.then(|| plan.read_bytes_per_token() + cache_bytes),
            planned_bytes: plan.total_bytes(),
            peak_rss_bytes: peak_rss_bytes(),
            gpu_planned_bytes: plan.gpu.as_ref().map(GpuPlan::total_bytes),
            gpu_used_bytes: machine::used_on_gpu(engine.device())?,
            total_parameters: parameters.total,
            active_parameters: parameters.active,
            device: engine.device().to_string(),
            kernel: engine.kernel().to_string(),
            threads: plan.settings.threads,
            processor: match engine.device() {
                Device::Cuda(ordinal) => format!("{} and {}", card(ordinal)?.name, processor_name()),
                _ => processor_name(),
            },
            version: env!("CARGO_PKG_VERSION").into(),
            bandwidth_bytes_per_s: None,
            decode_bandwidth_share: None,
            busy_share: None,
            profile: profiles.iter().flat_map(Profiles::spent).collect(),
            threading: profiles.iter().filter_map(Profiles::threading).collect(),
        };
        // The probe takes the place of the weights, so the process stays within its plan.
        let probe_bytes = plan.gpu.as_ref().map_or(plan.weights_bytes(), |gpu| gpu.weights_bytes);
        let is_split = plan.is_split();
        let stands_in = plan.gpu.is_some() && engine.device() == Device::Cpu;
        let device = engine.device();
        drop((engine, sequences, tokenizer));
        if case.decode_tokens > 0 && probe_bytes >= SMALLEST_PROBE_BYTES && !stands_in && !is_split {
            row.bandwidth_bytes_per_s = Some(match device {
                Device::Cuda(ordinal) => measure_gpu_bandwidth(ordinal, probe_bytes)?,
                _ => measure_bandwidth(row.threads, probe_bytes)?,
            });
        }
        Ok(row.summed_up())
    }
}

/// Shares out `tokens` equally. Several sequences go in one step.
fn advance(engine: &mut Engine, sequences: &mut [Sequence], tokens: &[u32]) -> tare_engine::Result<()> {
    if let [sequence] = sequences {
        return engine.feed(sequence, tokens).map(drop);
    }
    let shares = tokens.chunks(tokens.len() / sequences.len());
    let mut feeds: Vec<Feed> =
        sequences.iter_mut().zip(shares).map(|(sequence, tokens)| Feed { sequence, tokens }).collect();
    engine.step(&mut feeds).map(drop)
}
