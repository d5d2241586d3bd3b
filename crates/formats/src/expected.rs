//! The tensors that an architecture implies. One list serves validation, parameter counts and random weights.

use crate::blueprint::{Blueprint, Family, Layer, Mixer};
use crate::decoder::{FeedForward, Part, RopeScaling, Slot};
use crate::names;
use crate::tensor::Role;

/// A tensor that a model must have, named and stacked as in a GGUF.
#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    pub name: String,
    /// Outermost first. Experts are `[experts, rows, columns]`.
    pub shape: Vec<u64>,
    pub role: Role,
    pub layer: Option<usize>,
    /// Its place in the decoder, if it has one. A stack of experts has that of its first.
    pub slot: Option<Slot>,
}

impl Expected {
    pub fn values(&self) -> u64 {
        self.shape.iter().product()
    }
}

struct List<'a> {
    model: &'a Blueprint,
    tensors: Vec<Expected>,
    layer: usize,
}

impl Blueprint {
    /// Every tensor, in the order that a token meets them. `None` for an unknown family.
    pub fn expected(&self) -> Option<Vec<Expected>> {
        if self.family == Family::Unknown {
            return None;
        }
        let mut list = List { model: self, tensors: Vec::new(), layer: 0 };
        list.slot(Slot::Embedding, &[self.vocab, self.hidden]);
        for (index, layer) in self.layers.iter().enumerate() {
            list.layer = index;
            list.part(Part::AttentionNorm, &[self.hidden]);
            list.mixer(layer.mixer);
            list.part(Part::FeedForwardNorm, &[self.hidden]);
            list.feed_forward(layer);
            match self.family {
                Family::Gemma3 => list.vectors(&["post_attention_norm.weight", "post_ffw_norm.weight"], self.hidden),
                Family::Bert => list.vectors(&["attn_norm.bias", "ffn_norm.bias"], self.hidden),
                _ => {}
            }
        }
        list.ending();
        Some(list.tensors)
    }
}

impl List<'_> {
    fn push(&mut self, name: String, slot: Option<Slot>, shape: &[usize]) {
        let (role, layer) = names::classify(&name);
        self.tensors.push(Expected { name, shape: shape.iter().map(|&n| n as u64).collect(), role, layer, slot });
    }

    fn slot(&mut self, slot: Slot, shape: &[usize]) {
        self.push(names::in_gguf(slot), Some(slot), shape);
    }

    fn part(&mut self, part: Part, shape: &[usize]) {
        self.slot(Slot::Layer(self.layer, part), shape);
    }

    /// A tensor of the current layer that the decoder has no place for.
    fn other(&mut self, name: &str, shape: &[usize]) {
        self.push(format!("blk.{}.{name}", self.layer), None, shape);
    }

    fn vectors(&mut self, names: &[&str], length: usize) {
        names.iter().for_each(|name| self.other(name, &[length]));
    }

    fn mixer(&mut self, mixer: Mixer) {
        let &Blueprint { hidden, family, .. } = self.model;
        match mixer {
            Mixer::Attention { heads, kv_heads, key_dim, value_dim, .. } => {
                // The hybrids' query projection also yields an output gate.
                let queries = heads * key_dim * if family == Family::QwenHybrid { 2 } else { 1 };
                let projections = [
                    (Part::Query, Part::QueryBias, queries),
                    (Part::Key, Part::KeyBias, kv_heads * key_dim),
                    (Part::Value, Part::ValueBias, kv_heads * value_dim),
                ];
                for (weight, bias, rows) in projections {
                    self.part(weight, &[rows, hidden]);
                    if self.model.qkv_bias {
                        self.part(bias, &[rows]);
                    }
                }
                if self.model.head_norms {
                    self.part(Part::QueryNorm, &[key_dim]);
                    self.part(Part::KeyNorm, &[key_dim]);
                }
                if family == Family::GptOss {
                    self.other("attn_sinks.weight", &[heads]);
                }
                self.part(Part::Output, &[hidden, heads * value_dim]);
                if self.model.output_bias {
                    self.part(Part::OutputBias, &[hidden]);
                }
            }
            Mixer::Latent { heads, query_rank, kv_rank, rope_dim, plain_dim, value_dim } => {
                if query_rank == 0 {
                    self.other("attn_q.weight", &[heads * (plain_dim + rope_dim), hidden]);
                } else {
                    self.other("attn_q_a.weight", &[query_rank, hidden]);
                    self.other("attn_q_a_norm.weight", &[query_rank]);
                    self.other("attn_q_b.weight", &[heads * (plain_dim + rope_dim), query_rank]);
                }
                self.other("attn_kv_a_mqa.weight", &[kv_rank + rope_dim, hidden]);
                self.other("attn_kv_a_norm.weight", &[kv_rank]);
                self.other("attn_kv_b.weight", &[heads * (plain_dim + value_dim), kv_rank]);
                self.other("attn_output.weight", &[hidden, heads * value_dim]);
            }
            Mixer::Linear { key_heads, value_heads, key_dim, value_dim, kernel } => {
                let values = value_heads * value_dim;
                let channels = 2 * key_heads * key_dim + values;
                self.other("attn_qkv.weight", &[channels, hidden]);
                self.other("attn_gate.weight", &[values, hidden]);
                self.other("ssm_ba.weight", &[2 * value_heads, hidden]);
                self.other("ssm_conv1d.weight", &[channels, kernel]);
                self.vectors(&["ssm_dt.bias", "ssm_a"], value_heads);
                self.other("ssm_norm.weight", &[value_dim]);
                self.other("ssm_out.weight", &[hidden, values]);
            }
        }
    }

    fn feed_forward(&mut self, layer: &Layer) {
        let &Blueprint { hidden, family, feed_forward_bias, .. } = self.model;
        let projections = |width| {
            [(Part::Gate, "gate", width, hidden), (Part::Up, "up", width, hidden), (Part::Down, "down", hidden, width)]
        };
        match layer.feed_forward {
            FeedForward::Dense { width } => {
                let ungated = usize::from(family == Family::Bert);
                for (part, name, rows, columns) in projections(width).into_iter().skip(ungated) {
                    self.part(part, &[rows, columns]);
                    if feed_forward_bias {
                        self.other(&format!("ffn_{name}.bias"), &[rows]);
                    }
                }
            }
            FeedForward::Routed { width, experts, .. } => {
                self.part(Part::Router, &[experts, hidden]);
                if feed_forward_bias {
                    self.other("ffn_gate_inp.bias", &[experts]);
                }
                for (part, name, rows, columns) in projections(width) {
                    self.slot(Slot::Expert { layer: self.layer, expert: 0, part }, &[experts, rows, columns]);
                    if feed_forward_bias {
                        self.other(&format!("ffn_{name}_exps.bias"), &[experts, rows]);
                    }
                }
            }
        }
        if layer.shared_width > 0 {
            for (_, name, rows, columns) in projections(layer.shared_width) {
                self.other(&format!("ffn_{name}_shexp.weight"), &[rows, columns]);
            }
            if family == Family::QwenHybrid {
                self.other("ffn_gate_inp_shexp.weight", &[hidden]);
            }
        }
    }

    fn ending(&mut self) {
        let &Blueprint { hidden, vocab, .. } = self.model;
        self.slot(Slot::FinalNorm, &[hidden]);
        if !self.model.tied {
            self.slot(Slot::Head, &[vocab, hidden]);
        }
        if self.model.family == Family::Bert {
            self.push("output_norm.bias".into(), None, &[hidden]);
            self.push("position_embd.weight".into(), None, &[self.model.position_rows, hidden]);
            self.push("pooler.weight".into(), None, &[hidden, hidden]);
            self.push("pooler.bias".into(), None, &[hidden]);
        }
        if self.model.vision_parameters > 0 {
            self.push("vision_encoder".into(), None, &[self.model.vision_parameters as usize]);
        }
        if self.model.rope.as_ref().is_some_and(|rope| rope.scaling == RopeScaling::Stored)
            && let Some(Layer { mixer: Mixer::Attention { key_dim, .. }, .. }) = self.model.layers.first()
        {
            self.slot(Slot::RopeDivisors, &[key_dim / 2]);
        }
    }
}
