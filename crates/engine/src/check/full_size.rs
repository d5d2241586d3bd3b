//! A model of a real size: its plan beside the system's count, and its decode beside the memory's rate.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::json;
use tare_formats::Spec;
use tare_plan::{Backing, Plan, Settings};
use tare_quant::BlockType;

use super::cases::spec_of;
use super::subject::Check;
use crate::device::{Device, Kernel};
use crate::error::{Error, Result, Shortfall};
use crate::loading::machine::Machine;
use crate::loading::target::{card, measure_gpu_bandwidth};
use crate::options::Options;
use crate::system::{measure_bandwidth, peak_rss_bytes};

const PROMPT_TOKENS: usize = 32;
const STEPS: usize = 64;
/// A slow kernel takes no more steps once they have lasted this long.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize)]
pub struct FullSize {
    pub model: String,
    pub kernel: String,
    pub planned_bytes: u64,
    /// 0 where the system does not say.
    pub peak_rss_bytes: u64,
    pub gpu_planned_bytes: Option<u64>,
    /// The driver's count, less what other processes had before.
    pub gpu_used_bytes: Option<u64>,
    pub within_plan: bool,
    /// Why the tuned kernels did not run it.
    pub fallback: Option<String>,
    pub decode_tokens_per_s: f64,
    pub bandwidth_bytes_per_s: f64,
    pub decode_bandwidth_share: f64,
}

/// The largest first. A GPU needs wide matrices to reach its memory's rate.
fn models(has_gpu: bool) -> Result<Vec<Spec>> {
    let heads = json!({"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8});
    let wide =
        json!({"num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 12_288, "num_attention_heads": 32});
    let small = json!({
        "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
        "tie_word_embeddings": true,
    });
    let mut all = Vec::new();
    if has_gpu {
        all.push(spec_of("8 layers of Qwen3-8B", &[&heads, &wide])?.with_only(BlockType::BF16)?);
    }
    all.push(spec_of("Qwen3-0.6B", &[&heads, &small])?.with_mix("Q4_K_M".parse()?)?);
    Ok(all)
}

impl Check {
    /// The peak is the whole process's, so call this before anything else that takes memory.
    pub fn at_full_size(&self) -> Result<FullSize> {
        let settings = Settings {
            context_tokens: PROMPT_TOKENS + STEPS,
            chunk_tokens: PROMPT_TOKENS,
            threads: self.threads,
            backing: Backing::Random,
            ..Settings::default()
        };
        // The plan does not cover the reference.
        let kernel = if self.kernel == Kernel::Reference { Kernel::Auto } else { self.kernel };
        let machine = Machine::here(&Options { device: self.device, kernel, settings: settings.clone() }, None)?;
        let plan = self.largest_plan(&machine, &settings)?;
        let mut engine = machine.load(&plan)?;
        let mut sequence = engine.sequence()?;
        engine.feed(&mut sequence, &Vec::from_iter(0..PROMPT_TOKENS as u32))?;
        engine.finish_packing()?;
        let mut times = Vec::new();
        while times.len() < STEPS && times.iter().sum::<Duration>() < PATIENCE {
            let started = Instant::now();
            engine.feed(&mut sequence, &[times.len() as u32])?;
            times.push(started.elapsed());
        }
        times.sort_unstable();
        let decode_tokens_per_s = times[times.len() / 2].as_secs_f64().recip();

        let peak_rss_bytes = peak_rss_bytes();
        let mut gpu_used_bytes = None;
        if let Device::Cuda(ordinal) = self.device {
            gpu_used_bytes = Some(machine.limits.gpu_bytes.saturating_sub(card(ordinal)?.free_bytes));
        }
        let gpu_planned_bytes = gpu_used_bytes.and(Some(plan.gpu_bytes()));
        // Candle's CPU device stands in for a GPU in main memory.
        let planned_bytes = plan.total_bytes() + if gpu_used_bytes.is_none() { plan.gpu_bytes() } else { 0 };
        let kernel = engine.kernel().to_string();
        let fallback = engine.fallback().map(String::from);
        drop((engine, sequence));
        let bandwidth_bytes_per_s = match self.device {
            Device::Cuda(ordinal) => measure_gpu_bandwidth(ordinal, plan.read_bytes_per_token())?,
            _ => measure_bandwidth(self.threads, plan.read_bytes_per_token())?,
        };
        Ok(FullSize {
            model: plan.spec().name.clone(),
            kernel,
            planned_bytes,
            peak_rss_bytes,
            gpu_planned_bytes,
            gpu_used_bytes,
            within_plan: peak_rss_bytes <= planned_bytes && gpu_used_bytes <= gpu_planned_bytes,
            fallback,
            decode_tokens_per_s,
            bandwidth_bytes_per_s,
            decode_bandwidth_share: decode_tokens_per_s * plan.read_bytes_per_token() as f64 / bandwidth_bytes_per_s,
        })
    }

    fn largest_plan(&self, machine: &Machine, settings: &Settings) -> Result<Plan> {
        let mut shortfall = None;
        for spec in models(self.open_gpu.is_some())? {
            let mut budget = machine.plan([(&spec, settings)])?.budget;
            if budget.fits() {
                return Ok(budget.plans.remove(0));
            }
            shortfall = Some(Shortfall { budget });
        }
        Err(Error::DoesNotFit(Box::new(shortfall.expect("there is a model"))))
    }
}
