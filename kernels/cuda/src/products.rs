//! Launching the kernels of `cu/products.cuh`. Activations are f32, a row a token.

use crate::queue::word;
use crate::{Kernel, Matrix, Queue, arguments};
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

/// A matrix's columns must be a multiple of this.
pub const UNIT: usize = 8;
pub const MOST_EXPERTS: usize = 1024;
/// In a block.
const WARPS: usize = 4;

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

/// A layer's experts, with a table of them on the device so that a kernel can follow a choice.
pub struct Experts {
    table: Tensor,
    /// Gate, up and down.
    matrices: Vec<[Matrix; 3]>,
    width: usize,
    hidden: usize,
}

/// Where the router leaves its work: a score for each expert, and an expert and a weight for each choice.
#[derive(Clone, Copy)]
pub struct Choices<'a> {
    pub scores: &'a Tensor,
    pub chosen: &'a Tensor,
    pub active: usize,
    /// The chosen weights are scaled to sum to one.
    pub normalize: bool,
}

impl Queue {
    fn matrix(&mut self, matrix: &Matrix, bias: Option<&Tensor>, columns: usize) -> Result<arguments::Matrix> {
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

    fn plain(&mut self, values: &Tensor, tokens: usize, columns: usize) -> Result<arguments::Input> {
        let values = self.bind(values, &[tokens, columns, 4])?;
        Ok(arguments::Input { values, columns: word(columns)?, tokens: word(tokens)?, ..Default::default() })
    }

    fn normed(&mut self, input: Input) -> Result<(arguments::Input, usize)> {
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

    /// Each expert is a gate, an up and a down matrix.
    pub fn experts(&mut self, matrices: Vec<[Matrix; 3]>) -> Result<Arc<Experts>> {
        let Some([first, ..]) = matrices.first() else { bail!("a layer has no experts") };
        let ((_, width, hidden), mut entries) = (first.layout()?, Vec::new());
        for expert in &matrices {
            for (matrix, (rows, columns)) in expert.iter().zip([(width, hidden), (width, hidden), (hidden, width)]) {
                if matrix.layout()?.1 != rows {
                    bail!("a layer's experts must have one shape");
                }
                entries.push(self.matrix(matrix, None, columns)?);
            }
        }
        let words: &[u32] = bytemuck::cast_slice(&entries);
        let table = Tensor::from_slice(words, words.len(), self.device())?;
        Ok(Arc::new(Experts { table, matrices, width, hidden }))
    }

    /// Routes each row of `input`, and adds to it the weighted results of its experts. Nothing returns to the host.
    pub fn add_routed(
        &mut self,
        input: Input,
        router: &Matrix,
        experts: &Arc<Experts>,
        choices: Choices,
        inner: &Tensor,
    ) -> Result<()> {
        let (&Experts { width, hidden, .. }, count) = (&**experts, experts.matrices.len());
        let ((normed, columns), tokens, active) = (self.normed(input)?, input.tokens, choices.active);
        let router = self.matrix(router, None, columns)?;
        if columns != hidden || router.rows as usize != count || count > MOST_EXPERTS || !(1..=count).contains(&active)
        {
            bail!("a router of {} × {columns} cannot choose {active} of these {count} experts", router.rows);
        }
        self.held_tables.push(experts.clone());
        let (table, expert_count) = (self.bind(&experts.table, &[0])?, word(count)?);
        let chosen = self.bind(choices.chosen, &[tokens, active, 8])?;
        let inner = self.plain(inner, tokens * active, width)?;
        let route = arguments::Route {
            input: normed,
            router,
            scores: self.bind(choices.scores, &[tokens, count, 4])?,
            choices: chosen,
            counters: self.counters(tokens)?,
            active: word(active)?,
            normalize: choices.normalize.into(),
        };
        let gate = arguments::Gate {
            input: normed,
            gate: arguments::Matrix { rows: word(width)?, ..Default::default() },
            experts: table,
            choices: chosen,
            inner: inner.values,
            expert_count,
            ..Default::default()
        };
        let mix = arguments::Mix {
            input: inner,
            experts: table,
            choices: chosen,
            stream: normed.values,
            expert_count,
            active: route.active,
            hidden: normed.columns,
            unused: 0,
        };
        self.push(Kernel::Route, [count.div_ceil(2 * WARPS) * tokens, 1, 1], route)?;
        self.push(Kernel::Gate, [width.div_ceil(WARPS) * tokens, active, 1], gate)?;
        self.push(Kernel::Mix, [hidden.div_ceil(2), tokens, 1], mix)
    }
}
