//! Launching `cu/experts.cuh`. The choice is made on the device, and nothing returns to the host.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use crate::products::{Bound, TILE_ROWS, any_is_bf16};
use crate::queue::{THREADS, WARPS, WIDE_THREADS, word};
use crate::{BATCH_TOKENS, Gated, Input, Kernel, Launch, Matrix, Queue, UNIT, arguments};

pub const MOST_EXPERTS: usize = 1024;
/// In a block that mixes a token's choices.
const MOST_MIXING_WARPS: usize = 16;
/// An expert's tokens that a block multiplies together, and the most blocks that share an expert's tokens.
const GROUP_TOKENS: usize = 48;
const MOST_GROUPS: usize = 16;

/// A layer's experts, with a table of them on the device so that a kernel can follow a choice.
pub struct Experts {
    table: Tensor,
    /// A shared one is last.
    all: Vec<Gated>,
    router: Matrix,
    /// A shared expert counts for the sigmoid of this one row's product.
    shared_scale: Option<Matrix>,
    /// The widest expert's.
    width: usize,
}

#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub experts: &'a Arc<Experts>,
    pub active: usize,
    /// The chosen weights are scaled to sum to one.
    pub normalize: bool,
}

/// A layer whose choices are queued.
#[derive(Clone, Copy)]
struct Routed {
    input: arguments::Input,
    experts: u64,
    choices: u64,
    choices_a_token: u32,
}

impl Queue {
    /// `shared` is an expert that every token takes, with its scale.
    pub fn experts(
        &mut self,
        router: Matrix,
        mut all: Vec<Gated>,
        shared: Option<(Gated, Matrix)>,
    ) -> Result<Arc<Experts>> {
        let (shared, shared_scale) = shared.unzip();
        let has_one_scale = shared_scale.as_ref().is_none_or(|scale| scale.rows() == 1);
        if router.rows() != all.len() || all.len() > MOST_EXPERTS || !has_one_scale {
            bail!("a router of {} rows cannot choose among these {} experts", router.rows(), all.len());
        }
        all.extend(shared);
        let entries = all.iter().map(|expert| self.gated(expert, router.columns())).collect::<Result<Vec<_>>>()?;
        let table = Tensor::new(bytemuck::cast_slice::<_, u32>(&entries), self.device())?;
        let width = all.iter().map(|expert| expert.gate.rows()).max().unwrap_or(0);
        Ok(Arc::new(Experts { table, all, router, shared_scale, width }))
    }

    /// Routes each of the input's rows, and adds to it the weighted results of its experts. Past [`BATCH_TOKENS`],
    /// tokens are grouped by expert, and weights and activations are rounded to 16 bits.
    pub fn add_routed(&mut self, input: Input, routing: Routing) -> Result<()> {
        let routed = self.route(input, routing)?;
        if input.tokens <= BATCH_TOKENS {
            self.add_by_choice(routed, routing.experts)
        } else {
            self.add_by_expert(routed, routing.experts)
        }
    }

    fn route(&mut self, input: Input, Routing { experts, active, normalize }: Routing) -> Result<Routed> {
        let tokens = input.tokens;
        let count = experts.router.rows();
        if !(1..=count).contains(&active) {
            bail!("a router cannot choose {active} of {count} experts");
        }
        let input = self.normed(input)?;
        let hidden = input.stride as usize;
        let choices_a_token = active + usize::from(experts.shared_scale.is_some());
        word(tokens * choices_a_token * experts.width.div_ceil(UNIT))?;
        let scores = self.bind_own(|own| &own.scores, &[tokens + 1, experts.all.len(), 4])?;
        let choices = self.bind_own(|own| &own.choices, &[tokens, choices_a_token, 8])?;

        // Rounded scores would change the choice wherever two are close.
        let mut products = vec![Bound { matrix: self.matrix(&experts.router, hidden)?, out: scores }];
        if let Some(scale) = &experts.shared_scale {
            products.push(Bound { matrix: self.matrix(scale, hidden)?, out: scores + (4 * tokens * count) as u64 });
        }
        self.project_exactly(input, &products)?;
        let choose = arguments::Choose {
            scores,
            shared_scores: products.get(1).map_or(0, |scale| scale.out),
            choices,
            experts: count as u32,
            active: active as u32,
            normalize: normalize.into(),
            unused: 0,
        };
        self.push_launch(Launch::new(Kernel::Choose, [tokens, 1, 1], 32, choose)?);
        self.hold(experts.clone());
        Ok(Routed {
            input,
            experts: self.bind(&experts.table, &[0])?,
            choices,
            choices_a_token: choices_a_token as u32,
        })
    }

    fn add_by_choice(
        &mut self,
        Routed { input, experts, choices, choices_a_token }: Routed,
        layer: &Experts,
    ) -> Result<()> {
        let all_choices = (input.tokens * choices_a_token) as usize;
        let inner = self.bind_own(|own| &own.inner, &[all_choices, layer.width, 4])?;
        let inner_stride = layer.width as u32;
        let gate =
            arguments::Gate { input, experts, choices, inner, inner_stride, choices_a_token, ..Default::default() };
        self.push(Kernel::Gate, [layer.width.div_ceil(WARPS), all_choices, 1], gate)?;
        let mix = arguments::Mix {
            input: arguments::Input {
                values: inner,
                stride: inner_stride,
                tokens: all_choices as u32,
                ..Default::default()
            },
            experts,
            choices,
            residual: input.values,
            choices_a_token,
            hidden: input.stride,
        };
        let grid = [input.stride.div_ceil(2) as usize, input.tokens as usize, 1];
        self.push_launch(Launch::new(Kernel::Mix, grid, 32 * MOST_MIXING_WARPS.min(choices_a_token as usize), mix)?);
        Ok(())
    }

    fn add_by_expert(
        &mut self,
        Routed { input, experts, choices, choices_a_token }: Routed,
        layer: &Experts,
    ) -> Result<()> {
        let (tokens, hidden) = (input.tokens as usize, input.stride as usize);
        let all_choices = tokens * choices_a_token as usize;
        let count = layer.all.len();
        let lists = self.bind_own(|own| &own.scores, &[tokens + 1, count, 4])?;
        let sort = arguments::Sort { choices, lists, tokens: input.tokens, choices_a_token };
        self.push_launch(Launch::new(Kernel::SortChoices, [count, 1, 1], WIDE_THREADS, sort)?);

        let is_bf16 = any_is_bf16(layer.all.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]));
        let groups = tokens.div_ceil(GROUP_TOKENS).min(MOST_GROUPS);
        let results = self.bind_own(|own| &own.results, &[all_choices, hidden.max(layer.width), 4])?;
        let normed = self.round(input, 0, is_bf16)?;
        let up = arguments::Grouped {
            inputs: normed.address,
            divisors: normed.divisors,
            experts,
            lists,
            out: results,
            input_stride: input.stride,
            out_stride: layer.width as u32,
            tokens: input.tokens,
            choices_a_token,
            down: 0,
            is_bf16: is_bf16.into(),
        };
        self.push(Kernel::Grouped, [layer.width.div_ceil(WARPS / 2 * TILE_ROWS), groups, count], up)?;

        let activated = arguments::Input {
            values: results,
            stride: up.out_stride,
            tokens: all_choices as u32,
            ..Default::default()
        };
        let source = arguments::Round { input: activated, experts, choices, is_bf16: up.is_bf16, ..Default::default() };
        let inner = self.round_into(|own| &own.inner, source)?;
        let down = arguments::Grouped {
            inputs: inner.address,
            divisors: inner.divisors,
            input_stride: up.out_stride,
            out_stride: input.stride,
            down: 1,
            ..up
        };
        self.push(Kernel::Grouped, [hidden.div_ceil(WARPS * TILE_ROWS), groups, count], down)?;
        let gather =
            arguments::Gather { results, choices, residual: input.values, choices_a_token, hidden: input.stride };
        self.push(Kernel::Gather, [tokens, hidden.div_ceil(UNIT * THREADS), 1], gather)
    }
}
