//! A tensor table's rows, and the files that they point into.

use std::fmt;

use safetensors::Dtype;
use tare_hub::Error;
use tare_quant::BlockType;

use crate::location::Location;
use crate::role::Role;

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// As the file spells it; pass it through [`crate::printable`] before showing it.
    pub name: String,
    /// Outermost dimension first, as in PyTorch. A GGUF lists them the other way round.
    pub shape: Vec<u64>,
    pub kind: TensorType,
    pub role: Role,
    pub layer: Option<usize>,
    /// Index into the model's files.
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

/// One file of weights.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelFile {
    pub location: Location,
    /// `None` where a server does not say.
    pub bytes: Option<u64>,
    /// Everything before the first tensor.
    pub header_bytes: u64,
    /// Tensors start at multiples of this, counted from the header's end.
    pub alignment: u64,
}

/// The error for a file that ends before its header says that it should.
pub(crate) fn truncated(file: &Location, bytes: u64, needed: u64) -> Error {
    let cause = format!("the file is truncated, as by an incomplete download: it has {bytes} of {needed} bytes");
    Error::invalid(file, cause)
}
