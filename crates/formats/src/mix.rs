//! The type that llama.cpp's quantiser gives each tensor, so that a config can stand for a GGUF not yet fetched.

use std::fmt;
use std::str::FromStr;

use tare_files::{Error, Result, Role, Tensor, TensorType};
use tare_models::{Description, Weight, names};
use tare_quant::BlockType::{self, BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};

#[allow(deprecated)]
use crate::released::Expected;
use crate::spec::{Format, Spec};

/// A named mix of types, such as `Q4_K_M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    name: &'static str,
    bulk: BlockType,
    /// For the value and down projections of the layers that suffer most from rounding.
    sensitive: BlockType,
    head: BlockType,
}

impl Mix {
    /// Largest first.
    pub const ALL: [Self; 9] = [
        Self::new("F32", F32, F32, F32),
        Self::new("F16", F16, F16, F16),
        Self::new("BF16", BF16, BF16, BF16),
        Self::new("Q8_0", Q8_0, Q8_0, Q8_0),
        Self::new("Q6_K", Q6_K, Q6_K, Q6_K),
        Self::new("Q5_K_M", Q5_K, Q6_K, Q6_K),
        Self::new("Q5_0", Q5_0, Q5_0, Q6_K),
        Self::new("Q4_K_M", Q4_K, Q6_K, Q6_K),
        Self::new("Q4_0", Q4_0, Q4_0, Q6_K),
    ];

    const fn new(name: &'static str, bulk: BlockType, sensitive: BlockType, head: BlockType) -> Self {
        Self { name, bulk, sensitive, head }
    }

    /// The type of one tensor in a model of `layers`.
    #[deprecated = "`Spec::with_mix` gives every tensor's type"]
    #[allow(deprecated)]
    pub fn block_type(self, tensor: &Expected, layers: usize, tied: bool) -> BlockType {
        let Expected { name, shape, role, layer, .. } = tensor.clone();
        self.type_of(&Weight { role, layer, ..Weight::new(name, String::new(), shape) }, layers, tied)
    }

    pub(crate) fn type_of(self, tensor: &Weight, layers: usize, tied: bool) -> BlockType {
        if tensor.role == Role::Vision {
            return F16;
        }
        let is_matrix = !tensor.is_widened()
            && tensor.rows() > 1
            && tensor.name.ends_with(".weight")
            && tensor.role != Role::Router;
        let Some(&columns) = tensor.shape.last().filter(|_| is_matrix) else { return F32 };
        // The first and last eighth, and every third layer between.
        let is_sensitive = |layer| layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let sensitive = [names::VALUE, names::QKV, names::DOWN, names::EXPERT_DOWN, names::SHARED[2]];
        let suffers = sensitive.iter().any(|name| tensor.name.ends_with(name.0));
        let wanted = if tensor.name == names::HEAD.0 || tied && tensor.name == names::EMBEDDING.0 {
            self.head
        } else if suffers && tensor.layer.is_some_and(is_sensitive) {
            self.sensitive
        } else {
            self.bulk
        };
        let narrower = match wanted {
            Q4_K => Q5_0,
            Q5_K => Q5_1,
            _ => Q8_0,
        };
        [wanted, narrower].into_iter().find(|kind| kind.checked_bytes(columns).is_some()).unwrap_or(F16)
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || Error::invalid(text, format!("choose from {}", Self::ALL.map(|mix| mix.name).join(", ")));
        Self::ALL.into_iter().find(|mix| mix.name.eq_ignore_ascii_case(text.trim())).ok_or_else(unknown)
    }
}

impl Spec {
    /// The same architecture as it would be stored in `mix`. Like a config's, the result has no files.
    pub fn with_mix(&self, mix: Mix) -> Result<Self> {
        let unknown = || format!("the tensors of architecture `{}` are not known", self.architecture);
        let known = self.description().filter(|model| model.family.is_known());
        let model = known.ok_or_else(|| Error::unsupported(&self.origin, unknown()))?;
        // A GGUF may lay a checkpoint's weights out in other tensors.
        let export =
            model.family.export.filter(|_| self.format != Format::Gguf).and_then(|rule| rule(&model.shape).ok());
        let model = Description::new(model.family, export.map_or_else(|| model.shape.clone(), |export| export.shape));
        let typed = model.weights.iter().map(|tensor| {
            let kind = mix.type_of(tensor, model.shape.layers.len(), model.shape.tied);
            let bytes = kind.checked_bytes(tensor.values()).unwrap_or(u64::MAX);
            let Weight { name, shape, role, layer, .. } = tensor.clone();
            Tensor { name, shape, kind: TensorType::Block(kind), role, layer, file: 0, offset: 0, bytes }
        });
        let mut spec = self.clone();
        spec.set_tensors(typed.collect())?;
        spec.describe(model);
        spec.name = format!("{} as {mix}", self.name);
        (spec.format, spec.files) = (Format::Config, Vec::new());
        (spec.declared_mix, spec.quantization) = (Some(mix.to_string()), None);
        Ok(spec)
    }
}
