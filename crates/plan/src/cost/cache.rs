//! The cache formula: layers × heads × head size × bytes a value × tokens, a term for each kind of layer.

use tare_models::{Memory, Recurrent, State};

use crate::config::cache_type::{CacheType, CacheTypeError, HeadBytes, Side};
use crate::config::settings::Settings;

/// A copy of a larger ring would cost about as much as a second cache.
const SAVED_RING_TOKENS: usize = 256;

/// Whether snapshots, where there are any, hold the rings of a model whose rings have these sizes.
pub fn are_rings_saved(ring_tokens: impl Iterator<Item = usize>) -> bool {
    ring_tokens.max().is_some_and(|tokens| tokens <= SAVED_RING_TOKENS)
}

/// What a term of the formula stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Held {
    Keys,
    Values,
    /// One compressed vector that serves as both key and value.
    Latent,
    /// A linear-attention layer's recurrent and convolution state, in f32. It does not grow.
    State,
    /// A key for each whole group of tokens, by which attention chooses what to look at.
    Index,
}

impl Held {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Keys => "keys",
            Self::Values => "values",
            Self::Latent => "latent",
            Self::State => "state",
            Self::Index => "index",
        }
    }
}

/// The layers that store the same thing in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub held: Held,
    pub layers: usize,
    pub heads: usize,
    /// Values that a head stores for a token; for a state, in all.
    pub head_dim: usize,
    pub kind: CacheType,
    /// Only this many tokens are kept.
    pub window: Option<usize>,
    /// The tokens that share a row.
    pub row_tokens: usize,
    /// What a state's values are.
    pub state: Option<StateShape>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateShape {
    /// One for each head.
    Matrix {
        key_dim: usize,
        value_dim: usize,
    },
    PastInputs {
        tokens: usize,
        channels: usize,
    },
}

impl Term {
    /// The term's bytes in a sequence of `tokens`.
    pub fn bytes(&self, tokens: u64) -> Result<HeadBytes, CacheTypeError> {
        let side = if self.held == Held::Values { Side::Value } else { Side::Key };
        self.all_heads(self.kind.head_bytes(side, self.head_dim, self.kept(tokens))?)
            .ok_or(CacheTypeError::TooLarge(tokens))
    }

    /// The rows that a head holds in a sequence of `tokens`.
    pub fn kept(&self, tokens: u64) -> u64 {
        let kept = self.window.map_or(tokens, |window| tokens.min(window as u64));
        if self.held == Held::State { 1 } else { kept / self.row_tokens as u64 }
    }

    /// What a token adds while the term still grows.
    pub fn per_token(&self) -> Result<HeadBytes, CacheTypeError> {
        match self.held {
            Held::State => Ok(HeadBytes::default()),
            _ => {
                let row = self.all_heads(self.kind.growth(self.head_dim)?).ok_or(CacheTypeError::TooLarge(1))?;
                Ok(HeadBytes { payload: row.payload.div_ceil(self.row_tokens as u64), ..row })
            }
        }
    }

    fn all_heads(&self, head: HeadBytes) -> Option<HeadBytes> {
        let times = |bytes: u64| bytes.checked_mul((self.layers * self.heads) as u64);
        Some(HeadBytes {
            payload: times(head.payload)?,
            scales: times(head.scales)?,
            windows: times(head.windows)?,
            statistics: times(head.statistics)?,
        })
    }
}

/// One sequence's cache. An embedding model's has no terms.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CacheFormula {
    pub terms: Vec<Term>,
}

impl CacheFormula {
    /// For a context longer than any window.
    pub fn new(states: &[State], key_type: CacheType, value_type: CacheType) -> Self {
        Self::planned(states, &Settings { key_type, value_type, context_tokens: usize::MAX, ..Settings::default() })
    }

    pub(crate) fn planned(states: &[State], settings: &Settings) -> Self {
        let mut formula = Self::default();
        let term = |held, heads, head_dim, kind| Term {
            held,
            layers: 1,
            heads,
            head_dim,
            kind,
            window: None,
            row_tokens: 1,
            state: None,
        };
        let mut add = |term: Term| match formula.terms.iter_mut().find(|known| Term { layers: 1, ..**known } == term) {
            Some(known) => known.layers += 1,
            None if term.heads > 0 => formula.terms.push(term),
            None => {}
        };
        for state in states {
            match state.memory {
                Memory::KeysAndValues(heads) => {
                    let [key_type, value_type] = settings.types_within(if state.is_used { heads.window } else { None });
                    add(Term { window: heads.window, ..term(Held::Keys, heads.kv, heads.key_dim, key_type) });
                    add(Term { window: heads.window, ..term(Held::Values, heads.kv, heads.value_dim, value_type) });
                }
                Memory::IndexKeys(heads) => {
                    add(Term {
                        row_tokens: heads.group_tokens,
                        ..term(Held::Index, 1, heads.dim, settings.index_type())
                    });
                }
                Memory::Latent { width } => add(term(Held::Latent, 1, width, settings.key_type)),
                Memory::Recurrent(Recurrent { heads, key_dim, value_dim, past_tokens, channels }) => {
                    let state = Some(StateShape::Matrix { key_dim, value_dim });
                    add(Term { state, ..term(Held::State, heads, key_dim * value_dim, CacheType::F32) });
                    let state = Some(StateShape::PastInputs { tokens: past_tokens, channels });
                    add(Term { state, ..term(Held::State, 1, past_tokens * channels, CacheType::F32) });
                }
            }
        }
        formula
    }

    /// The bytes of a sequence of `tokens`.
    pub fn bytes(&self, tokens: u64) -> Result<u64, CacheTypeError> {
        self.terms.iter().try_fold(0u64, |sum, term| {
            let total = sum.checked_add(term.bytes(tokens)?.total());
            total.filter(|&total| total < u64::MAX).ok_or(CacheTypeError::TooLarge(tokens))
        })
    }

    /// The same bytes, by what they hold.
    pub fn parts(&self, tokens: u64) -> Result<HeadBytes, CacheTypeError> {
        // No part can overflow once their sum is known not to.
        self.bytes(tokens)?;
        Self::sum(self.terms.iter().map(|term| term.bytes(tokens)))
    }

    /// All the bits of a sequence of `tokens`, over the values that it keeps; 0 if it keeps none. A recurrent state and
    /// an index are left out, since they are never quantised.
    pub fn bits_per_value(&self, tokens: u64) -> Result<f64, CacheTypeError> {
        let typed = Self {
            terms: self.terms.iter().copied().filter(|term| !matches!(term.held, Held::State | Held::Index)).collect(),
        };
        let halves = Self { terms: typed.terms.iter().map(|&term| Term { kind: CacheType::F16, ..term }).collect() };
        Ok(16.0 * typed.bytes(tokens)? as f64 / halves.bytes(tokens)?.max(1) as f64)
    }

    /// The part of a sequence that has one size at any length.
    pub fn state_bytes(&self) -> Result<u64, CacheTypeError> {
        Self { terms: self.terms.iter().copied().filter(|term| term.held == Held::State).collect() }.bytes(1)
    }

    /// What a snapshot saves of these layers, which are some of `all`: their recurrent state, and any rings that are small.
    pub(crate) fn snapshot_bytes(&self, all: &Self, settings: &Settings) -> Result<u64, CacheTypeError> {
        let ring = |term: &Term| settings.ring_tokens(term.window);
        let saves_rings = are_rings_saved(all.terms.iter().filter_map(ring));
        let saved = self.terms.iter().filter(|term| term.held == Held::State || saves_rings && ring(term).is_some());
        Self { terms: saved.copied().collect() }.bytes(settings.context_tokens as u64)
    }

    /// The most that a token adds: every layer counts, as it does until its window fills.
    pub fn per_token(&self) -> Result<HeadBytes, CacheTypeError> {
        Self::sum(self.terms.iter().map(Term::per_token))
    }

    /// What a token adds once every window is full.
    pub fn per_token_past_windows(&self) -> Result<HeadBytes, CacheTypeError> {
        Self::sum(self.terms.iter().filter(|term| term.window.is_none()).map(Term::per_token))
    }

    fn sum(mut terms: impl Iterator<Item = Result<HeadBytes, CacheTypeError>>) -> Result<HeadBytes, CacheTypeError> {
        terms.try_fold(HeadBytes::default(), |sum, term| {
            let term = term?;
            Ok(HeadBytes {
                payload: sum.payload + term.payload,
                scales: sum.scales + term.scales,
                windows: sum.windows + term.windows,
                statistics: sum.statistics + term.statistics,
            })
        })
    }
}
