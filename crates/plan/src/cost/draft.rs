//! What speculation costs: a drafter's weights, cache and buffers, and what undoes a wrong guess.

use std::sync::Arc;

use tare_formats::{Role, Spec};
use tare_models::WeightId;

use crate::config::choices::{Draft, Streaming};
use crate::config::settings::Settings;
use crate::cost::cache::CacheFormula;
use crate::cost::pack;
use crate::cost::runtime;
use crate::cost::scratch::{Needs, Scratch};
use crate::error::{Error, Result};
use crate::steps::{Fusion, Steps};

const USUAL_GUESSES: usize = 17;
/// A draft model sees only the end of a conversation, so that it is quick to catch up and its cache is small.
const DRAFT_CONTEXT_TOKENS: usize = 2048;
const DRAFTER_CHUNK_TOKENS: usize = 64;
/// Models with the same tokens pad their embeddings to different lengths.
const PADDING_ROWS: usize = 512;

#[derive(Clone, Debug, Default)]
pub struct DraftPlan {
    /// Tokens drafted in every pass, where that is not left to the engine.
    pub fixed_tokens: Option<usize>,
    looks_up: bool,
    /// The drafting model that was last asked for, and the setting that asked. It is slow to make, so it is kept while the
    /// planner tries plans with and without it.
    known: (Draft, Option<DrafterPlan>),
    uses_model: bool,
    /// The inputs of every recurrent step, for each row of a verification. Only the CPU kernels keep them.
    pub journal_words: usize,
    /// On a GPU a verification is undone from a copy of the whole recurrent state.
    pub copies_state: bool,
    /// The most guesses in a pass.
    pub tokens: usize,
}

/// A model that guesses. It runs on the CPU, with one f16 cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DrafterPlan {
    pub spec: Spec,
    pub steps: Arc<Steps>,
    pub settings: Settings,
    pub scratch: Scratch,
    /// A prediction layer reads the model's states.
    pub is_predictor: bool,
    /// Those of one of the model's passes, and those that wait to be read.
    pub state_words: [usize; 2],
    needs: Needs,
    /// Its embedding and head, and all else.
    outer_bytes: u64,
    inner_bytes: u64,
    parts: [u64; 4],
}

impl DrafterPlan {
    pub fn matrices(&self) -> Vec<WeightId> {
        pack::matrices(&self.steps.model, &self.spec, |_| true)
    }
}

impl DraftPlan {
    /// The plan under these settings, for a model's steps and scratch.
    pub(crate) fn sized(&self, spec: &Spec, steps: &Steps, settings: &Settings, scratch: &Scratch) -> Result<Self> {
        let has_gpu = settings.gpu.is_some();
        let draft = match &settings.draft {
            _ if spec.embeds() => &Draft::Off,
            Draft::Auto if has_gpu => &Draft::Off,
            other => other,
        };
        let names_model = !matches!(draft, Draft::Off | Draft::Ngram);
        // Streamed experts have a better use for a prediction layer's memory.
        let yields_to_experts = *draft == Draft::Auto && settings.streaming == Streaming::On && steps.has_experts();
        let mut sized = Self {
            fixed_tokens: settings.draft_tokens,
            looks_up: matches!(draft, Draft::Ngram | Draft::Auto),
            known: self.known.clone(),
            uses_model: names_model && !yields_to_experts,
            ..Self::default()
        };
        if names_model && sized.known.0 != *draft {
            sized.known = (draft.clone(), DrafterPlan::named(draft, spec)?);
        }
        if let Some(drafter) = &mut sized.known.1 {
            drafter.size(settings, scratch)?;
        }
        if sized.looks_up || sized.drafter().is_some() {
            sized.tokens = settings.draft_tokens.unwrap_or(USUAL_GUESSES).min(scratch.rows - 1);
        }
        let journal_rows = if sized.tokens > 0 && !has_gpu { sized.tokens + 1 } else { 0 };
        let inputs = steps.recurring().flat_map(|step| &step.inputs);
        sized.journal_words = journal_rows * inputs.map(|&input| steps.program().width(input)).sum::<usize>();
        sized.copies_state = sized.tokens > 0 && has_gpu;
        Ok(sized)
    }

    pub fn looks_up(&self) -> bool {
        self.looks_up
    }

    pub fn drafter(&self) -> Option<&DrafterPlan> {
        if self.uses_model { self.known.1.as_ref() } else { None }
    }

    pub(crate) fn has_predictor(&self) -> bool {
        self.drafter().is_some_and(|drafter| drafter.is_predictor)
    }

    /// Each drafter in use, as `--draft` names it.
    pub fn drafters(&self) -> Vec<&str> {
        let named = self.drafter().map(|it| if it.is_predictor { "mtp" } else { &*it.spec.name });
        self.looks_up().then_some("ngram").into_iter().chain(named).collect()
    }

    /// Each part's name and bytes, in main memory. A copy of the model's state counts among its snapshots.
    pub fn parts(&self) -> [(&'static str, u64); 5] {
        let [weights, cache, scratch, runtime] = self.drafter().map_or([0; 4], |drafter| drafter.parts);
        let journal = 4 * self.journal_words as u64;
        [("weights", weights), ("cache", cache), ("scratch", scratch), ("runtime", runtime), ("journal", journal)]
    }

    pub fn total_bytes(&self) -> u64 {
        self.parts().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }
}

impl DrafterPlan {
    /// The model that `draft` names for `spec`, if any. It has no sizes until [`Self::size`] gives them.
    fn named(draft: &Draft, spec: &Spec) -> Result<Option<Self>> {
        let refusal = |cause: String| Error::Unknown { model: spec.name.clone(), cause };
        let predictor = || Self::new(&spec.predictor()?, true);
        let named = match draft {
            Draft::Off | Draft::Ngram => return Ok(None),
            Draft::Auto => return Ok(predictor().ok()),
            Draft::PredictionLayer => predictor(),
            Draft::Model(small) => small.check_generates().and_then(|()| Self::new(small, false)),
        };
        let small = named.map_err(|error| refusal(error.to_string()))?;
        let [own, other] = [spec, &small.spec].map(Spec::vocab);
        if own.abs_diff(other) > PADDING_ROWS {
            return Err(refusal(format!("it has {own} tokens, and the draft model {} has {other}", small.spec.name)));
        }
        Ok(Some(small))
    }

    fn new(spec: &Spec, is_predictor: bool) -> tare_formats::Result<Self> {
        let steps = Steps::new(spec.runnable()?, &Fusion::ALL).expect("a model that runs has a program");
        let bytes = |is_outer: bool| {
            let resident = spec.tensors.iter().filter(|tensor| tensor.role.is_resident());
            resident.filter(|it| matches!(it.role, Role::Embedding | Role::Head) == is_outer).map(|it| it.bytes).sum()
        };
        Ok(Self {
            spec: spec.clone(),
            needs: Needs::of(&steps, spec),
            steps: Arc::new(steps),
            settings: Settings::default(),
            scratch: Scratch::default(),
            is_predictor,
            state_words: [0; 2],
            outer_bytes: bytes(true),
            inner_bytes: bytes(false),
            parts: [0; 4],
        })
    }

    fn size(&mut self, main: &Settings, main_scratch: &Scratch) -> Result<()> {
        let model = &self.steps.model;
        let window = model.shape.window_tokens.unwrap_or(usize::MAX).min(DRAFT_CONTEXT_TOKENS);
        self.settings = Settings {
            context_tokens: if self.is_predictor { main.context_tokens } else { main.context_tokens.min(window) },
            chunk_tokens: DRAFTER_CHUNK_TOKENS,
            threads: main.threads,
            // The state from before its drafted tokens.
            snapshots: 1,
            ..Settings::default()
        };
        self.scratch = Scratch::new(&self.needs, &self.settings);
        self.scratch.logits = self.needs.vocab;
        let state_words = |rows: usize| if self.is_predictor { rows * self.needs.hidden } else { 0 };
        self.state_words = [main_scratch.rows, self.scratch.rows].map(state_words);

        let cache = CacheFormula::planned(&model.states, &self.settings);
        let cache_bytes = cache.bytes(self.settings.context_tokens as u64);
        let cache_bytes = cache_bytes.and_then(|bytes| Ok(bytes.saturating_add(cache.state_bytes()?)));
        let has_own_outer = !self.is_predictor || main.gpu.is_some();
        self.parts = [
            self.inner_bytes + if has_own_outer { self.outer_bytes } else { 0 },
            cache_bytes.map_err(|cause| Error::Cache { model: self.spec.name.clone(), cause })?,
            self.scratch.total_bytes().saturating_add(4 * self.state_words.iter().sum::<usize>() as u64),
            runtime::drafter_bytes(&model.shape, &self.settings),
        ];
        Ok(())
    }
}
