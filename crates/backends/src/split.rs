//! A model shared between the host and a device. Each step runs where its weights are, and its inputs are brought to it.

use std::sync::Arc;

use candle_core::Result;
use tare_models::Value;
use tare_plan::Placement;
use tare_plan::steps::{Step, Steps};

use crate::backend::{Backend, Feed, Keep};
use crate::reads::ExpertReads;

const HOST: usize = 0;
const DEVICE: usize = 1;

pub struct SplitBackend {
    steps: Arc<Steps>,
    placement: Placement,
    sides: [Box<dyn Backend>; 2],
    /// By [`Value`]: which sides hold its rows.
    holders: Vec<[bool; 2]>,
    passing: Vec<f32>,
}

impl SplitBackend {
    pub fn new(steps: Arc<Steps>, placement: Placement, host: Box<dyn Backend>, device: Box<dyn Backend>) -> Self {
        let holders = vec![[false; 2]; steps.program().nodes.len()];
        Self { steps, placement, sides: [host, device], holders, passing: Vec::new() }
    }

    fn bring(&mut self, value: Value, side: usize) -> Result<()> {
        if !self.holders[value.0][side] {
            self.sides[1 - side].read(value, &mut self.passing)?;
            self.sides[side].write(value, &self.passing)?;
            self.holders[value.0][side] = true;
        }
        Ok(())
    }

    fn hold_only(&mut self, value: Value, side: usize) {
        self.holders[value.0] = [side == HOST, side == DEVICE];
    }
}

impl Backend for SplitBackend {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        self.sides.iter_mut().try_for_each(|side| side.begin(feeds))
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        let is_offloaded = !step.work.reads_a_table() && self.steps.is_offloaded(step, self.placement);
        let side = if is_offloaded || self.sides[DEVICE].borrows(step) { DEVICE } else { HOST };
        step.inputs.iter().try_for_each(|&input| self.bring(input, side))?;
        step.outputs.iter().for_each(|&output| self.hold_only(output, side));
        self.sides[side].run(step, feeds, keep)
    }

    fn end(&mut self, feeds: &[Feed]) -> Result<()> {
        // The device may run the head with the rest of the pass.
        self.bring(self.steps.program().head().input, DEVICE)?;
        self.sides.iter_mut().try_for_each(|side| side.end(feeds))
    }

    fn abandon(&mut self) {
        self.sides.iter_mut().for_each(|side| side.abandon());
    }

    fn take_expert_reads(&mut self) -> ExpertReads {
        self.sides[HOST].take_expert_reads()
    }

    fn expert_cache_bytes(&self) -> u64 {
        self.sides[HOST].expert_cache_bytes()
    }

    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()> {
        for (index, side) in self.sides.iter_mut().enumerate() {
            let held: Vec<Value> = live.iter().copied().filter(|value| self.holders[value.0][index]).collect();
            side.keep_last(feeds, &held)?;
        }
        Ok(())
    }

    fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()> {
        self.sides[DEVICE].logits(first, out)
    }

    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()> {
        self.bring(value, HOST)?;
        self.sides[HOST].read(value, rows)
    }

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()> {
        self.hold_only(value, HOST);
        self.sides[HOST].write(value, rows)
    }
}
