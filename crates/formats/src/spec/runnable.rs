//! Decides whether a [`Spec`] runs: its program computes the model, and every weight is in its files.

use std::collections::HashSet;
use std::sync::Arc;

use tare_files::{Error, Result, Role, Tensor, TensorType, gguf};
use tare_models::{Description, Pooling, Weight, families, names};
use tare_quant::BlockType;

use crate::spec::locate::{Packing, Share};
use crate::spec::{Format, Spec};

impl Spec {
    /// Fails with the reason if the engine cannot run this model. It reads no weight.
    pub fn check_runs(&self) -> Result<()> {
        self.runnable().map(drop)
    }

    /// Whether it yields embeddings or ranks, and no text.
    pub fn embeds(&self) -> bool {
        self.description().is_some_and(|model| model.shape.embeds)
    }

    /// Whether its only head is a reranker's. A reranker that keeps a language model's head does not count.
    pub fn ranks(&self) -> bool {
        self.description().is_some_and(|model| model.shape.pooling == Some(Pooling::Rank))
    }

    /// The same as [`Self::check_runs`], for one who wants text or logits of it.
    pub fn check_generates(&self) -> Result<()> {
        self.check_runs()?;
        if self.embeds() { Err(self.refusal("it is an embedding model, which generates no text")) } else { Ok(()) }
    }

    /// The description, once it has a program whose every weight is present, well shaped and decodable.
    #[doc(hidden)]
    pub fn runnable(&self) -> Result<Arc<Description>> {
        let model = match (self.description(), &self.incomplete) {
            (Some(model), _) if model.family.runs() => model,
            (None, Some(cause)) => return Err(self.refusal(cause)),
            _ => {
                let running = families::ALL.iter().filter(|family| family.runs());
                let names = Vec::from_iter(running.map(|family| family.model_types[0])).join(", ");
                return Err(self.refusal(&format!("architecture `{}` is not one of {names}", self.architecture)));
            }
        };
        let is_interleaved = model.weights.iter().any(|weight| weight.interleaving.is_some());
        if let Some(method) =
            self.quantization.as_ref().filter(|&it| it != if is_interleaved { "MXFP4" } else { "FP8" })
        {
            return Err(self.refusal(&format!("its weights are quantised as {method}; {}", self.working_file())));
        } else if let Some(obstacle) = &model.obstacle {
            return Err(self.refusal(obstacle));
        }
        let mut used = HashSet::new();
        for weight in model.used_weights() {
            if weight.role == Role::Lookup {
                self.check_table(weight)?;
                continue;
            } else if let Some(tensors) = self.interleaved_tensors(weight) {
                tensors.check(&self.origin)?;
                used.extend(tensors.tensors().map(|tensor| tensor.name.as_str()));
                continue;
            }
            let apart = weight.experts().filter(|_| self.format == Format::Safetensors);
            for expert in 0..apart.unwrap_or(1) {
                let share = self.check(weight, expert)?;
                used.insert(share.tensor.name.as_str());
                used.extend(self.scales(&share)?.map(|scales| scales.tensor.name.as_str()));
                // It is for engines that round activations to four bits too.
                used.extend(self.beside_nvfp4(share.tensor, "input_scale").map(|scale| scale.name.as_str()));
            }
        }
        if model.shape.pooling == Some(Pooling::Rank) {
            let is_sound = |head: &&Tensor| head.shape == [2, model.shape.hidden as u64];
            let missing = || self.refusal(&format!("a reranker needs two rows in `{}`", names::RANK_HEAD));
            used.insert(&self.tensor(names::RANK_HEAD).filter(is_sound).ok_or_else(missing)?.name);
        }
        // A weight that would be left out means another computation than the model's.
        let ignored = |tensor: &&Tensor| {
            tensor.role.is_resident() && tensor.role != Role::Constants && !used.contains(tensor.name.as_str())
        };
        match self.tensors.iter().find(ignored) {
            Some(tensor) => Err(self.refusal(&format!("the decoder has no use for tensor `{}`", tensor.name))),
            None => Ok(model.clone()),
        }
    }

    fn refusal(&self, cause: &str) -> Error {
        Error::unsupported(&self.origin, format!("cannot run: {cause}"))
    }

    /// Where to find a model whose packing does not run. Qwen names each release after the plain model.
    fn working_file(&self) -> String {
        let packing = ["-AWQ", "-GPTQ", "-MLX"].iter().find_map(|word| self.name.to_ascii_uppercase().find(word));
        let plain = packing.and_then(|end| self.name[..end].rsplit('/').next());
        let plain = plain.filter(|name| name.starts_with("Qwen3-")).unwrap_or("Qwen3-8B");
        format!("use the model's GGUF or its unquantised checkpoint, as in Qwen/{plain}-GGUF:Q4_K_M or Qwen/{plain}")
    }

    fn check(&self, weight: &Weight, expert: usize) -> Result<Share<'_>> {
        let Some(share @ Share { tensor, packing, .. }) = self.share(weight, expert) else {
            let is_head = weight.role == Role::Head;
            let hint = if is_head { ", and the config does not tie the head to the embedding" } else { "" };
            let name = self.name_of(weight, expert);
            return Err(Error::invalid(&self.origin, format!("tensor `{name}` is missing{hint}")));
        };
        let Tensor { name, kind, shape, .. } = tensor;
        let file = self.files.get(tensor.file).map_or_else(|| self.origin.clone(), |file| file.location.to_string());
        if kind.block().and_then(BlockType::decoder).is_none() {
            let known: Vec<_> = BlockType::ALL.iter().filter(|k| k.decoder().is_some()).map(|k| k.name()).collect();
            let other = if let TensorType::Unknown(id) = kind { gguf::other_type(*id) } else { None };
            let other = other.map_or(String::new(), |other| format!(", {other}"));
            let cause =
                format!("cannot run: tensor `{name}` is {kind}{other}; the types that run are {}", known.join(", "));
            return Err(Error::unsupported(file, cause));
        }
        let mut wanted = weight.shape.clone();
        match packing {
            Packing::Whole | Packing::Values => {}
            Packing::OneExpert => wanted = wanted.split_off(1),
            Packing::Fused(matrices) => wanted[1] *= matrices,
            Packing::Merged(rows) => wanted[0] = rows,
        }
        // Writers differ on whether to keep an axis of one, such as the middle one of a convolution's taps.
        let plain = |shape: &[u64]| Vec::from_iter(shape.iter().copied().filter(|&side| side != 1));
        if plain(shape) != plain(&wanted) || shape.last() != wanted.last() {
            return Err(Error::invalid(file, format!("tensor `{name}` is {shape:?}, but the model needs {wanted:?}")));
        }
        Ok(share)
    }
}
