//! One row of a model's tensor table.

use std::fmt;

use safetensors::Dtype;
use tare_quant::BlockType;

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// As the file spells it; pass it through [`crate::printable`] before showing it.
    pub name: String,
    /// Outermost dimension first, as in PyTorch. A GGUF lists them the other way round.
    pub shape: Vec<u64>,
    pub kind: TensorType,
    pub role: Role,
    pub layer: Option<usize>,
    /// Index into [`crate::Spec::files`].
    pub file: usize,
    /// From the start of the file.
    pub offset: u64,
    /// An estimate, from the gap to the next tensor, where the type is [`TensorType::Unknown`].
    pub bytes: u64,
}

impl Tensor {
    pub fn values(&self) -> u64 {
        self.shape.iter().fold(1, |values, &dimension| values.saturating_mul(dimension))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TensorType {
    Block(BlockType),
    /// A safetensors type that has no [`BlockType`], such as the unsigned bytes of packed weights.
    Plain(Dtype),
    /// A GGUF type id that mainline ggml lacks.
    Unknown(u32),
}

impl TensorType {
    pub fn block(self) -> Option<BlockType> {
        match self {
            Self::Block(kind) => Some(kind),
            _ => None,
        }
    }
}

impl From<Dtype> for TensorType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::Block(BlockType::F32),
            Dtype::F16 => Self::Block(BlockType::F16),
            Dtype::BF16 => Self::Block(BlockType::BF16),
            Dtype::F8_E4M3 => Self::Block(BlockType::F8_E4M3),
            other => Self::Plain(other),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block(kind) => write!(f, "{kind}"),
            Self::Plain(dtype) => write!(f, "{dtype}"),
            Self::Unknown(id) => write!(f, "type {id}"),
        }
    }
}

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    /// With its query and key norms, biases and sinks; also a linear-attention block.
    Attention,
    /// Dense blocks and shared experts: what every token passes through.
    FeedForward,
    Router,
    Experts,
    Norms,
    Head,
    /// An image or audio encoder, which text never reaches.
    Vision,
    /// A table of which a token reads a few rows, so that it need not be resident.
    Lookup,
    /// A multi-token-prediction layer, which plain decoding never reads.
    Prediction,
    /// A tied head that the file stores a second time.
    Duplicate,
    /// Stored RoPE frequencies and the like, which are not parameters.
    Constants,
    Other,
}

impl Role {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Attention => "attention",
            Self::FeedForward => "feed_forward",
            Self::Router => "router",
            Self::Experts => "experts",
            Self::Norms => "norms",
            Self::Head => "head",
            Self::Vision => "vision",
            Self::Lookup => "lookup",
            Self::Prediction => "prediction",
            Self::Duplicate => "duplicate_head",
            Self::Constants => "constants",
            Self::Other => "other",
        }
    }

    /// Whether generating text needs the tensor in memory.
    pub const fn is_resident(self) -> bool {
        !matches!(self, Self::Vision | Self::Lookup | Self::Prediction | Self::Duplicate)
    }
}
