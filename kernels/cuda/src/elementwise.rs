//! Launching `cu/elementwise.cuh`.

use candle_core::{Result, Tensor, bail};

use crate::queue::{THREADS, word};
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
    Silu,
    Sigmoid,
    /// The other side has as many channels, or one.
    Multiply(Rows<'a>),
    Add(Rows<'a>),
    /// The other side's channels follow.
    Join(Rows<'a>),
}

/// As the kernel numbers it.
const SUM: u32 = 4;

impl Queue {
    /// `out` may be the input's own tensor, unless the operation moves channels.
    pub fn elementwise(&mut self, operation: Operation, input: Rows, tokens: usize, out: &Tensor) -> Result<()> {
        let whole = [input.width, 0, input.width];
        let (code, [period, first, count], right) = match operation {
            Operation::Select { period, first, count } => (0, [period, first, count], None),
            Operation::Silu => (1, whole, None),
            Operation::Sigmoid => (2, whole, None),
            Operation::Multiply(right) => (3, whole, Some(right)),
            Operation::Add(right) => (SUM, whole, Some(right)),
            Operation::Join(right) => (5, whole, Some(right)),
        };
        let right_width = right.map_or(1, |right| right.width);
        let is_join = matches!(operation, Operation::Join(_));
        let is_inside = count > 0 && first.saturating_add(count) <= period && input.width.is_multiple_of(period);
        if !is_inside || !(is_join || right_width == 1 || right_width == input.width) {
            bail!("this operation does not suit rows of {} channels", input.width);
        }
        let width = input.width / period * count + if is_join { right_width } else { 0 };
        let arguments = arguments::Elementwise {
            left: self.bind(input.tensor, &[tokens, input.width, 4])?,
            right: right.map_or(Ok(0), |right| self.bind(right.tensor, &[tokens, right.width, 4]))?,
            out: self.bind(out, &[tokens, width, 4])?,
            operation: code,
            width: word(width)?,
            left_stride: word(input.width)?,
            period: period as u32,
            first: first as u32,
            count: count as u32,
            right_stride: word(right_width)?,
            right_width: right_width as u32,
        };
        self.push(Kernel::Elementwise, [tokens, width.div_ceil(THREADS), 1], arguments)
    }

    /// Both addresses are bound already.
    pub(crate) fn add_bias(&mut self, rows: u64, tokens: usize, width: u32, bias: u64) -> Result<()> {
        let arguments = arguments::Elementwise {
            left: rows,
            right: bias,
            out: rows,
            operation: SUM,
            width,
            left_stride: width,
            period: width,
            first: 0,
            count: width,
            right_stride: 0,
            right_width: width,
        };
        self.push(Kernel::Elementwise, [tokens, (width as usize).div_ceil(THREADS), 1], arguments)
    }
}
