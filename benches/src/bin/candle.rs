//! Times stock Candle's quantised Qwen3 on a GGUF, as `tare bench` times tare: the baseline.
//!
//!     RUSTFLAGS=-Ctarget-cpu=native cargo run --release -p tare-benches --bin candle -- MODEL.gguf [PROMPT [STEPS]]
//!
//! Some of Candle's vector code is chosen at compile time, hence the flag.

use std::fs::File;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_qwen3::ModelWeights;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let path = arguments.first().context("usage: candle MODEL.gguf [PROMPT_TOKENS [STEPS]]")?;
    let number = |at: usize, default: usize| arguments.get(at).map_or(Ok(default), |text| text.parse());
    let (prompt, steps) = (number(1, 512)?, number(2, 64)?);

    let started = Instant::now();
    let mut file = File::open(path).with_context(|| path.clone())?;
    let content = Content::read(&mut file)?;
    let vocab = content.tensor_infos.get("token_embd.weight").context("no embedding")?.shape.dims2()?.0 as u32;
    let mut model = ModelWeights::from_gguf(content, &mut file, &Device::Cpu)?;

    let mut random = StdRng::seed_from_u64(1);
    let mut rate = |count: usize, step: usize| -> Result<f64> {
        model.clear_kv_cache();
        let begun = Instant::now();
        for position in (0..count).step_by(step.max(1)) {
            let tokens = Tensor::from_iter((0..step).map(|_| random.random_range(0..vocab)), &Device::Cpu)?;
            model.forward(&tokens.unsqueeze(0)?, position)?;
        }
        Ok(count as f64 / begun.elapsed().as_secs_f64())
    };
    rate(1, 1)?;
    let first_token_s = started.elapsed().as_secs_f64();
    rate(64, 64)?;
    let row = serde_json::json!({
        "prefill_tokens_per_s": rate(prompt, prompt)?,
        "decode_tokens_per_s": rate(steps, 1)?,
        "first_token_s": first_token_s,
        "peak_rss_bytes": tare_engine::peak_rss_bytes(),
    });
    println!("{row}");
    Ok(())
}
