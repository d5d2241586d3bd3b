//! A model rewritten as one GGUF in another mix of types, a few rows at a time.

use std::fmt::Display;
use std::io::Write;

use rayon::prelude::*;
use tare_files::gguf::ALIGNMENT;
use tare_files::{Error, Result, Stored};
use tare_models::names::{self, bias_of};
use tare_models::{Description, Rope, RopeScaling, Shape, Weight};
use tare_quant::BlockType;

use crate::gguf::export::{self, Target};
use crate::mix::Mix;
use crate::spec::{Format, Spec};
use crate::text::TextAssets;
use crate::weights::Weights;

/// Values that are read, encoded and written together. This bounds the memory in use.
const BATCH_VALUES: usize = 4 << 20;
/// The largest f16. Every block type keeps its scale in one.
const LARGEST_HALF: f32 = 65504.0;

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
        let model = spec.runnable()?;
        let head_dim = model.caches().next().map_or(0, |(_, heads)| heads.key_dim);
        // A GGUF passes on its own keys, and its rows as they are.
        let export = (spec.format != Format::Gguf).then(|| export::rule(spec, &model)).transpose()?;
        let interleaved_head = export.as_ref().is_some_and(|export| export.interleaves).then_some(head_dim);

        let mut weights = model.weights.clone();
        let llama3 = model.shape.rope.as_ref().filter(|rope| matches!(rope.scaling, RopeScaling::Llama3 { .. }));
        let divisors = llama3.map(|rope| {
            let stored = Rope { scaling: RopeScaling::Stored, ..rope.clone() };
            weights = Description::new(model.family, Shape { rope: Some(stored), ..model.shape.clone() }).weights;
            let plain = Rope { scaling: RopeScaling::None, ..rope.clone() }.frequencies(head_dim, &[]);
            plain.iter().zip(rope.frequencies(head_dim, &[])).map(|(plain, scaled)| plain / scaled).collect()
        });
        let typed = |tensor| Target { kind: mix.type_of(&tensor, model.shape.layers.len(), model.shape.tied), tensor };
        let targets: Vec<Target> = weights.into_iter().map(typed).collect();
        let header = export::header(spec, export.map(|export| (export, &model.shape)), mix, text, &targets)?;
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
            let source = self.spec.tensor_of(&target.tensor, 0).and_then(|tensor| tensor.kind.block());
            source.is_some_and(|source| is_coarse(source) && target.kind.block_values() > 1 && source != target.kind)
        })
    }

    /// Writes the file from front to back, on the current rayon pool. `name` is for errors.
    pub fn write(&self, out: &mut dyn Write, name: impl Display) -> Result<()> {
        let weights = Weights::map(&self.spec)?;
        let mut emit = |bytes: &[u8]| out.write_all(bytes).map_err(|cause| Error::io(&name, cause));
        emit(&self.header)?;
        for target in &self.targets {
            match self.divisors.as_ref().filter(|_| target.tensor.name == names::ROPE_DIVISORS.0) {
                Some(divisors) => emit(&Vec::from_iter(divisors.iter().flat_map(|divisor| divisor.to_le_bytes())))?,
                None => {
                    for expert in 0..target.tensor.experts().unwrap_or(1) {
                        self.convert(&weights, target, expert, &mut emit)?;
                    }
                }
            }
            emit(&[0; ALIGNMENT as usize][..(target.bytes().next_multiple_of(ALIGNMENT) - target.bytes()) as usize])?;
        }
        Ok(())
    }

    fn convert(
        &self,
        weights: &Weights,
        &Target { ref tensor, kind }: &Target,
        expert: usize,
        emit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let source = weights.stored(tensor, expert)?;
        let order = self.order(tensor);
        let (row_bytes, batch_rows) = (kind.bytes(source.columns), BATCH_VALUES.div_ceil(source.columns));
        let mut buffer = vec![0; batch_rows.min(source.rows) * row_bytes];
        for first in (0..source.rows).step_by(batch_rows) {
            let batch = &mut buffer[..batch_rows.min(source.rows - first) * row_bytes];
            let rows = batch.par_chunks_exact_mut(row_bytes).enumerate();
            let encoded = rows.try_for_each_init(
                || vec![0.0; source.columns],
                |values, (row, out)| encode_row(&source, order, first + row, values, kind, out),
            );
            encoded.map_err(|value| {
                let cause = if value.is_finite() { format!("too large for {kind}") } else { "so it is damaged".into() };
                Error::invalid(
                    &self.spec.origin,
                    format!("tensor `{}` holds {value}, {cause}", self.spec.name_of(tensor, expert)),
                )
            })?;
            emit(batch)?;
            source.release();
        }
        Ok(())
    }

    fn order(&self, tensor: &Weight) -> Order {
        let turned = [names::QUERY, names::KEY].map(|name| name.in_gguf(tensor.layer));
        match self.interleaved_head {
            Some(head_dim) if turned.contains(&tensor.name) => Order::PairedRows { head_dim },
            Some(head_dim) if turned.iter().any(|name| bias_of(name) == tensor.name) => {
                Order::PairedValues { head_dim }
            }
            _ => Order::Same,
        }
    }
}

/// Whether RoPE's pairs are put side by side: the rows of a matrix, or the values of its bias.
#[derive(Clone, Copy)]
enum Order {
    Same,
    PairedRows { head_dim: usize },
    PairedValues { head_dim: usize },
}

/// Where channel `at` of an interleaved head comes from.
fn paired(head_dim: usize, at: usize) -> usize {
    at - at % head_dim + at % 2 * (head_dim / 2) + at % head_dim / 2
}

/// Fails with a value that the type cannot hold.
fn encode_row(
    source: &Stored,
    order: Order,
    row: usize,
    values: &mut [f32],
    kind: BlockType,
    out: &mut [u8],
) -> Result<(), f32> {
    let row = if let Order::PairedRows { head_dim } = order { paired(head_dim, row) } else { row };
    source.decode_row(row, values);
    let largest = if matches!(kind, BlockType::F32 | BlockType::BF16) { f32::MAX } else { LARGEST_HALF };
    if let Some(&value) = values.iter().find(|value| value.is_nan() || value.abs() > largest) {
        return Err(value);
    }
    let encode = kind.encoder().expect("a mix has only types that encode");
    match order {
        Order::PairedValues { head_dim } => {
            encode(&Vec::from_iter((0..values.len()).map(|at| values[paired(head_dim, at)])), out);
        }
        _ if kind == source.kind => out.copy_from_slice(source.row(row)),
        _ => encode(values, out),
    }
    Ok(())
}
