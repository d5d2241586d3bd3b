//! The pool that bodies, waiting prompts and unsent replies are counted against.

use std::io;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Debug, thiserror::Error)]
#[error("the server's request buffers are full; try again, or stream the reply")]
pub struct Full;

pub struct Pool {
    free: Arc<Semaphore>,
    bytes: usize,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.min(Semaphore::MAX_PERMITS);
        Self { free: Arc::new(Semaphore::new(bytes)), bytes }
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes - self.free.available_permits()
    }

    pub fn lease(&self, bytes: usize) -> Result<Lease, Full> {
        take(&self.free, bytes).map(Lease)
    }

    pub fn buffer(&self) -> Result<Buffer, Full> {
        Ok(Buffer { bytes: Vec::new(), lease: self.lease(0)? })
    }
}

fn take(free: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit, Full> {
    free.clone().try_acquire_many_owned(bytes.try_into().or(Err(Full))?).or(Err(Full))
}

/// Bytes of the pool, given back when this is dropped.
pub struct Lease(OwnedSemaphorePermit);

impl Lease {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Full> {
        let more = take(self.0.semaphore(), bytes)?;
        self.0.merge(more);
        Ok(())
    }
}

/// Bytes whose whole capacity is leased.
pub struct Buffer {
    bytes: Vec<u8>,
    lease: Lease,
}

impl Buffer {
    pub fn extend(&mut self, more: &[u8]) -> Result<(), Full> {
        let (length, capacity) = (self.bytes.len(), self.bytes.capacity());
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

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
