//! A scalar model of AMX, after Intel's manual. It panics where the unit would fault.

use std::cell::RefCell;

use tare_cpu::Isa;
use tare_cpu::matmul::amx::{Factors, Instruction, Shape};

type Register = [[[u8; 4]; 16]; 16];

thread_local! {
    static STATE: RefCell<Option<([Shape; 8], [Register; 8])>> = const { RefCell::new(None) };
}

pub fn model(instruction: Instruction) {
    STATE.with_borrow_mut(|state| {
        if let Instruction::Configure(shapes) = instruction {
            assert!(state.is_none(), "two users of the registers at once");
            return *state = Some((shapes, Default::default()));
        }
        let (shapes, registers) = state.as_mut().expect("the registers are configured");
        match instruction {
            Instruction::Configure(_) | Instruction::Release => *state = None,
            Instruction::Zero { register } => registers[register] = Register::default(),
            Instruction::Load { register, from, stride } => {
                let Shape { rows, words } = shapes[register];
                for (row, own) in registers[register][..rows].iter_mut().enumerate() {
                    own[..words].as_flattened_mut().copy_from_slice(&from[row * stride..][..4 * words]);
                }
            }
            Instruction::Store { register, to, stride } => {
                let Shape { rows, words } = shapes[register];
                for (row, own) in registers[register][..rows].iter().enumerate() {
                    to[row * stride..][..4 * words].copy_from_slice(own[..words].as_flattened());
                }
            }
            Instruction::Multiply { factors, sums, left, right } => {
                assert!(sums != left && left != right && right != sums);
                assert_eq!(shapes[sums], Shape { rows: shapes[left].rows, words: shapes[right].words });
                assert_eq!(shapes[left].words, shapes[right].rows);
                let [a, b] = [registers[left], registers[right]];
                for (m, row) in registers[sums][..shapes[sums].rows].iter_mut().enumerate() {
                    for (n, sum) in row[..shapes[sums].words].iter_mut().enumerate() {
                        *sum = dot(factors, *sum, (0..shapes[left].words).map(|k| (a[m][k], b[k][n])));
                    }
                }
            }
        }
    });
}

fn dot(factors: Factors, sum: [u8; 4], words: impl Iterator<Item = ([u8; 4], [u8; 4])>) -> [u8; 4] {
    let right_value: fn(u8) -> i32 = match factors {
        Factors::SignedBytes => |byte| i32::from(byte as i8),
        Factors::SignedByUnsignedBytes => i32::from,
        Factors::Bf16Pairs => {
            // The low and the high halves add up apart, and then join the sum.
            let half = |word: [u8; 4], at: usize| f32::from_le_bytes([0, 0, word[at], word[at + 1]]);
            let (low, high) = words.fold((0.0, 0.0), |(low, high), (a, b)| {
                (half(a, 0).mul_add(half(b, 0), low), half(a, 2).mul_add(half(b, 2), high))
            });
            return (f32::from_le_bytes(sum) + (low + high)).to_le_bytes();
        }
    };
    let products = words.flat_map(|(a, b)| a.into_iter().zip(b)).map(|(a, b)| i32::from(a as i8) * right_value(b));
    products.fold(i32::from_le_bytes(sum), i32::wrapping_add).to_le_bytes()
}

#[test]
fn a_unit_that_multiplies_wrongly_is_passed_over() {
    fn unsigned_high_bytes(mut instruction: Instruction) {
        if let Instruction::Multiply { factors: factors @ Factors::SignedBytes, .. } = &mut instruction {
            *factors = Factors::SignedByUnsignedBytes;
        }
        model(instruction);
    }
    fn no_bf16(instruction: Instruction) {
        if !matches!(instruction, Instruction::Multiply { factors: Factors::Bf16Pairs, .. }) {
            model(instruction);
        }
    }
    for faulty in [unsigned_high_bytes, no_bf16] {
        let Some(amx) = Isa::modelled_amx(faulty) else {
            return eprintln!("skipped: the model of AMX needs avx512-bf16");
        };
        assert_eq!(Isa::best_of([Isa::SCALAR, amx].into_iter()).name(), "scalar");
    }
}
