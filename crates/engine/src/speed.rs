//! Decode speed before a download, from the pace at which this machine's kernels read each type of weight.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;
use tare_formats::Spec;
use tare_plan::{Backing, Plan, Settings};
use tare_quant::BlockType;

use crate::device::{Device, Kernel};
use crate::engine::Engine;
use crate::error::Result;
use crate::options::Options;
use crate::system::Busyness;

/// More than a processor's caches hold.
const PROBE_BYTES: usize = 200 << 20;
/// A layer of the probe is Qwen3-1.7B's.
const HIDDEN: usize = 2048;
const LAYER_VALUES: usize = 12 * HIDDEN * HIDDEN;
const STEPS: usize = 24;
/// A slow processor takes no more steps once they have lasted this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// Times each type once, when a plan first has it.
#[doc(hidden)]
pub struct Speeds {
    options: Options,
    gpu_bytes_per_s: f64,
    /// Takes the place of timing.
    host_bytes_per_s: Option<f64>,
    seconds_per_byte: BTreeMap<BlockType, f64>,
    busyness: Busyness,
}

impl Speeds {
    /// The CPU is timed with the threads and the kernel of `options`, unless its rate is given. A GPU is not timed.
    pub fn new(options: &Options, host_bytes_per_s: Option<f64>, gpu_bytes_per_s: f64) -> Self {
        let settings = Settings { threads: options.settings.threads, context_tokens: STEPS, ..Settings::default() };
        let kernel =
            if matches!(options.kernel, Kernel::Portable | Kernel::Tuned) { Kernel::Auto } else { options.kernel };
        let options = Options { settings, kernel, device: Device::Cpu };
        Self {
            options,
            gpu_bytes_per_s,
            host_bytes_per_s,
            seconds_per_byte: BTreeMap::new(),
            busyness: Busyness::default(),
        }
    }

    /// The share of the processor that other work had, if anything was timed.
    pub fn busy_share(&self) -> Option<f64> {
        self.busyness.share()
    }

    /// At the start of a conversation with a model that runs.
    pub fn tokens_per_s(&mut self, plan: &Plan) -> Result<f64> {
        let all_bytes = plan.read_bytes_per_token() as f64;
        let mut on_cpu = 0.0;
        for (kind, bytes) in plan.read_bytes_by_type() {
            // FP8 has no form without its scales, and is as wide as Q8_0.
            let kind = kind.block().filter(|&kind| kind != BlockType::F8_E4M3).unwrap_or(BlockType::Q8_0);
            on_cpu += bytes as f64 * self.seconds_per_byte(kind)?;
        }
        // A recurrent state is read and written.
        on_cpu += 2.0 * plan.state_bytes() as f64 * self.seconds_per_byte(BlockType::F32)?;
        let gpu_bytes = plan.gpu_read_bytes() as f64;
        Ok((on_cpu * (1.0 - gpu_bytes / all_bytes) + gpu_bytes / self.gpu_bytes_per_s).recip())
    }

    fn seconds_per_byte(&mut self, kind: BlockType) -> Result<f64> {
        if let Some(bytes_per_s) = self.host_bytes_per_s {
            return Ok(bytes_per_s.recip());
        } else if !self.seconds_per_byte.contains_key(&kind) {
            self.busyness.look();
            self.seconds_per_byte.insert(kind, probe(kind, &self.options)?);
        }
        Ok(self.seconds_per_byte[&kind])
    }
}

/// The median step of a dense model that is all of one type, over the bytes that it reads.
fn probe(kind: BlockType, options: &Options) -> Result<f64> {
    let config = json!({
        "model_type": "qwen3", "num_hidden_layers": PROBE_BYTES.div_ceil(kind.bytes(LAYER_VALUES)), "hidden_size": HIDDEN,
        "intermediate_size": 3 * HIDDEN, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": 256, "max_position_embeddings": STEPS, "rope_theta": 1e6, "tie_word_embeddings": true,
    });
    let spec = Spec::of_config("the speed probe", config.as_object().expect("it is written above"))?.with_only(kind)?;
    let mut engine = Engine::builder(&spec).options(options.clone()).backing(Backing::Random).load()?;
    let mut sequence = engine.sequence()?;
    let mut times = Vec::new();
    for token in 0..STEPS as u32 {
        let started = Instant::now();
        engine.feed(&mut sequence, &[token])?;
        times.push(started.elapsed());
        if times.iter().sum::<Duration>() > PATIENCE {
            break;
        }
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64() / engine.plan().read_bytes_per_token() as f64)
}
