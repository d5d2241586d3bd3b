//! The back end on tare's CPU kernels. A pass allocates nothing.

mod attend;
mod buffers;
mod delta;
mod experts;
mod pass;
mod products;
mod rowwise;

use std::sync::Arc;

use candle_core::Result;
use tare_cpu::Isa;
use tare_cpu::team::{Team, Workers};
use tare_models::Value;
use tare_plan::Scratch;
use tare_plan::steps::{Place, Step};

pub use self::attend::exact_prefix;
use self::buffers::{Buffers, Rows};
use self::pass::{Pass, angles_place};
use self::products::{Normer, Put, multiply, prepare};
use crate::backend::{Backend, Feed, Keep, last_rows};
use crate::model::Model;
use crate::threads::start_team;

pub struct Cpu {
    model: Arc<Model>,
    isa: Isa,
    team: Team,
    buffers: Buffers,
    rows: Rows,
}

impl Cpu {
    pub fn new(model: Arc<Model>, isa: Isa, scratch: &Scratch) -> Result<Self> {
        let team = start_team(scratch.threads)?;
        Ok(Self { model, isa, team, buffers: Buffers::new(scratch)?, rows: Rows::default() })
    }

    fn pass(&mut self) -> Pass<'_> {
        let Buffers { activations, inputs, angles, partials, routing, tiles } = &mut self.buffers;
        let workers = Workers { isa: self.isa, team: &mut self.team, scratch: tiles };
        Pass { model: &self.model, workers, rows: self.rows, activations, inputs, angles, partials, routing }
    }
}

impl Backend for Cpu {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        let count = feeds.iter().map(|feed| feed.tokens.len()).sum();
        self.rows = Rows { laid_out: count, count };
        let Pass { model, mut workers, rows, angles, .. } = self.pass();
        for (index, rotary) in model.rotaries.iter().enumerate() {
            rowwise::angles(&mut workers, rotary, feeds, &mut angles[rows.words(angles_place(model, index))]);
        }
        Ok(())
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.pass().run(step, feeds, keep);
        Ok(())
    }

    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()> {
        let Pass { model, rows, activations, angles, .. } = self.pass();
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
        let Pass { model, mut workers, rows, activations, inputs, .. } = self.pass();
        let head = model.program().head;
        let matrix = model.head();
        let width = matrix.columns();
        let all = &activations[rows.words(model.steps.place(head.input))];
        let wanted = &all[first * width..][..out.len() / matrix.rows() * width];
        let inputs = prepare(&mut workers, wanted, width, Some(Normer::of(model, head.norm)), [matrix.kind()], inputs);
        multiply(&mut workers, &inputs, [matrix.into()], [out], Put::Set);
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
