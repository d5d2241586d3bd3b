//! The helper at its fullest, so that the plan's figure for it can be measured.

use std::hint::black_box;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::helper::{Helper, Overrun};
use crate::task::{Limits, Task};
use crate::template::Render;

/// What is left of the stack and of the heap for the task's own work.
const SPARED_BYTES: usize = 128 << 10;
const TIME: Duration = Duration::from_secs(10);

/// Uses as much of the stack and of a heap of this size as the costliest template could.
#[derive(Serialize, Deserialize)]
pub struct Fill(usize);

impl Task for Fill {
    const NAME: &'static str = "fill";
    const STACK_BYTES: usize = Render::STACK_BYTES;
    type Output = Option<u64>;

    fn run(self) -> Self::Output {
        let stack = [1u8; Self::STACK_BYTES - SPARED_BYTES];
        let heap = vec![1u8; self.0 - SPARED_BYTES];
        black_box((&stack, &heap));
        tare_engine::resident_bytes().map(|(all, mapped)| all - mapped)
    }
}

impl Helper {
    /// The most that the helper holds of its own while it renders within `heap_bytes`, by the system's count. Only Linux
    /// gives that.
    pub fn measure(&self, heap_bytes: usize) -> Result<Option<u64>, Overrun> {
        self.run(&Fill(heap_bytes), Limits { heap_bytes, time: TIME })
    }
}
