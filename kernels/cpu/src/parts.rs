//! Buffers cut into disjoint parts that threads take by number.

use crate::prefetch;
use std::marker::PhantomData;
use std::ops::Range;

/// Numbered parts of some mutable data.
///
/// # Safety
/// Parts with different numbers share no mutable memory.
pub unsafe trait Parts: Sync {
    type Part;

    fn count(&self) -> usize;

    /// # Safety
    /// `index` is under [`Self::count`] and has not been taken before.
    unsafe fn take(&self, index: usize) -> Self::Part;
}

/// How a grid's rows are grouped.
#[derive(Clone, Copy)]
pub enum Bands<'a> {
    /// This many rows each.
    Every(usize),
    /// Each band's first row, and then the end of the last.
    Between(&'a [u32]),
}

/// A row-major matrix cut into tiles, numbered along each band in turn.
pub struct Grid<'a, T> {
    data: *mut T,
    rows: usize,
    stride: usize,
    columns: Range<usize>,
    tile_columns: usize,
    bands: Bands<'a>,
    by_column: bool,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: a grid only hands out disjoint tiles of a unique borrow, as `chunks_mut` does.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    pub fn new(data: &'a mut [T], width: usize, tile_columns: usize, bands: Bands<'a>) -> Self {
        let rows = data.len() / width;
        match bands {
            Bands::Every(size) => assert!(size > 0),
            Bands::Between(edges) => {
                assert!(edges.is_sorted() && edges.last().is_some_and(|&end| end as usize <= rows))
            }
        }
        let (data, borrowed) = (data.as_mut_ptr(), PhantomData);
        Self { data, rows, stride: width, columns: 0..width, tile_columns, bands, by_column: false, borrowed }
    }

    /// Whole rows, `count` to a part.
    pub fn rows(data: &'a mut [T], width: usize, count: usize) -> Self {
        Self::new(data, width, width, Bands::Every(count))
    }

    /// `count` equal parts of one row each, which may be empty.
    pub fn shares(data: &'a mut [T], count: usize) -> Self {
        let width = data.len() / count;
        Self { rows: count, stride: width, columns: 0..width, ..Self::rows(data, width.max(1), 1) }
    }

    /// Tiles only these columns.
    pub fn within(self, columns: Range<usize>) -> Self {
        assert!(columns.start <= columns.end && columns.end <= self.stride);
        Self { columns, ..self }
    }

    /// Numbers the tiles down each column in turn instead.
    pub fn by_column(self) -> Self {
        Self { by_column: true, ..self }
    }

    fn shape(&self) -> (usize, usize) {
        let bands = match self.bands {
            Bands::Every(size) => self.rows.div_ceil(size),
            Bands::Between(edges) => edges.len() - 1,
        };
        (bands, self.columns.len().div_ceil(self.tile_columns).max(1))
    }
}

// SAFETY: bands do not overlap, nor do runs of columns, and each number is a different pair of them.
unsafe impl<'a, T: Send> Parts for Grid<'a, T> {
    type Part = Tile<'a, T>;

    fn count(&self) -> usize {
        self.shape().0 * self.shape().1
    }

    unsafe fn take(&self, index: usize) -> Tile<'a, T> {
        let (bands, across) = self.shape();
        let (band, column) =
            if self.by_column { (index % bands, index / bands) } else { (index / across, index % across) };
        let rows = match self.bands {
            Bands::Every(size) => band * size..self.rows.min((band * size).saturating_add(size)),
            Bands::Between(edges) => edges[band] as usize..edges[band + 1] as usize,
        };
        let start = self.columns.start + column * self.tile_columns;
        let columns = start..self.columns.end.min(start + self.tile_columns);
        let margin = self.columns.start;
        Tile { data: self.data, stride: self.stride, rows, columns, margin, band, column, borrowed: PhantomData }
    }
}

/// A rectangle of a [`Grid`].
pub struct Tile<'a, T> {
    data: *mut T,
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    margin: usize,
    /// The tile's place among the bands, and along its band.
    pub band: usize,
    pub column: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

impl<'a, T> Tile<'a, T> {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// Asks for a tile of a few rows ahead of writing it. A store that has to wait for memory holds up all later ones.
    #[inline]
    pub fn fetch_if_small(&self) {
        const MOST_ROWS: usize = 8;
        if self.rows.len() <= MOST_ROWS {
            (0..self.rows.len()).for_each(|row| self.fetch_row(row));
        }
    }

    /// Asks for a row ahead of writing it, if the tile has that row.
    #[inline]
    pub fn fetch_row(&self, row: usize) {
        if row < self.rows.len() {
            let first = self.data.wrapping_add((self.rows.start + row) * self.stride + self.columns.start);
            // A row need not start on a line.
            let bytes = self.columns.len() * size_of::<T>() + 1;
            prefetch::lines(first.cast_const().cast(), bytes).for_each(prefetch::for_writing);
        }
    }

    /// Gives, for each of its rows, the columns before those that the grid is [within](Grid::within).
    pub fn margin(&self) -> impl Fn(usize) -> &'a [T] + use<'a, T>
    where
        T: Sync,
    {
        let Self { data, stride, margin, .. } = *self;
        let rows = self.rows();
        move |row| {
            assert!(row < rows.len());
            // SAFETY: they lie inside the grid's borrow, and in no tile, so nothing writes them while that lasts.
            unsafe { std::slice::from_raw_parts(data.add((rows.start + row) * stride), margin) }
        }
    }

    /// A row of the tile, counted from its first.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows.len());
        let start = (self.rows.start + row) * self.stride + self.columns.start;
        // SAFETY: the rectangle lies inside the grid's borrow and belongs to this tile alone.
        unsafe { std::slice::from_raw_parts_mut(self.data.add(start), self.columns.len()) }
    }
}

/// The parts of each in turn, with the number of the one that they come from.
// SAFETY: each number maps to a different part of one member.
unsafe impl<P: Parts, const N: usize> Parts for [P; N] {
    type Part = (usize, P::Part);

    fn count(&self) -> usize {
        self.iter().map(P::count).sum()
    }

    unsafe fn take(&self, mut index: usize) -> Self::Part {
        let mut member = 0;
        while index >= self[member].count() {
            index -= self[member].count();
            member += 1;
        }
        // SAFETY: the index is in range for this member, and is as unique as the caller's.
        (member, unsafe { self[member].take(index) })
    }
}

/// The parts of both, side by side.
// SAFETY: each member's parts are disjoint, and the members hold separate borrows.
unsafe impl<A: Parts, B: Parts> Parts for (A, B) {
    type Part = (A::Part, B::Part);

    fn count(&self) -> usize {
        self.0.count().min(self.1.count())
    }

    unsafe fn take(&self, index: usize) -> Self::Part {
        // SAFETY: the caller's promise covers both members.
        unsafe { (self.0.take(index), self.1.take(index)) }
    }
}
