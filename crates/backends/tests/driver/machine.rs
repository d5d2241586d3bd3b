//! The stand-in driver's state, and the rules of NVIDIA's that it keeps.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use candle_core::cuda_backend::cudarc::driver::sys::CUresult;
use tare_cuda::{Driver, Launch, Transfer};
use tare_shim::Shim;

pub struct Card {
    pub capability: [i32; 2],
    /// The most that a block may ask for, from the programming guide's table of compute capabilities.
    pub shared_bytes: u32,
}

/// Of every card, and what is in use there before any allocation.
pub const TOTAL_BYTES: usize = 24 << 30;
pub const CONTEXT_BYTES: usize = 400 << 20;

/// By ordinal. The last is too old for tare.
pub const CARDS: [Card; 5] = [
    Card { capability: [8, 0], shared_bytes: 163 << 10 },
    Card { capability: [8, 6], shared_bytes: 99 << 10 },
    Card { capability: [9, 0], shared_bytes: 227 << 10 },
    Card { capability: [12, 0], shared_bytes: 99 << 10 },
    Card { capability: [7, 5], shared_bytes: 64 << 10 },
];

thread_local! {
    /// The ordinal of the thread's current context.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// A rule that a call broke.
pub type Ruling<T = ()> = Result<T, &'static str>;

pub fn require(holds: bool, otherwise: &'static str) -> Ruling {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub struct Allocation {
    /// Kept after it is freed, so that no later allocation has its address.
    pub memory: Vec<u128>,
    pub bytes: usize,
    pub is_freed: bool,
}

/// A launch, and the module that its kernel is from.
pub type Node = (usize, Launch);

#[derive(Default)]
pub struct Machine {
    pub version: i32,
    /// The name of each call so far that can fail.
    pub calls: Vec<&'static str>,
    /// The call at this place in `calls` fails.
    pub failing: Option<usize>,
    /// What `cuInit` answers, if not success.
    pub refusal: Option<CUresult>,
    pub broken_rules: Vec<String>,
    pub shim: Shim,
    pub allocations: BTreeMap<u64, Allocation>,
    /// By the handle of each loaded module: what its kernels have asked for of shared memory.
    pub modules: HashMap<usize, HashMap<usize, u32>>,
    /// The stream that is capturing, and what it has so far.
    pub capture: Option<(usize, Vec<Node>)>,
    pub graphs: HashMap<usize, Vec<Node>>,
    /// The stream of the latest allocation. A copy on any other lands only when something waits for it.
    pub working_stream: usize,
    pub transfers: Vec<(usize, Transfer)>,
    /// The stream that each was recorded on.
    pub events: HashMap<usize, usize>,
    pub pinned: Vec<Range<usize>>,
    handles: usize,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
        let version = std::env::var("STAND_IN_CUDA_VERSION").map_or(13_000, |it| it.parse().unwrap());
        Mutex::new(Machine { version, ..Machine::default() })
    });
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A call that gives something back, which nothing can be done about if it fails.
pub fn release(name: &'static str, body: impl FnOnce(&mut Machine) -> Ruling) -> CUresult {
    let mut machine = machine();
    let Err(rule) = body(&mut machine) else { return CUresult::CUDA_SUCCESS };
    machine.broken_rules.push(format!("{name}: {rule}"));
    CUresult::CUDA_ERROR_INVALID_VALUE
}

/// A call that a test can make fail.
pub fn call(name: &'static str, body: impl FnOnce(&mut Machine) -> Ruling) -> CUresult {
    let mut state = machine();
    state.calls.push(name);
    if state.failing == Some(state.calls.len() - 1) {
        return CUresult::CUDA_ERROR_UNKNOWN;
    } else if let ("cuInit", Some(refusal)) = (name, state.refusal) {
        return refusal;
    }
    drop(state);
    release(name, body)
}

impl Machine {
    /// Past those that CUDA reserves for its default streams.
    pub fn handle(&mut self) -> usize {
        self.handles += 1;
        16 + self.handles
    }

    pub fn card(&self) -> Ruling<&'static Card> {
        CURRENT.get().map(|ordinal| &CARDS[ordinal]).ok_or("the thread has no current context")
    }

    /// For a call that allocates, copies or waits.
    pub fn outside_capture(&self) -> Ruling {
        self.card().and(require(self.capture.is_none(), "a graph is being captured"))
    }

    fn allocation_at(&self, address: u64) -> Option<(&Allocation, usize)> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        Some((allocation, (address - start) as usize)).filter(|(allocation, offset)| *offset < allocation.bytes)
    }

    pub fn reach(&self, address: u64, bytes: usize) -> Ruling<*mut u8> {
        self.outside_capture()?;
        let is_held = self.allocation_at(address).is_some_and(|(it, at)| !it.is_freed && at + bytes <= it.bytes);
        require(is_held, "the bytes are not within one allocation").and(Ok(address as *mut u8))
    }

    pub fn run(&self, (module, launch): &Node) -> Ruling {
        require(self.modules.contains_key(module), "the kernel's module is unloaded")?;
        let is_freed = |&word: &u64| self.allocation_at(word).is_some_and(|(allocation, _)| allocation.is_freed);
        require(!launch.arguments.iter().any(is_freed), "an argument is the address of freed memory")?;
        // SAFETY: even freed memory is still there.
        unsafe { self.shim.launch(std::slice::from_ref(launch)) }.or(Err("the kernel faulted"))
    }

    /// Lands the copies that were started on a stream.
    pub fn wait_for(&mut self, stream: usize) -> Ruling {
        for (_, transfer) in self.transfers.extract_if(.., |(own, _)| *own == stream).collect::<Vec<_>>() {
            // SAFETY: the caller of the copy keeps its source until now.
            unsafe { self.reach(transfer.to, transfer.bytes)?.copy_from(transfer.from as *const u8, transfer.bytes) };
        }
        Ok(())
    }

    pub fn held_bytes(&self) -> usize {
        self.allocations.values().filter(|it| !it.is_freed).map(|it| it.bytes).sum()
    }
}
