//! A table that stays on disk, since a token reads only a few of its rows. A checkpoint may cut it into shards.

use tare_files::{Error, Result, Stored, Tensor, TensorType};
use tare_models::Weight;
use tare_quant::BlockType;

use crate::spec::Spec;

pub struct Table {
    /// Each after the number of its first row.
    shards: Vec<(u64, Stored)>,
    rows: u64,
    /// What an FP8 table's values are multiplied by.
    scale: f32,
}

impl Table {
    pub(crate) fn new(shards: Vec<Stored>, scale: f32) -> Self {
        let mut rows = 0;
        let numbered = |shard: Stored| {
            rows += shard.rows as u64;
            (rows - shard.rows as u64, shard)
        };
        let shards = shards.into_iter().map(numbered).collect();
        Self { shards, rows, scale }
    }

    pub fn columns(&self) -> usize {
        self.shards[0].1.columns
    }

    /// The shard that has a row, and its number there. A table of random weights has few rows, which repeat.
    pub(crate) fn locate(&self, row: u64) -> (&Stored, usize) {
        let row = row % self.rows;
        let (first, shard) = &self.shards[self.shards.partition_point(|(first, _)| *first <= row) - 1];
        (shard, (row - first) as usize)
    }

    pub(crate) fn scale(&self) -> f32 {
        self.scale
    }

    /// `buffer` has four bytes for each value.
    pub fn read_row(&self, row: u64, buffer: &mut [u8], values: &mut [f32]) -> Result<()> {
        let (shard, row) = self.locate(row);
        shard.read_row(row, buffer, values)?;
        values.iter_mut().for_each(|value| *value *= self.scale);
        Ok(())
    }
}

impl Spec {
    /// A table's tensors, in the order of its rows.
    pub(crate) fn shards(&self, weight: &Weight) -> Vec<&Tensor> {
        let name = self.name_of(weight, 0);
        let shard = |number: usize| self.named(&name.replace(".weight", &format!(".shard_{number}.weight")));
        self.named(&name).map_or_else(|| (0..).map_while(shard).collect(), |whole| vec![whole])
    }

    /// The one number that a table in FP8 is multiplied by.
    pub(crate) fn table_scale(&self, weight: &Weight) -> Option<&Tensor> {
        self.named(&format!("{}_scale", self.name_of(weight, 0)))
    }

    /// Fails unless a table's tensors make up its rows, in types that can be decoded.
    pub(crate) fn check_table(&self, weight: &Weight) -> Result<()> {
        let name = self.name_of(weight, 0);
        let invalid = |cause: String| Err(Error::invalid(&self.origin, cause));
        let decodes = |tensor: &Tensor| tensor.kind.block().and_then(BlockType::decoder).is_some();
        let scale = self.table_scale(weight);
        if scale.is_some_and(|scale| scale.values() != 1 || !decodes(scale)) {
            return invalid(format!("tensor `{name}_scale` is not one float"));
        }
        let mut all_rows = 0;
        for shard @ Tensor { name, kind, shape, .. } in self.shards(weight) {
            match shape[..] {
                [rows, columns] if columns == weight.shape[1] && decodes(shard) => all_rows += rows,
                _ => {
                    return invalid(format!(
                        "tensor `{name}` is {shape:?} {kind}, not rows of {} that run",
                        weight.shape[1]
                    ));
                }
            }
            if *kind == TensorType::Block(BlockType::F8_E4M3) && scale.is_none() && !self.files.is_empty() {
                return invalid(format!("tensor `{name}` is FP8, which means nothing without its scale"));
            }
        }
        match all_rows {
            0 => invalid(format!("tensor `{name}` is missing")),
            rows if rows != weight.shape[0] => {
                invalid(format!("the table `{name}` has {rows} rows, but the model needs {}", weight.shape[0]))
            }
            _ => Ok(()),
        }
    }
}
