//! Dense products. Activations are f32, a row a token.
//!
//! Up to [`FEW_TOKENS`] go through `cu/products.cuh`, and up to [`BATCH_TOKENS`] through `cu/tiles.cuh`. More go
//! through cuBLAS, with any matrix that is not in 16 bits unpacked a slab at a time.

use candle_core::{Result, Tensor, bail};
use tare_quant::BlockType;

use crate::matrix::unpacking;
use crate::queue::{WARPS, WIDE_THREADS, word};
use crate::{BATCH_TOKENS, FEW_TOKENS, Gated, Kernel, Launch, Matrix, Multiplication, Queue, Workspace, arguments};

/// A matrix's columns must be a multiple of this.
pub const UNIT: usize = 8;
/// Of one input, in one launch.
const MOST_PRODUCTS: usize = 4;
/// Rows of weights that a warp hands the tensor cores together.
pub(crate) const TILE_ROWS: usize = 32;
/// cuBLAS's tiles divide a slab of a multiple of this many rows.
const SLAB_ROWS: usize = 256;

/// Rows of a tensor, and any RMS norm that they pass through first.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a Tensor,
    pub tokens: usize,
    pub norm: Option<&'a Tensor>,
    pub eps: f32,
}

#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// A matrix, and the address of its results.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub matrix: arguments::Matrix,
    pub out: u64,
}

/// Inputs that are rounded for the tensor cores.
#[derive(Clone, Copy)]
pub(crate) struct Rounded {
    pub address: u64,
    /// Of what each row was divided by to fit f16. Its products have to be multiplied by as much.
    pub divisors: u64,
    pub tokens: u32,
    pub is_bf16: bool,
}

/// Whether the tensor cores take these in bf16. Otherwise they take f16, which is eight times as exact.
pub(crate) fn any_is_bf16<'a>(matrices: impl IntoIterator<Item = &'a Matrix>) -> bool {
    matrices.into_iter().any(|matrix| matrix.kind() == BlockType::BF16)
}

/// What becomes of a product's results, as `cu/tiles.cuh` numbers it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Set,
    Add,
    Gate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rescaling {
    Multiply,
    Divide,
}

/// The form of an f32 kernel that suits so many tokens, and the sets of tokens that it then runs over.
fn for_tokens(tokens: u32, one: Kernel, few: Kernel) -> (Kernel, usize) {
    if tokens == 1 { (one, 1) } else { (few, (tokens as usize).div_ceil(FEW_TOKENS)) }
}

/// The products as a kernel's two arrays.
fn spread_out(products: &[Bound]) -> ([arguments::Matrix; MOST_PRODUCTS], [u64; MOST_PRODUCTS]) {
    let matrices = std::array::from_fn(|which| products.get(which).map(|it| it.matrix).unwrap_or_default());
    (matrices, std::array::from_fn(|which| products.get(which).map_or(0, |it| it.out)))
}

impl Queue {
    /// `out = matrix(norm(input)) + bias`, for up to four products.
    pub fn project(&mut self, input: Input, products: &[Product]) -> Result<()> {
        if !(1..=MOST_PRODUCTS).contains(&products.len()) {
            bail!("one input takes from 1 to {MOST_PRODUCTS} products");
        }
        let is_bf16 = any_is_bf16(products.iter().map(|product| product.matrix));
        let input = self.input(input, products[0].matrix.columns())?;
        let products = products.iter().map(|&product| self.product(product, input)).collect::<Result<Vec<_>>>()?;
        if input.tokens as usize <= FEW_TOKENS {
            return self.project_exactly(input, &products);
        }
        let rounded = self.round(input, 0, is_bf16)?;
        self.multiply(rounded, &products, Ending::Set)
    }

    /// `out += matrix(values) + bias`.
    pub fn accumulate(&mut self, values: &Tensor, tokens: usize, product: Product) -> Result<()> {
        let input = self.plain(values, tokens, product.matrix.columns())?;
        let is_bf16 = any_is_bf16([product.matrix]);
        let product = self.product(product, input)?;
        if tokens <= FEW_TOKENS {
            return self.accumulate_exactly(input, product);
        }
        let rounded = self.round(input, 0, is_bf16)?;
        self.multiply(rounded, &[product], Ending::Add)
    }

    /// Adds to the input's rows the feed-forward of their norm.
    pub fn feed_forward(&mut self, input: Input, weights: &Gated) -> Result<()> {
        let tokens = input.tokens;
        let input = self.input(input, weights.gate.columns())?;
        let [gate, up, down] = self.gated(weights, input.stride as usize)?;
        let width = gate.rows as usize;
        let down = Bound { matrix: down, out: input.values };
        let is_long = tokens > BATCH_TOKENS;
        let inner = self.bind_own(|own| &own.inner, &[if is_long { 2 } else { 1 }, tokens, width, 4])?;
        let activated =
            arguments::Input { values: inner, stride: gate.rows, tokens: input.tokens, ..Default::default() };
        if tokens <= FEW_TOKENS {
            let (kernel, sets) = for_tokens(input.tokens, Kernel::Gate, Kernel::GateFew);
            let input = self.with_gains(input)?;
            let arguments = arguments::Gate { input, gate, up, inner, inner_stride: gate.rows, ..Default::default() };
            self.push(kernel, [width.div_ceil(WARPS), sets, 1], arguments)?;
            return self.accumulate_exactly(activated, down);
        }
        let is_bf16 = any_is_bf16([&weights.gate, &weights.up, &weights.down]);
        let raised = inner + (4 * tokens * width) as u64;
        let products = [Bound { matrix: gate, out: inner }, Bound { matrix: up, out: raised }];
        let rounded = self.round(input, 0, is_bf16)?;
        self.multiply(rounded, &products, if is_long { Ending::Set } else { Ending::Gate })?;
        let rounded = self.round(activated, if is_long { raised } else { 0 }, is_bf16)?;
        self.multiply(rounded, &[down], Ending::Add)
    }

    fn plain(&mut self, values: &Tensor, tokens: usize, columns: usize) -> Result<arguments::Input> {
        let values = self.bind(values, &[tokens, columns, 4])?;
        Ok(arguments::Input { values, stride: word(columns)?, tokens: word(tokens)?, ..Default::default() })
    }

    pub(crate) fn input(&mut self, input: Input, columns: usize) -> Result<arguments::Input> {
        let plain = self.plain(input.values, input.tokens, columns)?;
        let norm = input.norm.map_or(Ok(0), |norm| self.bind(norm, &[columns, 4]))?;
        Ok(arguments::Input { norm, eps: input.eps, ..plain })
    }

    /// For the f32 kernels that always take a norm's weights.
    pub(crate) fn with_gains(&mut self, input: arguments::Input) -> Result<arguments::Input> {
        if input.norm != 0 {
            return Ok(input);
        }
        Ok(arguments::Input {
            norm: self.bind_own(|own| &own.ones, &[input.stride as usize, 4])?,
            is_plain: 1,
            ..input
        })
    }

    pub(crate) fn product(&mut self, product: Product, input: arguments::Input) -> Result<Bound> {
        let rows = product.matrix.rows();
        let bias = product.bias.map_or(Ok(0), |bias| self.bind(bias, &[rows, 4]))?;
        let matrix = arguments::Matrix { bias, ..self.matrix(product.matrix, input.stride as usize)? };
        Ok(Bound { matrix, out: self.bind(product.out, &[input.tokens as usize, rows, 4])? })
    }

    /// In f32, for any number of tokens.
    pub(crate) fn project_exactly(&mut self, input: arguments::Input, products: &[Bound]) -> Result<()> {
        let input = self.with_gains(input)?;
        let (kernel, sets) = for_tokens(input.tokens, Kernel::Project, Kernel::ProjectFew);
        let pairs: usize = products.iter().map(|product| product.matrix.rows.div_ceil(2) as usize).sum();
        let (matrices, outs) = spread_out(products);
        self.push(kernel, [pairs.div_ceil(WARPS), sets, 1], arguments::Project { input, matrices, outs })
    }

    fn accumulate_exactly(&mut self, input: arguments::Input, Bound { matrix, out }: Bound) -> Result<()> {
        let (kernel, sets) = for_tokens(input.tokens, Kernel::Accumulate, Kernel::AccumulateFew);
        let grid = [(matrix.rows as usize).div_ceil(2 * WARPS), sets, 1];
        self.push(kernel, grid, arguments::Accumulate { input, matrix, residual: out })
    }

    /// Rounds the input or, unless `raised` is null, `silu(input) × raised`.
    pub(crate) fn round(&mut self, input: arguments::Input, raised: u64, is_bf16: bool) -> Result<Rounded> {
        let source = arguments::Round { input, raised, is_bf16: is_bf16.into(), ..Default::default() };
        self.round_into(|own| &own.rounded, source)
    }

    /// Rounds what `source` names into one of the workspace's buffers, where the divisors follow the rows.
    pub(crate) fn round_into(
        &mut self,
        buffer: fn(&Workspace) -> &Tensor,
        source: arguments::Round,
    ) -> Result<Rounded> {
        let rows = source.input.tokens as usize;
        let columns = source.input.stride as usize;
        word(rows * columns / UNIT)?;
        let out = self.bind_own(buffer, &[rows, 2 * columns + 4])?;
        let divisors = out + (2 * rows * columns) as u64;
        let arguments = arguments::Round { out, divisors, ..source };
        self.push_launch(Launch::new(Kernel::RoundInputs, [rows, 1, 1], WIDE_THREADS, arguments)?);
        Ok(Rounded { address: out, divisors, tokens: source.input.tokens, is_bf16: source.is_bf16 != 0 })
    }

    fn multiply(&mut self, rounded: Rounded, products: &[Bound], ending: Ending) -> Result<()> {
        let Rounded { address: inputs, divisors, tokens, is_bf16 } = rounded;
        if tokens as usize > BATCH_TOKENS {
            return products.iter().try_for_each(|&it| self.multiply_long(rounded, it, ending == Ending::Add));
        }
        let tiled = if ending == Ending::Gate { &products[..1] } else { products };
        let blocks = tiled.iter().map(|product| (product.matrix.rows as usize).div_ceil(TILE_ROWS)).sum();
        let (matrices, outs) = spread_out(products);
        let arguments = arguments::Batch {
            inputs,
            divisors,
            matrices,
            outs,
            tokens,
            ending: ending as u32,
            is_bf16: is_bf16.into(),
            unused: 0,
        };
        self.push_launch(Launch::new(Kernel::Batch, [blocks, 1, 1], WIDE_THREADS, arguments)?);
        Ok(())
    }

    fn multiply_long(&mut self, rounded: Rounded, Bound { matrix, out }: Bound, adds: bool) -> Result<()> {
        let Rounded { address: inputs, tokens, is_bf16, .. } = rounded;
        let halves = if is_bf16 { BlockType::BF16 } else { BlockType::F16 };
        let (rows, columns) = (matrix.rows as usize, matrix.columns as usize);
        let is_ready = matrix.kind == halves.id();
        let slab_rows =
            if is_ready { rows } else { even_slab(rows, 2 * self.workspace.unpacked.elem_count() / columns) };
        if adds {
            // What a product is added to must be as much smaller as the product is.
            self.rescale(rounded, out, matrix.rows, Rescaling::Divide)?;
        }
        for first in (0..rows).step_by(slab_rows) {
            let slab = first..rows.min(first + slab_rows);
            let mut weights = matrix.data;
            if !is_ready {
                weights = self.bind_own(|own| &own.unpacked, &[slab.len(), columns, 2])?;
                self.push_launch(unpacking(matrix, slab.clone(), weights, halves)?);
            }
            self.start_once()?;
            let multiplication = Multiplication {
                weights,
                inputs,
                out: out + 4 * first as u64,
                rows: slab.len() as u32,
                columns: matrix.columns,
                tokens,
                out_stride: matrix.rows,
                is_bf16,
                adds,
            };
            // SAFETY: the slab, the inputs and the results were each bound with these sizes, and are held.
            unsafe { self.driver.multiply(multiplication) }?;
        }
        self.rescale(rounded, out, matrix.rows, Rescaling::Multiply)?;
        if matrix.bias == 0 { Ok(()) } else { self.add_bias(out, tokens as usize, matrix.rows, matrix.bias) }
    }

    /// Applies each token's divisor to its row of `rows`, which are bound already. Powers of two lose no digit.
    fn rescale(&mut self, rounded: Rounded, rows: u64, width: u32, rescaling: Rescaling) -> Result<()> {
        if !rounded.is_bf16 {
            let divides = (rescaling == Rescaling::Divide).into();
            let arguments = arguments::Rescale { rows, divisors: rounded.divisors, width, divides };
            self.push_launch(Launch::new(Kernel::Rescale, [rounded.tokens as usize, 1, 1], WIDE_THREADS, arguments)?);
        }
        Ok(())
    }
}

/// The rows in each of as few slabs as hold `rows`, with no sliver at the end.
fn even_slab(rows: usize, most: usize) -> usize {
    let step = if most >= SLAB_ROWS { SLAB_ROWS } else { 1 };
    let slabs = rows.div_ceil((most - most % step).max(1));
    rows.div_ceil(slabs).next_multiple_of(step)
}
