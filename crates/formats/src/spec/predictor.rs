//! A model's prediction layer, as a model of its own in the same files.

use tare_files::{Error, Result, Role, Tensor, classify};
use tare_models::names;

use crate::spec::{Format, Spec};

impl Spec {
    /// The prediction layer as layer 0 of a model that runs, with this one's embedding and head.
    #[doc(hidden)]
    pub fn predictor(&self) -> Result<Self> {
        let absent = || Error::unsupported(&self.origin, "it has no prediction layer that tare can run");
        // Ollama's older files keep the layer under a checkpoint's names, and not all of its norms are ready for use.
        let is_ollamas = |tensor: &Tensor| self.format == Format::Gguf && tensor.name.starts_with("mtp.");
        let is_stored = self.tensors.iter().any(|tensor| tensor.role == Role::Prediction && !is_ollamas(tensor));
        let model = self.description().filter(|_| is_stored).ok_or_else(absent)?;
        let tensors = self.tensors.iter().filter_map(|tensor| match tensor.role {
            Role::Prediction => Some(renamed(tensor, model.shape.layers.len())),
            Role::Embedding | Role::Head | Role::Constants if tensor.layer.is_none() => Some(tensor.clone()),
            _ => None,
        });
        let mut spec = self.clone();
        spec.origin += "'s prediction layer";
        spec.set_tensors(tensors.collect())?;
        spec.describe(model.predictor().ok_or_else(absent)?);
        spec.check_runs().and(Ok(spec))
    }
}

/// A GGUF keeps the layer as block `block`, and a checkpoint under `mtp`.
fn renamed(tensor: &Tensor, block: usize) -> Tensor {
    let name = match (tensor.name.strip_prefix("mtp."), tensor.name.strip_prefix(&format!("blk.{block}."))) {
        (Some(rest), _) => format!("model.{rest}"),
        (_, Some("nextn.shared_head_norm.weight")) => names::FINAL_NORM.0.into(),
        (_, Some(rest)) => rest.strip_prefix("nextn.").map_or_else(|| format!("blk.0.{rest}"), String::from),
        _ => return tensor.clone(),
    };
    let (role, layer) = classify(&name);
    Tensor { name, role, layer, ..tensor.clone() }
}
