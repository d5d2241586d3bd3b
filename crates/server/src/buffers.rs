//! The pool that bodies, waiting prompts and unsent replies are counted against.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Debug, thiserror::Error)]
pub enum Full {
    #[error("the server's request buffers are full; try again, or stream the reply")]
    ForNow,
    #[error(
        "the request and its reply are too large for the server's request buffers of {0} bytes; stream the reply, or ask \
         for fewer prompts, choices, tokens or log probabilities"
    )]
    ForGood(usize),
}

pub struct Buffers {
    free: Arc<Semaphore>,
    bytes: usize,
}

impl Buffers {
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.min(Semaphore::MAX_PERMITS);
        Self { free: Arc::new(Semaphore::new(bytes)), bytes }
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes - self.free.available_permits()
    }

    /// Fails if even an idle pool could not give so much.
    pub fn could_hold(&self, bytes: usize) -> Result<(), Full> {
        if bytes <= self.bytes { Ok(()) } else { Err(Full::ForGood(self.bytes)) }
    }

    pub fn buffer(&self) -> Result<Buffer, Full> {
        Ok(Buffer { bytes: Vec::new(), lease: self.lease(0)? })
    }

    pub fn lease(&self, bytes: usize) -> Result<Lease, Full> {
        let permit = self.free.clone().try_acquire_many_owned(0).or(Err(Full::ForNow))?;
        let mut lease = Lease { permit, pool_bytes: self.bytes };
        lease.grow(bytes).and(Ok(lease))
    }
}

/// Bytes of the buffers, given back when this is dropped.
pub struct Lease {
    permit: OwnedSemaphorePermit,
    pool_bytes: usize,
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.permit.num_permits()
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Full> {
        let permits = u32::try_from(bytes).ok().filter(|_| self.bytes() + bytes <= self.pool_bytes);
        let permits = permits.ok_or(Full::ForGood(self.pool_bytes))?;
        let more = self.permit.semaphore().clone().try_acquire_many_owned(permits).or(Err(Full::ForNow))?;
        self.permit.merge(more);
        Ok(())
    }
}

/// Bytes whose whole capacity is leased.
pub struct Buffer {
    pub bytes: Vec<u8>,
    pub lease: Lease,
}

impl Buffer {
    pub fn extend(&mut self, more: &[u8]) -> Result<(), Full> {
        let length = self.bytes.len();
        let capacity = self.bytes.capacity();
        if length + more.len() > capacity {
            let wanted = (length + more.len()).max(capacity + capacity / 4);
            self.lease.grow(wanted - capacity)?;
            self.bytes.reserve_exact(wanted - length);
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
