//! The choice of an instruction set. One that has never run on real hardware must first agree with the scalar kernel.

use crate::Isa;
use crate::input::{Inputs, Layout};
use crate::matmul::{self, Matrix, TileRow, Tokens};
use std::sync::LazyLock;
use tare_quant::BlockType;

/// A type for each way of multiplying.
const KINDS: [BlockType; 4] = [BlockType::Q4_K, BlockType::Q6_K, BlockType::Q8_0, BlockType::BF16];
/// More than one of everything that a kernel takes at once, and no multiple of any.
const ROWS: usize = 19;
const TOKENS: usize = 35;
const COLUMNS: usize = 512;

impl Isa {
    /// The fastest instruction set that can be trusted.
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::best_of(Isa::available()));
        *BEST
    }

    /// The fastest instruction set that can be trusted and has no matrix unit. Sampling and other light work take this one, so
    /// that a run whose `--kernel` names no matrix unit never touches one.
    pub fn best_vectors() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::best_of(Isa::available().filter(|isa| isa.matrix_unit.is_none())));
        *BEST
    }

    /// `choices` has the fastest last.
    pub fn best_of(choices: impl DoubleEndedIterator<Item = Self>) -> Self {
        for isa in choices.rev() {
            if isa.has_run_on_hardware() || KINDS.into_iter().all(|kind| agrees_with_scalar(isa, kind)) {
                return isa;
            }
            log::warn!("the {isa:?} kernel gives wrong products on this processor, so a slower one is used");
        }
        Self::SCALAR
    }
}

/// Whole numbers within ±127 that look random. Every form of input holds them exactly.
fn made_up(count: usize, seed: u32) -> Vec<f32> {
    let hashed = |index: u32| (index + (seed << 20)).wrapping_mul(0x9e37_79b9).wrapping_pow(3) >> 24;
    (0..count as u32).map(|index| if index % 32 == 0 { 127.0 } else { hashed(index).min(254) as f32 - 127.0 }).collect()
}

/// A token must also have the same bits alone as among others.
fn agrees_with_scalar(isa: Isa, kind: BlockType) -> bool {
    let mut bytes = vec![0; kind.bytes(ROWS * COLUMNS)];
    kind.encoder().expect("these types have encoders")(&made_up(ROWS * COLUMNS, 1), &mut bytes);
    let matrix = Matrix::new(kind, COLUMNS, &bytes);
    let values = made_up(TOKENS * COLUMNS, 2);
    let together = product(isa, matrix, &values);
    [0, TOKENS / 2, TOKENS - 1].into_iter().all(|token| {
        let values = &values[token * COLUMNS..][..COLUMNS];
        let found = &together[token][..ROWS];
        let wanted = product(Isa::SCALAR, matrix, values)[0];
        // A product is about 100,000, and the order of adding moves it by under 0.1.
        let is_near = found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() < 1.0);
        is_near && *found == product(isa, matrix, values)[0][..ROWS]
    })
}

fn product(isa: Isa, matrix: Matrix, values: &[f32]) -> Vec<TileRow> {
    let count = values.len() / COLUMNS;
    let layout = Layout::new(COLUMNS, [matrix.kind], isa.has_bf16());
    let mut rows = vec![0.0; count * layout.row_words()];
    for (values, row) in values.chunks(COLUMNS).zip(rows.chunks_mut(layout.row_words())) {
        layout.prepare(isa, values, row);
    }
    let mut scratch = vec![0.0; matmul::SCRATCH_WORDS];
    let (workspace, [out, _]) = matmul::carve(&mut scratch);
    matmul::multiply(
        isa,
        matrix,
        &[],
        &Inputs { layout, rows: &rows },
        Tokens::Run { first: 0, count },
        workspace,
        out,
    );
    out[..count].to_vec()
}
