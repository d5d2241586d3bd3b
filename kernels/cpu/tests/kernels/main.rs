//! Every instruction set that this processor has, against plain f64 arithmetic on the scalar decoders' values.

#[cfg(target_arch = "x86_64")]
mod amx;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_cpu::input::{Form, Inputs, Layout};
use tare_cpu::matmul::{self, Matrix, Tokens};
use tare_cpu::{Isa, elementwise};
use tare_quant::{BlockScales, BlockType};

/// With AMX on its model too, where the processor has the vectors that go with it.
fn instruction_sets() -> impl Iterator<Item = Isa> {
    #[cfg(target_arch = "x86_64")]
    return Isa::available().chain(Isa::modelled_amx(amx::model));
    #[cfg(not(target_arch = "x86_64"))]
    return Isa::available();
}

fn noise(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn decoded(kind: BlockType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block_values()];
    kind.decoder().unwrap()(bytes, &mut values);
    values
}

/// Any bits at all, short of those that make a scale huge or not finite.
fn random_blocks(rng: &mut StdRng, kind: BlockType, values: usize) -> Vec<u8> {
    let mut bytes = vec![0; kind.bytes(values)];
    for block in bytes.chunks_exact_mut(kind.block_bytes()) {
        rng.fill(block);
        while !decoded(kind, block).iter().all(|value| value.abs() < 4.0 && !value.is_subnormal()) {
            rng.fill(block);
        }
    }
    bytes
}

/// Inputs that every form holds exactly: small whole numbers times a power of two, with ±127 in each scale's span.
fn exact_inputs(rng: &mut StdRng, form: Form, columns: usize) -> Vec<f32> {
    let span = if form == Form::Int8By256 { 256 } else { 32 };
    let mut values = vec![0.0; columns];
    for span in values.chunks_mut(span) {
        let unit = 2f32.powi(rng.random_range(-9..-5));
        span.fill_with(|| rng.random_range(-127..=127) as f32 * unit);
        span[0] = 127.0 * unit;
    }
    values
}

fn product(isa: Isa, matrix: Matrix, values: &[f32], tokens: Tokens, count: usize) -> Vec<matmul::TileRow> {
    // A second form in the row moves this one's cells off the start.
    let layout = Layout::new(matrix.columns, [BlockType::F32, matrix.kind], isa.has_bf16());
    let mut rows = vec![f32::NAN; values.len() / matrix.columns * layout.row_words()];
    for (values, row) in values.chunks(matrix.columns).zip(rows.chunks_mut(layout.row_words())) {
        layout.prepare(isa, values, row);
    }
    let mut scratch = vec![f32::NAN; matmul::SCRATCH_WORDS];
    let (workspace, [out, of_packed]) = matmul::carve(&mut scratch);
    let inputs = Inputs { layout, rows: &rows };
    matmul::multiply(isa, matrix, &[], &inputs, tokens, workspace, out);
    if matmul::can_pack(matrix.kind, matrix.columns) {
        let bytes = &packed(isa, matrix, matmul::PACKING_BYTES);
        matmul::multiply(isa, Matrix { bytes, is_packed: true, ..matrix }, &[], &inputs, tokens, workspace, of_packed);
        let rows = matrix.bytes.len() / matrix.kind.bytes(matrix.columns);
        for (plain, packed) in out.iter().zip(of_packed).take(count) {
            assert_eq!(bits(&plain[..rows]), bits(&packed[..rows]), "{} {isa:?}: packed or not", matrix.kind);
        }
    }
    out[..count].to_vec()
}

fn packed(isa: Isa, matrix: Matrix, room_bytes: usize) -> Vec<u8> {
    let mut bytes = matrix.bytes.to_vec();
    matmul::pack(isa, matrix.kind, matrix.columns, &mut bytes, &mut vec![0; room_bytes]);
    bytes
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn runnable() -> impl Iterator<Item = BlockType> {
    BlockType::ALL.iter().copied().filter(|kind| kind.decoder().is_some())
}

#[test]
fn products_match_the_scalar_decoders_at_odd_sizes() {
    let rng = &mut StdRng::seed_from_u64(1);
    for kind in runnable() {
        let few = [(64, 1, 1), (1, 3, 2), (37, 9, 7), (64, 17, 5), (19, 5, 1), (48, 2, 3), (41, 11, 4), (35, 64, 2)];
        for (rows, blocks, tokens) in few.into_iter().chain([(33, 2, 11), (3, 1, 19), (50, 3, 34), (17, 10, 35)]) {
            // Rows of floats end inside a group, unless `blocks` is even.
            let float_columns = if blocks % 2 == 0 { 48 } else { 23 };
            let columns = blocks * if kind.block_values() > 1 { kind.block_values() } else { float_columns };
            let bytes = random_blocks(rng, kind, rows * columns);
            let (weights, matrix) = (decoded(kind, &bytes), Matrix::new(kind, columns, &bytes));
            let form = Form::of(kind, false).expect("every type that decodes has a kernel");
            let values: Vec<f32> = (0..tokens).flat_map(|_| exact_inputs(rng, form, columns)).collect();
            let backwards: Vec<u32> = (0..tokens as u32).rev().collect();
            for isa in instruction_sets() {
                let together = product(isa, matrix, &values, Tokens::Listed(&backwards), tokens);
                for (token, input) in values.chunks(columns).enumerate() {
                    let got = &together[tokens - 1 - token][..rows];
                    for (got, row) in got.iter().zip(weights.chunks(columns)) {
                        let terms = row.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x));
                        let (want, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                        assert!(
                            (f64::from(*got) - want).abs() <= 4e-6 * size + 1e-30,
                            "{kind} {isa:?}: {got} for {want}"
                        );
                    }
                    let alone = product(isa, matrix, &values, Tokens::Run { first: token, count: 1 }, 1);
                    assert_eq!(&alone[0][..rows], got, "{kind} {isa:?}: a token alone and among others");
                }
            }
        }
    }
}

#[test]
fn a_packed_row_decodes_to_the_same_bits_whatever_room_packed_it() {
    let rng = &mut StdRng::seed_from_u64(5);
    for kind in runnable() {
        let (rows, columns) = (37, 6 * 256);
        let bytes = random_blocks(rng, kind, rows * columns);
        let (weights, matrix) = (decoded(kind, &bytes), Matrix::new(kind, columns, &bytes));
        for isa in instruction_sets() {
            let bytes = &packed(isa, matrix, 1 << 20);
            assert!(*bytes == packed(isa, matrix, matmul::PACKING_BYTES), "{kind} {isa:?}");
            let mut values = vec![f32::NAN; columns];
            for (row, expected) in weights.chunks(columns).enumerate() {
                Matrix { bytes, is_packed: true, ..matrix }.decode_row(isa, row, &mut values);
                assert_eq!(bits(&values), bits(expected), "{kind} {isa:?}, row {row}");
            }
        }
    }
}

#[test]
fn fp8_products_take_the_scale_of_each_square() {
    let rng = &mut StdRng::seed_from_u64(3);
    let (kind, columns) = (BlockType::F8_E4M3, 300);
    let (bytes, values) = (random_blocks(rng, kind, 165 * columns), noise(rng, 5 * columns));
    let squares = [0.5f32, 3.0, 0.25, 7.0, 0.125, 2.0];
    let scales = BlockScales { kind: BlockType::F32, bytes: bytemuck::cast_slice(&squares), across: 3, first_row: 0 };
    let matrix = Matrix { scales: Some(scales), ..Matrix::new(kind, columns, &bytes) };
    for (isa, first, count) in
        instruction_sets().flat_map(|isa| [(isa, 64, 1), (isa, 128, 1), (isa, 128, 2), (isa, 128, 5)])
    {
        let tile = matrix.rows(first, 64);
        let got = product(isa, tile, &values, Tokens::Run { first: 0, count }, count);
        for (got, row) in got[0].iter().zip(decoded(kind, tile.bytes).chunks(columns)) {
            let want: f32 = (0..columns).map(|at| row[at] * values[at] * squares[first / 128 * 3 + at / 128]).sum();
            assert!((got - want).abs() < 1e-3, "{isa:?}: {got} for {want}");
        }
    }
}

#[test]
fn the_largest_products_do_not_saturate() {
    for (kind, scale_at) in [(BlockType::Q4_K, 0), (BlockType::Q5_K, 0), (BlockType::Q6_K, 208), (BlockType::Q8_0, 0)] {
        for (fill, sign) in [0xff, 0x80, 0].into_iter().flat_map(|fill| [(fill, 1.0), (fill, -1.0)]) {
            let mut bytes = vec![fill; kind.bytes(16 * 256)];
            for block in bytes.chunks_mut(kind.block_bytes()) {
                if kind == BlockType::Q6_K {
                    block[192..208].fill(0x80);
                } else {
                    block[2..4].fill(0);
                }
                block[scale_at..scale_at + 2].copy_from_slice(&[0, 0x3c]);
            }
            let want = sign * decoded(kind, &bytes)[..256].iter().sum::<f32>();
            for (isa, count) in instruction_sets().flat_map(|isa| [(isa, 1), (isa, 2), (isa, 5), (isa, 40)]) {
                let matrix = Matrix::new(kind, 256, &bytes);
                let got = product(isa, matrix, &[sign; 40 * 256], Tokens::Run { first: 0, count }, count)[0][0];
                assert!((got - want).abs() <= 1e-5 * want.abs(), "{kind} {isa:?}: {got} for {want}");
            }
        }
    }
}

#[test]
fn zero_inputs_give_zero_and_nan_inputs_give_nan() {
    let rng = &mut StdRng::seed_from_u64(2);
    for (kind, isa) in runnable().flat_map(|kind| instruction_sets().map(move |isa| (kind, isa))) {
        let bytes = random_blocks(rng, kind, 16 * 256);
        let mut values = vec![0.0; 512];
        values[300] = f32::NAN;
        let out = product(isa, Matrix::new(kind, 256, &bytes), &values, Tokens::Run { first: 0, count: 2 }, 2);
        assert!(out[0][0] == 0.0 && out[1][0].is_nan(), "{kind} {isa:?}");
    }
}

#[test]
fn the_last_instruction_set_passes_its_trial() {
    assert_eq!(
        Isa::best_of(Vec::from_iter(instruction_sets()).into_iter()).name(),
        instruction_sets().last().unwrap().name()
    );
}

#[test]
fn norms_and_gates_match_plain_arithmetic() {
    let rng = &mut StdRng::seed_from_u64(4);
    let (mut values, other) = (noise(rng, 77), noise(rng, 77));
    values[..4].copy_from_slice(&[-200.0, 200.0, 0.0, -30.0]);
    let rms = (values.iter().map(|v| v * v).sum::<f32>() / 77.0 + 1e-6).sqrt();
    for isa in instruction_sets() {
        let (mut normed, mut gated) = ([0.0; 77], [0.0; 77]);
        elementwise::rms_norm(isa, &values, &other, 1e-6, &mut normed);
        elementwise::gated(isa, &values, &other, &mut gated);
        for (i, (x, y)) in values.iter().zip(&other).enumerate() {
            for (got, want) in [(normed[i], x / rms * y), (gated[i], x / (1.0 + (-x).exp()) * y)] {
                assert!((got - want).abs() <= 2e-6 * want.abs() + 1e-12, "{isa:?}: {got} for {want}");
            }
        }
    }
}
