//! Sharing numbered parts among threads, with no allocation.
//!
//! Workers are threads that the caller lends to [`Shared::work`]. Each member starts on its own run of parts, so it
//! reads memory in order, and then takes from the far end of the others' runs. A job ends when its parts are
//! done, not when every worker has turned up, so a worker without a core holds no one up. Members share no counter.

use crate::Isa;
use crate::parts::{Grid, Parts};
pub use crate::warming::Order;
use crate::warming::{Notice, Warming};
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// How long a worker stays awake after a job: longer than the gap between two decode steps.
const PATIENCE: Duration = Duration::from_millis(2);

// The state word, which only the leader writes, has the job's number and whether it is open.
const OPEN: u64 = 1;
const JOB: u64 = 2;

type Work = dyn Fn(usize) + Sync;

#[repr(align(128))]
struct OwnLine<T>(T);

#[derive(Default)]
struct Member {
    /// Its parts that are left: the first in the low half, the end in the high half.
    run: AtomicU64,
    is_inside: AtomicBool,
    busy_nanoseconds: AtomicU64,
}

/// How well some jobs were shared out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// The jobs, each of which ends at a barrier, and those of them that had fewer parts than there are threads.
    pub barriers: u64,
    pub short_barriers: u64,
    /// From the start of each job to its barrier.
    pub shared: Duration,
    /// The part of that in which the mean thread had no work.
    pub lost: Duration,
}

/// What a thread pool's members share.
pub struct Shared {
    state: OwnLine<AtomicU64>,
    work: UnsafeCell<Option<*const Work>>,
    members: Box<[OwnLine<Member>]>,
    notice: OwnLine<Notice>,
    next_member: AtomicUsize,
    sleepers: AtomicUsize,
    sleep_lock: Mutex<()>,
    wake_up: Condvar,
    failed: AtomicBool,
    dismissed: AtomicBool,
}

// SAFETY: the leader writes `work` only while no worker is inside a job, workers read it only inside one, and what
// it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as for `Sync`; the pointer is not followed between jobs.
unsafe impl Send for Shared {}

/// Spins briefly, and after that offers the core to a thread that has work.
fn pause(rounds: &mut u32) {
    *rounds += 1;
    if *rounds > 1000 { std::thread::yield_now() } else { std::hint::spin_loop() }
}

impl Shared {
    /// Serves the thread pool on this thread until it is dropped, after telling `settle` its number. Calls beyond the thread pool's
    /// size return at once.
    pub fn work(&self, settle: impl FnOnce(usize)) {
        let member = self.next_member.fetch_add(1, Relaxed);
        if member >= self.members.len() {
            return;
        }
        settle(member);
        let is_inside = &self.members[member].0.is_inside;
        let mut last_job = 0;
        let mut warming = Warming::default();
        while let Some(state) = self.wait_for_job(last_job, || warming.step(&self.notice.0, member, self.members.len()))
        {
            last_job = state / JOB;
            // The leader closes the job and then reads this flag, so one of the two sees the other's write.
            is_inside.store(true, SeqCst);
            if self.state.0.load(SeqCst) == state {
                // SAFETY: this worker is inside an open job, so the leader is keeping its work alive.
                let work = unsafe { &*(*self.work.get()).expect("an open job has work") };
                if catch_unwind(AssertUnwindSafe(|| work(member))).is_err() {
                    self.failed.store(true, SeqCst);
                }
            }
            is_inside.store(false, Release);
        }
    }

    fn wait_for_job(&self, last_job: u64, mut meanwhile: impl FnMut()) -> Option<u64> {
        let fresh = || Some(self.state.0.load(SeqCst)).filter(|state| state & OPEN != 0 && state / JOB != last_job);
        let (mut rounds, mut since) = (0, None);
        loop {
            if let Some(state) = fresh() {
                return Some(state);
            }
            if self.dismissed.load(SeqCst) {
                return None;
            }
            meanwhile();
            pause(&mut rounds);
            if rounds % 64 == 0 && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                let sleep_lock = self.sleep_lock.lock().unwrap_or_else(PoisonError::into_inner);
                self.sleepers.fetch_add(1, SeqCst);
                if fresh().is_none() && !self.dismissed.load(SeqCst) {
                    drop(self.wake_up.wait(sleep_lock));
                }
                self.sleepers.fetch_sub(1, SeqCst);
                (rounds, since) = (0, None);
            }
        }
    }

    fn wake(&self) {
        drop(self.sleep_lock.lock());
        self.wake_up.notify_all();
    }

    /// Takes parts from the front of a run, or one from its back. An atomic exchange stalls the core until its
    /// stores are out, so the owner takes a third of what is left at a time.
    fn claim(&self, run: usize, front: bool) -> Option<Range<usize>> {
        let taken = |left: u64| {
            let (first, end) = (left as u32 as usize, (left >> 32) as usize);
            (first < end).then(|| if front { first..first + ((end - first) / 3).max(1) } else { end - 1..end })
        };
        let shorten =
            |left: u64| taken(left).map(|parts| if front { left + parts.len() as u64 } else { left - (1 << 32) });
        taken(self.members[run].0.run.fetch_update(Relaxed, Relaxed, shorten).ok()?)
    }
}

/// The leader's handle. The thread that calls it works too.
pub struct ThreadPool {
    shared: Arc<Shared>,
    /// Kept only once it has been asked for, since it reads the clock.
    sharing: Option<Sharing>,
}

struct Scratches(*mut f32);

// SAFETY: each member uses a different stretch of the buffer.
unsafe impl Sync for Scratches {}

impl ThreadPool {
    /// A thread pool of the caller and `members − 1` workers.
    pub fn new(members: usize) -> Self {
        assert!(members > 0);
        let shared = Shared {
            state: OwnLine(AtomicU64::new(0)),
            work: UnsafeCell::new(None),
            members: (0..members).map(|_| OwnLine(Member::default())).collect(),
            notice: OwnLine(Notice::default()),
            next_member: AtomicUsize::new(1),
            sleepers: AtomicUsize::new(0),
            sleep_lock: Mutex::new(()),
            wake_up: Condvar::new(),
            failed: AtomicBool::new(false),
            dismissed: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared), sharing: None }
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    pub fn members(&self) -> usize {
        self.shared.members.len()
    }

    /// Of the jobs since the last call. The first call starts the count.
    pub fn take_sharing(&mut self) -> Sharing {
        let mut sharing = self.sharing.replace(Sharing::default()).unwrap_or_default();
        let busy: u64 = self.shared.members.iter().map(|member| member.0.busy_nanoseconds.swap(0, Relaxed)).sum();
        sharing.lost = sharing.shared.saturating_sub(Duration::from_nanos(busy / self.members() as u64));
        sharing
    }

    /// Says which matrices the next large job will read, for workers to fetch while they wait for it.
    pub fn announce<'a>(&self, matrices: impl Iterator<Item = &'a [u8]>, order: Order) {
        self.shared.notice.0.post(matrices, order);
    }

    /// As [`Self::for_each`] on this thread alone, for work too small to be worth a barrier.
    fn alone<P: Parts>(&self, parts: P, scratch: &mut [f32], work: impl Fn(P::Part, &mut [f32])) {
        let share = scratch.len() / self.members();
        for index in 0..parts.count() {
            // SAFETY: each index is in range and comes once.
            work(unsafe { parts.take(index) }, &mut scratch[..share]);
        }
    }

    /// Calls `work` once for every part, with the member's equal share of `scratch`.
    pub fn for_each<P: Parts>(&mut self, parts: P, scratch: &mut [f32], work: impl Fn(P::Part, &mut [f32]) + Sync) {
        let count = parts.count();
        let members = self.members();
        let shared = &*self.shared;
        if count <= 1 || members == 1 {
            return self.alone(parts, scratch, work);
        }
        assert!(u32::try_from(count).is_ok());
        let started = self.sharing.is_some().then(Instant::now);
        for (member, OwnLine(Member { run, .. })) in shared.members.iter().enumerate() {
            let edge = |member: usize| (member * count).div_ceil(members) as u64;
            run.store(edge(member) | edge(member + 1) << 32, Relaxed);
        }
        let share = scratch.len() / members;
        let scratches = &Scratches(scratch.as_mut_ptr());
        self.lead(&|member| {
            // SAFETY: members have different numbers, all under `members`, and each enters a job once.
            let scratch = unsafe { std::slice::from_raw_parts_mut(scratches.0.add(member * share), share) };
            let entered = started.is_some().then(Instant::now);
            for run in (member..members).chain(0..member) {
                for index in std::iter::from_fn(|| shared.claim(run, run == member)).flatten() {
                    // SAFETY: the runs partition `0..count`, and a claim removes its index atomically.
                    work(unsafe { parts.take(index) }, scratch);
                }
            }
            if let Some(entered) = entered {
                shared.members[member].0.busy_nanoseconds.fetch_add(entered.elapsed().as_nanos() as u64, Relaxed);
            }
        });
        if let (Some(sharing), Some(started)) = (&mut self.sharing, started) {
            sharing.barriers += 1;
            sharing.short_barriers += u64::from(count < members);
            sharing.shared += started.elapsed();
        }
    }

    fn lead(&self, work: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        // SAFETY: no job is open, so no worker reads the cell. The lifetime is erased only until this function has
        // seen the last worker leave, which it waits for even when the work panics.
        unsafe { *shared.work.get() = Some(std::mem::transmute::<&(dyn Fn(usize) + Sync), *const Work>(work)) };
        shared.state.0.fetch_add(JOB | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            shared.wake();
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| work(0)));
        shared.state.0.fetch_sub(OPEN, SeqCst);
        let mut rounds = 0;
        for OwnLine(worker) in &shared.members[1..] {
            while worker.is_inside.load(SeqCst) {
                pause(&mut rounds);
            }
        }
        let worker_failed = shared.failed.load(SeqCst) && shared.failed.swap(false, SeqCst);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_failed, "a worker thread panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.dismissed.store(true, SeqCst);
        self.shared.wake();
    }
}

/// One thread finishes the light work on so many tokens before others could join it.
pub const FEW_TOKENS: usize = 8;

/// A thread pool at work: its instruction set, and scratch for all its members.
pub struct Workers<'a> {
    pub isa: Isa,
    pub thread_pool: &'a mut ThreadPool,
    pub scratch: &'a mut [f32],
}

impl Workers<'_> {
    pub fn for_each<P: Parts>(&mut self, parts: P, work: impl Fn(P::Part, &mut [f32]) + Sync) {
        self.thread_pool.for_each(parts, self.scratch, work);
    }

    /// Whole rows, cut for light work that is done token by token: a few are one part, and more give each thread a part.
    pub fn by_tokens<'t, T>(&self, rows: &'t mut [T], width: usize) -> Grid<'t, T> {
        let tokens = rows.len() / width;
        let for_each_thread = (tokens / self.thread_pool.members()).clamp(1, FEW_TOKENS);
        Grid::rows(rows, width, if tokens <= FEW_TOKENS { FEW_TOKENS } else { for_each_thread })
    }

    /// For light work on so many tokens or other items.
    pub fn alone_if_few<P: Parts>(&mut self, items: usize, parts: P, work: impl Fn(P::Part, &mut [f32]) + Sync) {
        if items <= FEW_TOKENS { self.thread_pool.alone(parts, self.scratch, work) } else { self.for_each(parts, work) }
    }
}
