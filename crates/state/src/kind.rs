//! The sorts of state that a layer can have.

use tare_models::Memory;

/// What a layer remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerKind {
    /// Something of each token, such as its keys and values.
    Attention,
    /// A state of fixed size.
    Recurrent,
}

impl LayerKind {
    #[doc(hidden)]
    pub fn of(memory: Memory) -> Self {
        if let Memory::Recurrent(_) = memory { Self::Recurrent } else { Self::Attention }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Attention => "attention",
            Self::Recurrent => "recurrent",
        }
    }
}
