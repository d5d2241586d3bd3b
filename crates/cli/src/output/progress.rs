//! Long work on stderr: a bar on a terminal, and elsewhere a line for each tenth.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tare_engine::Plan;

use crate::output::note;
use crate::output::plan::file_type;
use crate::output::table::count;

pub struct Progress {
    bar: ProgressBar,
    unit: &'static str,
}

impl Progress {
    pub fn new(all: u64, unit: &'static str) -> Self {
        let template = format!("{{msg}} {{wide_bar}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left");
        let style = ProgressStyle::with_template(&template).expect("it is written above");
        Self { bar: ProgressBar::new(all.max(1)).with_style(style).with_finish(ProgressFinish::AndClear), unit }
    }

    pub fn name(&self, work: impl Into<String>) {
        self.bar.set_message(work.into());
    }

    pub fn advance(&self, by: u64) {
        self.reach(self.bar.position() + by);
    }

    fn reach(&self, done: u64) {
        let all = self.bar.length().unwrap_or(1);
        let before = 10 * self.bar.position() / all;
        self.bar.set_position(done.min(all));
        if self.bar.is_hidden() && 10 * self.bar.position() / all > before {
            note(format!("{}: {} of {} {}", self.bar.message(), count(self.bar.position()), count(all), self.unit));
        }
    }
}

/// Shows how far `load` has come with a plan whose weights are quantised as they load.
pub fn while_quantizing<T>(plan: &Plan, load: impl FnOnce() -> T) -> T {
    const MEGABYTE: u64 = 1_000_000;
    let spec = plan.spec();
    if !spec.is_quantized_on_load() {
        return load();
    }
    let progress = Progress::new(plan.all_weights_bytes() / MEGABYTE, "MB");
    progress.name(format!("quantising to {}", file_type(spec)));
    let (loading, loaded) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while loaded.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                progress.reach(spec.quantized_bytes() / MEGABYTE);
            }
        });
        // The watcher ends when this is dropped.
        let _loading = loading;
        load()
    })
}
