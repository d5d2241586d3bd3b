//! What every thread knows of a loaded model.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::Serialize;
use tare_engine::{Engine, ExpertReads, GrammarError, Grammars, Plan, PoolLedger, Sampling, Sequence};
use tare_text::Tokenizer;
use tokio::sync::Semaphore;

use crate::damaged::DamagedImages;
use crate::metrics::ModelMetrics;
use crate::registry::offer::Offer;

pub struct ServedModel {
    pub id: String,
    pub offer: Arc<Offer>,
    pub plan: Plan,
    pub tokenizer: Tokenizer,
    pub vocab: usize,
    pub hidden: usize,
    /// For a request that gives no setting of its own.
    pub sampling: Sampling,
    pub judge: Option<Judge>,
    pub context_tokens: usize,
    /// A permit for each request that may run or wait.
    pub places: Arc<Semaphore>,
    pub metrics: ModelMetrics,
    /// Built for the first request that needs them.
    pub grammars: OnceLock<Result<Grammars, GrammarError>>,
    pub ledger: Mutex<Ledger>,
    pub damaged_images: DamagedImages,
}

/// How a model that can rank documents says "yes" and "no".
pub enum Judge {
    Tokens {
        yes: u32,
        no: u32,
    },
    /// As [`Engine::rank_direction`] gives it.
    Direction(Vec<f32>),
}

fn only_token(tokenizer: &Tokenizer, text: &str) -> Option<u32> {
    <[u32; 1]>::try_from(tokenizer.encode(text).ok()?).ok().map(|[token]| token)
}

impl Judge {
    fn of(engine: &Engine, tokenizer: &Tokenizer) -> Option<Self> {
        let token = |text| only_token(tokenizer, text).filter(|&token| (token as usize) < engine.vocab());
        token("<|im_start|>")?;
        match engine.rank_direction() {
            Some(direction) => Some(Self::Direction(direction.into())),
            None if engine.plan().spec().embeds() => None,
            None => Some(Self::Tokens { yes: token("yes")?, no: token("no")? }),
        }
    }

    /// From a row of logits, or a state.
    pub fn relevance(&self, row: &[f32]) -> f32 {
        let odds = match self {
            Self::Tokens { yes, no } => row[*yes as usize] - row[*no as usize],
            Self::Direction(direction) => direction.iter().zip(row).map(|(weight, value)| weight * value).sum(),
        };
        1.0 / (1.0 + (-odds).exp())
    }
}

/// The scheduler's latest reading.
#[derive(Clone, Default)]
pub struct Ledger {
    pub slots: Vec<SlotLedger>,
    pub waiting: usize,
    pub pool: PoolLedger,
    pub packed_bytes: u64,
    pub expert_cache_bytes: u64,
    pub expert_reads: ExpertReads,
}

/// Read from a slot's live tensors.
#[derive(Clone, Serialize)]
pub struct SlotLedger {
    pub busy: bool,
    pub tokens: usize,
    pub used_bytes: u64,
    /// What it has of its own, and its pages, which others may share.
    pub allocated_bytes: u64,
    pub pages: usize,
    /// Those that [`PoolLedger::full_pages`] counts.
    #[serde(skip)]
    pub full_pages: usize,
}

impl SlotLedger {
    pub fn of(sequence: &Sequence, busy: bool) -> Self {
        let layers = sequence.ledger();
        let [pages, full_pages] = sequence.page_counts();
        Self {
            busy,
            tokens: sequence.tokens().len(),
            used_bytes: layers.iter().map(|layer| layer.used_bytes).sum(),
            allocated_bytes: layers.iter().map(|layer| layer.allocated_bytes).sum(),
            pages,
            full_pages,
        }
    }
}

impl Ledger {
    pub fn sum(&self, figure: impl Fn(&SlotLedger) -> u64) -> u64 {
        self.slots.iter().map(figure).sum()
    }

    /// The cache in use, with each full page counted once, given the bytes of a page and of all that a slot holds.
    pub fn used_by(&self, page_bytes: u64, slot_bytes: impl Fn(&SlotLedger) -> u64) -> u64 {
        let own = self.sum(|slot| slot_bytes(slot).saturating_sub(slot.full_pages as u64 * page_bytes));
        own + self.pool.full_pages as u64 * page_bytes
    }

    /// Of the pool's pages, the share that running requests hold.
    pub fn held_share(&self) -> f64 {
        let PoolLedger { held_pages, idle_pages, free_pages, .. } = self.pool;
        held_pages as f64 / (held_pages + idle_pages + free_pages).max(1) as f64
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_by(self.pool.page_bytes, |slot| slot.used_bytes)
    }

    pub fn allocated_bytes(&self) -> u64 {
        let PoolLedger { page_bytes, held_pages, idle_pages, free_pages, header_bytes, .. } = self.pool;
        let own = self.sum(|slot| slot.allocated_bytes - slot.pages as u64 * page_bytes);
        own + (held_pages + idle_pages + free_pages) as u64 * page_bytes + header_bytes
    }
}

impl ServedModel {
    /// `queue` requests may wait for its slots.
    pub fn new(
        offer: Arc<Offer>,
        engine: &Engine,
        mut tokenizer: Tokenizer,
        metrics: ModelMetrics,
        queue: usize,
    ) -> Self {
        let plan = engine.plan().clone();
        tokenizer.limit_images(plan.image_tokens());
        Self {
            id: offer.id.clone(),
            sampling: (offer.defaults.sampling)(tokenizer.sampling_defaults().into()),
            offer,
            judge: Judge::of(engine, &tokenizer),
            tokenizer,
            vocab: engine.vocab(),
            hidden: engine.hidden(),
            context_tokens: plan.settings.context_tokens,
            places: Arc::new(Semaphore::new(plan.settings.slots + queue)),
            plan,
            metrics,
            grammars: OnceLock::new(),
            ledger: Mutex::default(),
            damaged_images: DamagedImages::default(),
        }
    }

    pub fn sees(&self) -> bool {
        self.plan.image_tokens() > 0
    }

    /// The token that spells all of `text`, if one does.
    pub fn token(&self, text: &str) -> Option<u32> {
        only_token(&self.tokenizer, text)
    }

    pub fn grammars(&self) -> Result<&Grammars, GrammarError> {
        self.grammars.get_or_init(|| Grammars::new(&self.tokenizer, self.vocab)).as_ref().map_err(GrammarError::clone)
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// For a model that has been unloaded.
    pub fn clear_gauges(&self) {
        self.set_gauges(&Ledger::default());
    }

    /// Call it before they are scraped.
    pub fn set_gauges(&self, ledger: &Ledger) {
        self.metrics.slots.set(ledger.slots.len() as i64);
        self.metrics.running.set(ledger.sum(|slot| slot.busy.into()) as i64);
        self.metrics.waiting.set(ledger.waiting as i64);
        self.metrics.used_bytes.set(ledger.used_bytes() as i64);
        self.metrics.allocated_bytes.set(ledger.allocated_bytes() as i64);
    }

    pub fn publish(&self, ledger: Ledger) {
        *self.ledger.lock().unwrap_or_else(PoisonError::into_inner) = ledger;
    }
}
