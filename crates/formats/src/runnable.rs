//! Decides whether the decoder can run a [`Spec`], and finds each slot's bytes.

use std::collections::HashSet;

use tare_quant::{BlockScales, BlockType};

use crate::blueprint::{Blueprint, Mixer};
use crate::decoder::{DecoderShape, Part, Slot};
use crate::error::{Error, Result};
use crate::expected::Expected;
use crate::names;
use crate::spec::{Format, Spec};
use crate::tensor::{Role, Tensor, TensorType};

/// A slot's share of a tensor: the `index`th of `of` equal runs of rows.
pub(crate) struct Share<'a> {
    pub tensor: &'a Tensor,
    pub index: u64,
    pub of: u64,
}

impl Spec {
    /// The shape to run, once every tensor that it needs is known to be present, well shaped and decodable.
    pub fn decoder(&self) -> Result<DecoderShape> {
        let refuse = |cause: &str| Error::unsupported(&self.origin, format!("cannot run: {cause}"));
        let Some(model) = self.blueprint.as_ref().filter(|model| model.family.runs()) else {
            return Err(refuse(&match (&self.blueprint, &self.incomplete) {
                (None, Some(cause)) => cause.clone(),
                _ => format!("architecture `{}` is not one of qwen3, qwen3_moe, qwen2 and llama", self.architecture),
            }));
        };
        if let Some(method) = self.quantization.as_ref().filter(|&method| method != "FP8") {
            return Err(refuse(&format!("its weights are quantised as {method}; {}", self.working_file())));
        }
        let shape = shape_of(model).map_err(|cause| refuse(&cause))?;
        let mut used = HashSet::new();
        for expected in model.expected().unwrap_or_default() {
            let slots = match expected.slot {
                Some(Slot::Expert { layer, part, .. }) if self.format == Format::Safetensors => {
                    (0..expected.shape[0] as usize).map(|expert| Slot::Expert { layer, expert, part }).collect()
                }
                Some(slot) => vec![slot],
                None => return Err(refuse(&format!("the decoder has no use for `{}`", expected.name))),
            };
            for slot in slots {
                let tensor = self.check(slot, &expected)?;
                used.insert(tensor.name.as_str());
                used.extend(self.scales(tensor)?.map(|scales| scales.name.as_str()));
            }
        }
        // A weight that would be left out means another computation than the model's.
        let ignored = |tensor: &&Tensor| {
            tensor.role.is_resident() && tensor.role != Role::Constants && !used.contains(tensor.name.as_str())
        };
        match self.tensors.iter().find(ignored) {
            Some(tensor) => Err(refuse(&format!("the decoder has no use for tensor `{}`", tensor.name))),
            None => Ok(shape),
        }
    }

    /// Where to find a model whose packing does not run. Qwen names each release after the plain model.
    fn working_file(&self) -> String {
        let packing = ["-AWQ", "-GPTQ", "-MLX"].iter().find_map(|word| self.name.to_ascii_uppercase().find(word));
        let plain = packing.and_then(|end| self.name[..end].rsplit('/').next());
        let plain = plain.filter(|name| name.starts_with("Qwen3-")).unwrap_or("Qwen3-8B");
        format!("use the model's GGUF or its unquantised checkpoint, as in Qwen/{plain}-GGUF:Q4_K_M or Qwen/{plain}")
    }

    /// The block scales of an FP8 tensor in a checkpoint. A config's tensors stand for both together.
    pub(crate) fn scales(&self, tensor: &Tensor) -> Result<Option<&Tensor>> {
        if tensor.kind != TensorType::Block(BlockType::F8_E4M3) || self.format == Format::Config {
            return Ok(None);
        }
        let name = format!("{}_scale_inv", tensor.name);
        let squares: Vec<u64> = tensor.shape.iter().map(|side| side.div_ceil(BlockScales::SIDE as u64)).collect();
        let is_float = |scales: &Tensor| scales.kind.block().is_some_and(|kind| BlockScales::TYPES.contains(&kind));
        let cause = match self.tensor(&name) {
            _ if squares.len() != 2 => format!("tensor `{}` is FP8, which runs only as a single matrix", tensor.name),
            Some(scales) if scales.shape == squares && is_float(scales) => return Ok(Some(scales)),
            Some(Tensor { kind, shape, .. }) => format!("tensor `{name}` is {shape:?} {kind}, not {squares:?} floats"),
            None => format!("tensor `{name}` is missing, and FP8 weights mean nothing without their scales"),
        };
        Err(Error::invalid(&self.origin, cause))
    }

    /// The tensor that holds a slot's weight.
    pub fn holder(&self, slot: Slot) -> Option<&Tensor> {
        Some(self.share(slot)?.tensor)
    }

    /// The stored type of a slot's weight, if the model has that weight in a ggml type.
    pub fn block_type(&self, slot: Slot) -> Option<BlockType> {
        self.holder(slot)?.kind.block()
    }

    pub(crate) fn slot_name(&self, slot: Slot) -> String {
        if self.format == Format::Safetensors { names::in_checkpoint(slot) } else { names::in_gguf(slot) }
    }

    pub(crate) fn share(&self, slot: Slot) -> Option<Share<'_>> {
        let name = self.slot_name(slot);
        // transformers finds a decoder's tensors with or without the prefix.
        let named = self.tensor(&name).or_else(|| self.tensor(name.strip_prefix("model.")?));
        let (tensor, index, of) = match (slot, named, self.format) {
            (Slot::Expert { expert, .. }, Some(stack), Format::Gguf | Format::Config) => {
                (stack, expert as u64, *stack.shape.first()?)
            }
            (Slot::Expert { layer, expert, part }, None, Format::Safetensors) => {
                let stack = self.tensor(&names::fused_experts(layer, part))?;
                let halves = if part == Part::Down { 1 } else { 2 };
                (stack, expert as u64 * halves + u64::from(part == Part::Up), stack.shape.first()? * halves)
            }
            // Of two tied tensors, a writer may keep either.
            (Slot::Embedding, None, _) => {
                (self.tensor(&self.slot_name(Slot::Head)).filter(|head| head.role == Role::Embedding)?, 0, 1)
            }
            _ => (named?, 0, 1),
        };
        (index < of).then_some(Share { tensor, index, of })
    }

    fn check(&self, slot: Slot, expected: &Expected) -> Result<&Tensor> {
        let Some(Share { tensor, .. }) = self.share(slot) else {
            let hint = if slot == Slot::Head { ", and the config does not tie the head to the embedding" } else { "" };
            return Err(Error::invalid(&self.origin, format!("tensor `{}` is missing{hint}", self.slot_name(slot))));
        };
        let Tensor { name, kind, shape, .. } = tensor;
        let file = self.files.get(tensor.file).map_or_else(|| self.origin.clone(), |file| file.location.to_string());
        if kind.block().and_then(BlockType::decoder).is_none() {
            let known: Vec<_> = BlockType::ALL.iter().filter(|k| k.decoder().is_some()).map(|k| k.name()).collect();
            let cause = format!("cannot run: tensor `{name}` is {kind}; the types that run are {}", known.join(", "));
            return Err(Error::unsupported(file, cause));
        }
        let mut wanted = expected.shape.clone();
        if let (Slot::Expert { layer, part, .. }, Format::Safetensors) = (slot, self.format) {
            if *name != names::fused_experts(layer, part) {
                wanted.remove(0);
            } else if part != Part::Down {
                wanted[1] *= 2;
            }
        }
        if *shape != wanted {
            return Err(Error::invalid(file, format!("tensor `{name}` is {shape:?}, but the model needs {wanted:?}")));
        }
        Ok(tensor)
    }
}

fn shape_of(model: &Blueprint) -> Result<DecoderShape, String> {
    if let Some(obstacle) = model.obstacles.first() {
        return Err(obstacle.clone());
    }
    if model.embeds {
        return Err("it is an embedding model, which generates no text".into());
    }
    let mixers = || model.layers.iter().map(|layer| layer.mixer);
    if mixers().any(|mixer| matches!(mixer, Mixer::Attention { window: Some(_), .. })) {
        return Err("sliding window attention is not supported".into());
    }
    let uniform = mixers().next().filter(|first| mixers().all(|mixer| mixer == *first));
    let Some(Mixer::Attention { heads, kv_heads, key_dim, value_dim, .. }) = uniform else {
        return Err("its layers differ in their attention".into());
    };
    if key_dim != value_dim || !key_dim.is_multiple_of(2) {
        return Err(format!("head_dim must be even and the same for keys ({key_dim}) and values ({value_dim})"));
    }
    if kv_heads == 0 || heads == 0 || !heads.is_multiple_of(kv_heads) {
        return Err(format!("{heads} heads are not a multiple of {kv_heads} KV heads"));
    }
    if model.feed_forward_bias {
        return Err("feed-forward biases (`mlp_bias`) are not supported".into());
    }
    let no_width = |layer: &crate::Layer| {
        let (crate::FeedForward::Dense { width } | crate::FeedForward::Routed { width, .. }) = layer.feed_forward;
        width == 0
    };
    if model.layers.iter().any(no_width) {
        return Err("the feed-forward width is missing or 0".into());
    }
    Ok(DecoderShape {
        hidden: model.hidden,
        heads,
        kv_heads,
        head_dim: key_dim,
        vocab: Some(model.vocab).filter(|&vocab| vocab > 0).ok_or("tensor `token_embd.weight` is missing")?,
        window_tokens: model.window_tokens.ok_or("the context length is missing")?,
        norm_eps: model.norm_eps.ok_or("the RMS norm's epsilon is missing")?,
        rope: model.rope.clone().ok_or("RoPE's base (`rope_theta`, or a GGUF's `rope.freq_base`) is missing")?,
        head_norms: model.head_norms,
        qkv_bias: model.qkv_bias,
        output_bias: model.output_bias,
        tied: model.tied,
        layers: model.layers.iter().map(|layer| layer.feed_forward).collect(),
    })
}
