//! The type that llama.cpp's quantiser gives each tensor, so that a config can stand for a GGUF not yet fetched.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use tare_files::{Error, Result, Role, Tensor, TensorType};
use tare_models::{Description, FeedForward, Shape, Weight, names};
use tare_quant::BlockType::{self, *};

use crate::spec::{Format, Spec};

/// A named mix of types, such as `Q4_K_M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    name: &'static str,
    pub(crate) bulk: BlockType,
}

/// What the choice of a type depends on, beside the tensor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traits {
    layers: usize,
    tied: bool,
    /// Query heads a KV head.
    group: usize,
    experts: usize,
    has_shared_expert: bool,
    /// It is quantised with an importance matrix.
    pub has_importance: bool,
}

impl Traits {
    pub fn of(shape: &Shape) -> Self {
        let experts = shape.layers.iter().find_map(|layer| match layer.feed_forward {
            FeedForward::Routed { experts, .. } => Some(experts),
            FeedForward::Dense { .. } => None,
        });
        Self {
            layers: shape.layers.len(),
            tied: shape.tied,
            group: shape.first_heads().map_or(1, |heads| heads.queries / heads.kv.max(1)),
            experts: experts.unwrap_or(0),
            has_shared_expert: shape.layers.iter().any(|layer| layer.shared_width > 0),
            has_importance: false,
        }
    }

    /// The first and last eighth, and every third layer between.
    fn is_sensitive(self, layer: usize) -> bool {
        layer < self.layers / 8 || layer >= 7 * self.layers / 8 || (layer - self.layers / 8) % 3 == 2
    }
}

impl Mix {
    /// The usual ones of four bits and more, largest first.
    pub const ALL: [Self; 9] = [
        Self::new("F32", F32),
        Self::new("F16", F16),
        Self::new("BF16", BF16),
        Self::new("Q8_0", Q8_0),
        Self::new("Q6_K", Q6_K),
        Self::new("Q5_K_M", Q5_K),
        Self::new("Q5_0", Q5_0),
        Self::new("Q4_K_M", Q4_K),
        Self::new("Q4_0", Q4_0),
    ];

    /// [`crate::Conversion`] writes those and these. Experts that are already in MXFP4 keep their bytes.
    const ALSO_WRITTEN: [Self; 5] = [
        Self::new("IQ4_NL", IQ4_NL),
        Self::new("IQ4_XS", IQ4_XS),
        Self::new("Q3_K_M", Q3_K),
        Self::new("Q2_K", Q2_K),
        Self::new("MXFP4_MOE", MXFP4),
    ];

    /// The others that run. They can be planned, and not written.
    const READ_ONLY: [Self; 17] = [
        Self::new("Q5_1", Q5_1),
        Self::new("Q5_K_S", Q5_K),
        Self::new("Q4_1", Q4_1),
        Self::new("Q4_K_S", Q4_K),
        Self::new("Q3_K_L", Q3_K),
        Self::new("Q3_K_S", Q3_K),
        Self::new("IQ3_M", IQ3_S),
        Self::new("IQ3_S", IQ3_S),
        Self::new("IQ3_XS", IQ3_S),
        Self::new("IQ3_XXS", IQ3_XXS),
        Self::new("Q2_K_S", Q2_K),
        Self::new("IQ2_M", IQ2_S),
        Self::new("IQ2_S", IQ2_XS),
        Self::new("IQ2_XS", IQ2_XS),
        Self::new("IQ2_XXS", IQ2_XXS),
        Self::new("IQ1_M", IQ1_M),
        Self::new("IQ1_S", IQ1_S),
    ];

    const fn new(name: &'static str, bulk: BlockType) -> Self {
        Self { name, bulk }
    }

    /// Every mix that runs.
    pub fn every() -> impl Iterator<Item = Self> {
        Self::written().chain(Self::READ_ONLY)
    }

    fn written() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().chain(Self::ALSO_WRITTEN)
    }

    /// Those that most publishers offer, best first.
    #[doc(hidden)]
    pub fn usual() -> impl Iterator<Item = Self> {
        let names =
            ["BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "IQ2_M", "IQ2_XXS", "IQ1_S"];
        names.into_iter().filter_map(|name| name.parse().ok())
    }

    /// Fails for one that [`crate::Conversion`] does not write.
    pub fn check_writes(self) -> Result<()> {
        let cause = format!("this type runs, but is not written; choose from {}", listed(Self::written()));
        if Self::written().any(|mix| mix == self) { Ok(()) } else { Err(Error::unsupported(self.name, cause)) }
    }

    /// An importance matrix changes a few types. The mixes that cannot do without one always have those types.
    pub(crate) fn type_of(self, tensor: &Weight, model: Traits) -> BlockType {
        let is_named = |names: &[names::Name]| names.iter().any(|name| tensor.name.ends_with(name.0));
        let layer = tensor.layer.unwrap_or(0);
        let wanted = if self.bulk.block_values() == 1 {
            None
        } else if is_named(&[names::INDEX_QUERY, names::INDEX_KEY]) {
            Some(BF16)
        } else if tensor.name == names::HEAD.0 || model.tied && tensor.name == names::EMBEDDING.0 {
            Some(self.of_head(tensor.columns()))
        } else if self.bulk == MXFP4 {
            (tensor.role != Role::Experts).then_some(Q8_0)
        } else if tensor.name == names::EMBEDDING.0 || tensor.role == Role::Lookup {
            self.of_embedding()
        } else if is_named(&[names::VALUE, names::QKV]) {
            self.of_values(layer, model)
        } else if is_named(&[names::DOWN, names::EXPERT_DOWN, names::SHARED[2]]) {
            self.of_down(layer, is_named(&[names::SHARED[2]]), model)
        } else if is_named(&[names::OUTPUT]) {
            self.of_output(model)
        } else if is_named(&[names::KEY]) && model.experts == 8 {
            Some(if self.is_under_three_bits() { Q4_K } else { Q8_0 })
        } else if is_named(&[names::QUERY, names::KEY]) {
            self.of_queries_and_keys()
        } else {
            let is_middle = (model.layers / 8..7 * model.layers / 8).contains(&layer);
            let widens = tensor.name.contains("ffn_gate") || tensor.name.contains("ffn_up");
            (self.name == "IQ3_XS" && is_middle && widens).then_some(IQ3_XXS)
        };
        storable(tensor, wanted.unwrap_or(self.bulk))
    }

    fn is_under_three_bits(self) -> bool {
        matches!(self.bulk, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S)
    }

    /// What such a mix takes for a tensor that suffers from rounding.
    fn one_step_up(self) -> BlockType {
        if matches!(self.name, "IQ2_S" | "IQ2_M") { IQ3_S } else { Q2_K }
    }

    fn of_head(self, columns: usize) -> BlockType {
        match self.bulk {
            bulk if matches!(bulk, Q8_0 | MXFP4) || !columns.is_multiple_of(bulk.block_values()) => Q8_0,
            bulk if bulk == IQ3_XXS || self.is_under_three_bits() => Q5_K,
            _ => Q6_K,
        }
    }

    fn of_embedding(self) -> Option<BlockType> {
        if self.is_under_three_bits() { Some(self.one_step_up()) } else { (self.bulk == IQ3_XXS).then_some(IQ3_S) }
    }

    fn of_values(self, layer: usize, model: Traits) -> Option<BlockType> {
        let is_grouped = model.group >= 4;
        if self.is_under_three_bits() {
            return Some(if is_grouped || model.experts >= 4 { Q4_K } else { self.one_step_up() });
        }
        let kind = match self.name {
            _ if model.experts == 8 => Q8_0,
            "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if is_grouped => Q4_K,
            "Q2_K" => Q3_K,
            "Q3_K_M" if layer < 2 => Q5_K,
            "Q3_K_M" | "IQ3_M" => Q4_K,
            "Q3_K_L" => Q5_K,
            "IQ4_NL" | "IQ4_XS" if is_grouped => Q5_K,
            "Q4_K_S" if layer < 4 => Q5_K,
            "Q4_K_M" | "Q5_K_M" if model.is_sensitive(layer) => Q6_K,
            _ => self.bulk,
        };
        let is_70b = model.layers == 80 && model.experts == 0 && model.group > 1;
        Some(if is_70b && matches!(kind, Q3_K | Q4_K) { Q5_K } else { kind })
    }

    fn of_down(self, layer: usize, is_shared: bool, model: Traits) -> Option<BlockType> {
        if self.is_under_three_bits() {
            // These mixes count tensors, where the others count layers.
            let earlier = layer * (1 + usize::from(model.has_shared_expert)) + usize::from(is_shared);
            return (earlier < model.layers / 8).then_some(self.one_step_up());
        }
        let is_early = layer < model.layers / 8;
        match self.name {
            "Q2_K" => Some(Q3_K),
            "Q2_K_S" | "IQ3_M" if is_early => Some(Q4_K),
            "IQ3_M" if model.experts == 8 && model.is_sensitive(layer) => Some(Q4_K),
            "Q3_K_M" => Some(if layer < model.layers / 16 { Q5_K } else { Q4_K }),
            "Q3_K_L" => Some(Q5_K),
            "IQ4_NL" | "IQ4_XS" if is_early && !model.has_importance => Some(Q5_K),
            "Q4_K_S" if is_early => Some(Q5_K),
            "Q4_0" if is_early && model.has_importance => Some(Q4_1),
            "Q5_0" if is_early && model.has_importance => Some(Q5_1),
            "Q4_K_M" | "Q5_K_M" if model.is_sensitive(layer) => Some(Q6_K),
            _ => None,
        }
    }

    fn of_output(self, model: Traits) -> Option<BlockType> {
        match self.name {
            "Q2_K_S" => None,
            "Q3_K_L" => (model.experts != 8).then_some(Q5_K),
            _ if model.experts == 8 => (!matches!(self.bulk, Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q6_K | Q8_0)).then_some(Q5_K),
            "IQ1_S" | "IQ1_M" => Some(IQ2_XXS),
            "IQ2_S" | "IQ2_M" | "IQ3_XXS" => Some(IQ3_S),
            "Q2_K" => Some(Q3_K),
            "Q3_K_M" | "IQ3_M" => Some(Q4_K),
            _ => None,
        }
    }

    fn of_queries_and_keys(self) -> Option<BlockType> {
        match self.name {
            "IQ3_XS" => Some(IQ3_XXS),
            "IQ3_XXS" => Some(IQ2_S),
            _ => None,
        }
    }
}

/// `wanted`, unless the tensor is of a sort that stays in floats, or its rows are not whole blocks.
fn storable(tensor: &Weight, wanted: BlockType) -> BlockType {
    if tensor.role == Role::Vision {
        return F16;
    }
    let is_matrix =
        !tensor.is_widened() && tensor.rows() > 1 && tensor.name.ends_with(".weight") && tensor.role != Role::Router;
    let Some(&columns) = tensor.shape.last().filter(|_| is_matrix) else { return F32 };
    let narrower = match wanted {
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        _ => IQ4_NL,
    };
    [wanted, narrower].into_iter().find(|kind| kind.checked_bytes(columns).is_some()).unwrap_or(F16)
}

fn listed(mixes: impl IntoIterator<Item = Mix>) -> String {
    Vec::from_iter(mixes.into_iter().map(|mix| mix.name)).join(", ")
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || Error::invalid(text, format!("choose from {}", listed(Self::every())));
        Self::every().find(|mix| mix.name.eq_ignore_ascii_case(text.trim())).ok_or_else(unknown)
    }
}

impl Spec {
    /// The same architecture as it would be stored in `mix`. Like a config's, the result has no files.
    pub fn with_mix(&self, mix: Mix) -> Result<Self> {
        self.typed(mix.name, |tensor, model| mix.type_of(tensor, model))
    }

    /// The same with every matrix in one type.
    #[doc(hidden)]
    pub fn with_only(&self, kind: BlockType) -> Result<Self> {
        self.typed(kind.name(), |tensor, _| storable(tensor, kind))
    }

    fn typed(&self, mix: &str, type_of: impl Fn(&Weight, Traits) -> BlockType) -> Result<Self> {
        let unknown = || format!("the tensors of architecture `{}` are not known", self.architecture);
        let known = self.description().filter(|model| model.family.is_known());
        let model = known.ok_or_else(|| Error::unsupported(&self.origin, unknown()))?;
        // A GGUF may lay a checkpoint's weights out in other tensors.
        let export =
            model.family.export.filter(|_| self.format != Format::Gguf).and_then(|rule| rule(&model.shape).ok());
        let model = Description::new(model.family, export.map_or_else(|| model.shape.clone(), |export| export.shape));
        let traits = Traits::of(&model.shape);
        let typed = model.weights.iter().map(|tensor| computed(tensor, type_of(tensor, traits))).collect();
        let mut spec = self.retyped(mix, typed, model)?;
        spec.name = format!("{} as {mix}", self.name);
        spec.files = Vec::new();
        Ok(spec)
    }

    /// With computed tensors in place of its own.
    pub(crate) fn retyped(&self, mix: &str, tensors: Vec<Tensor>, model: Description) -> Result<Self> {
        let mut spec = self.clone();
        spec.set_tensors(tensors)?;
        spec.describe(model);
        spec.format = Format::Config;
        (spec.declared_mix, spec.quantization) = (Some(mix.to_string()), None);
        spec.retyped_from.get_or_insert_with(|| Arc::new(self.clone()));
        spec.on_load = None;
        Ok(spec)
    }

    /// Itself, or if it is another model in other types, that one.
    #[doc(hidden)]
    pub fn as_stored(&self) -> &Self {
        self.retyped_from.as_deref().unwrap_or(self)
    }
}

/// A weight as a tensor of a type, with no place yet.
pub(crate) fn computed(weight: &Weight, kind: BlockType) -> Tensor {
    let bytes = kind.checked_bytes(weight.values()).unwrap_or(u64::MAX);
    let Weight { name, shape, role, layer, .. } = weight.clone();
    Tensor { name, shape, kind: TensorType::Block(kind), role, layer, file: 0, offset: 0, bytes }
}
