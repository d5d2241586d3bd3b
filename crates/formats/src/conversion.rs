//! A model rewritten as one GGUF in another mix of types, a few rows at a time.

use std::fmt::Display;
use std::io::Write;

use rayon::prelude::*;
use tare_quant::BlockType;

use crate::blueprint::Family;
use crate::decoder::{Part, Rope, RopeScaling, Slot};
use crate::error::{Error, Result};
use crate::expected::Expected;
use crate::gguf::{self, ALIGNMENT};
use crate::mix::Mix;
use crate::spec::{Format, Spec};
use crate::text::TextAssets;
use crate::weights::{Stored, Weights};

/// Values that are read, encoded and written together. This bounds the memory in use.
const BATCH_VALUES: usize = 4 << 20;
/// The largest f16. Every block type keeps its scale in one.
const LARGEST_HALF: f32 = 65504.0;

/// A tensor of the new file.
pub(crate) struct Target {
    pub tensor: Expected,
    pub kind: BlockType,
}

impl Target {
    pub fn bytes(&self) -> u64 {
        self.kind.bytes(self.tensor.values() as usize) as u64
    }
}

pub struct Conversion {
    spec: Spec,
    header: Vec<u8>,
    targets: Vec<Target>,
    /// The size of the heads whose RoPE pairs are to be put side by side, as a `llama` GGUF has them.
    interleaved_head: Option<usize>,
    /// Llama 3's RoPE scaling, which a GGUF holds as a tensor.
    divisors: Option<Vec<f32>>,
}

impl Conversion {
    /// Reads no weight. A checkpoint's `text` must have a [`crate::TokenizerSource::Gguf`]; a GGUF keeps its own.
    pub fn new(spec: &Spec, mix: Mix, text: Option<&TextAssets>) -> Result<Self> {
        let shape = spec.decoder()?;
        let mut model = spec.blueprint.clone().expect("a model that runs has one");
        let interleaved_head = (model.family == Family::Llama && spec.format != Format::Gguf).then_some(shape.head_dim);
        let divisors = matches!(shape.rope.scaling, RopeScaling::Llama3 { .. }).then(|| {
            model.rope = Some(Rope { scaling: RopeScaling::Stored, ..shape.rope.clone() });
            let plain = Rope { scaling: RopeScaling::None, ..shape.rope.clone() };
            let [plain, scaled] = [&plain, &shape.rope].map(|rope| rope.frequencies(shape.head_dim, &[]));
            plain.iter().zip(scaled).map(|(plain, scaled)| plain / scaled).collect()
        });
        let typed = |tensor| Target { kind: mix.block_type(&tensor, shape.layers.len(), shape.tied), tensor };
        let targets: Vec<Target> = model.expected().into_iter().flatten().map(typed).collect();
        let header = gguf::header_for(spec, mix, text, &targets)?;
        Ok(Self { spec: spec.clone(), header, targets, interleaved_head, divisors })
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.header.len() as u64
            + self.targets.iter().map(|target| target.bytes().next_multiple_of(ALIGNMENT)).sum::<u64>()
    }

    /// Whether some tensor will go from one block type to another, and so be rounded a second time.
    pub fn rounds_again(&self) -> bool {
        let is_coarse = |kind: BlockType| kind.block_values() > 1 && kind != BlockType::Q8_0;
        self.targets.iter().any(|target| {
            let source = target.tensor.slot.and_then(|slot| self.spec.block_type(slot));
            source.is_some_and(|source| is_coarse(source) && target.kind.block_values() > 1 && source != target.kind)
        })
    }

    /// Writes the file from front to back, on the current rayon pool. `name` is for errors.
    pub fn write(&self, out: &mut dyn Write, name: impl Display) -> Result<()> {
        let weights = Weights::map(&self.spec)?;
        let mut emit = |bytes: &[u8]| out.write_all(bytes).map_err(|cause| Error::io(&name, cause));
        emit(&self.header)?;
        for target in &self.targets {
            match (target.tensor.slot.expect("a model that runs has no other tensors"), &self.divisors) {
                (Slot::RopeDivisors, Some(divisors)) => {
                    emit(&Vec::from_iter(divisors.iter().flat_map(|d| d.to_le_bytes())))?
                }
                (Slot::Expert { layer, part, .. }, _) => {
                    for expert in 0..target.tensor.shape[0] as usize {
                        self.convert(&weights, Slot::Expert { layer, expert, part }, target.kind, &mut emit)?;
                    }
                }
                (slot, _) => self.convert(&weights, slot, target.kind, &mut emit)?,
            }
            emit(&[0; ALIGNMENT as usize][..(target.bytes().next_multiple_of(ALIGNMENT) - target.bytes()) as usize])?;
        }
        Ok(())
    }

    fn convert(
        &self,
        weights: &Weights,
        slot: Slot,
        kind: BlockType,
        emit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let source = weights.get(slot)?;
        let (row_bytes, batch_rows) = (kind.bytes(source.columns), BATCH_VALUES.div_ceil(source.columns));
        let mut buffer = vec![0; batch_rows.min(source.rows) * row_bytes];
        for first in (0..source.rows).step_by(batch_rows) {
            let batch = &mut buffer[..batch_rows.min(source.rows - first) * row_bytes];
            let rows = batch.par_chunks_exact_mut(row_bytes).enumerate();
            let encoded = rows.try_for_each_init(
                || vec![0.0; source.columns],
                |values, (row, out)| self.encode_row(&source, slot, first + row, values, kind, out),
            );
            encoded.map_err(|value| {
                let cause = if value.is_finite() { format!("too large for {kind}") } else { "so it is damaged".into() };
                Error::invalid(
                    &self.spec.origin,
                    format!("tensor `{}` holds {value}, {cause}", self.spec.slot_name(slot)),
                )
            })?;
            emit(batch)?;
            source.release();
        }
        Ok(())
    }

    /// Fails with a value that the type cannot hold.
    fn encode_row(
        &self,
        source: &Stored,
        slot: Slot,
        row: usize,
        values: &mut [f32],
        kind: BlockType,
        out: &mut [u8],
    ) -> Result<(), f32> {
        let paired = |head: usize, at: usize| at - at % head + at % 2 * (head / 2) + at % head / 2;
        let (row, bias_head) = match (slot, self.interleaved_head) {
            (Slot::Layer(_, Part::Query | Part::Key), Some(head)) => (paired(head, row), None),
            (Slot::Layer(_, Part::QueryBias | Part::KeyBias), head) => (row, head),
            _ => (row, None),
        };
        source.decode_row(row, values);
        let largest = if matches!(kind, BlockType::F32 | BlockType::BF16) { f32::MAX } else { LARGEST_HALF };
        if let Some(&value) = values.iter().find(|value| value.is_nan() || value.abs() > largest) {
            return Err(value);
        }
        let encode = kind.encoder().expect("a mix has only types that encode");
        match bias_head {
            Some(head) => encode(&Vec::from_iter((0..values.len()).map(|at| values[paired(head, at)])), out),
            None if kind == source.kind => out.copy_from_slice(source.row(row)),
            None => encode(values, out),
        }
        Ok(())
    }
}
