//! An engine's prefixes on disk. A file that cannot be written costs only a warning.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tare_cpu::Isa;
use tare_files::WatchedFile;
use tare_formats::Format;
use tare_models::RopeScaling;
use tare_plan::Plan;
use tare_state::{Disk, Sequence, Trail};

use crate::device::Kernel;
use crate::error::Result;
use crate::model_files::ModelFiles;

pub(crate) struct DiskCache {
    disk: Disk,
    model_files: Arc<ModelFiles>,
    has_warned: bool,
}

/// Whatever decides what a cache's bytes mean, beside the model's files.
pub(crate) fn layout(plan: &Plan, kernel: Kernel) -> String {
    let [keys, values] = plan.settings.cache_types();
    let mut layout = format!("{keys}/{values}");
    if let Some(mix) = plan.spec().declared_mix.as_ref().filter(|_| plan.spec().is_quantized_on_load()) {
        // Another release may round the same weights in another way.
        layout += &format!(" {mix} {}", env!("CARGO_PKG_VERSION"));
    }
    // The files do not tell of YaRN that was asked for.
    if let Some(RopeScaling::Yarn { factor, original_tokens, attention_factor, truncate, .. }) =
        plan.steps().model.shape.rope.as_ref().map(|rope| &rope.scaling)
    {
        layout += &format!(" yarn {factor} {original_tokens} {attention_factor}");
        // Nor need a GGUF tell of its ramp.
        if plan.spec().format == Format::Gguf && !truncate {
            layout += " unrounded";
        }
    }
    if plan.state_bytes() > 0 {
        // Each kernel keeps a recurrent state in an order of its own, in which a unit for matrices has no say.
        let isa = Isa::available().find(|isa| kernel == Kernel::Cpu(isa.name()));
        let kernel = isa.map_or(kernel, |isa| Kernel::Cpu(isa.without_unit().name()));
        let gpu_layers = plan.gpu.as_ref().map_or(0, |gpu| gpu.layers);
        layout += &format!(" {kernel} {gpu_layers}");
    }
    layout
}

impl DiskCache {
    /// Reads all of the model's files once.
    pub fn open(folder: &Path, limit_bytes: u64, model_files: Arc<ModelFiles>, layout: &str) -> Result<Self> {
        let opened = match model_files.all() {
            [] => Err(io::Error::new(io::ErrorKind::NotFound, "the model's files have gone")),
            files => Disk::open(folder, limit_bytes, files.iter().map(WatchedFile::file), layout),
        };
        let disk = opened.map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot keep prefixes in {}: {cause}", folder.display()))
        })?;
        // Otherwise the sums may be of another model than the one that has been loaded.
        model_files.all().iter().try_for_each(WatchedFile::check)?;
        Ok(Self { disk, model_files, has_warned: false })
    }

    pub fn trail(&self, sequence: &Sequence, salt: Option<&str>) -> Option<Trail> {
        self.disk.trail(sequence, salt)
    }

    pub fn restore(&mut self, trail: &Trail, sequence: &mut Sequence, tokens: &[u32]) -> Result<()> {
        Ok(self.disk.restore(trail, sequence, tokens)?)
    }

    pub fn keep_pages(&mut self, trail: &mut Trail, sequence: &Sequence) {
        if trail.is_behind(sequence) {
            self.keep(|disk| disk.keep_pages(trail, sequence));
        }
    }

    pub fn keep_state(&mut self, trail: &Trail, sequence: &Sequence, position: usize) {
        self.keep(|disk| disk.keep_state(trail, sequence, position));
    }

    pub fn keep_snapshots(&mut self, trail: &Trail, sequence: &Sequence) {
        self.keep(|disk| disk.keep_snapshots(trail, sequence));
    }

    /// Writes only while the weights are surely those that were summed, since other processes will trust what is written.
    fn keep(&mut self, write: impl FnOnce(&mut Disk) -> candle_core::Result<()>) {
        let cause = match self.model_files.weights().iter().find(|file| !file.is_untouched()) {
            Some(file) => format!("{} may have changed since the model was loaded", file.name()),
            None => match write(&mut self.disk) {
                Ok(()) => return,
                Err(cause) => cause.to_string(),
            },
        };
        if !self.has_warned {
            self.has_warned = true;
            log::warn!("a prefix could not be kept in {}: {cause}", self.disk.path().display());
        }
    }
}
