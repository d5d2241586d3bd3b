//! Threads that read matrices from disk, in the order that they are asked for, and pack them.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use candle_core::Result;
use tare_cpu::Isa;
use tare_formats::{Room, Stored};
use tare_plan::READERS;

use crate::packer::pack;
use crate::reads::ExpertReads;

const STACK_BYTES: usize = 128 << 10;

/// One of the three matrices of one of a step's experts.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// The expert's place among the step's.
    pub place: usize,
    pub matrix: usize,
    pub is_to_be_packed: bool,
}

/// A room goes to a reader and comes back, whether or not the read succeeds.
pub(super) struct Done {
    pub part: Part,
    pub room: Room,
    pub read: tare_formats::Result<usize>,
    at: Instant,
}

/// The threads end when this is dropped.
pub(super) struct Readers {
    jobs: SyncSender<(Part, Stored, Room)>,
    done: Receiver<Done>,
    under_way: usize,
    /// The time up to this has been counted.
    counted: Instant,
    pub tally: ExpertReads,
}

impl Readers {
    /// For at most `most` reads under way. Their queues are made now, so that a pass allocates nothing.
    pub fn start(most: usize, isa: Isa) -> Result<Self> {
        let (jobs, waiting) = sync_channel::<(Part, Stored, Room)>(most);
        let (finished, done) = sync_channel(most);
        let waiting = Arc::new(Mutex::new(waiting));
        for number in 0..READERS {
            let waiting = waiting.clone();
            let finished = finished.clone();
            let next = move || waiting.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            std::thread::Builder::new().name(format!("tare-read-{number}")).stack_size(STACK_BYTES).spawn(
                move || {
                    std::iter::from_fn(next).try_for_each(|(part, stored, mut room)| {
                        let read = stored.read_into(&mut room);
                        let at = Instant::now();
                        if part.is_to_be_packed {
                            pack(isa, &stored, &mut room[stored.place_in_room()]);
                        }
                        finished.send(Done { part, room, read, at }).ok()
                    })
                },
            )?;
        }
        Ok(Self { jobs, done, under_way: 0, counted: Instant::now(), tally: ExpertReads::default() })
    }

    pub fn ask(&mut self, part: Part, stored: &Stored, room: Room) {
        if self.under_way == 0 {
            self.counted = Instant::now();
        }
        self.under_way += 1;
        self.jobs.send((part, stored.clone(), room)).expect("the readers last as long as this");
    }

    /// A read that has ended, if one has.
    pub fn finished(&mut self) -> Option<Done> {
        self.done.try_recv().ok().map(|done| self.count(done))
    }

    /// Waits for the next read to end. `None` if none is under way.
    pub fn wait(&mut self) -> Option<Done> {
        (self.under_way > 0).then(|| self.done.recv().ok())?.map(|done| self.count(done))
    }

    fn count(&mut self, done: Done) -> Done {
        self.under_way -= 1;
        self.tally.disk_bytes += done.read.as_ref().map_or(0, |&bytes| bytes as u64);
        self.tally.reading += done.at.saturating_duration_since(self.counted);
        self.counted = self.counted.max(done.at);
        done
    }
}
