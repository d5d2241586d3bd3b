use std::num::NonZeroUsize;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};
use tare_engine::{Backing, Engine, Feed, Sequence, measure_bandwidth, peak_rss_bytes};
use tare_formats::{Mix, Source, Weights};
use tare_plan::{GpuPlan, Parameters};

use crate::admission::{self, DoesNotFit};
use crate::cache_choice;
use crate::flags::{self, Flags};
use crate::model::{self, Model, about};
use crate::table::{count, size, table};
use crate::{memory, output};

const WARM_UP_TOKENS: usize = 64;
/// A smaller model may sit in the processor's caches, and memory bandwidth then says nothing of it.
const SMALLEST_PROBE_BYTES: u64 = 128_000_000;
const EXAMPLES: &str = "\
Examples:
  tare bench Qwen3-4B-Q4_K_M.gguf Qwen3-30B-A3B-Q4_K_M.gguf
  tare bench m.gguf -p 0 -n 32 -d 4k --kv q8_0      decode only, deep in a conversation
  tare bench Qwen/Qwen3-4B Qwen/Qwen3-30B-A3B --random-weights --quant Q4_K_M      with no download
  tare bench m.gguf --kernel avx2 -t 4 --json";

/// Time prefill and decode, for one model or several side by side
///
/// Feeds random token ids and reports the median. Each model runs in a process of its own, so its peak memory is its
/// own. The cache holds -d plus the larger of -p and -n, unless --ctx is given.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUF files, checkpoint folders or hub names
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// Tokens to feed at once. 0 skips prefill
    #[arg(short, long, value_name = "N", default_value = "512", value_parser = flags::tokens)]
    prompt_tokens: usize,
    /// Tokens to feed singly. 0 skips decode
    #[arg(short = 'n', long, value_name = "N", default_value = "64", value_parser = flags::tokens)]
    decode_tokens: usize,
    /// Tokens already in the cache when timing starts
    #[arg(short, long, value_name = "N", default_value = "0", value_parser = flags::tokens)]
    depth: usize,
    /// Sequences in each decode step. The rate counts all their tokens
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// Times to repeat each phase
    #[arg(short, long, value_name = "N", default_value = "3")]
    repeats: NonZeroUsize,
    /// Build the model's shapes and types in memory, from a config or a remote header, instead of fetching weights
    #[arg(long)]
    random_weights: bool,
    /// With --random-weights: use the types of this kind of GGUF, such as Q4_K_M
    #[arg(long, value_name = "TYPE", requires = "random_weights")]
    quant: Option<Mix>,
    /// Also show where a token's time goes, operation by operation
    #[arg(long)]
    profile: bool,
    /// Measure only the model at this place in the list, and print its row as JSON
    #[arg(long, hide = true)]
    only: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    model: String,
    prefill_tokens_per_s: Option<f64>,
    decode_tokens_per_s: Option<f64>,
    /// Sequences in each decode step.
    batch: usize,
    /// From opening the model to the end of its first one-token step.
    first_token_s: f64,
    read_bytes_per_token: u64,
    planned_bytes: u64,
    peak_rss_bytes: u64,
    gpu_planned_bytes: Option<u64>,
    /// The driver's count, for every process on the card.
    gpu_used_bytes: Option<u64>,
    total_parameters: u64,
    active_parameters: u64,
    device: String,
    kernel: String,
    threads: usize,
    bandwidth_bytes_per_s: Option<f64>,
    /// The bytes of weights and cache that decode reads in a second, over the bandwidth.
    decode_bandwidth_share: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    profile: Vec<Spent>,
}

/// One operation's mean time a token, over all layers.
#[derive(Serialize, Deserialize)]
struct Spent {
    phase: String,
    operation: String,
    seconds_per_token: f64,
}

impl Args {
    /// Whether another `bench` started this one, for one of its models.
    pub fn is_child(&self) -> bool {
        self.only.is_some()
    }

    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        if let Some(index) = self.only {
            output::json(&self.measure(self.models.get(index).context("--only is past the last model")?, flags)?)?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut rows = Vec::new();
        for (index, name) in self.models.iter().enumerate() {
            let row = if self.models.len() == 1 { self.measure(name, flags) } else { measure_apart(index, name) };
            rows.push(row?);
        }
        if flags.json { output::json(&rows) } else { self.print(&rows) }?;
        Ok(ExitCode::SUCCESS)
    }

    fn measure(&self, name: &str, flags: &Flags) -> Result<Row> {
        let mut options = flags.options_for((self.depth + self.prompt_tokens.max(self.decode_tokens)).max(1))?;
        let batch = self.batch.get();
        options.settings.slots = batch;
        let options = cache_choice::for_spec(flags, options, || {
            let spec = Model::read(name, &Source::parse(name)?)?.spec;
            Ok(self.quant.map(|mix| spec.with_mix(mix)).transpose()?.unwrap_or(spec))
        })?;
        let (source, split) = if self.random_weights {
            (Source::parse(name)?, None)
        } else {
            model::admitted(name, flags, &options).map(|(source, admission)| (source, admission.chosen_split()))?
        };
        let mut started = Instant::now();
        let mut model = Model { split, ..Model::read(name, &source)? };
        if let Some(mix) = self.quant {
            model.spec = model.spec.with_mix(mix)?;
        }
        // Unused, but a real run pays for it in time and memory. A model that has none can still be timed.
        let tokenizer = model.tokenizer().ok();
        let mut engine = if self.random_weights {
            model.split = admission::admit(&source, &model.spec, flags, &options, Backing::Random)?.chosen_split();
            let weights = Weights::random(&model.spec)?;
            started = Instant::now();
            model::loaded(name, model.builder(flags, &options).load_weights(&weights))?
        } else {
            model.engine(flags, &options)?
        };
        let mut sequences = (0..batch).map(|_| engine.sequence()).collect::<Result<Vec<_>, _>>()?;

        let mut random = StdRng::seed_from_u64(1);
        let vocab = engine.vocab() as u32;
        let warm_up = if self.depth > 0 { self.depth } else { WARM_UP_TOKENS.min(sequences[0].capacity()) };
        // Feeds each sequence `count` random tokens after its first `depth`, `step` a call, and returns the tokens a second.
        let mut feed = |engine: &mut Engine, sequences: &mut [Sequence], depth: usize, count: usize, step: usize| {
            for sequence in sequences.iter_mut() {
                sequence.truncate(depth);
                engine.resume(sequence)?;
                if depth > 0 {
                    sequence.snapshot()?;
                }
            }
            engine.take_profile();
            let tokens: Vec<u32> = (0..sequences.len() * count).map(|_| random.random_range(0..vocab)).collect();
            let begun = Instant::now();
            for piece in tokens.chunks(sequences.len() * step) {
                about(name, advance(engine, sequences, piece))?;
            }
            anyhow::Ok(tokens.len() as f64 / begun.elapsed().as_secs_f64())
        };
        feed(&mut engine, &mut sequences[..1], 0, 1, 1)?;
        let first_token_s = started.elapsed().as_secs_f64();
        for sequence in sequences.chunks_mut(1) {
            feed(&mut engine, sequence, 0, warm_up, warm_up)?;
        }
        let mut profile = Vec::new();
        let mut median_rate = |phase: &str, batch: usize, count: usize, step: usize| -> Result<Option<f64>> {
            let repeats = if count == 0 { 0 } else { self.repeats.get() };
            let mut rates = Vec::new();
            let mut spent: Vec<Spent> = Vec::new();
            for _ in 0..repeats {
                rates.push(feed(&mut engine, &mut sequences[..batch], self.depth, count, step)?);
                for (operation, time) in engine.take_profile().operations().filter(|_| self.profile) {
                    let seconds_per_token = time.as_secs_f64() / (repeats * batch * count) as f64;
                    match spent.iter_mut().find(|known| known.operation == operation) {
                        Some(known) => known.seconds_per_token += seconds_per_token,
                        None => {
                            spent.push(Spent { phase: phase.into(), operation: operation.into(), seconds_per_token })
                        }
                    }
                }
            }
            profile.extend(spent);
            Ok(median(rates))
        };
        let prefill_tokens_per_s = median_rate("prefill", 1, self.prompt_tokens, self.prompt_tokens)?;
        let decode_tokens_per_s = median_rate("decode", batch, self.decode_tokens, 1)?;

        let parameters = Parameters::count(&model.spec);
        let mut row = Row {
            model: name.into(),
            prefill_tokens_per_s,
            decode_tokens_per_s,
            batch,
            first_token_s,
            read_bytes_per_token: engine.plan().read_bytes_per_token(),
            planned_bytes: if self.random_weights { Backing::Random } else { Backing::File }.host_bytes(engine.plan()),
            peak_rss_bytes: peak_rss_bytes(),
            gpu_planned_bytes: engine.plan().gpu.as_ref().map(GpuPlan::total_bytes),
            gpu_used_bytes: memory::used_on_gpu(engine.device())?,
            total_parameters: parameters.total,
            active_parameters: parameters.active,
            device: engine.device().to_string(),
            kernel: engine.kernel().to_string(),
            threads: options.settings.threads,
            bandwidth_bytes_per_s: None,
            decode_bandwidth_share: None,
            profile,
        };
        // The probe takes the place of the weights, so the process stays within its plan.
        let probe_bytes = engine.plan().weights_bytes();
        // A recurrent state counts once, though it is written as well as read.
        let cache_bytes = engine.plan().cache.bytes((self.depth + self.decode_tokens / 2) as u64)?;
        drop((engine, sequences, tokenizer));
        if let Some(rate) =
            decode_tokens_per_s.filter(|_| probe_bytes >= SMALLEST_PROBE_BYTES && row.gpu_planned_bytes.is_none())
        {
            let bandwidth = measure_bandwidth(row.threads, probe_bytes)?;
            row.bandwidth_bytes_per_s = Some(bandwidth);
            // The experts that a batch reads depend on its tokens.
            let is_known = batch == 1 || row.active_parameters == row.total_parameters;
            let step_bytes = row.read_bytes_per_token + cache_bytes * batch as u64;
            row.decode_bandwidth_share = is_known.then(|| rate / batch as f64 * step_bytes as f64 / bandwidth);
        }
        Ok(row)
    }

    fn print(&self, rows: &[Row]) -> Result<()> {
        let headings = [
            "model",
            ">parameters\ncomputed",
            ">active\ncomputed",
            ">read/token\ncomputed",
            ">prefill/s\nmeasured",
            ">decode/s\nmeasured",
            ">of bandwidth\nmeasured",
            ">first token\nmeasured",
            ">planned\ncomputed",
            ">peak\nmeasured",
        ];
        let rate = |rate: Option<f64>| rate.map_or("-".into(), |rate| format!("{rate:.1}"));
        let cells = rows.iter().map(|row| {
            [
                row.model.clone(),
                count(row.total_parameters),
                count(row.active_parameters),
                size(row.read_bytes_per_token),
                rate(row.prefill_tokens_per_s),
                rate(row.decode_tokens_per_s),
                row.decode_bandwidth_share.zip(row.bandwidth_bytes_per_s).map_or("-".into(), |(share, bandwidth)| {
                    format!("{:.0}% of {:.1} GB/s", 100.0 * share, bandwidth / 1e9)
                }),
                format!("{:.2} s", row.first_token_s),
                size(row.planned_bytes),
                size(row.peak_rss_bytes),
            ]
        });
        let Self { prompt_tokens, decode_tokens, depth, repeats, .. } = self;
        let Row { device, kernel, threads, batch, .. } = &rows[0];
        let of_batch = if *batch > 1 { format!(" of {batch} sequences") } else { String::new() };
        output::line(format!(
            "{}\n\n{prompt_tokens} prompt tokens and {decode_tokens} steps{of_batch} at depth {depth}, median of \
             {repeats}; {device} {kernel}, {threads} threads",
            table(&headings, cells)
        ))?;
        for row in rows {
            if let Some((planned, used)) = row.gpu_planned_bytes.zip(row.gpu_used_bytes) {
                output::line(format!("{} on the GPU: {} planned, {} measured", row.model, size(planned), size(used)))?;
            }
        }
        rows.iter().filter(|row| !row.profile.is_empty()).try_for_each(print_profile)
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

fn print_profile(row: &Row) -> Result<()> {
    let cells = row.profile.iter().map(|spent| {
        let whole: f64 =
            row.profile.iter().filter(|other| other.phase == spent.phase).map(|other| other.seconds_per_token).sum();
        let (time, share) = (1e3 * spent.seconds_per_token, 100.0 * spent.seconds_per_token / whole);
        [spent.phase.clone(), spent.operation.clone(), format!("{time:.3} ms"), format!("{share:.1}%")]
    });
    output::line(format!("\n{}", table(&[&row.model, "operation", ">a token\nmeasured", ">share"], cells)))
}

/// Runs this same command line again for one of its models, since a process has only one peak.
fn measure_apart(index: usize, name: &str) -> Result<Row> {
    let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let end_of_flags = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    arguments.insert(end_of_flags, format!("--only={index}").into());
    output::aside(&format!("timing {name}\n"));
    let child = Command::new(std::env::current_exe()?).args(arguments).stderr(Stdio::inherit()).output()?;
    if child.status.code() == Some(1) {
        bail!(DoesNotFit(format!("{name} was not timed")));
    } else if !child.status.success() {
        bail!("{name} could not be timed ({})", child.status);
    }
    Ok(serde_json::from_slice(&child.stdout)?)
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}
