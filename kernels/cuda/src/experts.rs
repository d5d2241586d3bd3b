//! Launching `cu/experts.cuh`. The choice is made on the device, and nothing returns to the host.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use crate::products::{Bound, TILE_ROWS, any_is_bf16};
use crate::queue::{THREADS, WARPS, WIDE_THREADS, word};
use crate::{BATCH_TOKENS, Gated, Input, Kernel, Launch, Matrix, Product, Queue, Rows, UNIT, arguments};

pub const MOST_EXPERTS: usize = 1024;
/// In a block that mixes a token's choices.
const MOST_MIXING_WARPS: usize = 16;
/// An expert's tokens that a block multiplies together, and the most blocks that share an expert's tokens.
const GROUP_TOKENS: usize = 48;
const MOST_GROUPS: usize = 16;

/// A layer's experts.
pub struct Stacks {
    pub all: Vec<Gated>,
    /// Of gate, up and down. Each has a row for every one of `all`.
    pub biases: Option<[Tensor; 3]>,
    /// Without it, the gating is `silu(gate) × up`.
    pub clamp: Option<Clamp>,
    /// An expert that every token takes, and the one row whose product's sigmoid is its weight.
    pub shared: Option<(Gated, Matrix)>,
}

/// `g × sigmoid(slope × g) × (u + 1)`, where `g` is the gate up to `limit`, and `u` is up within ±`limit`.
#[derive(Clone, Copy)]
pub struct Clamp {
    pub slope: f32,
    pub limit: f32,
}

/// [`Stacks`], with a table of them on the device so that a kernel can follow a choice.
pub struct Experts {
    /// A shared one is last.
    table: Tensor,
    stacks: Stacks,
    gating: arguments::Gating,
    hidden: usize,
    /// The widest expert's.
    width: usize,
}

impl Stacks {
    fn with_shared(&self) -> impl Iterator<Item = &Gated> {
        self.all.iter().chain(self.shared.iter().map(|(expert, _)| expert))
    }
}

#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub matrix: &'a Matrix,
    pub bias: Option<&'a Tensor>,
    pub active: usize,
    /// The chosen weights are scaled to sum to one.
    pub normalize: bool,
}

/// A layer whose choices are queued.
#[derive(Clone, Copy)]
struct Routed {
    input: arguments::Input,
    choices: u64,
    choices_a_token: u32,
    out: u64,
    /// The results are added to what `out` holds.
    adds: bool,
}

impl Queue {
    pub fn experts(&mut self, stacks: Stacks) -> Result<Arc<Experts>> {
        let count = stacks.all.len();
        let suits_shared = stacks.shared.as_ref().is_none_or(|(_, scale)| scale.rows() == 1 && stacks.clamp.is_none());
        if !(1..=MOST_EXPERTS).contains(&count) || !suits_shared || stacks.clamp.is_some_and(|it| it.limit <= 0.0) {
            bail!("no kernel takes these {count} experts");
        }
        let hidden = stacks.all[0].gate.columns();
        let mut entries = stacks.with_shared().map(|expert| self.gated(expert, hidden)).collect::<Result<Vec<_>>>()?;
        for (which, biases) in stacks.biases.iter().flatten().enumerate() {
            for (expert, entry) in entries[..count].iter_mut().enumerate() {
                let rows = entry[which].rows as usize;
                entry[which].bias = self.bind(biases, &[count, rows, 4])? + (4 * expert * rows) as u64;
            }
        }
        Ok(Arc::new(Experts {
            table: Tensor::new(bytemuck::cast_slice::<_, u32>(&entries), self.device())?,
            gating: stacks.clamp.map(|Clamp { slope, limit }| arguments::Gating { slope, limit }).unwrap_or_default(),
            hidden,
            width: stacks.with_shared().map(|expert| expert.gate.rows()).max().unwrap_or(0),
            stacks,
        }))
    }

    /// Routes each of the input's rows, and adds to it the weighted results of its experts.
    pub fn add_routed(&mut self, input: Input, router: Router, experts: &Arc<Experts>) -> Result<()> {
        let Stacks { all, shared, .. } = &experts.stacks;
        if router.matrix.rows() != all.len() {
            bail!("a router of {} rows cannot choose among {} experts", router.matrix.rows(), all.len());
        }
        let choices_a_token = router.active + usize::from(shared.is_some());
        let choices = self.bind_own(|own| &own.choices, &[input.tokens, choices_a_token, 8])?;
        let input = self.input(input, experts.hidden)?;
        let choose = self.score(input, router, shared.as_ref().map(|(_, scale)| scale))?;
        self.choose(input.tokens, arguments::Choose { choices, ..choose })?;
        self.run_experts(
            Routed { input, choices, choices_a_token: choices_a_token as u32, out: input.values, adds: true },
            experts,
        )
    }

    /// Leaves in `out` a pair of floats for each choice of each token: the expert, and its weight.
    pub fn route(&mut self, input: Input, router: Router, out: &Tensor) -> Result<()> {
        let choices = self.bind(out, &[input.tokens, router.active, 8])?;
        let input = self.input(input, router.matrix.columns())?;
        let choose = self.score(input, router, None)?;
        self.choose(input.tokens, arguments::Choose { choices, as_floats: 1, ..choose })
    }

    /// Sets `out` to the weighted results of the experts that [`Self::route`] chose.
    pub fn mix(&mut self, input: Input, chosen: Rows, experts: &Arc<Experts>, out: &Tensor) -> Result<()> {
        let choices_a_token = chosen.width / 2;
        let count = input.tokens * choices_a_token;
        let take = arguments::TakeChoices {
            rows: self.bind(chosen.tensor, &[count, 8])?,
            choices: self.bind_own(|own| &own.choices, &[count, 8])?,
            count: word(count)?,
            experts: experts.stacks.all.len() as u32,
        };
        self.push(Kernel::TakeChoices, [count.div_ceil(THREADS), 1, 1], take)?;
        let routed = Routed {
            out: self.bind(out, &[input.tokens, experts.hidden, 4])?,
            input: self.input(input, experts.hidden)?,
            choices: take.choices,
            choices_a_token: choices_a_token as u32,
            adds: false,
        };
        self.run_experts(routed, experts)
    }

    /// Returns what a choice among the scores needs, but for where it is to go.
    fn score(&mut self, input: arguments::Input, router: Router, shared: Option<&Matrix>) -> Result<arguments::Choose> {
        let Router { matrix, bias, active, normalize } = router;
        let tokens = input.tokens as usize;
        let count = matrix.rows();
        if !(1..=count).contains(&active) || count > MOST_EXPERTS {
            bail!("a router cannot choose {active} of {count} experts");
        }
        let workspace = self.workspace.clone();
        let mut products = vec![self.product(Product { matrix, bias, out: &workspace.scores }, input)?];
        if let Some(scale) = shared {
            let out = self.bind(&workspace.scores, &[tokens, count + 1, 4])? + (4 * tokens * count) as u64;
            products.push(Bound { matrix: self.matrix(scale, input.stride as usize)?, out });
        }
        // Rounded scores would change the choice wherever two are close.
        self.project_exactly(input, &products)?;
        Ok(arguments::Choose {
            scores: products[0].out,
            shared_scores: products.get(1).map_or(0, |scale| scale.out),
            experts: count as u32,
            active: active as u32,
            normalize: normalize.into(),
            ..Default::default()
        })
    }

    fn choose(&mut self, tokens: u32, arguments: arguments::Choose) -> Result<()> {
        self.push_launch(Launch::new(Kernel::Choose, [tokens as usize, 1, 1], 32, arguments)?);
        Ok(())
    }

    /// Past [`BATCH_TOKENS`], tokens are grouped by expert, and weights and activations are rounded to 16 bits.
    fn run_experts(&mut self, routed: Routed, layer: &Arc<Experts>) -> Result<()> {
        let tokens = routed.input.tokens as usize;
        word(tokens * routed.choices_a_token as usize * layer.width.div_ceil(UNIT))?;
        self.hold(layer.clone());
        if tokens <= BATCH_TOKENS { self.run_by_choice(routed, layer) } else { self.run_by_expert(routed, layer) }
    }

    fn run_by_choice(&mut self, routed: Routed, layer: &Experts) -> Result<()> {
        let Routed { input, choices, choices_a_token, out, adds } = routed;
        let experts = self.bind(&layer.table, &[0])?;
        let all_choices = (input.tokens * choices_a_token) as usize;
        let inner = self.bind_own(|own| &own.inner, &[all_choices, layer.width, 4])?;
        let inner_stride = layer.width as u32;
        let gate = arguments::Gate {
            input: self.with_gains(input)?,
            experts,
            choices,
            inner,
            inner_stride,
            choices_a_token,
            gating: layer.gating,
            ..Default::default()
        };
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
            out,
            choices_a_token,
            hidden: input.stride,
            adds: adds.into(),
            has_biases: layer.stacks.biases.is_some().into(),
        };
        let grid = [input.stride.div_ceil(2) as usize, input.tokens as usize, 1];
        self.push_launch(Launch::new(Kernel::Mix, grid, 32 * MOST_MIXING_WARPS.min(choices_a_token as usize), mix)?);
        Ok(())
    }

    fn run_by_expert(&mut self, routed: Routed, layer: &Experts) -> Result<()> {
        let Routed { input, choices, choices_a_token, out, adds } = routed;
        let experts = self.bind(&layer.table, &[0])?;
        let tokens = input.tokens as usize;
        let hidden = layer.hidden;
        let all_choices = tokens * choices_a_token as usize;
        let count = layer.stacks.with_shared().count();
        let lists = self.bind_own(|own| &own.scores, &[tokens + 1, count, 4])?;
        let sort = arguments::Sort { choices, lists, tokens: input.tokens, choices_a_token };
        self.push_launch(Launch::new(Kernel::SortChoices, [count, 1, 1], WIDE_THREADS, sort)?);

        let is_bf16 =
            any_is_bf16(layer.stacks.with_shared().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]));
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
            gating: layer.gating,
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
        let gather = arguments::Gather {
            results,
            choices,
            out,
            choices_a_token,
            hidden: input.stride,
            adds: adds.into(),
            unused: 0,
        };
        self.push(Kernel::Gather, [tokens, hidden.div_ceil(UNIT * THREADS), 1], gather)
    }
}
