//! Launching the dense kernels of `cu/products.cuh`. Activations are f32, a row a token.

use crate::queue::word;
use crate::{Kernel, Matrix, Queue, arguments};
use candle_core::{Result, Tensor, bail};

/// A matrix's columns must be a multiple of this.
pub const UNIT: usize = 8;
/// In a block.
pub(crate) const WARPS: usize = 4;

/// Rows of a tensor, and the RMS norm that they pass through first.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a Tensor,
    pub tokens: usize,
    pub norm: &'a Tensor,
    pub eps: f32,
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl Queue {
    pub(crate) fn matrix(
        &mut self,
        matrix: &Matrix,
        bias: Option<&Tensor>,
        columns: usize,
    ) -> Result<arguments::Matrix> {
        let (kind, rows, found) = matrix.layout()?;
        if found != columns || !columns.is_multiple_of(UNIT) {
            bail!("a matrix of {found} columns cannot multiply {columns} values, {UNIT} at a time");
        }
        let row_bytes = kind.bytes(columns);
        let data = match matrix {
            Matrix::Floats(tensor) => self.bind(tensor, &[rows, row_bytes])?,
            Matrix::Blocks(blocks) => {
                if !blocks.device().same_device(self.device()) || matrix.bytes() < rows.saturating_mul(row_bytes) {
                    bail!("a kernel's weights must be whole and on its own device");
                }
                self.held.push(matrix.clone());
                self.driver.blocks_address(blocks)?
            }
        };
        let bias = bias.map_or(Ok(0), |bias| self.bind(bias, &[rows, 4]))?;
        Ok(arguments::Matrix { data, bias, kind: kind.id(), rows: word(rows)?, row_bytes: row_bytes as u64 })
    }

    pub(crate) fn plain(&mut self, values: &Tensor, tokens: usize, columns: usize) -> Result<arguments::Input> {
        let values = self.bind(values, &[tokens, columns, 4])?;
        Ok(arguments::Input { values, columns: word(columns)?, tokens: word(tokens)?, ..Default::default() })
    }

    pub(crate) fn normed(&mut self, input: Input) -> Result<(arguments::Input, usize)> {
        let columns = input.norm.elem_count();
        let plain = self.plain(input.values, input.tokens, columns)?;
        Ok((arguments::Input { norm: self.bind(input.norm, &[columns, 4])?, eps: input.eps, ..plain }, columns))
    }

    /// `out = matrix(norm(input)) + bias`, for up to three products in one launch.
    pub fn project(&mut self, input: Input, products: &[Product]) -> Result<()> {
        let ((normed, columns), mut pairs) = (self.normed(input)?, 0);
        let mut arguments = arguments::Project { input: normed, ..Default::default() };
        if products.len() > arguments.outs.len() {
            bail!("one launch takes three products at most");
        }
        for (which, product) in products.iter().enumerate() {
            arguments.matrices[which] = self.matrix(product.matrix, product.bias, columns)?;
            let rows = arguments.matrices[which].rows as usize;
            arguments.outs[which] = self.bind(product.out, &[input.tokens, rows, 4])?;
            pairs += rows.div_ceil(2);
        }
        self.push(Kernel::Project, [pairs.div_ceil(WARPS) * input.tokens, 1, 1], arguments)
    }

    /// `out += matrix(values) + bias`.
    pub fn accumulate(&mut self, values: &Tensor, tokens: usize, product: Product) -> Result<()> {
        let (_, rows, columns) = product.matrix.layout()?;
        let arguments = arguments::Accumulate {
            input: self.plain(values, tokens, columns)?,
            matrix: self.matrix(product.matrix, product.bias, columns)?,
            stream: self.bind(product.out, &[tokens, rows, 4])?,
        };
        self.push(Kernel::Accumulate, [rows.div_ceil(2 * WARPS) * tokens, 1, 1], arguments)
    }

    /// `inner = silu(gate(x)) × up(x)`, where `x = norm(input)`.
    pub fn gate(&mut self, input: Input, gate: &Matrix, up: &Matrix, inner: &Tensor) -> Result<()> {
        let (normed, columns) = self.normed(input)?;
        let (gate, up) = (self.matrix(gate, None, columns)?, self.matrix(up, None, columns)?);
        if gate.rows != up.rows {
            bail!("a gate of {} rows does not match {} rows", gate.rows, up.rows);
        }
        let inner = self.bind(inner, &[input.tokens, gate.rows as usize, 4])?;
        let grid = [(gate.rows as usize).div_ceil(WARPS) * input.tokens, 1, 1];
        self.push(Kernel::Gate, grid, arguments::Gate { input: normed, gate, up, inner, ..Default::default() })
    }
}
