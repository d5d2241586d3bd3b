//! What a block type provides.
//!
//! In the vector form, lanes are rows of a matrix. A format turns one block of each row into *groups*: a few words a
//! lane under one scale. A weight of an integer form is
//!
//! ```text
//! block scale × group scale × (byte − ZERO) + block shift × group minimum
//! ```
//!
//! where a block of under 256 values has a minimum of 1, and [`Format::group_scale`] in place of both scales.

use crate::BlockType;
use crate::vector::{Block, Vector};

/// Turns whole blocks into their values.
pub type Decode = fn(&[u8], &mut [f32]);
/// Turns values into whole blocks.
pub type Encode = fn(&[f32], &mut [u8]);
/// The same, given how much the error in each value counts.
pub type Fit = fn(&[f32], &[f32], &mut [u8]);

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

/// The work of unpacking a word, beside that of multiplying it by one token.
#[derive(Clone, Copy)]
pub enum Unpacking {
    Light,
    Middling,
    /// Several times as much.
    Heavy,
}

pub trait Format {
    const FORM: Form;
    const UNPACKING: Unpacking = Unpacking::Middling;
    /// Bytes and groups in what one call of [`Self::unpack`] reads: a block, or a run of plain floats.
    const BYTES: usize;
    const GROUPS: usize;
    /// Words in a group: 4 or 8 of bytes, or 16 of floats.
    const WORDS: usize;
    /// Where the last one or two bytes of a block that is not whole words lie: at its start, or after the words.
    const ODD_OFFSET: usize = 0;
    /// The byte that stands for zero: 0 or a power of two.
    const ZERO: i32 = 0;
    /// The furthest that a byte is from [`Self::ZERO`]. Bytes are under 128, unless they are signed.
    const LARGEST: i32 = 0;
    /// Whether bytes are signed, with [`Vector::SIGNED_BIAS`] added.
    const SIGNED: bool = false;
    /// Whether a group's scale can be negative.
    const SIGNED_SCALES: bool = false;
    /// Whether [`Scales::shift`] counts.
    const SHIFTED: bool = false;
    /// Its values are still to be multiplied by [`crate::BlockScales`].
    const SCALED_APART: bool = false;
    /// Encodes one block, or any number of plain floats.
    const ENCODE: Option<Encode> = None;
    /// Encodes one block by a search.
    const FIT: Option<Fit> = None;

    /// Decodes one block, or any number of plain floats.
    fn decode(block: &[u8], values: &mut [f32]);

    /// What all of a block's groups share.
    #[inline(always)]
    fn scales<S: Vector>(s: S, _block: impl Block<S>) -> Scales<S> {
        Scales::only(s, s.zero())
    }

    /// What multiplies a group in [`Form::Int8By32`].
    #[inline(always)]
    fn group_scale<S: Vector>(_: S, block_scale: S::F, _own: GroupScale<S>) -> S::F {
        block_scale
    }

    /// Gives the sink every group of a block, in order.
    fn unpack<S: Vector>(s: S, block: impl Block<S>, sink: &mut impl Sink<S>);
}

#[derive(Clone, Copy)]
pub struct Scales<S: Vector> {
    pub scale: S::F,
    pub shift: S::F,
    /// A byte for each group, in order.
    pub minimums: [S::I; 4],
}

impl<S: Vector> Scales<S> {
    /// Those of a block with no shift.
    #[inline(always)]
    pub fn only(s: S, scale: S::F) -> Self {
        Self { scale, shift: s.zero(), minimums: [s.splat_i(0); 4] }
    }
}

/// A whole number in one byte of each lane.
#[derive(Clone, Copy)]
pub struct GroupScale<S: Vector> {
    pub bytes: S::I,
    pub byte: usize,
}

impl<S: Vector> GroupScale<S> {
    #[inline(always)]
    pub fn one(s: S) -> Self {
        Self { bytes: s.splat_i(1), byte: 0 }
    }

    /// That of one group, from words that have a byte for each.
    #[inline(always)]
    pub fn among(words: &[S::I], group: usize) -> Self {
        Self { bytes: words[group / 4], byte: group % 4 }
    }
}

/// A group's words are made as the sink asks for them, so that few are in registers at once.
pub trait Sink<S: Vector> {
    fn group(&mut self, index: usize, scale: GroupScale<S>, word: impl Fn(usize) -> S::I);

    /// The group of a block that has only one.
    #[inline(always)]
    fn only_group(&mut self, s: S, word: impl Fn(usize) -> S::I) {
        self.group(0, GroupScale::one(s), word);
    }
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
    let blocks = values.chunks_exact(block_values::<F>()).zip(bytes.chunks_exact_mut(F::BYTES));
    match (F::ENCODE, F::FIT) {
        (Some(encode), _) if !F::FORM.is_integer() => encode(values, bytes),
        (Some(encode), _) => blocks.for_each(|(values, block)| encode(values, block)),
        (None, Some(fit)) => blocks.for_each(|(values, block)| fit(values, &[1.0; 256], block)),
        (None, None) => unreachable!("only `encoder` hands this out"),
    }
}

fn fit<F: Format>(values: &[f32], importance: &[f32], bytes: &mut [u8]) {
    let Some(fit) = F::FIT else { unreachable!("only `fitter` hands this out") };
    let blocks = values.chunks_exact(block_values::<F>()).zip(importance.chunks_exact(block_values::<F>()));
    for ((values, importance), block) in blocks.zip(bytes.chunks_exact_mut(F::BYTES)) {
        fit(values, importance, block);
    }
}

struct Codec;

impl Visitor for Codec {
    type Output = (Decode, Option<Encode>, Option<Fit>);

    fn visit<F: Format>(self) -> Self::Output {
        let encodes = F::ENCODE.is_some() || F::FIT.is_some();
        (decode::<F>, encodes.then_some(encode::<F>), F::FIT.and(Some(fit::<F>)))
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

    /// The encoder that heeds each value's importance, for a type that gains by it.
    pub fn fitter(self) -> Option<Fit> {
        self.visit(Codec)?.2
    }
}
