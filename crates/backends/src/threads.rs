//! The rayon threads behind a thread pool.

use candle_core::{Error, Result};
use std::fmt;
use std::hint::black_box;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tare_cpu::limits::read_lines;
use tare_cpu::parts::Grid;
use tare_cpu::thread_pool::ThreadPool;

use crate::nodes::Nodes;

/// One thread pool for back ends that take turns. With a thread pool each, the idle workers of one would spin on the other's cores.
#[derive(Clone)]
pub struct Threads {
    pool: Arc<Mutex<ThreadPool>>,
    count: usize,
}

/// Gives models the same threads. Its clones do too.
#[derive(Clone, Default)]
pub struct SharedThreads(Arc<Mutex<Option<Threads>>>);

impl SharedThreads {
    /// Starts them unless the latest call asked for as many.
    pub fn get(&self, count: usize) -> Result<Threads> {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match &*latest {
            Some(threads) if threads.count == count => Ok(threads.clone()),
            _ => Ok(latest.insert(Threads::start(count)?).clone()),
        }
    }
}

impl fmt::Debug for SharedThreads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedThreads")
    }
}

impl Threads {
    pub fn start(count: usize) -> Result<Self> {
        Ok(Self { pool: Arc::new(Mutex::new(start_workers(count)?)), count })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Shares out work on some items, each of which takes longer than a barrier.
    pub fn for_each<T: Send>(&self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        self.thread_pool().for_each(Grid::rows(items, 1, 1), &mut [], |mut part, _| work(&mut part.row(0)[0]));
    }

    pub(crate) fn thread_pool(&self) -> MutexGuard<'_, ThreadPool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A thread pool of the caller and `threads − 1` workers. Handing rayon a job allocates, so each worker gets one job that
/// lasts as long as the thread pool.
fn start_workers(threads: usize) -> Result<ThreadPool> {
    let thread_pool = ThreadPool::new(threads);
    if threads > 1 {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(|i| format!("tare-{i}"));
        let shared = thread_pool.shared();
        let nodes = Nodes::for_threads(threads);
        // Rayon's pool, when dropped, finishes its jobs before its threads end.
        builder
            .build()
            .map_err(Error::msg)?
            .spawn_broadcast(move |_| shared.work(|member| nodes.hold(member, threads)));
    }
    Ok(thread_pool)
}

/// Bytes a second that `threads` threads read from `memory`, which should be far larger than the caches.
/// Prefetchers differ, so it tries one to eight streams a thread and keeps the best.
pub fn measure_bandwidth(threads: usize, memory: &mut [u64]) -> Result<f64> {
    let mut thread_pool = start_workers(threads)?;
    let share = memory.len() / threads;
    thread_pool.for_each(Grid::rows(memory, share, 1), &mut [], |mut part, _| part.row(0).fill(1));
    let rate = |round: usize| {
        let started = Instant::now();
        thread_pool.for_each(Grid::rows(memory, share, 1), &mut [], |mut part, _| {
            black_box(read_lines(part.row(0), 1 << (round % 4)));
        });
        (8 * share * threads) as f64 / started.elapsed().as_secs_f64()
    };
    Ok((0..12).map(rate).fold(0.0, f64::max))
}
