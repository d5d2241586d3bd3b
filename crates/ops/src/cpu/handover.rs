//! Passing a step between the CPU and a device.

use super::Cpu;
use crate::Handover;
use candle_core::Result;
use tare_kv::host;

impl Handover for Cpu {
    fn read_stream(&mut self, stream: &mut Vec<f32>) -> Result<()> {
        host::read(&self.stream).slice()[..self.rows * self.sizes.hidden].clone_into(stream);
        Ok(())
    }

    fn write_stream(&mut self, stream: &[f32]) -> Result<()> {
        self.rows = stream.len() / self.sizes.hidden;
        host::write(&self.stream, |own| {
            own[..stream.len()].copy_from_slice(stream);
            Ok(())
        })
    }
}
