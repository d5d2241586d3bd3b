//! Parameter counts by part, and the share of them that a token uses.

use std::collections::BTreeMap;

use tare_formats::{Format, Role, Spec};
use tare_models::{FeedForward, Shape};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parameters {
    /// A tied head counts once. Prediction layers and stored constants do not count.
    pub total: u64,
    /// Without the embedding, the head and lookup tables.
    pub non_embedding: u64,
    /// What a text token uses, by Qwen's convention: the embedding and the head both count.
    pub active: u64,
    /// By OpenAI's convention: the head counts and the embedding does not.
    pub active_without_embedding: u64,
    /// False where the model has experts but does not say how many a token takes. All then count as active.
    pub active_is_known: bool,
    /// The values in the files, whatever they are for.
    pub stored: u64,
    pub by_part: BTreeMap<Role, u64>,
}

impl Parameters {
    /// All zero for a config of an unknown architecture, which has neither rules nor tensors to count.
    pub fn count(spec: &Spec) -> Self {
        // A checkpoint's tensors may be packed or come with scales, so its config counts. A GGUF's shapes are true.
        let from_config = spec.format != Format::Gguf;
        let model = spec.description();
        let tensors: Vec<_> = match model.as_ref().filter(|model| from_config && model.family.is_known()) {
            Some(model) => model.weights.iter().map(|weight| (weight.role, weight.layer, weight.values())).collect(),
            None => spec.tensors.iter().map(|tensor| (tensor.role, tensor.layer, tensor.values())).collect(),
        };
        let stored = spec.tensors.iter().map(|tensor| tensor.values()).sum();
        let mut count = Self { stored, active_is_known: true, ..Self::default() };
        for (role, layer, values) in tensors {
            if matches!(role, Role::Prediction | Role::Duplicate | Role::Constants) {
                continue;
            }
            *count.by_part.entry(role).or_default() += values;
            count.total += values;
            count.active += match role {
                Role::Vision | Role::Lookup => 0,
                Role::Experts => {
                    let share = model.as_ref().and_then(|model| routed_share(&model.shape, layer, values));
                    count.active_is_known &= share.is_some();
                    share.unwrap_or(values)
                }
                _ => values,
            };
        }
        let part = |role| count.by_part.get(&role).copied().unwrap_or(0);
        count.non_embedding = count.total - part(Role::Embedding) - part(Role::Head) - part(Role::Lookup);
        // A tied embedding is the head too, so it stays.
        count.active_without_embedding = count.active - if part(Role::Head) > 0 { part(Role::Embedding) } else { 0 };
        count
    }
}

/// The part of `amount`, spread evenly over a layer's experts, that a token's experts hold.
pub(crate) fn routed_share(shape: &Shape, layer: Option<usize>, amount: u64) -> Option<u64> {
    match shape.layers.get(layer?)?.feed_forward {
        FeedForward::Routed { experts, active, .. } => {
            Some((u128::from(amount) * active as u128 / experts as u128) as u64)
        }
        FeedForward::Dense { .. } => None,
    }
}
