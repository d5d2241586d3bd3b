//! Moves a model's matrices into memory of its own, packed, a few pieces at a time.
//!
//! Passes go on between the pieces, and read from the file whatever has yet to move. The pieces go in the order of the files.
//! Reading a mapped page maps its neighbours too, so each border between moved and unmoved bytes can hold some twice.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tare_cpu::Isa;
use tare_cpu::matmul::{self, TILE_ROWS};
use tare_formats::{Arena, Finished, Room, Stored};
use tare_models::WeightId;

use crate::matrix::{Matrix, PackedCopy, scales_room_bytes};
use crate::model::{LoadError, Model};
use crate::nodes::Nodes;
use crate::threads::Threads;

/// A huge page, so that threads seldom fault on the same one.
const PIECE_BYTES: usize = 2 << 20;
const PIECES_A_THREAD: usize = 2;
/// So much is read and then packed, while it is in the second-level cache.
const READ_BYTES: usize = 256 << 10;
/// What packing takes of a thread's stack.
const ROOM_BYTES: usize = 32 << 10;

pub struct Packer {
    isa: Isa,
    threads: Threads,
    model: Arc<Model>,
    arena: Arena,
    finished: Arc<Finished>,
    /// Each matrix that has rows left to move, as a weight and an expert. The next is last.
    waiting: Vec<(WeightId, usize)>,
    next_row: usize,
    /// The pieces under way. The list is kept so that a round allocates nothing.
    pieces: Vec<Piece>,
    moved_bytes: u64,
    all_bytes: u64,
    spent: Duration,
}

/// Some rows of a matrix. Its first rows come after its scales, if it has any.
struct Piece {
    stored: Stored,
    rows: Range<usize>,
    room: Room,
    outcome: tare_formats::Result<()>,
}

impl Packer {
    /// Gives each matrix of `weights` its place, unless another model's packer has.
    pub fn new(model: Arc<Model>, weights: &[WeightId], isa: Isa, threads: Threads) -> Result<Self, LoadError> {
        let experts = |&id: &WeightId| (0..model.stack(id).len()).map(move |expert| (id, expert));
        let matrix = |&(id, expert): &(WeightId, usize)| -> &Matrix { &model.stack(id)[expert] };
        let mut waiting: Vec<_> = weights.iter().flat_map(experts).filter(|it| !matrix(it).has_copy()).collect();
        waiting.sort_by_key(|it| matrix(it).stored().place());
        let all_bytes = waiting.iter().map(|it| matrix(it).stored()).map(|it| room_bytes(it, &(0..it.rows))).sum();
        let arena = Arena::new(all_bytes)
            .map_err(|cause| tare_formats::Error::io(format!("{all_bytes} bytes of packed weights"), cause))?;
        let finished = Arc::new(arena.finished());
        let mut start = 0;
        let mut addresses = Vec::new();
        for stack in waiting.chunk_by(|one, other| one.0 == other.0) {
            let first = start;
            for matrix in stack.iter().map(matrix) {
                matrix.set_copy(PackedCopy { isa, finished: finished.clone(), start });
                start += room_bytes(matrix.stored(), &(0..matrix.rows()));
            }
            addresses.push((stack[0].0, arena.address() + first..arena.address() + start));
        }
        Nodes::for_threads(threads.count()).place(&model, &addresses);
        waiting.reverse();
        let pieces = Vec::with_capacity(PIECES_A_THREAD * threads.count());
        Ok(Self {
            isa,
            threads,
            model,
            arena,
            finished,
            waiting,
            next_row: 0,
            pieces,
            moved_bytes: 0,
            all_bytes: all_bytes as u64,
            spent: Duration::ZERO,
        })
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Leaves the rest where it is.
    pub fn give_up(&mut self) {
        self.waiting.clear();
    }

    /// The bytes of weights that have moved so far.
    pub fn moved_bytes(&self) -> u64 {
        self.moved_bytes
    }

    /// The bytes that the weights take once they have all moved.
    pub fn all_bytes(&self) -> u64 {
        self.all_bytes
    }

    pub fn time_spent(&self) -> Duration {
        self.spent
    }

    /// Works until it is done or the deadline has passed, and for at least one round. After an error it gives up.
    pub fn work_until(&mut self, deadline: Option<Instant>) -> tare_formats::Result<()> {
        while !self.is_done() {
            if let Err(error) = self.round() {
                self.give_up();
                return Err(error);
            } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break;
            }
        }
        Ok(())
    }

    fn round(&mut self) -> tare_formats::Result<()> {
        let started = Instant::now();
        while self.pieces.len() < self.pieces.capacity()
            && let Some(piece) = self.next_piece()
        {
            // Before the copy is made, so that the process never holds both.
            piece.stored.release_rows(piece.rows.clone());
            self.pieces.push(piece);
        }
        let isa = self.isa;
        self.threads.for_each(&mut self.pieces, |piece| piece.outcome = piece.fill(isa));
        for Piece { stored, rows, room, outcome } in self.pieces.drain(..) {
            outcome?;
            self.finished.add(room);
            let scales_bytes = if rows.start == 0 { stored.scales_bytes() } else { 0 };
            self.moved_bytes += (rows.len() * stored.row_bytes() + scales_bytes) as u64;
        }
        self.spent += started.elapsed();
        Ok(())
    }

    fn next_piece(&mut self) -> Option<Piece> {
        let &(id, expert) = self.waiting.last()?;
        let stored = self.model.stack(id)[expert].stored().clone();
        let rows = self.next_row..stored.rows.min(self.next_row + rows_in(&stored, PIECE_BYTES));
        self.next_row = rows.end;
        if rows.end == stored.rows {
            self.waiting.pop();
            self.next_row = 0;
        }
        Some(Piece { room: self.arena.take(room_bytes(&stored, &rows)), stored, rows, outcome: Ok(()) })
    }
}

/// The whole tiles of rows that have about so many bytes. A matrix that lies scattered can only be read whole.
fn rows_in(stored: &Stored, bytes: usize) -> usize {
    if stored.is_scattered() { stored.rows } else { bytes.div_ceil(stored.row_bytes()).next_multiple_of(TILE_ROWS) }
}

/// Every matrix starts on a cache line.
fn room_bytes(stored: &Stored, rows: &Range<usize>) -> usize {
    let scales_bytes = if rows.start == 0 { scales_room_bytes(stored) } else { 0 };
    scales_bytes + (rows.len() * stored.row_bytes()).next_multiple_of(64)
}

impl Piece {
    fn fill(&mut self, isa: Isa) -> tare_formats::Result<()> {
        let Self { stored, rows, room, .. } = self;
        let mut room = &mut room[..];
        if rows.start == 0 {
            stored.read_scales(&mut room[..stored.scales_bytes()])?;
            room = &mut room[scales_room_bytes(stored)..];
        }
        let step = rows_in(stored, READ_BYTES);
        let runs = room[..rows.len() * stored.row_bytes()].chunks_mut(step * stored.row_bytes());
        for (first, run) in rows.clone().step_by(step).zip(runs) {
            stored.read_rows(first, run)?;
            pack(isa, stored, run);
        }
        Ok(())
    }
}

/// Packs some of a matrix's rows where they lie, if its rows can be.
pub(crate) fn pack(isa: Isa, stored: &Stored, rows: &mut [u8]) {
    if matmul::can_pack(stored.kind, stored.columns) {
        matmul::pack(isa, stored.kind, stored.columns, rows, &mut [0; ROOM_BYTES]);
    }
}
