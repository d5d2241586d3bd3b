//! Launching `cu/delta.cuh`.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use crate::queue::{THREADS, word};
use crate::{Activation, Kernel, Queue, RunNorm, arguments};

pub const MOST_TAPS: usize = 8;
pub const MOST_KEY_CHANNELS: usize = 128;
/// That a thread convolves.
const CONVOLVED_TOKENS: usize = 16;
/// Of a head's matrix, that a block takes.
const COLUMNS: usize = 16;
/// Sequences in one launch.
const MOST_RUNS: usize = 1024;

/// `out = norm(rule(silu(convolve(mixed)))) × gate(gates)`. Activations have a row for every token of the pass.
#[derive(Clone, Copy)]
pub struct DeltaLayer<'a> {
    /// Queries, keys and values, side by side.
    pub mixed: &'a Tensor,
    pub strengths: &'a Tensor,
    pub steps: &'a Tensor,
    pub gates: &'a Tensor,
    pub gate: Activation,
    /// It may be `gates`.
    pub out: &'a Tensor,
    /// `(taps, channels)`.
    pub taps: &'a Tensor,
    pub step_bias: &'a Tensor,
    pub decay: &'a Tensor,
    pub norm: &'a Tensor,
    pub eps: f32,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The value heads go round the key heads, and not group by group.
    pub is_tiled: bool,
}

/// Consecutive tokens of one sequence, and its state.
#[derive(Clone)]
pub struct Recurrence<'a> {
    /// `(value heads, key_dim, value_dim)`.
    pub matrices: &'a Tensor,
    /// `(taps − 1, channels)`.
    pub past: &'a Tensor,
    pub rows: Range<usize>,
}

impl Queue {
    /// The runs are of different sequences, and together have every row of the pass.
    pub fn delta(&mut self, layer: &DeltaLayer, runs: &[Recurrence]) -> Result<()> {
        let &DeltaLayer { key_heads, value_heads, key_dim, value_dim, .. } = layer;
        let (taps, channels) = layer.taps.dims2()?;
        let value_width = value_heads * value_dim;
        let has_heads = key_dim <= MOST_KEY_CHANNELS && value_heads > 0 && value_heads.is_multiple_of(key_heads);
        if !(2..=MOST_TAPS).contains(&taps) || !has_heads || channels != 2 * key_heads * key_dim + value_width {
            bail!("no kernel takes a delta rule with {taps} taps and keys of {key_dim} channels");
        }
        let rows = runs.iter().map(|run| run.rows.end).max().unwrap_or(0);
        let convolved = self.bind_own(|own| &own.inner, &[rows, channels + value_width, 4])?;
        let results = convolved + (4 * rows * channels) as u64;
        let mut convolve = arguments::Convolve {
            table: 0,
            input: self.bind(layer.mixed, &[rows, channels, 4])?,
            taps: self.bind(layer.taps, &[taps, channels, 4])?,
            out: convolved,
            channels: word(MOST_TAPS * channels)? / MOST_TAPS as u32,
            tap_count: taps as u32,
        };
        let mut rule = arguments::Delta {
            mixed: convolved,
            strengths: self.bind(layer.strengths, &[rows, value_heads, 4])?,
            steps: self.bind(layer.steps, &[rows, value_heads, 4])?,
            step_bias: self.bind(layer.step_bias, &[value_heads, 4])?,
            decay: self.bind(layer.decay, &[value_heads, 4])?,
            out: results,
            key_heads: key_heads as u32,
            value_heads: value_heads as u32,
            key_dim: key_dim as u32,
            value_dim: value_dim as u32,
            is_tiled: layer.is_tiled.into(),
            ..Default::default()
        };
        for runs in runs.chunks(MOST_RUNS) {
            let mut entry = |run: &Recurrence| {
                Ok(arguments::Recurrence {
                    matrices: self.bind(run.matrices, &[value_width, key_dim, 4])?,
                    past: self.bind(run.past, &[taps - 1, channels, 4])?,
                    row: word(run.rows.start)?,
                    tokens: word(run.rows.len())?,
                })
            };
            let entries = runs.iter().map(&mut entry).collect::<Result<Vec<_>>>()?;
            convolve.table = self.enter(&entries)?;
            rule.table = convolve.table;
            let longest = runs.iter().map(|run| run.rows.len()).max().unwrap_or(0);
            let grid = [longest.div_ceil(CONVOLVED_TOKENS), channels.div_ceil(THREADS), runs.len()];
            self.push(Kernel::Convolve, grid, convolve)?;
            self.push(Kernel::Delta, [value_dim.div_ceil(COLUMNS), value_heads, runs.len()], rule)?;
        }
        let norm = RunNorm { weights: layer.norm, run_width: value_dim, eps: layer.eps };
        self.gated_norm(norm, results, rows * value_width, Some((layer.gates, layer.gate)), layer.out)
    }
}
