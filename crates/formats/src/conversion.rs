//! A model rewritten as one GGUF in another mix of types, a few rows at a time.

use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use rayon::prelude::*;
use tare_files::gguf::ALIGNMENT;
use tare_files::{Error, Result, Role, Stored};
use tare_models::{Change, Description, Export, Origin, Pooling, Rope, RopeScaling, Weight, names};
use tare_quant::BlockType;

use crate::gguf::export::{self, Target};
use crate::mix::{Mix, Traits};
use crate::spec::{Format, Spec};
use crate::text::TextAssets;
use crate::weights::Weights;

/// Values that are read, encoded and written together. This bounds the memory in use.
const BATCH_VALUES: usize = 4 << 20;
/// The largest f16. Every block type keeps its scale in one.
const LARGEST_HALF: f32 = 65504.0;

/// Takes the next bytes of the file.
type Emit<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

pub struct Conversion {
    spec: Spec,
    header: Vec<u8>,
    targets: Vec<Target>,
    source: Arc<Description>,
    /// Absent for a GGUF, which passes on its own keys, and its rows as they are.
    export: Option<Export>,
    /// Llama 3's RoPE scaling, which a GGUF holds as a tensor.
    divisors: Option<Vec<f32>>,
}

impl Conversion {
    /// Reads no weight. A checkpoint's `text` must have a [`crate::TokenizerSource::Gguf`]; a GGUF keeps its own.
    pub fn new(spec: &Spec, mix: Mix, text: Option<&TextAssets>) -> Result<Self> {
        mix.check_writes()?;
        let model = spec.runnable()?;
        let export = (spec.format != Format::Gguf).then(|| export::rule(spec, &model)).transpose()?;
        let mut shape = export.as_ref().map_or(&model.shape, |export| &export.shape).clone();
        let head_dim = shape.first_heads().map_or(0, |heads| heads.key_dim);
        let llama3 = shape.rope.as_mut().filter(|rope| matches!(rope.scaling, RopeScaling::Llama3 { .. }));
        let divisors = llama3.map(|rope| {
            let scaled = rope.frequencies(head_dim, &[]);
            let plain = Rope { scaling: RopeScaling::None, ..rope.clone() }.frequencies(head_dim, &[]);
            rope.scaling = RopeScaling::Stored;
            plain.iter().zip(scaled).map(|(plain, scaled)| plain / scaled).collect()
        });
        let traits = Traits::of(&model.shape);
        let typed = |tensor| Target { kind: mix.type_of(&tensor, traits), tensor };
        let mut targets = Vec::from_iter(Description::new(model.family, shape).used_weights().cloned().map(typed));
        if model.shape.pooling == Some(Pooling::Rank) {
            let tensor = Weight::new(names::RANK_HEAD.into(), String::new(), vec![2, model.shape.hidden as u64]);
            targets.push(Target { tensor, kind: BlockType::F32 });
        }
        let header = export::header(spec, export.as_ref(), mix, text, &targets)?;
        Ok(Self { spec: spec.clone(), header, targets, source: model, export, divisors })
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
            let source = self.spec.type_of(self.origin(&target.tensor).0, 0);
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
                None => self.convert(&weights, target, &mut emit)?,
            }
            emit(&[0; ALIGNMENT as usize][..(target.bytes().next_multiple_of(ALIGNMENT) - target.bytes()) as usize])?;
        }
        Ok(())
    }

    /// The weight that a tensor is made from, and how.
    fn origin<'a>(&'a self, tensor: &'a Weight) -> (&'a Weight, Origin) {
        let origin = self.export.as_ref().map(|export| (export.origin)(&self.source.shape, tensor)).unwrap_or_default();
        let other = origin.weight.as_ref().and_then(|name| self.source.weights.iter().find(|it| it.name == *name));
        (other.unwrap_or(tensor), origin)
    }

    fn convert(&self, weights: &Weights, target: &Target, emit: &mut Emit) -> Result<()> {
        let (weight, origin) = self.origin(&target.tensor);
        let write = |stored: &Stored, expert: usize, scale: f32, emit: &mut Emit| {
            let rows = Rows { stored, origin: &origin, change: weights.change(weight), scale };
            rows.write(target.kind, emit, |value| self.unfit(weight, expert, value, target.kind))
        };
        if weight.role == Role::Lookup {
            let table = weights.table(weight)?;
            return table.shards().try_for_each(|shard| write(shard, 0, table.scale(), emit));
        }
        let mut experts = 0..weight.experts().unwrap_or(1);
        experts.try_for_each(|expert| write(&weights.stored(weight, expert)?.gathered()?, expert, 1.0, emit))
    }

    fn unfit(&self, weight: &Weight, expert: usize, value: f32, kind: BlockType) -> Error {
        let cause = if value.is_finite() { format!("too large for {kind}") } else { "so it is damaged".into() };
        let name = self.spec.name_of(weight, expert);
        Error::invalid(&self.spec.origin, format!("tensor `{name}` holds {value}, {cause}"))
    }
}

/// A stored matrix, read as the new file has it.
struct Rows<'a> {
    stored: &'a Stored,
    origin: &'a Origin,
    change: Change,
    scale: f32,
}

impl Rows<'_> {
    /// `unfit` makes the error for a value that the type cannot hold.
    fn write(&self, kind: BlockType, emit: &mut Emit, unfit: impl Fn(f32) -> Error) -> Result<()> {
        let columns = self.stored.columns;
        let all_rows = self.origin.rows.as_ref().map_or(self.stored.rows, Vec::len);
        let row_bytes = kind.bytes(columns);
        let batch_rows = BATCH_VALUES.div_ceil(columns);
        let mut buffer = vec![0; batch_rows.min(all_rows) * row_bytes];
        for first in (0..all_rows).step_by(batch_rows) {
            let batch = &mut buffer[..batch_rows.min(all_rows - first) * row_bytes];
            let rows = batch.par_chunks_exact_mut(row_bytes).enumerate();
            let encode = |values: &mut Vec<f32>, (row, out)| self.encode(first + row, values, kind, out);
            rows.try_for_each_init(|| vec![0.0; columns], encode).map_err(&unfit)?;
            emit(batch)?;
            self.stored.release();
        }
        Ok(())
    }

    /// Fails with a value that the type cannot hold.
    fn encode(&self, row: usize, values: &mut [f32], kind: BlockType, out: &mut [u8]) -> Result<(), f32> {
        let row = self.origin.rows.as_ref().map_or(row, |sources| sources[row]);
        self.stored.decode_row(row, values);
        self.change.apply(values);
        if self.scale != 1.0 {
            values.iter_mut().for_each(|value| *value *= self.scale);
        }
        let largest = if matches!(kind, BlockType::F32 | BlockType::BF16) { f32::MAX } else { LARGEST_HALF };
        let size = tare_quant::largest_size(values).to_bits();
        if size > largest.to_bits() {
            return Err(*values.iter().find(|value| value.abs().to_bits() == size).expect("one has that size"));
        }
        let encode = kind.encoder().expect("a mix has only types that encode");
        match &self.origin.columns {
            Some(sources) => encode(&Vec::from_iter(sources.iter().map(|&column| values[column])), out),
            None if kind == self.stored.kind && self.change == Change::Same && self.scale == 1.0 => {
                out.copy_from_slice(self.stored.row(row))
            }
            None => encode(values, out),
        }
        Ok(())
    }
}
