//! The tokens that a model has read, with each layer's state.

use candle_core::{Device, Error, Result};
use tare_models::Heads;
use tare_plan::Settings;
use tare_quant::tiers::{BLOCK_TOKENS, FIRST_TOKENS};

use crate::layer::Layer;

pub struct Sequence {
    layers: Vec<Layer>,
    tokens: Vec<u32>,
    capacity: usize,
    /// The loaded model whose keys and values these are.
    owner: Option<u64>,
}

impl Sequence {
    /// Allocates each cache whole, on its device. One with none is in main memory, where its pages become resident as
    /// tokens reach them.
    #[doc(hidden)]
    pub fn new<'a>(caches: impl Iterator<Item = (Heads, Option<&'a Device>)>, settings: &Settings) -> Result<Self> {
        let capacity = settings.context_tokens;
        let layers = caches.map(|(heads, device)| Layer::new(heads, device, settings)).collect::<Result<_>>()?;
        let mut tokens = Vec::new();
        tokens.try_reserve_exact(capacity).map_err(Error::msg)?;
        Ok(Self { layers, tokens, capacity, owner: None })
    }

    /// The same for layers that all have full attention of one geometry.
    #[deprecated = "use `Engine::sequence`"]
    pub fn placed(devices: &[Option<&Device>], kv_heads: usize, head_dim: usize, settings: &Settings) -> Result<Self> {
        let heads = Heads { queries: kv_heads, kv: kv_heads, key_dim: head_dim, value_dim: head_dim, window: None };
        Self::new(devices.iter().map(|&device| (heads, device)), settings)
    }

    /// Whether the sequence is `owner`'s. One that was no one's becomes so.
    #[doc(hidden)]
    pub fn claim(&mut self, owner: u64) -> bool {
        *self.owner.get_or_insert(owner) == owner
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn layer_mut(&mut self, layer: usize) -> &mut Layer {
        &mut self.layers[layer]
    }

    /// Records tokens whose keys and values every layer has just stored.
    pub fn commit(&mut self, tokens: &[u32]) {
        assert!(self.tokens.len() + tokens.len() <= self.capacity);
        self.tokens.extend_from_slice(tokens);
    }

    /// Forgets all but the first `length` tokens. A tiered type does not get back what it had already rounded, so up
    /// to 128 tokens before the cut stay quantised where a fresh run would hold them in f16. A sliding window that
    /// has moved on has lost what came before it, so the next feed first reads the kept tokens again.
    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
    }

    /// Whether the state is that of the tokens, as it is unless a cut went further back than a window holds.
    #[doc(hidden)]
    pub fn can_resume(&self) -> bool {
        self.layers.iter().all(|layer| layer.can_resume_at(self.tokens.len()))
    }

    /// Cuts back to what this sequence shares with `prompt`, and returns that length. The prompt's last token is
    /// never kept, since feeding it is what yields logits.
    pub fn keep_prefix_of(&mut self, prompt: &[u32]) -> usize {
        let shared = self.tokens.iter().zip(prompt).take_while(|(held, wanted)| held == wanted).count();
        self.truncate(self.reusable(shared.min(prompt.len().saturating_sub(1))));
        self.tokens.len()
    }

    /// How many of the first `length` tokens to keep for another request. A tiered type keeps only whole blocks of
    /// what it has rounded, since part of one would be rounded again at every reuse. A sliding window that has
    /// moved past them keeps none.
    pub fn reusable(&self, length: usize) -> usize {
        if !self.layers.iter().all(|layer| layer.can_resume_at(length)) {
            return 0;
        }
        let mut retired = self.layers.iter().map(Layer::retired_tokens);
        let is_rounded = retired.any(|retired| retired > 0 && length < FIRST_TOKENS + retired);
        match length.saturating_sub(FIRST_TOKENS) / BLOCK_TOKENS {
            _ if !is_rounded => length,
            // With no block left, the balance starts anew too.
            0 => 0,
            blocks => FIRST_TOKENS + blocks * BLOCK_TOKENS,
        }
    }
}
