//! The settings that decide which token is drawn.

use tare_engine::Sampling;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's own)")]
#[command(allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// Temperature. 0 always takes the likeliest token
    #[arg(long, visible_alias = "temperature", value_name = "T")]
    pub temp: Option<f32>,
    /// Keep the K likeliest tokens. 0 is off
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Keep the fewest tokens that hold this share of the probability. 1 is off
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// Keep tokens at least this share as likely as the likeliest. 0 is off
    #[arg(long, value_name = "P")]
    pub min_p: Option<f32>,
    /// Scale down the logits of tokens in the prompt or the reply. 1 is off
    #[arg(long, visible_alias = "repetition-penalty", value_name = "X")]
    pub repeat_penalty: Option<f32>,
    /// Take this from the logit of each token that the reply has used
    #[arg(long, value_name = "X")]
    pub presence_penalty: Option<f32>,
    /// Take this from a token's logit for each time that the reply has used it
    #[arg(long, value_name = "X")]
    pub frequency_penalty: Option<f32>,
    /// The same seed and settings give the same reply [default: random]
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
}

impl SamplingArgs {
    pub fn over(&self, model: Sampling) -> Sampling {
        Sampling {
            repetition_penalty: self.repeat_penalty.unwrap_or(model.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(model.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(model.frequency_penalty),
            temperature: self.temp.unwrap_or(model.temperature),
            top_k: self.top_k.unwrap_or(model.top_k),
            top_p: self.top_p.unwrap_or(model.top_p),
            min_p: self.min_p.unwrap_or(model.min_p),
            seed: self.seed.or(model.seed),
            ..model
        }
    }
}
