//! Launching `cu/elementwise.cuh`.

use candle_core::{Result, Tensor, bail};

use crate::queue::{THREADS, WARPS, word};
use crate::{Kernel, Queue, arguments};

/// A tensor of f32, with so many channels for each token.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub tensor: &'a Tensor,
    pub width: usize,
}

#[derive(Clone, Copy)]
pub enum Operation<'a> {
    /// Of every `period` channels, the `count` from `first` on.
    Select {
        period: usize,
        first: usize,
        count: usize,
    },
    Activate(Activation),
    Times(f32),
    /// Each channel of the other side scales an equal run of the input's.
    Multiply(Rows<'a>),
    Add(Rows<'a>),
    /// The other side's channels follow.
    Join(Rows<'a>),
    /// Copies of the input, as many as fill the result.
    Repeat,
    /// Adds up the runs of `sigmoid(input) × streams` that are each as wide as the result, times `factor`.
    Blend {
        streams: Rows<'a>,
        factor: f32,
    },
    /// Adds `change` to each run of the input, times that run's share.
    Spread {
        change: Rows<'a>,
        shares: Rows<'a>,
    },
}

#[derive(Clone, Copy)]
pub enum Activation {
    Silu = 1,
    Sigmoid = 2,
}

/// As the kernel numbers it.
const SUM: u32 = 5;

impl Operation<'_> {
    /// As the kernel numbers it.
    fn code(self) -> u32 {
        match self {
            Self::Select { .. } => 0,
            Self::Activate(activation) => activation as u32,
            Self::Times(_) => 3,
            Self::Multiply(_) => 4,
            Self::Add(_) => SUM,
            Self::Join(_) => 6,
            Self::Repeat => 7,
            Self::Blend { .. } => 8,
            Self::Spread { .. } => 9,
        }
    }

    /// Whether it makes rows of `out` channels from rows of `input`.
    fn suits(self, input: usize, out: usize) -> bool {
        match self {
            Self::Select { period, first, count } => {
                let is_inside = count > 0 && first.saturating_add(count) <= period;
                is_inside && input.is_multiple_of(period) && out == input / period * count
            }
            Self::Activate(_) | Self::Times(_) => out == input,
            Self::Multiply(right) => out == input && input.is_multiple_of(right.width),
            Self::Add(right) => out == input && right.width == input,
            Self::Join(right) => out == input + right.width,
            Self::Repeat => out.is_multiple_of(input),
            Self::Blend { streams, .. } => streams.width == input && input.is_multiple_of(out),
            Self::Spread { change, shares } => out == input && input == change.width * shares.width,
        }
    }
}

/// An RMS norm of each run of a row's channels.
#[derive(Clone, Copy)]
pub struct RunNorm<'a> {
    /// As long as a run, or as several.
    pub weights: &'a Tensor,
    pub run_width: usize,
    pub eps: f32,
}

impl Queue {
    /// `out` may be the input's own tensor, unless the operation moves channels.
    pub fn elementwise(&mut self, operation: Operation, input: Rows, tokens: usize, out: Rows) -> Result<()> {
        if !operation.suits(input.width, out.width) {
            bail!("this operation does not make rows of {} channels from rows of {}", out.width, input.width);
        }
        let mut arguments = arguments::Elementwise {
            left: self.operand(input, tokens)?,
            out: self.operand(out, tokens)?.values,
            operation: operation.code(),
            width: out.width as u32,
            ..Default::default()
        };
        match operation {
            Operation::Select { period, first, count } => {
                arguments.period = period as u32;
                arguments.first = first as u32;
                arguments.count = count as u32;
            }
            Operation::Activate(_) | Operation::Repeat => {}
            Operation::Times(factor) => arguments.factor = factor,
            Operation::Multiply(right) | Operation::Add(right) | Operation::Join(right) => {
                arguments.right = self.operand(right, tokens)?;
            }
            Operation::Blend { streams, factor } => {
                arguments.right = self.operand(streams, tokens)?;
                arguments.factor = factor;
            }
            Operation::Spread { change, shares } => {
                arguments.right = self.operand(change, tokens)?;
                arguments.shares = self.operand(shares, tokens)?;
            }
        }
        self.push(Kernel::Elementwise, [tokens, out.width.div_ceil(THREADS), 1], arguments)
    }

    fn operand(&mut self, Rows { tensor, width }: Rows, tokens: usize) -> Result<arguments::Operand> {
        Ok(arguments::Operand {
            values: self.bind(tensor, &[tokens, width, 4])?,
            stride: word(width)?,
            width: width as u32,
        })
    }

    /// Both addresses are bound already.
    pub(crate) fn add_bias(&mut self, rows: u64, tokens: usize, width: u32, bias: u64) -> Result<()> {
        let arguments = arguments::Elementwise {
            left: arguments::Operand { values: rows, stride: width, width },
            right: arguments::Operand { values: bias, stride: 0, width },
            out: rows,
            operation: SUM,
            width,
            ..Default::default()
        };
        self.push(Kernel::Elementwise, [tokens, (width as usize).div_ceil(THREADS), 1], arguments)
    }

    pub fn norm(&mut self, norm: RunNorm, input: Rows, tokens: usize, out: &Tensor) -> Result<()> {
        let values = self.operand(input, tokens)?.values;
        self.gated_norm(norm, values, tokens * input.width, None, out)
    }

    /// Of `count` values that are bound already. `out` may be the gates.
    pub(crate) fn gated_norm(
        &mut self,
        RunNorm { weights, run_width, eps }: RunNorm,
        values: u64,
        count: usize,
        gates: Option<(&Tensor, Activation)>,
        out: &Tensor,
    ) -> Result<()> {
        let weighted = weights.elem_count();
        if weighted == 0 || !weighted.is_multiple_of(run_width) || !count.is_multiple_of(weighted) {
            bail!("a norm of {weighted} weights does not suit runs of {run_width}");
        }
        let arguments = arguments::NormRuns {
            values,
            gates: gates.map_or(Ok(0), |(gates, _)| self.bind(gates, &[count, 4]))?,
            weights: self.bind(weights, &[weighted, 4])?,
            out: self.bind(out, &[count, 4])?,
            eps,
            runs: word(count / run_width)?,
            run_width: word(run_width)?,
            weighted_runs: word(weighted)? / run_width as u32,
            gate: gates.map_or(0, |(_, activation)| activation as u32),
            unused: 0,
        };
        self.push(Kernel::NormRuns, [(count / run_width).div_ceil(WARPS), 1, 1], arguments)
    }
}
