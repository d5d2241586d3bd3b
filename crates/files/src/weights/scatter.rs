//! Gathering a matrix whose file does not keep it as whole blocks, row after row.

use tare_hub::Result;

/// About how much is read at a time.
const BAND_BYTES: usize = 64 << 10;
/// Of an MXFP4 block, less its scale.
pub const CODE_BYTES: usize = 16;

/// Where a grid of small units lies in a file, in bytes: its first, and the steps to the next row and the next column.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    pub start: usize,
    pub row: usize,
    pub column: usize,
}

/// Fills a buffer from an offset in a file.
type Read<'a> = &'a dyn Fn(usize, &mut [u8]) -> Result<()>;

/// Sets `out` to rows of `columns` floats, each of `BYTES`.
pub(crate) fn floats<const BYTES: usize>(from: Strides, read: Read, columns: usize, out: &mut [u8]) -> Result<()> {
    let out = out.as_chunks_mut::<BYTES>().0;
    visit(from, read, [out.len() / columns, columns], |index, value| out[index] = value)
}

/// Sets the first byte of each MXFP4 block in rows of `blocks`.
pub(crate) fn scales(from: Strides, read: Read, blocks: usize, out: &mut [u8]) -> Result<()> {
    let out = out.as_chunks_mut::<{ 1 + CODE_BYTES }>().0;
    visit(from, read, [out.len() / blocks, blocks], |index, [scale]| out[index][0] = scale)
}

/// Sets the rest. The file's byte `j` has codes `2j` and `2j + 1`, and a block's has codes `j` and `j + 16`.
pub(crate) fn codes(from: Strides, read: Read, blocks: usize, out: &mut [u8]) -> Result<()> {
    let out = out.as_chunks_mut::<{ 1 + CODE_BYTES }>().0;
    visit(from, read, [out.len() / blocks, blocks], |index, packed: [u8; CODE_BYTES]| {
        let eight = |run: usize| a_byte_each(u32::from_le_bytes(packed.as_chunks().0[run]));
        let halves = [0, 1].map(|run| (eight(run) | eight(run + 2) << 4).to_le_bytes());
        out[index][1..].copy_from_slice(halves.as_flattened());
    })
}

fn a_byte_each(nibbles: u32) -> u64 {
    let spread = |bits: u64, by: u32, mask: u64| (bits | bits << by) & mask;
    let fours = spread(nibbles.into(), 16, 0x0000_FFFF_0000_FFFF);
    spread(spread(fours, 8, 0x00FF_00FF_00FF_00FF), 4, 0x0F0F_0F0F_0F0F_0F0F)
}

/// Hands `put` each unit with its number, counted row after row. The file is read in its own order, a band of its lines at
/// a time.
fn visit<const UNIT: usize>(
    from: Strides,
    read: Read,
    [rows, columns]: [usize; 2],
    mut put: impl FnMut(usize, [u8; UNIT]),
) -> Result<()> {
    /// Its length, and the step along it in the file and among the numbers.
    struct Axis {
        count: usize,
        bytes: usize,
        numbers: usize,
    }
    let mut axes = [
        Axis { count: columns, bytes: from.column, numbers: 1 },
        Axis { count: rows, bytes: from.row, numbers: columns },
    ];
    axes.sort_by_key(|axis| axis.bytes);
    let [along, lines] = axes;
    let band_lines = (BAND_BYTES / lines.bytes).clamp(1, lines.count);
    let band_bytes = |count: usize| (count - 1) * lines.bytes + (along.count - 1) * along.bytes + UNIT;
    let mut band = vec![0; band_bytes(band_lines)];
    for first in (0..lines.count).step_by(band_lines) {
        let band = &mut band[..band_bytes(band_lines.min(lines.count - first))];
        read(from.start + first * lines.bytes, band)?;
        for (line, bytes) in (first..).zip(band.chunks(lines.bytes)) {
            for (place, unit) in bytes.chunks(along.bytes).take(along.count).enumerate() {
                put(line * lines.numbers + place * along.numbers, *unit.first_chunk().expect("steps span a unit"));
            }
        }
    }
    Ok(())
}
