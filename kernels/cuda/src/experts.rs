//! Launching routed experts. The choice is made on the device, and nothing returns to the host.

use crate::products::WARPS;
use crate::queue::word;
use crate::{Input, Kernel, Matrix, Queue, arguments};
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

pub const MOST_EXPERTS: usize = 1024;
/// In one call of [`Queue::add_grouped`].
pub const MOST_GROUPED_TOKENS: usize = 512;
/// Rows of a matrix in one of the two panels of a block.
const PANEL_ROWS: usize = 16 * WARPS;

/// A layer's experts, with a table of them on the device so that a kernel can follow a choice.
pub struct Experts {
    table: Tensor,
    /// Gate, up and down.
    matrices: Vec<[Matrix; 3]>,
    width: usize,
    hidden: usize,
}

/// A routed layer, and the buffers that it works in.
#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub router: &'a Matrix,
    pub experts: &'a Arc<Experts>,
    /// For each token: a score for each expert; two words for each choice; each choice's inner activations.
    pub scores: &'a Tensor,
    pub chosen: &'a Tensor,
    pub inner: &'a Tensor,
    pub active: usize,
    /// The chosen weights are scaled to sum to one.
    pub normalize: bool,
}

impl Queue {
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

    /// Queues the choice, and returns its arguments with the address of the experts' table.
    fn route(&mut self, input: Input, routing: Routing) -> Result<(arguments::Route, u64)> {
        let (Routing { experts, active, .. }, tokens) = (routing, input.tokens);
        let ((normed, columns), count) = (self.normed(input)?, experts.matrices.len());
        let router = self.matrix(routing.router, None, columns)?;
        let fits = columns == experts.hidden && router.rows as usize == count && count <= MOST_EXPERTS;
        if !fits || !(1..=count).contains(&active) {
            bail!("a router of {} × {columns} cannot choose {active} of these {count} experts", router.rows);
        }
        let route = arguments::Route {
            input: normed,
            router,
            scores: self.bind(routing.scores, &[tokens, count, 4])?,
            choices: self.bind(routing.chosen, &[tokens, active, 8])?,
            counters: self.counters(tokens)?,
            active: active as u32,
            normalize: routing.normalize.into(),
        };
        self.push(Kernel::Route, [count.div_ceil(2 * WARPS) * tokens, 1, 1], route)?;
        self.held_tables.push(experts.clone());
        Ok((route, self.bind(&experts.table, &[0])?))
    }

    /// Routes each of a few rows, and adds to it the weighted results of its experts.
    pub fn add_routed(&mut self, input: Input, routing: Routing) -> Result<()> {
        let (&Experts { width, hidden, .. }, tokens) = (&**routing.experts, input.tokens);
        let (arguments::Route { input: normed, router, choices, active, .. }, experts) = self.route(input, routing)?;
        let (inner, expert_count) = (self.plain(routing.inner, tokens * routing.active, width)?, router.rows);
        let gate = arguments::Gate {
            input: normed,
            gate: arguments::Matrix { rows: inner.columns, ..Default::default() },
            experts,
            choices,
            inner: inner.values,
            expert_count,
            ..Default::default()
        };
        self.push(Kernel::Gate, [width.div_ceil(WARPS) * tokens, routing.active, 1], gate)?;
        let (stream, channels) = (normed.values, normed.columns);
        let mix = arguments::Mix {
            input: inner,
            experts,
            choices,
            stream,
            expert_count,
            active,
            hidden: channels,
            unused: 0,
        };
        self.push(Kernel::Mix, [hidden.div_ceil(2), tokens, 1], mix)
    }

    /// The same for many rows, with weights and activations rounded to bf16. `normed` is the input after its norm, and
    /// `results` has a row of the stream's width for each choice.
    pub fn add_grouped(&mut self, input: Input, routing: Routing, normed: &Tensor, results: &Tensor) -> Result<()> {
        let (&Experts { width, hidden, .. }, tokens) = (&**routing.experts, input.tokens);
        if tokens > MOST_GROUPED_TOKENS {
            bail!("experts take {MOST_GROUPED_TOKENS} tokens at a time, not {tokens}");
        }
        let (route, experts) = self.route(input, routing)?;
        let arguments::Route { choices, active, .. } = route;
        let up = arguments::Grouped {
            input: self.bind(normed, &[tokens, hidden, 4])?,
            experts,
            choices,
            out: self.bind(routing.inner, &[tokens, routing.active, width, 4])?,
            columns: route.input.columns,
            tokens: route.input.tokens,
            active,
            down: 0,
        };
        let results = self.bind(results, &[tokens, routing.active, hidden, 4])?;
        let down = arguments::Grouped { input: up.out, out: results, columns: word(width)?, down: 1, ..up };
        let gather = arguments::Gather { results, stream: route.input.values, active, hidden: up.columns };
        self.push(Kernel::Grouped, [width.div_ceil(PANEL_ROWS), route.router.rows as usize, 1], up)?;
        self.push(Kernel::Grouped, [hidden.div_ceil(2 * PANEL_ROWS), route.router.rows as usize, 1], down)?;
        self.push(Kernel::Gather, [hidden.div_ceil(32 * WARPS), tokens, 1], gather)
    }
}
