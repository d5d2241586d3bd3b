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
    /// The keys by which a layer's attention chooses tokens.
    Index,
    /// The last few inputs of an average or a convolution that is not part of a recurrent layer.
    Inputs,
}

impl LayerKind {
    #[doc(hidden)]
    pub fn of(memory: Memory) -> Self {
        match memory {
            Memory::KeysAndValues(_) | Memory::Latent { .. } => Self::Attention,
            Memory::IndexKeys(_) => Self::Index,
            Memory::Recurrent(sizes) if sizes.heads == 0 => Self::Inputs,
            Memory::Recurrent(_) => Self::Recurrent,
        }
    }

    /// The layer of each of a model's states. A layer's last state is its attention or its recurrence.
    pub fn layer_numbers(kinds: &[Self]) -> Vec<usize> {
        let mut layer = 0;
        let number = |kind: &Self| {
            let own = layer;
            layer += usize::from(matches!(kind, Self::Attention | Self::Recurrent));
            own
        };
        kinds.iter().map(number).collect()
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Attention => "attention",
            Self::Recurrent => "recurrent",
            Self::Index => "index",
            Self::Inputs => "inputs",
        }
    }
}
