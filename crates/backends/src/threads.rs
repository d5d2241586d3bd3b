//! The rayon threads behind a team.

use candle_core::{Error, Result};
use std::hint::black_box;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use tare_cpu::limits::read_lines;
use tare_cpu::parts::Grid;
use tare_cpu::team::Team;

/// One team for back ends that take turns. With a team each, the idle helpers of one would spin on the other's cores.
#[derive(Clone)]
pub struct Threads(Arc<Mutex<Team>>);

impl Threads {
    pub fn start(threads: usize) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(start_team(threads)?))))
    }

    pub(crate) fn team(&self) -> MutexGuard<'_, Team> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A team of the caller and `threads − 1` helpers. Handing rayon a job allocates, so each helper gets one job that
/// lasts as long as the team.
fn start_team(threads: usize) -> Result<Team> {
    let team = Team::new(threads);
    if threads > 1 {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(|i| format!("tare-{i}"));
        let pool = team.pool();
        // Rayon's pool, when dropped, finishes its jobs before its threads end.
        builder.build().map_err(Error::msg)?.spawn_broadcast(move |_| pool.help());
    }
    Ok(team)
}

/// Bytes a second that `threads` threads read from `memory`, which should be far larger than the caches.
/// Prefetchers differ, so it tries one to eight streams a thread and keeps the best.
pub fn measure_bandwidth(threads: usize, memory: &mut [u64]) -> Result<f64> {
    let mut team = start_team(threads)?;
    let share = memory.len() / threads;
    team.for_each(Grid::rows(memory, share, 1), &mut [], |mut part, _| part.row(0).fill(1));
    let rate = |round: usize| {
        let started = Instant::now();
        team.for_each(Grid::rows(memory, share, 1), &mut [], |mut part, _| {
            black_box(read_lines(part.row(0), 1 << (round % 4)));
        });
        (8 * share * threads) as f64 / started.elapsed().as_secs_f64()
    };
    Ok((0..12).map(rate).fold(0.0, f64::max))
}
