//! Experts whose home is main memory. A long pass copies them to the device a layer at a time, if that is the faster way.

use std::sync::Arc;
use std::time::Instant;

use candle_core::Result;
use tare_cuda::Loans;
use tare_plan::steps::Step;
use tare_plan::{GpuScratch, Placement, Settings};

use super::check::{Mismatch, excess};
use super::expert_layer::{Borrowing, ExpertLayer, matrices};
use super::steps::Cuda;
use super::trial::Trial;
use crate::backend::Backend;
use crate::matrix::for_device;
use crate::model::Model;

/// The most tokens that both ways are timed on.
const TIMED_TOKENS: usize = 512;
/// The CPU rounds activations to 8 bits, and a token that is near a tie may take another expert.
const TOLERANCE: f32 = 0.15;

impl Cuda {
    /// Makes room on the device for one layer's experts. With `pins`, their pages in main memory are locked. Every pass of
    /// [`GpuScratch::BORROWING_TOKENS`] then borrows, until [`Self::time_borrowing`] says otherwise.
    pub fn borrow_experts(&mut self, placement: Placement, pins: bool) -> Result<()> {
        let model = self.model.clone();
        let steps = &model.steps;
        let is_lent = |step: &Step| {
            let is_on_host = steps.is_in_offloaded_layer(step, placement) && !steps.is_offloaded(step, placement);
            is_on_host && step.experts().is_some() && steps.gpu_kernel_for(step).is_ok()
        };
        let lent = Vec::from_iter(steps.list.iter().filter(|step| is_lent(step)));
        if lent.is_empty() || self.most_rows < GpuScratch::BORROWING_TOKENS {
            return Ok(());
        }
        let (mut loans, on_device) = Loans::new(self.queue.driver(), &model, |model: &Model| {
            let stored = |step: &&Step| matrices(model, step).into_iter().map(|it| for_device(it.stored())).collect();
            lent.iter().map(stored).collect()
        })?;
        for (loan, (step, on_device)) in lent.iter().zip(on_device).enumerate() {
            let layer = ExpertLayer::new(&mut self.queue, &model, step, &on_device, Some(loan))?;
            self.expert_layers.insert(step.outputs[0], Arc::new(layer));
        }
        if pins {
            loans.pin();
        }
        let before_cut = steps.list[..steps.last_with_state().unwrap_or(0)].iter().filter(|step| is_lent(step)).count();
        self.borrowing = Some(Borrowing { loans, before_cut, fewest_tokens: GpuScratch::BORROWING_TOKENS });
        Ok(())
    }

    /// Runs one layer on loan and on `host`, and from now on borrows only in passes that are long enough to gain by it. The
    /// copy takes as long for any number of tokens, and the host's time grows with them.
    pub fn time_borrowing(&mut self, host: &mut dyn Backend, settings: &Settings) -> std::result::Result<(), Mismatch> {
        let model = self.model.clone();
        let Some(step) = model.steps.list.iter().find(|step| self.is_on_loan(step)) else { return Ok(()) };
        self.borrow_from(usize::MAX);
        let tokens = self.most_rows.min(TIMED_TOKENS);
        let trial = Trial::new(std::slice::from_ref(step), vec![tokens]);
        let driver = self.queue.driver().clone();
        let mut sequence = self.sequence_for(&[], &Settings { context_tokens: tokens, ..settings.clone() })?;
        let mut found = Vec::new();
        let mut expected = Vec::new();
        let mut share_of_hosts_time = f64::INFINITY;
        // The first round finds nothing in any cache.
        for _ in 0..2 {
            self.borrowing.iter_mut().for_each(|borrowing| borrowing.loans.forget_latest());
            let on_loan = driver.time(&mut || {
                found = trial.outcome(&model, self, &mut sequence, tokens)?;
                Ok(())
            })?;
            let started = Instant::now();
            expected = trial.outcome(&model, host, &mut sequence, tokens)?;
            share_of_hosts_time = on_loan.div_duration_f64(started.elapsed());
        }
        if let Some(error) = excess(&found, &expected, TOLERANCE) {
            return Err(Mismatch::Borrowed { error });
        }
        let fewest_tokens = (tokens as f64 * share_of_hosts_time).ceil() as usize;
        self.borrow_from(fewest_tokens.max(GpuScratch::BORROWING_TOKENS));
        if fewest_tokens > self.most_rows {
            self.expert_layers.retain(|_, layer| layer.loan.is_none());
            self.borrowing = None;
        }
        Ok(())
    }

    fn borrow_from(&mut self, tokens: usize) {
        self.borrowing.iter_mut().for_each(|borrowing| borrowing.fewest_tokens = tokens);
    }

    pub(super) fn is_on_loan(&self, step: &Step) -> bool {
        self.expert_layers.get(&step.outputs[0]).is_some_and(|layer| layer.loan.is_some())
    }

    pub(super) fn pass_borrows(&self) -> bool {
        self.borrowing.as_ref().is_some_and(|borrowing| self.rows >= borrowing.fewest_tokens)
    }

    /// Starts the copy of a loan that this pass is sure to need, so that it goes on beside the steps before it.
    pub(super) fn request_loan(&mut self, loan: usize) -> Result<()> {
        let borrows = self.pass_borrows();
        match &mut self.borrowing {
            Some(borrowing) if borrows && loan < borrowing.before_cut => borrowing.loans.request(&mut self.queue, loan),
            _ => Ok(()),
        }
    }

    pub(super) fn receive_loan(&mut self, loan: usize) -> Result<()> {
        self.borrowing
            .as_mut()
            .expect("a layer is on loan only while there are loans")
            .loans
            .receive(&mut self.queue, loan)
    }
}
