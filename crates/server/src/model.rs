//! What every thread knows of a served model.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::Serialize;
use tare_engine::{Engine, ExpertReads, GrammarError, Grammars, PoolLedger, Sequence};
use tare_text::Tokenizer;
use tokio::sync::Semaphore;

use crate::metrics::ModelMetrics;

pub struct ServedModel {
    pub id: String,
    /// The name that it was loaded by, which requests may use too.
    pub source: String,
    /// Its file's or its repository's name.
    pub name: String,
    pub tokenizer: Tokenizer,
    pub vocab: usize,
    pub hidden: usize,
    /// False for an embedding model or a reranker that has no ordinary head.
    pub generates: bool,
    pub judge: Option<Judge>,
    pub context_tokens: usize,
    /// A permit for each request that may run or wait.
    pub places: Arc<Semaphore>,
    pub metrics: ModelMetrics,
    /// Built for the first request that needs them.
    pub grammars: OnceLock<Result<Grammars, GrammarError>>,
    pub ledger: Mutex<Ledger>,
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
    pub fn of(engine: &Engine, tokenizer: &Tokenizer) -> Option<Self> {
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
    pub fn embeds(&self) -> bool {
        !self.generates && self.judge.is_none()
    }

    /// Qwen3-Reranker's checkpoint has an ordinary head, so only its name tells it from a chat model.
    pub fn is_reranker(&self) -> bool {
        let says_so = |name: &String| name.to_ascii_lowercase().contains("rerank");
        self.judge.is_some() && (!self.generates || says_so(&self.id) || says_so(&self.name))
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

    /// Brings the gauges up to date, before they are scraped.
    pub fn set_gauges(&self) {
        let ledger = self.ledger();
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
