//! The tensors of a model in another mix of types, and how any of their bytes are made.

use std::sync::Arc;

use rayon::prelude::*;
use tare_files::{Error, Result, Role, Stored};
use tare_models::{Change, Description, Export, Origin, Pooling, Rope, RopeScaling, Shape, Weight, names};
use tare_quant::BlockType;

use super::importance::Importance;
use crate::gguf::export::Target;
use crate::mix::{Mix, Traits};
use crate::spec::Spec;
use crate::weights::Weights;
use crate::weights::table::Table;

/// The largest f16. Every block type keeps its scale in one.
pub(super) const LARGEST_HALF: f32 = 65504.0;
/// A thread reads about so many at once.
const RUN_VALUES: usize = 16 << 10;

pub(super) struct Recipe {
    pub spec: Spec,
    source: Arc<Description>,
    /// Absent for a model whose rows stay as they are.
    pub export: Option<Export>,
    pub shape: Shape,
    pub targets: Vec<Target>,
    pub importance: Option<Importance>,
    /// Llama 3's RoPE scaling, which a GGUF holds as a tensor.
    divisors: Option<Vec<u8>>,
}

/// Who encodes the rows of one read.
#[derive(Clone, Copy)]
pub(super) enum Threads {
    Caller,
    /// Rayon's current one.
    Pool,
}

impl Recipe {
    pub fn new(spec: &Spec, mix: Mix, export: Option<Export>, importance: Option<Importance>) -> Result<Self> {
        let source = spec.runnable()?;
        let mut shape = export.as_ref().map_or(&source.shape, |export| &export.shape).clone();
        let head_dim = shape.first_heads().map_or(0, |heads| heads.key_dim);
        let llama3 = shape.rope.as_mut().filter(|rope| matches!(rope.scaling, RopeScaling::Llama3 { .. }));
        let divisors = llama3.map(|rope| {
            let scaled = rope.frequencies(head_dim, &[]);
            let plain = Rope { scaling: RopeScaling::None, ..rope.clone() }.frequencies(head_dim, &[]);
            rope.scaling = RopeScaling::Stored;
            plain.iter().zip(scaled).flat_map(|(plain, scaled)| (plain / scaled).to_le_bytes()).collect()
        });
        let mut traits = Traits::of(&source.shape);
        traits.has_importance = importance.is_some();
        let typed = |tensor| Target { kind: mix.type_of(&tensor, traits), tensor };
        let mut targets =
            Vec::from_iter(Description::new(source.family, shape.clone()).used_weights().cloned().map(typed));
        if source.shape.pooling == Some(Pooling::Rank) {
            let tensor = Weight::new(names::RANK_HEAD.into(), String::new(), vec![2, source.shape.hidden as u64]);
            targets.push(Target { tensor, kind: BlockType::F32 });
        }
        if let Some(importance) = &importance {
            importance.check(&targets)?;
        }
        Ok(Self { spec: spec.clone(), source, export, shape, targets, importance, divisors })
    }

    pub fn rounds_again(&self) -> bool {
        let is_coarse = |kind: BlockType| kind.block_values() > 1 && kind != BlockType::Q8_0;
        self.targets.iter().any(|target| {
            let source = self.spec.type_of(self.origin(&target.tensor).0, 0);
            source.is_some_and(|source| is_coarse(source) && target.kind.block_values() > 1 && source != target.kind)
        })
    }

    /// The weight that a tensor is made from, and how.
    fn origin<'a>(&'a self, tensor: &'a Weight) -> (&'a Weight, Origin) {
        let origin = self.export.as_ref().map(|export| (export.origin)(&self.source.shape, tensor)).unwrap_or_default();
        let other = origin.weight.as_ref().and_then(|name| self.source.weights.iter().find(|it| it.name == *name));
        (other.unwrap_or(tensor), origin)
    }

    /// Fills `out` with whole rows of a target, from its byte `start` on. It maps no page of the source's files.
    pub fn read(
        &self,
        weights: &Weights,
        target: &Target,
        mut start: usize,
        mut out: &mut [u8],
        threads: Threads,
    ) -> Result<()> {
        if let Some(divisors) = self.divisors.as_ref().filter(|_| target.tensor.name == names::ROPE_DIVISORS.0) {
            out.copy_from_slice(&divisors[start..][..out.len()]);
            return Ok(());
        }
        let (weight, origin) = self.origin(&target.tensor);
        let matrix_bytes = target.bytes() as usize / weight.experts().unwrap_or(1);
        while !out.is_empty() {
            let (expert, skipped) = (start / matrix_bytes, start % matrix_bytes);
            let own;
            (own, out) = out.split_at_mut(out.len().min(matrix_bytes - skipped));
            let table = if weight.role == Role::Lookup {
                weights.table(weight)?
            } else {
                Table::new(vec![weights.stored(weight, expert)?.gathered()?], 1.0)
            };
            let first_shard = table.locate(0).0;
            let mut scales = vec![0; first_shard.scales_bytes()];
            first_shard.read_scales(&mut scales)?;
            let rows = Rows {
                table,
                scales,
                origin: &origin,
                change: weights.change(weight),
                kind: target.kind,
                importance: self.importance.as_ref().map(|it| it.of(target, expert)).transpose()?.flatten(),
                unfit: &|value| self.unfit(weight, expert, value, target.kind),
            };
            rows.read(skipped, own, threads)?;
            start += own.len();
        }
        Ok(())
    }

    fn unfit(&self, weight: &Weight, expert: usize, value: f32, kind: BlockType) -> Error {
        let cause = if value.is_finite() { format!("too large for {kind}") } else { "so it is damaged".into() };
        let name = self.spec.name_of(weight, expert);
        Error::invalid(&self.spec.origin, format!("tensor `{name}` holds {value}, {cause}"))
    }
}

/// A stored matrix, read as the new model has it.
struct Rows<'a> {
    table: Table,
    /// A copy of the matrix's, if it has any.
    scales: Vec<u8>,
    origin: &'a Origin,
    change: Change,
    kind: BlockType,
    /// Of each column.
    importance: Option<Vec<f32>>,
    /// Makes the error for a value that the type cannot hold.
    unfit: &'a (dyn Fn(f32) -> Error + Sync),
}

/// A run of rows as they are stored, and one row decoded.
struct Room {
    bytes: Vec<u8>,
    values: Vec<f32>,
}

impl Rows<'_> {
    fn read(&self, start: usize, out: &mut [u8], threads: Threads) -> Result<()> {
        let columns = self.table.columns();
        let row_bytes = self.kind.bytes(columns);
        assert!(start.is_multiple_of(row_bytes) && out.len().is_multiple_of(row_bytes), "only whole rows are read");
        let run_rows = (RUN_VALUES / columns).max(1);
        let room = || Room { bytes: vec![0; 4 * columns * run_rows], values: vec![0.0; columns] };
        let encode = |room: &mut Room, (run, out)| self.encode_run(start / row_bytes + run * run_rows, room, out);
        match threads {
            Threads::Pool => out.par_chunks_mut(run_rows * row_bytes).enumerate().try_for_each_init(room, encode),
            Threads::Caller => {
                let room = &mut room();
                out.chunks_mut(run_rows * row_bytes).enumerate().try_for_each(|run| encode(room, run))
            }
        }
    }

    /// Rows that follow each other in the file are read together.
    fn encode_run(&self, mut first: usize, Room { bytes, values }: &mut Room, out: &mut [u8]) -> Result<()> {
        let source = |row: usize| self.origin.rows.as_ref().map_or(row, |sources| sources[row]);
        let mut outs = out.chunks_exact_mut(self.kind.bytes(values.len()));
        while outs.len() > 0 {
            let (stored, row) = self.table.locate(source(first) as u64);
            let follows = |&more: &usize| source(first + more) == source(first) + more && row + more < stored.rows;
            let count = (0..outs.len()).take_while(follows).count();
            let bytes = &mut bytes[..count * stored.row_bytes()];
            stored.read_rows(row, bytes)?;
            for (more, (bytes, out)) in bytes.chunks_exact(stored.row_bytes()).zip(&mut outs).enumerate() {
                self.encode(stored, row + more, bytes, values, out)?;
            }
            first += count;
        }
        Ok(())
    }

    fn encode(&self, stored: &Stored, row: usize, bytes: &[u8], values: &mut [f32], out: &mut [u8]) -> Result<()> {
        stored.kind.decoder().expect("a map hands out only types that decode")(bytes, values);
        if let Some(scales) = stored.scales_in(&self.scales) {
            scales.apply(row, values);
        }
        self.change.apply(values);
        let scale = self.table.scale();
        if scale != 1.0 {
            values.iter_mut().for_each(|value| *value *= scale);
        }
        let largest = if matches!(self.kind, BlockType::F32 | BlockType::BF16) { f32::MAX } else { LARGEST_HALF };
        let size = tare_quant::largest_size(values).to_bits();
        if size > largest.to_bits() {
            return Err((self.unfit)(
                *values.iter().find(|value| value.abs().to_bits() == size).expect("one has that size"),
            ));
        }
        match &self.origin.columns {
            Some(sources) => self.round(&Vec::from_iter(sources.iter().map(|&column| values[column])), out),
            None if self.kind == stored.kind && self.change == Change::Same && scale == 1.0 => {
                out.copy_from_slice(bytes)
            }
            None => self.round(values, out),
        }
        Ok(())
    }

    fn round(&self, values: &[f32], out: &mut [u8]) {
        match self.kind.fitter().zip(self.importance.as_ref()) {
            Some((fit, importance)) => fit(values, importance, out),
            None => self.kind.encoder().expect("a mix has only types that encode")(values, out),
        }
    }
}
