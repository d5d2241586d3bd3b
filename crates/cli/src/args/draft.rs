//! The flags for speculation.

use std::sync::Arc;

use anyhow::{Context, Result};
use tare_engine::{Draft, Plan, Settings, Source, Spec, check_draft_tokens};

use crate::model::ModelArg;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation (on the CPU kernels it changes no token)")]
pub struct DraftArgs {
    /// What drafts tokens: ngram copies from earlier in the conversation, mtp is a hybrid's own prediction layer, and MODEL
    /// is a small model with the same tokenizer. `auto` takes the first two as far as they fit, and is off on a GPU
    #[arg(long, value_name = "auto|off|ngram|mtp|MODEL", default_value = "auto")]
    draft: String,
    /// Draft so many tokens in every pass that can, from 1 to 63 [default: as many as have been paying, up to 17]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=63))]
    draft_tokens: Option<u8>,
}

impl DraftArgs {
    /// Of a draft model it reads only the headers.
    pub fn apply(&self, settings: &mut Settings) -> Result<()> {
        settings.draft_tokens = self.draft_tokens.map(usize::from);
        settings.draft = match self.draft.to_ascii_lowercase().as_str() {
            "auto" => Draft::Auto,
            "off" => Draft::Off,
            "ngram" => Draft::Ngram,
            "mtp" => Draft::PredictionLayer,
            _ => {
                let spec = Source::parse(&self.draft).and_then(|source| Spec::read(&source));
                Draft::Model(Arc::new(spec.context("--draft takes auto, off, ngram, mtp or a model")?))
            }
        };
        Ok(())
    }

    /// Downloads the draft model of `settings`, if they have one.
    pub fn download(&self, settings: &mut Settings) -> Result<()> {
        let Draft::Model(spec) = &settings.draft else { return Ok(()) };
        let mut small = ModelArg {
            name: self.draft.clone(),
            source: Source::parse(&self.draft)?,
            spec: Spec::clone(spec),
            quant: None,
        };
        small.fetch()?;
        settings.draft = Draft::Model(Arc::new(small.spec));
        Ok(())
    }

    /// Fetches a plan's draft model, and refuses one that does not suit. Call it before a tokenizer is loaded.
    pub fn fetch(&self, plan: &mut Plan) -> Result<()> {
        if matches!(plan.settings.draft, Draft::Model(_)) {
            let mut settings = plan.settings.clone();
            self.download(&mut settings)?;
            *plan = plan.with(&settings)?;
        }
        check_drafter(plan)
    }
}

/// Refuses a draft model whose tokens are not the model's.
pub fn check_drafter(plan: &Plan) -> Result<()> {
    if let Draft::Model(small) = &plan.settings.draft {
        check_draft_tokens(plan.spec(), small)?;
    }
    Ok(())
}
