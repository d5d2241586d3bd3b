//! `--job`: seconds a job and jobs an hour.

use std::fmt;
use std::str::FromStr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use tare_engine::{Draft, Options, Plan, Settings};

use super::measure;
use crate::args::numbers;
use crate::model::ModelArg;

const WARM_UP_TOKENS: usize = 16;
/// Decode is timed on this many steps at most, from the end of the prompt.
const TIMED_STEPS: usize = 64;

#[derive(Clone, Copy, Serialize)]
pub(super) struct Job {
    prompt_tokens: usize,
    reply_tokens: usize,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Rates {
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
}

#[derive(Serialize)]
pub(super) struct Throughput {
    model: String,
    #[serde(flatten)]
    job: Job,
    #[serde(flatten)]
    rates: Rates,
    rates_origin: &'static str,
    seconds_per_job: f64,
    jobs_per_hour: f64,
}

impl Job {
    pub fn time(self, model: ModelArg, plan: &Plan, given: Option<Rates>, options: &Options) -> Result<Throughput> {
        let tokens = self.prompt_tokens + self.reply_tokens;
        let context = plan.settings.context_tokens;
        ensure!(tokens <= context, "a job of {tokens} tokens does not fit a context of {context}; raise --ctx");
        let (rates, rates_origin) = match given {
            Some(rates) => (rates, "given"),
            None => (self.measure(model, plan, options).context("cannot measure rates; give --rate")?, "measured"),
        };
        let seconds_per_job = self.prompt_tokens as f64 / rates.prefill_tokens_per_s
            + self.reply_tokens as f64 / rates.decode_tokens_per_s;
        let model = plan.spec().name.clone();
        let jobs_per_hour = 3600.0 / seconds_per_job;
        Ok(Throughput { model, job: self, rates, rates_origin, seconds_per_job, jobs_per_hour })
    }

    fn measure(self, model: ModelArg, plan: &Plan, options: &Options) -> Result<Rates> {
        let prompt = self.prompt_tokens.max(1);
        let steps = self.reply_tokens.clamp(1, TIMED_STEPS);
        let settings = Settings {
            context_tokens: prompt + steps,
            gpu: plan.settings.gpu,
            backing: measure::backing(plan.spec()),
            draft: Draft::Off,
            slots: 1,
            cache_dir: None,
            ..options.settings.clone().with_cache(plan.settings.cache_types())
        };
        let mut engine = model.admit(&Options { settings, ..options.clone() }, None)?.load()?;
        engine.finish_packing()?;
        let mut sequence = engine.sequence()?;
        let mut random = StdRng::seed_from_u64(1);
        let vocab = engine.vocab() as u32;
        let tokens: Vec<u32> = (0..prompt + steps).map(|_| random.random_range(0..vocab)).collect();
        engine.feed(&mut sequence, &tokens[..WARM_UP_TOKENS.min(prompt)])?;
        sequence.truncate(0);

        let mut rate = |tokens: &[u32], step: usize| -> Result<f64> {
            let begun = Instant::now();
            tokens.chunks(step).try_for_each(|piece| engine.feed(&mut sequence, piece).map(drop))?;
            Ok(tokens.len() as f64 / begun.elapsed().as_secs_f64())
        };
        Ok(Rates {
            prefill_tokens_per_s: rate(&tokens[..prompt], prompt)?,
            decode_tokens_per_s: rate(&tokens[prompt..], 1)?,
        })
    }
}

impl FromStr for Job {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || "expected prompt and reply tokens, such as 120+27".to_owned();
        let (prompt, reply) = text.split_once('+').ok_or_else(wrong)?;
        let prompt_tokens = numbers::tokens(prompt.trim())?;
        let reply_tokens = numbers::tokens(reply.trim())?;
        (prompt_tokens + reply_tokens > 0).then_some(Self { prompt_tokens, reply_tokens }).ok_or_else(wrong)
    }
}

impl FromStr for Rates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rate = |text: &str| {
            let rate = text.trim().parse().ok().filter(|rate: &f64| rate.is_normal() && *rate > 0.0);
            rate.ok_or("expected tokens a second above 0, such as 19.69, or 400,20 for prefill and decode")
        };
        let (prefill, decode) = text.split_once([',', '+']).unwrap_or((text, text));
        Ok(Self { prefill_tokens_per_s: rate(prefill)?, decode_tokens_per_s: rate(decode)? })
    }
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, job, rates, rates_origin, seconds_per_job, jobs_per_hour } = self;
        write!(
            f,
            "{model}: a job of {} + {} tokens takes {seconds_per_job:.2} s, so {jobs_per_hour:.0} an hour, one at a time\n\
             (prefill {:.2} and decode {:.2} tokens a second, {rates_origin}).",
            job.prompt_tokens, job.reply_tokens, rates.prefill_tokens_per_s, rates.decode_tokens_per_s,
        )
    }
}
