//! The back end on tare's CPU kernels. A pass allocates nothing.

mod attend;
mod buffers;
mod delta;
mod experts;
mod index;
mod pass;
mod products;
mod readers;
mod rowwise;
mod slots;
mod streamed;
mod tower;

use std::sync::Arc;

use candle_core::{Error, Result};
use tare_cpu::Isa;
use tare_cpu::thread_pool::{Sharing, Workers};
use tare_models::{Patches, Value};
use tare_plan::steps::{Place, Step};
use tare_plan::{Plan, Residency, Scratch};

use self::attend::Chunks;
pub use self::attend::exact_prefix;
use self::buffers::{Buffers, Rows};
use self::pass::{Pass, angles_place};
use self::products::{Normer, Put, multiply, prepare};
use self::streamed::Streamed;
use crate::backend::{Backend, Feed, Keep, last_rows};
use crate::model::Model;
use crate::reads::ExpertReads;
use crate::threads::Threads;

pub struct Cpu {
    model: Arc<Model>,
    isa: Isa,
    threads: Threads,
    buffers: Buffers,
    rows: Rows,
    /// The inputs of a verification's recurrent steps, one after another. It never grows past the room that it was given.
    journal: Vec<f32>,
    streamed: Option<Streamed>,
    chunks: Chunks,
    patches: Patches,
}

impl Cpu {
    /// `threads` has as many members as `scratch` was sized for.
    pub fn new(model: Arc<Model>, isa: Isa, scratch: &Scratch, threads: Threads) -> Result<Self> {
        Ok(Self {
            model,
            isa,
            threads,
            buffers: Buffers::new(scratch)?,
            rows: Rows::default(),
            journal: Vec::new(),
            streamed: None,
            chunks: Chunks::WHOLE,
            patches: Patches::default(),
        })
    }

    /// Leaves on disk the experts that the plan does. The model's weights are then those of `Weights::with_direct_reads`.
    pub fn with_stream(mut self, plan: &Plan) -> Result<Self> {
        self.streamed = plan
            .stream()
            .map(|stream| Streamed::new(stream, self.isa, plan.host_residency() == Residency::Packed))
            .transpose()?;
        if plan.pass_tokens() > plan.settings.chunk_tokens {
            self.chunks = Chunks { tokens: plan.settings.chunk_tokens, from_start: plan.pool().is_some() };
        }
        Ok(self)
    }

    /// Lets it replay verifications.
    pub fn with_journal(mut self, words: usize) -> Result<Self> {
        self.journal.try_reserve_exact(words).map_err(Error::msg)?;
        Ok(self)
    }

    fn with_pass<T>(&mut self, work: impl FnOnce(Pass) -> T) -> T {
        let Buffers { activations, inputs, angles, partials, routing, tiles } = &mut self.buffers;
        let workers = Workers { isa: self.isa, thread_pool: &mut self.threads.thread_pool(), scratch: tiles };
        work(Pass {
            model: &self.model,
            workers,
            rows: self.rows,
            activations,
            inputs,
            angles,
            partials,
            routing,
            streamed: self.streamed.as_mut(),
            chunks: self.chunks,
            patches: self.patches,
        })
    }
}

impl Backend for Cpu {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        let count = feeds.iter().map(|feed| feed.tokens.len()).sum();
        self.rows = Rows { laid_out: count, count };
        self.journal.clear();
        self.with_pass(|Pass { model, mut workers, rows, angles, .. }| {
            for (index, rotary) in model.rotaries.iter().enumerate() {
                rowwise::angles(&mut workers, rotary, feeds, &mut angles[rows.words(angles_place(model, index))]);
            }
        });
        Ok(())
    }

    fn begin_patches(&mut self, patches: Patches) -> Result<()> {
        self.rows = Rows { laid_out: patches.count(), count: patches.count() };
        self.patches = patches;
        self.with_pass(|Pass { model, mut workers, rows, angles, .. }| {
            for (index, rotary) in model.rotaries.iter().enumerate() {
                let own = &mut angles[rows.words(angles_place(model, index))];
                rowwise::each(&mut workers, own, rotary.turned(), |at, row, _| {
                    rotary.angles(patches.position(at), row)
                });
            }
        });
        Ok(())
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], mut keep: Keep) -> Result<()> {
        if keep == Keep::Verify && step.has_recurrent_state() {
            if self.replays() {
                for &input in &step.inputs {
                    self.journal.extend(&self.buffers.activations[self.rows.words(self.model.steps.place(input))]);
                }
            } else {
                keep = Keep::All;
            }
        }
        self.with_pass(|mut pass| pass.run(step, feeds, keep))
    }

    fn take_expert_reads(&mut self) -> ExpertReads {
        self.streamed.as_mut().map(Streamed::take_reads).unwrap_or_default()
    }

    fn take_sharing(&mut self) -> Sharing {
        self.threads.thread_pool().take_sharing()
    }

    fn expert_cache_bytes(&self) -> u64 {
        self.streamed.as_ref().map_or(0, Streamed::cache_bytes)
    }

    fn replays(&self) -> bool {
        self.journal.capacity() > 0
    }

    fn replay(&mut self, feed: &mut Feed) {
        let steps = self.model.steps.clone();
        self.rows.count = feed.tokens.len();
        let mut start = 0;
        for step in steps.recurring() {
            for place in step.inputs.iter().map(|&input| steps.place(input)) {
                let kept = &self.journal[start..][..self.rows.count * place.width];
                self.buffers.activations[self.rows.words(place)].copy_from_slice(kept);
                start += self.rows.laid_out * place.width;
            }
            let ran = self.with_pass(|mut pass| pass.run(step, std::slice::from_mut(feed), Keep::All));
            ran.expect("a recurrent step reads nothing from disk");
        }
    }

    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()> {
        let Self { model, rows, buffers: Buffers { activations, angles, .. }, .. } = self;
        let close_up = |buffer: &mut [f32], place: Place| {
            let own = &mut buffer[rows.words(place)];
            for (index, row) in last_rows(feeds).enumerate() {
                own.copy_within(row * place.width..(row + 1) * place.width, index * place.width);
            }
        };
        live.iter().for_each(|&value| close_up(activations, model.steps.place(value)));
        (0..model.rotaries.len()).for_each(|rotary| close_up(angles, angles_place(model, rotary)));
        self.rows.count = feeds.len();
        Ok(())
    }

    fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()> {
        self.with_pass(|Pass { model, mut workers, rows, activations, inputs, .. }| {
            let head = model.program().head();
            let matrix = model.head();
            let width = matrix.columns();
            let all = &activations[rows.words(model.steps.place(head.input))];
            let wanted = &all[first * width..][..out.len() / matrix.rows() * width];
            let norm = head.norm.map(|norm| Normer::of(model, norm));
            let inputs = prepare(&mut workers, wanted, width, norm, [matrix.kind()], inputs);
            multiply(&mut workers, &inputs, [matrix.into()], [out], Put::Set);
        });
        Ok(())
    }

    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()> {
        self.buffers.activations[self.rows.words(self.model.steps.place(value))].clone_into(rows);
        Ok(())
    }

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()> {
        self.buffers.activations[self.rows.words(self.model.steps.place(value))].copy_from_slice(rows);
        Ok(())
    }
}
