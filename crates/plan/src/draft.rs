//! What speculation costs: a guesser's weights, cache and buffers, and what undoes a wrong guess.

use std::sync::Arc;

use tare_formats::{Role, Spec};

use crate::cache::CacheFormula;
use crate::error::{Error, Result};
use crate::pack;
use crate::runtime;
use crate::scratch::{Needs, Scratch};
use crate::settings::Settings;
use crate::steps::{Fusion, Steps};
use tare_models::WeightId;

const USUAL_GUESSES: usize = 17;
const MOST_GUESSES: usize = 63;
/// A draft model sees only the end of a conversation, so that it is quick to catch up and its cache is small.
const DRAFT_CONTEXT_TOKENS: usize = 2048;
const GUESSER_CHUNK_TOKENS: usize = 64;
/// Models with the same tokens pad their embeddings to different lengths.
const PADDING_ROWS: usize = 512;

/// What guesses the next tokens, so that one pass can check several.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Draft {
    #[default]
    Off,
    /// `Ngram` and the prediction layer, as far as the model has one and they fit. Off on all but the CPU kernels.
    Auto,
    /// What followed the last few tokens earlier in the conversation.
    Ngram,
    /// A hybrid's own.
    PredictionLayer,
    /// A small model with the same tokens.
    Model(Arc<Spec>),
}

#[derive(Clone, Debug, Default)]
pub struct DraftPlan {
    wanted: Draft,
    /// Guesses in every pass, where that is not left to the engine.
    pub fixed_tokens: Option<usize>,
    /// Under [`Draft::Auto`]: whether the lookup is taken, and the prediction layer.
    taken: [bool; 2],
    guesser: Option<GuesserPlan>,
    /// The inputs of every recurrent step, for each row of a trial. Only the CPU kernels keep them.
    pub journal_words: usize,
    /// On a GPU a trial is undone from a copy of the whole recurrent state.
    pub copies_state: bool,
    /// The most guesses in a pass.
    pub tokens: usize,
}

/// A model that guesses. It runs on the CPU, with one f16 cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GuesserPlan {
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

impl GuesserPlan {
    pub fn matrices(&self) -> Vec<WeightId> {
        pack::matrices(&self.steps.model, &self.spec, |_| true)
    }
}

impl DraftPlan {
    /// It has no sizes until [`Self::sized`] gives them. Under `Auto` it has taken nothing.
    pub(crate) fn new(spec: &Spec, draft: &Draft, fixed_tokens: Option<usize>) -> Result<Self> {
        if let Some(value) = fixed_tokens.filter(|tokens| !(1..=MOST_GUESSES).contains(tokens)) {
            return Err(Error::Setting { setting: "the count of guesses", value, most: MOST_GUESSES });
        }
        let refusal = |cause: String| Error::Unknown { model: spec.name.clone(), cause };
        let guesser = match draft {
            _ if spec.embeds() => return Ok(Self::default()),
            Draft::Off | Draft::Ngram => Ok(None),
            Draft::Auto => Ok(spec.predictor().and_then(|layer| GuesserPlan::new(&layer, true)).ok()),
            Draft::PredictionLayer => spec.predictor().and_then(|layer| GuesserPlan::new(&layer, true)).map(Some),
            Draft::Model(small) => small.check_generates().and_then(|()| GuesserPlan::new(small, false)).map(Some),
        };
        let guesser = guesser.map_err(|error| refusal(error.to_string()))?;
        if let Some(small) = guesser.as_ref().filter(|it| it.spec.vocab().abs_diff(spec.vocab()) > PADDING_ROWS) {
            let [own, other] = [spec, &small.spec].map(Spec::vocab);
            return Err(refusal(format!("it has {own} tokens, and the draft model {} has {other}", small.spec.name)));
        }
        Ok(Self { wanted: draft.clone(), fixed_tokens, guesser, ..Self::default() })
    }

    /// For the model's steps, settings and scratch.
    pub(crate) fn sized(&self, steps: &Steps, settings: &Settings, scratch: &Scratch) -> Result<Self> {
        let mut sized = self.clone();
        let has_gpu = settings.gpu.is_some();
        sized.taken = self.taken.map(|is_taken| is_taken && !has_gpu);
        let is_on = sized.looks_up() || sized.guesser().is_some();
        sized.tokens = if is_on { self.fixed_tokens.unwrap_or(USUAL_GUESSES).min(scratch.rows - 1) } else { 0 };
        let journal_rows = if sized.tokens > 0 && !has_gpu { sized.tokens + 1 } else { 0 };
        let inputs = steps.recurring().flat_map(|step| &step.inputs);
        sized.journal_words = journal_rows * inputs.map(|&input| steps.program().width(input)).sum::<usize>();
        sized.copies_state = sized.tokens > 0 && has_gpu;
        sized.guesser.iter_mut().try_for_each(|guesser| guesser.size(settings, scratch))?;
        Ok(sized)
    }

    /// Under `Auto`, streamed experts have a better use for a prediction layer's memory.
    pub(crate) fn beside_stream(&self) -> Self {
        self.taking([self.taken[0], false])
    }

    pub(crate) fn is_auto(&self) -> bool {
        matches!(self.wanted, Draft::Auto)
    }

    pub(crate) fn taking(&self, taken: [bool; 2]) -> Self {
        Self { taken, ..self.clone() }
    }

    /// What gives this plan again, whatever memory there is.
    pub fn chosen(&self) -> Draft {
        match (&self.wanted, self.looks_up(), self.guesser()) {
            (Draft::Auto, false, _) => Draft::Off,
            (Draft::Auto, true, None) => Draft::Ngram,
            (wanted, ..) => wanted.clone(),
        }
    }

    pub fn looks_up(&self) -> bool {
        matches!(self.wanted, Draft::Ngram) || self.is_auto() && self.taken[0]
    }

    pub fn guesser(&self) -> Option<&GuesserPlan> {
        self.guesser.as_ref().filter(|_| !self.is_auto() || self.taken[1])
    }

    pub(crate) fn has_predictor(&self) -> bool {
        self.guesser().is_some_and(|guesser| guesser.is_predictor)
    }

    /// Each guesser in use, as `--draft` names it.
    pub fn guessers(&self) -> Vec<&str> {
        let named = self.guesser().map(|it| if it.is_predictor { "mtp" } else { &*it.spec.name });
        self.looks_up().then_some("ngram").into_iter().chain(named).collect()
    }

    /// Each part's name and bytes, in main memory. A copy of the model's state counts among its snapshots.
    pub fn parts(&self) -> [(&'static str, u64); 5] {
        let [weights, cache, scratch, runtime] = self.guesser().map_or([0; 4], |guesser| guesser.parts);
        let journal = 4 * self.journal_words as u64;
        [("weights", weights), ("cache", cache), ("scratch", scratch), ("runtime", runtime), ("journal", journal)]
    }

    pub fn total_bytes(&self) -> u64 {
        self.parts().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }
}

impl GuesserPlan {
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
            chunk_tokens: GUESSER_CHUNK_TOKENS,
            threads: main.threads,
            ..Settings::default()
        };
        self.scratch = Scratch::new(&self.needs, &self.settings);
        self.scratch.logits = self.needs.vocab;
        let state_words = |rows: usize| if self.is_predictor { rows * self.needs.hidden } else { 0 };
        self.state_words = [main_scratch.rows, self.scratch.rows].map(state_words);

        let cache = CacheFormula::planned(&model.states, &self.settings);
        let cache_bytes = cache.bytes(self.settings.context_tokens as u64).and_then(|bytes| {
            // With the state from before its guesses.
            Ok(bytes.saturating_add(cache.state_bytes()?))
        });
        let has_own_outer = !self.is_predictor || main.gpu.is_some();
        self.parts = [
            self.inner_bytes + if has_own_outer { self.outer_bytes } else { 0 },
            cache_bytes.map_err(|cause| Error::Cache { model: self.spec.name.clone(), cause })?,
            self.scratch.total_bytes().saturating_add(4 * self.state_words.iter().sum::<usize>() as u64),
            runtime::guesser_bytes(&model.shape, &self.settings),
        ];
        Ok(())
    }
}
