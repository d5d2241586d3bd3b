//! The flags for speculation.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tare_engine::{Draft, Kernel, Plan, Source, Spec, check_draft_tokens};

use crate::flags::Flags;
use crate::model::Model;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation (on the CPU kernels it changes no token)")]
pub struct DraftArgs {
    /// What guesses ahead: ngram copies from earlier in the conversation, mtp is a hybrid's own prediction layer, and MODEL
    /// is a small model with the same tokenizer. `auto` takes the first two as far as they fit, and is off on a GPU
    #[arg(long, value_name = "auto|off|ngram|mtp|MODEL", default_value = "auto")]
    draft: String,
    /// Guess so many tokens in every pass that can, from 1 to 63 [default: as many as have been paying, up to 17]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=63))]
    draft_tokens: Option<u8>,
}

impl DraftArgs {
    /// The flags for plans that count it. Of a draft model it reads only the headers.
    pub fn planned(&self, flags: &Flags) -> Result<Flags> {
        let draft = match self.draft.to_ascii_lowercase().as_str() {
            "auto" if flags.kernel != Kernel::Reference => Draft::Auto,
            "auto" | "off" => Draft::Off,
            "ngram" => Draft::Ngram,
            "mtp" => Draft::PredictionLayer,
            _ => {
                let spec = Source::parse(&self.draft).and_then(|source| Spec::read(&source));
                Draft::Model(Arc::new(spec.context("--draft takes auto, off, ngram, mtp or a model")?))
            }
        };
        Ok(flags.with_draft(draft, self.draft_tokens.map(usize::from)))
    }

    /// A draft model on this machine, once it is known to suit `model`. Call it before a tokenizer is loaded.
    pub fn fetched(&self, draft: Draft, model: &Spec) -> Result<Draft> {
        let Draft::Model(_) = draft else { return Ok(draft) };
        let spec = Model::open(&self.draft)?.spec;
        check_draft_tokens(model, &spec)?;
        Ok(Draft::Model(Arc::new(spec)))
    }
}

pub fn json(plan: &Plan) -> Value {
    let draft = plan.draft();
    let mut json: Value = draft.parts().into_iter().map(|(name, bytes)| (format!("{name}_bytes"), bytes)).collect();
    json["guessers"] = json!(draft.guessers());
    json["tokens"] = draft.tokens.into();
    json
}
