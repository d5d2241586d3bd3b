//! The one layout that kernels read.
//!
//! A *band* is as many rows as a vector has lanes. Packed, it takes the same bytes as before, block after block, and each
//! word of a block is followed by the same word of the band's other rows. So a vector of weights is one load. The one or
//! two bytes of a block that are in no word are gathered likewise. Rows after the last whole band stay as they were.

use super::arithmetic::cell_bytes;
use super::job::{Job, Matrix};
use super::lookahead::Lookahead;
use crate::Isa;
use crate::simd::{Lanes, MAX_LANES, Simd};
use std::ops::Range;
use tare_quant::{Bf16Pairs, Block, BlockType, Format, Visitor};

/// The most bytes that any format has in a block.
const MOST_BLOCK_BYTES: usize = 256;
/// The least room that [`pack`] can work in.
pub const PACKING_BYTES: usize = MAX_LANES * MOST_BLOCK_BYTES;

/// One block of a packed band.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
}

impl<S: Simd> Block<S> for Packed<'_, S> {
    #[inline(always)]
    fn word(self, offset: usize) -> S::I {
        self.s.load_words(&self.bytes[offset * S::LANES..])
    }

    #[inline(always)]
    fn odd_f16(self, offset: usize) -> S::F {
        self.s.load_f16(&self.bytes[offset * S::LANES..])
    }

    #[inline(always)]
    fn odd_byte(self, offset: usize) -> S::I {
        self.s.load_i8(&self.bytes[offset * S::LANES..])
    }
}

/// The pieces that a block is cut into.
#[derive(Clone, Copy)]
struct Shape {
    bytes: usize,
    odd_offset: usize,
}

impl Shape {
    #[inline(always)]
    const fn of<F: Format>() -> Self {
        assert!(F::BYTES >= 16 && F::BYTES <= MOST_BLOCK_BYTES);
        assert!(F::ODD_OFFSET == 0 || F::ODD_OFFSET == F::BYTES - F::BYTES % 4);
        Self { bytes: F::BYTES, odd_offset: F::ODD_OFFSET }
    }

    fn of_kind(kind: BlockType) -> Option<Self> {
        struct Ask;
        impl Visitor for Ask {
            type Output = Shape;
            fn visit<F: Format>(self) -> Shape {
                Shape::of::<F>()
            }
        }
        kind.visit(Ask)
    }

    #[inline(always)]
    const fn odd_bytes(self) -> usize {
        self.bytes % 4
    }

    #[inline(always)]
    const fn first_word(self) -> usize {
        if self.odd_offset == 0 { self.odd_bytes() } else { 0 }
    }
}

/// Whether rows of this length can be packed ahead, on every processor. Only floats can fail to fill their last block.
pub fn can_pack(kind: BlockType, columns: usize) -> bool {
    // Some processors take BF16 in blocks twice as long. Its packed bytes are the same for both.
    let block_bytes = match kind {
        BlockType::BF16 => Some(Bf16Pairs::BYTES),
        _ => Shape::of_kind(kind).map(|shape| shape.bytes),
    };
    block_bytes.is_some_and(|bytes| columns > 0 && kind.bytes(columns).is_multiple_of(bytes))
}

#[inline(always)]
fn pack_block<S: Simd, F: Format>(rows: Lanes<S>, out: &mut [u8]) {
    let shape = const { Shape::of::<F>() };
    let end = shape.first_word() + F::BYTES / 4 * 4;
    let mut put = |offset: usize, words: &[S::I]| {
        out[offset * S::LANES..][..size_of_val(words)].copy_from_slice(bytemuck::cast_slice(words));
    };
    let mut offset = shape.first_word();
    while offset + 32 <= end {
        put(offset, &rows.words8(offset));
        offset += 32;
    }
    if offset + 16 < end {
        put(offset, &rows.words4(offset));
    }
    if offset < end {
        put(end - 16, &rows.words4(end - 16));
    }
    if shape.odd_bytes() > 0 {
        for lane in 0..S::LANES {
            let place = shape.odd_offset * S::LANES + lane * shape.odd_bytes();
            out[place..][..shape.odd_bytes()].copy_from_slice(rows.bytes(lane, shape.odd_offset, shape.odd_bytes()));
        }
    }
}

/// The packed form of some bytes of each row in the band from `row` on. It is made in `room` if need be.
#[inline(always)]
pub(super) fn packed_stretch<'a, S: Simd, F: Format>(
    s: S,
    job: &Job<'a>,
    row: usize,
    bytes: Range<usize>,
    ahead: Option<&mut Lookahead>,
    room: &'a mut [u8],
) -> &'a [u8] {
    let band = &job.tile.bytes[row * job.row_bytes..];
    if job.is_packed::<S>(row) {
        return &band[bytes.start * S::LANES..bytes.end * S::LANES];
    }
    let room = &mut room[..S::LANES * bytes.len().next_multiple_of(F::BYTES)];
    if row + S::LANES <= job.rows && bytes.len().is_multiple_of(F::BYTES) {
        pack_blocks::<_, F>(s.for_floats(), &band[bytes.start..], job.row_bytes, ahead, room);
    } else {
        pack_padded::<_, F>(s.for_floats(), band, job.row_bytes, bytes, room);
    }
    room
}

/// Rows that the band lacks, and the rest of a last block that is short, are packed as zeros.
fn pack_padded<S: Simd, F: Format>(s: S, band: &[u8], row_bytes: usize, bytes: Range<usize>, out: &mut [u8]) {
    let mut padded = [0; PACKING_BYTES];
    for (start, out) in bytes.clone().step_by(F::BYTES).zip(out.chunks_exact_mut(S::LANES * F::BYTES)) {
        let held = F::BYTES.min(bytes.end - start);
        for (row, padded) in band.chunks(row_bytes).zip(padded.chunks_exact_mut(F::BYTES)).take(S::LANES) {
            padded[..held].copy_from_slice(&row[start..][..held]);
            padded[held..].fill(0);
        }
        pack_blocks::<S, F>(s, &padded, F::BYTES, None, out);
    }
}

/// As many whole blocks as fill `out`.
fn pack_blocks<S: Simd, F: Format>(s: S, rows: &[u8], stride: usize, ahead: Option<&mut Lookahead>, out: &mut [u8]) {
    compiled!(s, {
        let rows = Lanes::new(s, rows, stride, out.len() / S::LANES);
        let cell_blocks = cell_bytes::<F>() / F::BYTES;
        let mut own_ahead = ahead.as_deref().copied();
        for (block, out) in out.chunks_exact_mut(S::LANES * F::BYTES).enumerate() {
            if let Some(ahead) = &mut own_ahead {
                ahead.take_share::<S, F>(block % cell_blocks, cell_blocks);
                if (block + 1).is_multiple_of(cell_blocks) {
                    ahead.end_cell();
                }
            }
            pack_block::<S, F>(rows.part(block * F::BYTES, F::BYTES), out);
        }
        if let Some((ahead, own)) = ahead.zip(own_ahead) {
            *ahead = own;
        }
    });
}

/// Packs whole rows where they lie, for a matrix that [`can_pack`]. `room` has at least [`PACKING_BYTES`], and this is
/// quickest if it holds a band.
pub fn pack(isa: Isa, kind: BlockType, columns: usize, rows: &mut [u8], room: &mut [u8]) {
    struct InPlace<'a, S> {
        s: S,
        row_bytes: usize,
        rows: &'a mut [u8],
        room: &'a mut [u8],
    }
    impl<S: Simd> Visitor for InPlace<'_, S> {
        type Output = ();

        fn visit<F: Format>(self) {
            let stretch_bytes = stretch_bytes(self.row_bytes, F::BYTES, self.room.len() / S::LANES);
            let room = &mut self.room[..S::LANES * stretch_bytes];
            for band in self.rows.chunks_exact_mut(S::LANES * self.row_bytes) {
                gather_stretches(band, S::LANES, stretch_bytes);
                for stretch in band.chunks_exact_mut(room.len()) {
                    room.copy_from_slice(stretch);
                    pack_blocks::<S, F>(self.s, room, stretch_bytes, None, stretch);
                }
            }
        }
    }
    assert!(can_pack(kind, columns) && room.len() >= PACKING_BYTES);
    let row_bytes = kind.bytes(columns);
    with_simd!(isa, |s| kind.visit(InPlace { s: s.for_floats(), row_bytes, rows, room }));
}

/// The longest run of whole blocks, within `most_bytes`, that a row is a whole number of.
fn stretch_bytes(row_bytes: usize, block_bytes: usize, most_bytes: usize) -> usize {
    let blocks = row_bytes / block_bytes;
    let fitting = blocks.min(most_bytes / block_bytes);
    block_bytes * (1..=fitting).rev().find(|&count| blocks.is_multiple_of(count)).unwrap_or(1)
}

/// Brings together the first stretch of every row, then the second, and so on.
fn gather_stretches(band: &mut [u8], rows: usize, stretch_bytes: usize) {
    let across = band.len() / rows / stretch_bytes;
    let origin = |place: usize| place % rows * across + place / rows;
    for place in 0..rows * across {
        // What belongs here may have been swapped away from an earlier place, perhaps several times.
        let mut found = origin(place);
        while found < place {
            found = origin(found);
        }
        if found > place {
            let (front, back) = band.split_at_mut(found * stretch_bytes);
            front[place * stretch_bytes..][..stretch_bytes].swap_with_slice(&mut back[..stretch_bytes]);
        }
    }
}

impl Matrix<'_> {
    /// The bits that its type's decoder gives, whether or not it is packed.
    pub fn decode_row(&self, isa: Isa, row: usize, values: &mut [f32]) {
        let lanes = isa.lanes();
        let band = self.rows(row - row % lanes, lanes).bytes;
        if self.is_packed && band.len() == lanes * self.row_bytes() {
            decode_lane(self.kind, band, lanes, row % lanes, values);
        } else {
            self.kind.decoder().expect("the type runs")(self.rows(row, 1).bytes, values);
        }
        if let Some(scales) = self.scales {
            scales.apply(row, values);
        }
    }
}

fn decode_lane(kind: BlockType, band: &[u8], lanes: usize, lane: usize, values: &mut [f32]) {
    let (shape, decode) = Shape::of_kind(kind).zip(kind.decoder()).expect("only a type that runs is packed");
    let block_values = shape.bytes / kind.block_bytes() * kind.block_values();
    let mut block = [0; MOST_BLOCK_BYTES];
    for (packed, values) in band.chunks_exact(lanes * shape.bytes).zip(values.chunks_exact_mut(block_values)) {
        let words = (0..shape.bytes / 4).map(|word| (shape.first_word() + 4 * word, 4));
        for (offset, length) in words.chain([(shape.odd_offset, shape.odd_bytes())]) {
            block[offset..][..length].copy_from_slice(&packed[offset * lanes + lane * length..][..length]);
        }
        decode(&block[..shape.bytes], values);
    }
}
