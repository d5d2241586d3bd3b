//! What a block type provides.
//!
//! In the vector form, lanes are rows of a matrix. A format turns one block of each row into *groups*: a few words a
//! lane under one scale.

use crate::BlockType;
use crate::vector::{Block, Vector};

/// Turns whole blocks into their values.
pub type Decode = fn(&[u8], &mut [f32]);
/// Turns values into whole blocks.
pub type Encode = fn(&[f32], &mut [u8]);

/// The form of input that a format's words multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Signed bytes, with a scale for each 256.
    Int8By256,
    Int8By32,
    Bf16,
    F32,
}

impl Form {
    /// The form for weights of a type, on a processor that multiplies `bf16` pairs or not. `None` if it does not run.
    pub fn of(kind: BlockType, bf16: bool) -> Option<Self> {
        struct Ask;
        impl Visitor for Ask {
            type Output = Form;
            fn visit<F: Format>(self) -> Form {
                F::FORM
            }
        }
        if bf16 && kind == BlockType::BF16 { Some(Self::Bf16) } else { kind.visit(Ask) }
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Int8By256 | Self::Int8By32)
    }
}

pub trait Format {
    const FORM: Form;
    /// Bytes and groups in what one call of [`Self::unpack`] reads: a block, or a run of plain floats.
    const BYTES: usize;
    const GROUPS: usize;
    /// Words in a group: 4 or 8 of bytes, or 16 of floats.
    const WORDS: usize;
    /// For integer forms, a weight is `scale × (byte − ZERO) + shift`, with `ZERO` 0 or a power of two. Bytes are
    /// unsigned and under `2^BITS`, or from [`Vector::signed_bytes`] when `BITS` is 8.
    const BITS: u32 = 0;
    const ZERO: i32 = 0;
    const SHIFTED: bool = false;
    /// Its values are still to be multiplied by [`crate::BlockScales`].
    const SCALED_APART: bool = false;
    /// Encodes one block, or any number of plain floats.
    const ENCODE: Option<Encode> = None;

    /// Decodes one block, or any number of plain floats.
    fn decode(block: &[u8], values: &mut [f32]);

    /// Gives the sink every group of a block, in order.
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>);
}

pub trait Sink<S: Vector> {
    fn group(&mut self, index: usize, words: &[S::I], scale: S::F, shift: S::F);
}

/// Work to do with whichever format a [`BlockType`] has.
pub trait Visitor {
    type Output;
    fn visit<F: Format>(self) -> Self::Output;
}

/// Values in a block of an integer format.
const fn block_values<F: Format>() -> usize {
    4 * F::WORDS * F::GROUPS
}

fn decode<F: Format>(bytes: &[u8], values: &mut [f32]) {
    if !F::FORM.is_integer() {
        return F::decode(bytes, values);
    }
    for (block, values) in bytes.chunks_exact(F::BYTES).zip(values.chunks_exact_mut(block_values::<F>())) {
        F::decode(block, values);
    }
}

fn encode<F: Format>(values: &[f32], bytes: &mut [u8]) {
    let Some(encode) = F::ENCODE else { unreachable!("only `encoder` hands this out") };
    if !F::FORM.is_integer() {
        return encode(values, bytes);
    }
    for (values, block) in values.chunks_exact(block_values::<F>()).zip(bytes.chunks_exact_mut(F::BYTES)) {
        encode(values, block);
    }
}

struct Codec;

impl Visitor for Codec {
    type Output = (Decode, Option<Encode>);

    fn visit<F: Format>(self) -> Self::Output {
        (decode::<F>, F::ENCODE.and(Some(encode::<F>)))
    }
}

impl BlockType {
    /// The type's decoder. A type runs exactly when it has one.
    pub fn decoder(self) -> Option<Decode> {
        Some(self.visit(Codec)?.0)
    }

    /// The type's encoder, where there is one.
    pub fn encoder(self) -> Option<Encode> {
        self.visit(Codec)?.1
    }
}
