//! A model shared between the host and a device: each operation runs where its weights are.

use crate::{Attention, Backend, Feed, Gated, Keep, Linear, Norm, Rotary, Routed, Weight};
use candle_core::Result;

/// A back end that can pass a step to another between operations. Only the residual stream has to move.
pub trait Handover: Backend {
    fn read_stream(&mut self, stream: &mut Vec<f32>) -> Result<()>;

    /// Replaces the stream, and with it the count of rows.
    fn write_stream(&mut self, stream: &[f32]) -> Result<()>;
}

pub struct Split {
    /// The host's, then the device's.
    sides: [Box<dyn Handover>; 2],
    /// The side whose stream is current. At the start of a step both are.
    current: Option<usize>,
    passing: Vec<f32>,
}

impl Split {
    pub fn new(host: Box<dyn Handover>, device: Box<dyn Handover>) -> Self {
        Self { sides: [host, device], current: None, passing: Vec::new() }
    }

    /// The side that holds `weight`, with the stream brought to it.
    fn beside(&mut self, weight: &Weight) -> Result<&mut dyn Handover> {
        let side = usize::from(weight.resident().is_some());
        if let Some(other) = self.current.replace(side).filter(|&other| other != side) {
            self.sides[other].read_stream(&mut self.passing)?;
            self.sides[side].write_stream(&self.passing)?;
        }
        Ok(&mut *self.sides[side])
    }
}

impl Backend for Split {
    fn embed(&mut self, table: &Weight, rotary: &Rotary, feeds: &[Feed]) -> Result<()> {
        self.current = None;
        self.sides.iter_mut().try_for_each(|side| side.embed(table, rotary, feeds))
    }

    fn project(&mut self, attention: &Attention) -> Result<()> {
        self.beside(&attention.output.weight)?.project(attention)
    }

    fn attend(&mut self, layer: usize, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.sides[self.current.unwrap_or(0)].attend(layer, feeds, keep)
    }

    fn add_output(&mut self, output: &Linear) -> Result<()> {
        self.beside(&output.weight)?.add_output(output)
    }

    fn add_gated(&mut self, norm: &Norm, gated: &Gated) -> Result<()> {
        self.beside(&gated.gate)?.add_gated(norm, gated)
    }

    fn add_routed(&mut self, norm: &Norm, routed: &Routed) -> Result<()> {
        self.beside(&routed.router)?.add_routed(norm, routed)
    }

    fn logits(&mut self, norm: &Norm, head: &Weight, first: usize, out: &mut [f32]) -> Result<()> {
        self.beside(head)?.logits(norm, head, first, out)
    }
}
