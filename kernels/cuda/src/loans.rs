//! Matrices that stay in main memory, and are copied to one buffer on the device, a *loan* at a time.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use crate::{Driver, Matrix, Queue, Stored, Transfer};

/// Where a kernel's loads need a matrix to start.
const ALIGNMENT_BYTES: usize = 16;
/// On x86-64, which is all that the CUDA build is for.
const PAGE_BYTES: usize = 4096;

pub struct Loans {
    driver: Arc<dyn Driver>,
    /// For each loan. Matrices that lie end to end in main memory, as a GGUF's stack does, are one transfer.
    transfers: Vec<Vec<Transfer>>,
    /// The loan that is in the buffer, or on its way there.
    latest: Option<usize>,
    /// Where each run of pinned pages starts.
    pinned: Vec<usize>,
    /// The two ends of the transfers.
    _lender: Arc<dyn Any + Send + Sync>,
    _buffer: Tensor,
}

/// The place in the buffer of each slice, by its address and length.
fn lay_out(loan: &[Stored]) -> Result<BTreeMap<(usize, usize), usize>> {
    let mut places = BTreeMap::new();
    for stored in loan {
        let (values, scales) = stored.checked_parts()?;
        places.extend(scales.into_iter().chain([values]).map(|bytes| (key(bytes), 0)));
    }
    let mut end = 0usize;
    for (&(_, bytes), place) in &mut places {
        *place = end.next_multiple_of(ALIGNMENT_BYTES);
        end = *place + bytes;
    }
    Ok(places)
}

fn key(bytes: &[u8]) -> (usize, usize) {
    (bytes.as_ptr().expose_provenance(), bytes.len())
}

fn transfers(places: &BTreeMap<(usize, usize), usize>, buffer: u64) -> Vec<Transfer> {
    let mut all: Vec<Transfer> = Vec::new();
    for (&(from, bytes), &place) in places {
        let to = buffer + place as u64;
        match all.last_mut() {
            Some(last) if last.from + last.bytes == from && last.to + last.bytes as u64 == to => last.bytes += bytes,
            _ => all.push(Transfer { from, to, bytes }),
        }
    }
    all
}

impl Loans {
    /// `loans` lists each loan's matrices, which `lender` holds. Also returns those as the kernels take them, which are
    /// right only while their own loan is [in place](Self::receive).
    pub fn new<T: Send + Sync + 'static>(
        driver: &Arc<dyn Driver>,
        lender: &Arc<T>,
        loans: impl for<'a> FnOnce(&'a T) -> Vec<Vec<Stored<'a>>>,
    ) -> Result<(Self, Vec<Vec<Matrix>>)> {
        let loans = loans(lender);
        let layouts = loans.iter().map(|loan| lay_out(loan)).collect::<Result<Vec<_>>>()?;
        let ends = layouts.iter().flatten().map(|(&(_, bytes), &place)| place + bytes);
        let buffer = Tensor::zeros(ends.fold(1, usize::max), DType::U8, driver.device())?;
        let mut matrices = Vec::new();
        for (loan, places) in loans.iter().zip(&layouts) {
            let view = |bytes: &[u8]| buffer.narrow(0, places[&key(bytes)], bytes.len());
            let lent = |&stored: &Stored| {
                let (values, scales) = stored.checked_parts()?;
                Matrix::over(stored, view(values)?, scales.map(view).transpose()?, Some(driver))
            };
            matrices.push(loan.iter().map(lent).collect::<Result<_>>()?);
        }
        let address = driver.address(&buffer)?;
        let loans = Self {
            driver: driver.clone(),
            transfers: layouts.iter().map(|places| transfers(places, address)).collect(),
            latest: None,
            pinned: Vec::new(),
            _lender: lender.clone(),
            _buffer: buffer,
        };
        Ok((loans, matrices))
    }

    /// Locks the lender's pages in memory, as far as the system allows. Copies from the others are slower, and no different.
    pub fn pin(&mut self) {
        let pages =
            |it: &Transfer| it.from / PAGE_BYTES * PAGE_BYTES..(it.from + it.bytes).next_multiple_of(PAGE_BYTES);
        let mut all = Vec::from_iter(self.transfers.iter().flatten().map(pages));
        all.sort_by_key(|pages| pages.start);
        let mut runs: Vec<Range<usize>> = Vec::new();
        for pages in all {
            match runs.last_mut() {
                Some(last) if pages.start < last.end => last.end = last.end.max(pages.end),
                _ => runs.push(pages),
            }
        }
        for pages in runs {
            // SAFETY: the lender keeps them mapped until they are unpinned, and each transfer lies within one run.
            if unsafe { self.driver.pin(pages.clone()) } {
                self.pinned.push(pages.start);
            }
        }
    }

    /// Starts to copy a loan, once the work that has been queued is done with the buffer. Later work goes on meanwhile.
    pub fn request(&mut self, queue: &mut Queue, loan: usize) -> Result<()> {
        if self.latest != Some(loan) {
            self.latest = None;
            queue.flush_once()?;
            // SAFETY: this holds both ends, and waits for the copies before it lets go of them.
            unsafe { self.driver.start_transfers(&self.transfers[loan]) }?;
            self.latest = Some(loan);
        }
        Ok(())
    }

    /// The work that is queued from now on finds this loan in the buffer, until another is requested.
    pub fn receive(&mut self, queue: &mut Queue, loan: usize) -> Result<()> {
        self.request(queue, loan)?;
        queue.flush_once()?;
        self.driver.await_transfers()
    }

    /// Makes the next request copy its loan, even if that is the latest.
    pub fn forget_latest(&mut self) {
        self.latest = None;
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        // A driver that fails to wait has lost its context, and copies nothing more.
        let _ = self.driver.finish();
        for &start in &self.pinned {
            // SAFETY: these were pinned, and the copies are over.
            unsafe { self.driver.unpin(start) };
        }
    }
}
