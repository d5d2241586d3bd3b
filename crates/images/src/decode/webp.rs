//! Checks a WebP's chunks, as its decoder allocates whatever they claim.

use crate::error::Cause;
use crate::size::Size;

const RIFF_HEADER_BYTES: usize = 12;
const FRAME_HEADER_BYTES: usize = 16;

struct Chunk<'a> {
    name: &'a [u8],
    data: &'a [u8],
}

fn cut_short() -> Cause {
    Cause::Damaged("a chunk runs past the end of the file".into())
}

/// Shows `visit` every chunk, with those inside an animation's frames.
fn walk(file: &[u8], mut visit: impl FnMut(Chunk)) -> Result<(), Cause> {
    let length_at = |at: usize| match file.get(at + 4..at + 8) {
        Some(&[a, b, c, d]) => Ok(u32::from_le_bytes([a, b, c, d]) as usize),
        _ => Err(cut_short()),
    };
    let end = length_at(0)? + 8;
    let mut at = RIFF_HEADER_BYTES;
    while at < end {
        let length = length_at(at)?;
        let data = file.get(at + 8..at + 8 + length).ok_or_else(cut_short)?;
        let name = &file[at..at + 4];
        at += 8 + if name == b"ANMF" { FRAME_HEADER_BYTES } else { length.next_multiple_of(2) };
        visit(Chunk { name, data });
    }
    Ok(())
}

/// The most that the decoder holds beside its output, for an image of size `canvas`.
pub(super) fn decoder_bytes(file: &[u8], canvas: Size) -> Result<u64, Cause> {
    let mut frame_bytes = 0;
    let mut alpha_bytes = 0;
    let mut animation_bytes = 0;
    walk(file, |chunk| match (chunk.name, chunk.data) {
        // A lossy frame has a size of its own, and is decoded to YUV before that is compared with the canvas.
        (b"VP8 ", &[_, _, _, _, _, _, a, b, c, d, ..]) => {
            let side = |bytes| u64::from(u16::from_le_bytes(bytes) & 0x3fff).next_multiple_of(16);
            frame_bytes = frame_bytes.max(2 * side([a, b]) * side([c, d]));
        }
        // RGBA, and the transforms' small images.
        (b"VP8L", _) => frame_bytes = frame_bytes.max(5 * canvas.pixels()),
        // The same, and the plane taken from it.
        (b"ALPH", _) => alpha_bytes = 6 * canvas.pixels(),
        // A frame and the canvas, in RGBA.
        (b"ANMF", _) => animation_bytes = 8 * canvas.pixels(),
        _ => {}
    })?;
    Ok(frame_bytes + alpha_bytes + animation_bytes + file.len() as u64)
}
