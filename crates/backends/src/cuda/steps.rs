//! The back end's buffers, and the course of a pass.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use tare_cuda::{BATCH_TOKENS, Driver, FEW_TOKENS, Queue, Workspace};
use tare_models::Value;
use tare_plan::GpuScratch;
use tare_plan::steps::{GpuLimits, Step};

use super::expert_layer::{Borrowing, ExpertLayer, matrices};
use crate::backend::{Backend, Feed, Keep, last_rows};
use crate::model::Model;
use crate::reference::{Products, Reference};

// The plan has its own copy of these, since it knows no kernel.
const _: () = {
    assert!(FEW_TOKENS == GpuScratch::FEW_TOKENS && BATCH_TOKENS == GpuScratch::BATCH_TOKENS);
    assert!(tare_cuda::SPLITS == GpuScratch::SPLITS && Queue::OWN_BYTES == GpuScratch::QUEUE_BYTES);
    assert!(tare_cuda::UNIT == GpuLimits::UNIT && tare_cuda::MOST_EXPERTS == GpuLimits::MOST_EXPERTS);
    assert!(
        tare_cuda::MOST_KEY_CHANNELS == GpuLimits::MOST_KEY_CHANNELS && tare_cuda::MOST_TAPS == GpuLimits::MOST_TAPS
    );
    assert!(matches!(GpuLimits::HEAD_SIZES, tare_cuda::HEAD_SIZES));
};

pub struct Cuda {
    pub(super) model: Arc<Model>,
    pub(super) queue: Queue,
    portable: Reference,
    /// In the current pass, and in the longest.
    pub(super) rows: usize,
    pub(super) most_rows: usize,
    /// These have a row for each token of the longest pass: one for each value and each rotary.
    /// Values share tensors.
    pub(super) activations: HashMap<Value, Tensor>,
    pub(super) angles: Vec<Tensor>,
    pub(super) logits: Tensor,
    /// Whether `logits` holds those of all the pass's rows.
    pub(super) has_logits: bool,
    /// By the result of each step that runs experts.
    pub(super) expert_layers: HashMap<Value, Arc<ExpertLayer>>,
    pub(super) borrowing: Option<Borrowing>,
}

impl Cuda {
    pub fn new(model: Arc<Model>, driver: Arc<dyn Driver>, scratch: &GpuScratch) -> Result<Self> {
        let device = driver.device().clone();
        let rows = |width: usize| Tensor::zeros((scratch.rows, width), DType::F32, &device);
        // CUDA refuses an allocation of no bytes.
        let words = |count: usize| Tensor::zeros(count.max(1), DType::F32, &device);
        let mut activations = HashMap::new();
        for values in model.steps.separate_buffers() {
            let tensor = rows(model.program().width(values[0]))?;
            activations.extend(values.into_iter().map(|value| (value, tensor.clone())));
        }
        let workspace = Workspace {
            rounded: words(scratch.rounded)?,
            inner: words(scratch.inner)?,
            unpacked: words(scratch.unpacked)?,
            partials: words(scratch.partials)?,
            scores: words(scratch.scores)?,
            choices: words(scratch.choices)?,
            results: words(scratch.results)?,
            ones: Tensor::from_vec(vec![1f32; scratch.ones], scratch.ones, &device)?,
        };
        let mut queue = Queue::new(driver, workspace)?;
        let mut expert_layers = HashMap::new();
        for step in model.steps.list.iter().filter(|step| step.experts().is_some()) {
            let on_device: Option<Vec<_>> = matrices(&model, step).iter().map(|it| it.resident().cloned()).collect();
            if let (Some(on_device), Ok(())) = (on_device, model.steps.gpu_kernel_for(step)) {
                let layer = ExpertLayer::new(&mut queue, &model, step, &on_device, None)?;
                expert_layers.insert(step.outputs[0], Arc::new(layer));
            }
        }
        Ok(Self {
            queue,
            portable: Reference::new(model.clone(), &device, Products::Stored),
            rows: 0,
            most_rows: scratch.rows,
            activations,
            angles: model.rotaries.iter().map(|rotary| rows(rotary.turned())).collect::<Result<_>>()?,
            logits: words(scratch.logits)?,
            has_logits: false,
            expert_layers,
            borrowing: None,
            model,
        })
    }

    /// The pass's rows of a value.
    pub(super) fn rows_of(&self, value: Value) -> Result<Tensor> {
        self.activations[&value].narrow(0, 0, self.rows)
    }

    fn by_portable_path(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        self.queue.flush()?;
        for &input in &step.inputs {
            self.portable.set(input, self.rows_of(input)?);
        }
        self.portable.run(step, feeds, keep)?;
        for output in &step.outputs {
            let rows = self.portable.take(*output)?.to_device(self.queue.device())?;
            self.activations[output].slice_set(&rows.contiguous()?, 0, 0)?;
        }
        Ok(())
    }

    /// No kernel rounds with the care of a shaped cache type.
    fn has_kernel(&self, step: &Step, feeds: &[Feed]) -> bool {
        let is_shaped = |cache: usize| {
            let mut layers = feeds.iter().map(|feed| &feed.sequence.layers()[cache]);
            layers.any(|layer| layer.keys.kind.is_shaped() || layer.values.kind.is_shaped())
        };
        self.model.steps.gpu_kernel_for(step).is_ok() && !step.attention().is_some_and(|it| is_shaped(it.cache))
    }
}

impl Backend for Cuda {
    fn begin(&mut self, feeds: &[Feed]) -> Result<()> {
        self.has_logits = false;
        self.rows = feeds.iter().map(|feed| feed.tokens.len()).sum();
        for (rotary, angles) in self.model.rotaries.iter().zip(&self.angles) {
            self.queue.write(angles, &rotary.table(&rotary.all_positions(feeds)))?;
        }
        self.request_loan(0)?;
        self.portable.begin(feeds)
    }

    fn run(&mut self, step: &Step, feeds: &mut [Feed], keep: Keep) -> Result<()> {
        if !self.has_kernel(step, feeds) {
            return self.by_portable_path(step, feeds, keep);
        }
        self.queue_step(step, feeds)?;
        if self.rows > BATCH_TOKENS { self.queue.flush_once() } else { Ok(()) }
    }

    fn end(&mut self, feeds: &[Feed]) -> Result<()> {
        // A decode step's logits are nearly always wanted, and queuing the head now keeps it in the step's graph.
        let is_decode = feeds.iter().all(|feed| feed.tokens.len() == 1);
        let has_room = self.rows * self.model.head().rows() <= self.logits.elem_count();
        if is_decode && has_room && self.model.steps.gpu_kernel_for_head().is_ok() {
            self.queue_head(0, self.rows)?;
        }
        self.queue.flush()
    }

    fn abandon(&mut self) {
        self.has_logits = false;
        self.queue.clear();
    }

    fn borrows(&self, step: &Step) -> bool {
        self.pass_borrows() && self.is_on_loan(step)
    }

    fn keep_last(&mut self, feeds: &[Feed], live: &[Value]) -> Result<()> {
        if self.rows > feeds.len() {
            self.queue.flush()?;
            let lasts = Tensor::from_iter(last_rows(feeds).map(|row| row as u32), self.queue.device())?;
            for tensor in live.iter().map(|value| &self.activations[value]) {
                tensor.slice_set(&tensor.index_select(&lasts, 0)?, 0, 0)?;
            }
            self.rows = feeds.len();
        }
        self.portable.keep_last(feeds, &[])
    }

    fn logits(&mut self, first: usize, out: &mut [f32]) -> Result<()> {
        if self.has_logits && first == 0 {
            return self.queue.read(&self.logits, out);
        } else if self.model.steps.gpu_kernel_for_head().is_err() {
            self.queue.flush()?;
            let input = self.model.program().head().input;
            self.portable.set(input, self.rows_of(input)?);
            return self.portable.logits(first, out);
        }
        let vocab = self.model.head().rows();
        for (first, out) in (first..).step_by(BATCH_TOKENS).zip(out.chunks_mut(BATCH_TOKENS * vocab)) {
            self.queue_head(first, out.len() / vocab)?;
            self.queue.read(&self.logits, out)?;
        }
        Ok(())
    }

    fn read(&mut self, value: Value, rows: &mut Vec<f32>) -> Result<()> {
        rows.resize(self.rows * self.model.program().width(value), 0.0);
        self.queue.read(&self.activations[&value], rows)
    }

    fn write(&mut self, value: Value, rows: &[f32]) -> Result<()> {
        self.queue.write(&self.activations[&value], rows)
    }
}
