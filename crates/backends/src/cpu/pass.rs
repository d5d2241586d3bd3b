//! What each step does: a fused one on its kernels, and any other operation on the plain path.

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::Result;
use tare_cpu::attention::query_scale;
use tare_cpu::elementwise::{add_scaled, multiply as multiply_values};
use tare_cpu::input::{Inputs, Layout};
use tare_cpu::thread_pool::{Order, Workers};
use tare_models::{Attention, DeltaRule, Experts, Linear, Norm, Op, Patches, Router, Value};
use tare_plan::steps::{Place, Projections, Shared, Step, Work};
use tare_quant::tiers::Pairs;
use tare_state::host;

use super::buffers::{Rows, take};
use super::experts::{Sorted, Stacks};
use super::products::{self, GateAndUp, Normer, Product, Put, announce, multiply, prepare};
use super::rowwise::{self, Turning};
use super::streamed::{self, Streamed};
use super::{attend, delta, experts, index, tower};
use crate::backend::{Feed, Keep};
use crate::model::Model;

/// The back end's parts, borrowed apart for one pass.
pub(super) struct Pass<'a> {
    pub model: &'a Model,
    pub workers: Workers<'a>,
    pub rows: Rows,
    pub activations: &'a mut [f32],
    pub inputs: &'a mut [f32],
    pub angles: &'a mut [f32],
    pub partials: &'a mut [f32],
    pub routing: &'a mut [f32],
    pub streamed: Option<&'a mut Streamed>,
    pub chunks: attend::Chunks,
    pub patches: Patches,
}

/// Where a rotary's rows are among the angles.
pub(super) fn angles_place(model: &Model, rotary: usize) -> Place {
    let start = model.rotaries[..rotary].iter().map(|earlier| earlier.turned()).sum();
    Place { start, width: model.rotaries[rotary].turned() }
}

/// The product of the next step, if that is a layer's output.
fn output_after(model: &Model, step: &Step) -> Option<Linear> {
    let list = &model.steps.list;
    match list.get(list.element_offset(step)? + 1)?.work {
        Work::Output { linear, .. } => Some(linear),
        _ => None,
    }
}

impl Pass<'_> {
    /// Only a read from disk can fail.
    pub fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let Self { model, rows, .. } = *self;
        let place = |value| model.steps.place(value);
        let result = place(step.outputs[0]);
        if let Some(input) = step.work.overwritten().map(place).filter(|&input| input != result) {
            self.activations.copy_within(rows.words(input), rows.words(result).start);
        }
        let workers = &mut self.workers;
        if let (Work::Attend(..) | Work::Delta { .. }, Some(linear)) = (step.work, output_after(model, step)) {
            announce(workers, rows.count, [model.matrix(linear.weight)], Order::OneAfterAnother);
        }
        match step.work {
            Work::Project { input, norm, products } => match products {
                Projections::Two(products) => self.project(input, norm, products, &step.outputs),
                Projections::Three(products) => self.project(input, norm, products, &step.outputs),
                Projections::Four(products) => self.project(input, norm, products, &step.outputs),
            },
            Work::Attend(attention, rotation) => {
                let [queries, keys] = rows.at(self.activations, [result, place(attention.keys)]);
                let turning = Turning {
                    angles: &self.angles[rows.words(angles_place(model, rotation.rotary))],
                    rotary: &model.rotaries[rotation.rotary],
                };
                let norms = rotation.norms.map(|norms| norms.map(|norm| Normer::of(model, norm)));
                turning.queries_and_keys(workers, queries, keys, norms);
                let pairs = turning.rotary.pairs();
                self.attend(&attention, result, pairs, feeds, keep);
            }
            Work::Delta { convolution, rule, norm, gate, .. } => {
                let mixed = &mut self.activations[rows.words(place(rule.mixed))];
                delta::convolve(workers, model, convolution, true, feeds, keep, mixed);
                self.delta_rule(&rule, feeds, keep);
                let [mixed, gates] = rows.at(self.activations, [place(rule.mixed), result]);
                delta::gate(&mut self.workers, &rule, Normer::of(model, norm), gate, mixed, gates);
            }
            Work::Output { input, linear, .. } => {
                let [input, residual] = rows.at(self.activations, [place(input), result]);
                products::linear(workers, input, Product::of(model, linear), self.inputs, residual, Put::Add);
            }
            Work::Gated { norm, weights, .. } => {
                let [residual, inner] = rows.at(self.activations, [result, step.inner]);
                let both = GateAndUp { gate: model.matrix(weights.gate), up: model.matrix(weights.up) };
                announce(workers, rows.count, [both.gate, both.up], Order::SideBySide);
                let kinds = [both.gate.kind(), both.up.kind()];
                let normed =
                    prepare(workers, residual, result.width, Some(Normer::of(model, norm)), kinds, self.inputs);
                products::gate(workers, &normed, both, inner);
                products::linear(workers, inner, model.matrix(weights.down).into(), self.inputs, residual, Put::Add);
            }
            Work::Routed { norm, router, experts, shared, .. } => self.routed(step, norm, router, experts, shared)?,
            Work::Blend { gates, streams, factor } => {
                let [gates, streams, out] = rows.at(self.activations, [place(gates), place(streams), result]);
                rowwise::blend(workers, gates, streams, factor, out, result.width);
            }
            Work::Spread { change, shares, .. } => {
                let width = place(change).width;
                let [change, shares, streams] = rows.at(self.activations, [place(change), place(shares), result]);
                rowwise::spread(workers, change, shares, streams, width);
            }
            Work::Single(op) => self.single(op, step, feeds, keep)?,
        }
        Ok(())
    }

    /// The plain path. An operation that overwrites its first input finds that at the result's place.
    fn single(&mut self, op: Op, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let Self { model, rows, .. } = *self;
        let place = |value| model.steps.place(value);
        let result = place(step.outputs[0]);
        let workers = &mut self.workers;
        let isa = workers.isa;
        match op {
            Op::Embed(table) => {
                let out = &mut self.activations[rows.words(result)];
                if self.streamed.as_ref().is_some_and(|streamed| streamed.reads_rows) {
                    rowwise::embed_from_disk(workers, model.matrix(table), feeds, out)?;
                } else {
                    rowwise::embed(workers, model.matrix(table), feeds, out);
                }
            }
            Op::Given => unreachable!("the runner writes given rows"),
            Op::Lookup(table, hashing) => {
                let out = &mut self.activations[rows.words(result)];
                rowwise::lookup(workers, model.table(table), &model.program().hashings[hashing], feeds, out)?;
            }
            Op::Norm(input, norm) => {
                let [input, out] = rows.at(self.activations, [place(input), result]);
                rowwise::normalize(workers, input, out, result.width, Normer::of(model, norm), norm.run);
            }
            Op::Stretch(table) => {
                tower::stretch(workers, model.matrix(table), self.patches, &mut self.activations[rows.words(result)]);
            }
            Op::LayerNorm(input, norm, bias) => {
                tower::normalize(workers, model, norm, bias, rows.at(self.activations, [place(input), result]));
            }
            Op::AttendAll([_, keys, values], heads) => {
                let places = [result, place(keys), place(values), step.inner];
                tower::attend_all(workers, heads, rows.at(self.activations, places));
            }
            Op::Linear(input, linear) => {
                let [input, out] = rows.at(self.activations, [place(input), result]);
                products::linear(workers, input, Product::of(model, linear), self.inputs, out, Put::Set);
            }
            Op::Rotate(_, rotary) => {
                let angles = &self.angles[rows.words(angles_place(model, rotary))];
                let turning = Turning { angles, rotary: &model.rotaries[rotary] };
                turning.plainly(workers, &mut self.activations[rows.words(result)]);
            }
            Op::Attend(attention) => {
                let scale = query_scale(attention.heads.key_dim);
                let queries = &mut self.activations[rows.words(result)];
                rowwise::each(workers, queries, result.width, |_, row, _| row.iter_mut().for_each(|it| *it *= scale));
                self.attend(&attention, result, model.pairs(&attention), feeds, keep);
            }
            Op::Convolve(_, convolution) => {
                delta::convolve(
                    workers,
                    model,
                    convolution,
                    false,
                    feeds,
                    keep,
                    &mut self.activations[rows.words(result)],
                );
            }
            Op::Delta(rule) => {
                // The rule overwrites its values, which another operation may still need, so they wait in the result's place.
                let [mixed, out] = rows.at(self.activations, [place(rule.mixed), result]);
                rowwise::map(workers, mixed, out, result.width, |mixed, row| {
                    row.copy_from_slice(&mixed[mixed.len() - row.len()..]);
                });
                self.delta_rule(&rule, feeds, keep);
                let [mixed, out] = rows.at(self.activations, [place(rule.mixed), result]);
                delta::swap_values(&rule, mixed, out);
            }
            Op::Index(op) => {
                let values = rows.at(self.activations, [place(op.queries), place(op.keys), result]);
                index::choose(workers, &op, feeds, values, self.partials);
            }
            Op::Average(input, state) => {
                let [input, out] = rows.at(self.activations, [place(input), result]);
                delta::average(state, feeds, keep, input, out);
            }
            Op::Activate(_, activation) => {
                let values = &mut self.activations[rows.words(result)];
                rowwise::each(workers, values, result.width, |_, row, _| rowwise::activate(isa, activation, row));
            }
            Op::Repeat(input) | Op::Fold(input) | Op::Total(input) => {
                let [input, out] = rows.at(self.activations, [place(input), result]);
                rowwise::map(workers, input, out, result.width, |input, row| match op {
                    Op::Repeat(_) => row.chunks_mut(input.len()).for_each(|run| run.copy_from_slice(input)),
                    Op::Fold(_) => {
                        row.fill(0.0);
                        input.chunks(result.width).for_each(|run| add_scaled(isa, run, 1.0, row));
                    }
                    _ => {
                        let runs = input.chunks(input.len() / result.width);
                        row.iter_mut().zip(runs).for_each(|(total, run)| *total = run.iter().sum());
                    }
                });
            }
            Op::Select(input, channels) => {
                let [input, out] = rows.at(self.activations, [place(input), result]);
                rowwise::select(workers, input, channels, out, result.width);
            }
            Op::Join(left, right) => {
                let [left, right, out] = rows.at(self.activations, [place(left), place(right), result]);
                rowwise::join(workers, left, right, out, result.width);
            }
            Op::Multiply(_, right) if place(right).width < result.width => {
                let [factors, out] = rows.at(self.activations, [place(right), result]);
                rowwise::scale(workers, factors, out);
            }
            Op::Multiply(_, right) | Op::Add(_, right) => {
                let [right, out] = rows.at(self.activations, [place(right), result]);
                rowwise::each(workers, out, result.width, |token, row, _| {
                    let right = &right[token * result.width..][..result.width];
                    if let Op::Add(..) = op {
                        add_scaled(isa, right, 1.0, row)
                    } else {
                        multiply_values(isa, right, row)
                    }
                });
            }
            Op::Route(input, router) => {
                let [input, choices] = rows.at(self.activations, [place(input), result]);
                let matrix = model.matrix(router.weight);
                let inputs = prepare(workers, input, matrix.columns(), None, [matrix.kind()], self.inputs);
                experts::route(workers, &inputs, model, router, self.routing, cast_slice_mut(choices));
            }
            Op::Experts { input, choices, experts } => {
                let active = place(choices).width / 2;
                let places = [place(input), place(choices), step.inner, result];
                let [input, choices, inner, out] = rows.at(self.activations, places);
                let stacks = Stacks::of(model, experts);
                let layout = prepare(workers, input, places[0].width, None, stacks.first_kinds(), self.inputs).layout;
                let sorted = Sorted::new(cast_slice(choices), stacks.count(), active, self.routing);
                out.fill(0.0);
                self.streamed.iter_mut().for_each(|streamed| streamed.begin(stacks, &sorted));
                let mixing = Mixing { layout, tokens: rows.count, inputs: self.inputs, inner, out };
                mixing.add(workers, stacks, &sorted, self.streamed.as_deref_mut())?;
            }
        }
        Ok(())
    }

    fn project<const N: usize>(&mut self, input: Value, norm: Option<Norm>, products: [Linear; N], outputs: &[Value]) {
        let Self { model, rows, .. } = *self;
        let place = |value| model.steps.place(value);
        let products = products.map(|linear| Product::of(model, linear));
        announce(&self.workers, rows.count, products.map(|product| product.matrix), Order::OneAfterAnother);
        let kinds = products.iter().map(|product| product.matrix.kind());
        let values = &self.activations[rows.words(place(input))];
        let norm = norm.map(|norm| Normer::of(model, norm));
        let inputs = prepare(&mut self.workers, values, place(input).width, norm, kinds, self.inputs);
        let outs = rows.at(self.activations, std::array::from_fn(|index| place(outputs[index])));
        multiply(&mut self.workers, &inputs, products, outs, Put::Set);
    }

    /// Adds to the residual, which is at the step's result.
    fn routed(
        &mut self,
        step: &Step,
        norm: Norm,
        router: Router,
        experts: Experts,
        shared: Option<Shared>,
    ) -> Result<()> {
        let Self { model, rows, .. } = *self;
        let workers = &mut self.workers;
        let result = model.steps.place(step.outputs[0]);
        let [residual, mut inner] = rows.at(self.activations, [result, step.inner]);
        announce(workers, rows.count, [model.matrix(router.weight)], Order::OneAfterAnother);
        let stacks = Stacks::of(model, experts);
        let shared = shared.map(|shared| experts::SharedExpert::new(model, shared, rows.count, &mut inner));
        let beside = shared.iter().flat_map(experts::SharedExpert::first_kinds);
        let kinds = stacks.first_kinds().chain([model.matrix(router.weight).kind()]).chain(beside);
        let normed = prepare(workers, residual, result.width, Some(Normer::of(model, norm)), kinds, self.inputs);

        let mut routing = &mut *self.routing;
        let choices = cast_slice_mut(take(&mut routing, 2 * rows.count * router.active));
        experts::route(workers, &normed, model, router, routing, choices);
        let sorted = Sorted::new(choices, stacks.count(), router.active, routing);
        self.streamed.iter_mut().for_each(|streamed| streamed.begin(stacks, &sorted));
        let shared = shared.map(|shared| shared.gate(workers, &normed));
        let mixing = Mixing { layout: normed.layout, tokens: rows.count, inputs: self.inputs, inner, out: residual };
        mixing.add(workers, stacks, &sorted, self.streamed.as_deref_mut())?;
        if let Some((inner, down)) = shared {
            products::linear(workers, inner, down.into(), self.inputs, residual, Put::Add);
        }
        Ok(())
    }

    fn delta_rule(&mut self, rule: &DeltaRule, feeds: &mut [Feed], keep: Keep) {
        let places = [rule.mixed, rule.strengths, rule.steps].map(|it| self.model.steps.place(it));
        let [mixed, strengths, steps] = self.rows.at(self.activations, places);
        delta::rule(&mut self.workers, self.model, rule, feeds, delta::Inputs { mixed, strengths, steps, keep });
    }

    /// The queries are at `result`, already scaled, and attention's results replace them.
    fn attend(&mut self, attention: &Attention, result: Place, pairs: Pairs, mut feeds: &mut [Feed], keep: Keep) {
        let heads = attention.heads;
        let [keys, values] = [attention.keys, attention.values].map(|value| self.model.steps.place(value));
        let groups = attention.focus.chosen.map_or(Place::default(), |(groups, _)| self.model.steps.place(groups));
        let [mut queries, mut keys, mut values, mut groups] =
            self.rows.at(self.activations, [result, keys, values, groups]);
        let sinks = attention.focus.sinks.map(|sinks| host::read(self.model.vector(sinks)));
        let mut next_rows = |count: usize| attend::Fresh {
            queries: take(&mut queries, count * heads.query_width()),
            keys: take(&mut keys, count * heads.key_width()),
            values: take(&mut values, count * heads.value_width()),
            pairs,
            keep,
            sinks: sinks.as_ref().map_or(&[], |sinks| sinks.slice()),
            chosen: attention.focus.chosen.map(|(_, index)| (&*take(&mut groups, count * index.groups), index)),
        };
        let workers = &mut self.workers;
        while !feeds.is_empty() {
            let count = attend::feeds_in_wave(feeds, attention.cache);
            if count > 0 && attention.focus.chosen.is_none() {
                attend::wave(workers, heads, take(&mut feeds, count), attention.cache, next_rows(count), self.partials);
                continue;
            }
            let Feed { sequence, tokens } = &mut take(&mut feeds, 1)[0];
            for chunk in self.chunks.of(sequence.tokens().len(), tokens.len()) {
                let cache = sequence.layer_mut(attention.cache);
                attend::feed(workers, heads, cache, chunk.start, next_rows(chunk.len()), self.partials);
            }
        }
    }
}

/// What a step's experts work on. `inputs` starts with the tokens' prepared rows.
struct Mixing<'a> {
    layout: Layout,
    tokens: usize,
    inputs: &'a mut [f32],
    inner: &'a mut [f32],
    out: &'a mut [f32],
}

impl Mixing<'_> {
    /// Adds the experts' weighted results to `out`.
    fn add(
        self,
        workers: &mut Workers,
        stacks: Stacks,
        sorted: &Sorted,
        streamed: Option<&mut Streamed>,
    ) -> Result<()> {
        let Self { layout, tokens, inputs, inner, out } = self;
        let (rows, rest) = inputs.split_at_mut(tokens * layout.row_words());
        let prepared = Inputs { layout, rows };
        if let Some(streamed) = streamed {
            let buffers = streamed::Buffers { inputs: prepared, inner, inner_inputs: rest, out };
            return streamed.finish(workers, stacks, sorted, buffers);
        }
        stacks.gate(workers, &prepared, sorted, inner);
        stacks.add_down(workers, sorted, inner, inputs, out);
        Ok(())
    }
}
