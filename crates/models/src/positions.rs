//! What RoPE turns a row by. After an image, that is less than the token's index in the cache.

use crate::image_ids::{Spot, is_image, spot};

/// Time, row and column. Text has the same number in all three.
pub type Position = [usize; 3];

/// Which part of a position each pair of a head's channels is turned by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Axes {
    /// The token's index, for an image's too.
    #[default]
    Index,
    /// The pairs take time, row and column in turn, until each has had so many. The rest take time.
    Interleaved([usize; 3]),
    /// The first half take the row, and the others the column, with the same frequencies.
    RowThenColumn,
}

impl Axes {
    /// An index into a [`Position`].
    pub fn of_pair(self, pair: usize, pairs: usize) -> usize {
        match self {
            Self::Interleaved(sections) if pair < 3 * sections[pair % 3] => pair % 3,
            Self::Index | Self::Interleaved(_) => 0,
            Self::RowThenColumn => 1 + usize::from(pair >= pairs / 2),
        }
    }

    /// The positions of the tokens from index `first` on, of a sequence that is `held` and then `fresh`.
    pub fn positions<'a>(self, held: &'a [u32], fresh: &'a [u32], first: usize) -> impl Iterator<Item = Position> + 'a {
        let (held_before, held_after) = held.split_at(first.min(held.len()));
        let (fresh_before, fresh_after) = fresh.split_at(first - held_before.len());
        let mut cursor = Cursor::default();
        if self == Self::Index {
            cursor.next = first;
        } else {
            cursor.pass_over(held_before);
            cursor.pass_over(fresh_before);
        }
        let tokens = held_after.iter().chain(fresh_after);
        tokens.map(move |&id| if self == Self::Index { cursor.text() } else { cursor.step(id) })
    }
}

#[derive(Default)]
struct Cursor {
    /// The position of text that would come now.
    next: usize,
    /// The position of the latest row of an image.
    in_image: Position,
}

impl Cursor {
    fn text(&mut self) -> Position {
        self.next += 1;
        [self.next - 1; 3]
    }

    fn step(&mut self, id: u32) -> Position {
        if !is_image(id) {
            return self.text();
        }
        let [time, row, column] = self.in_image;
        self.in_image = match spot(id) {
            Spot::OpensImage => [self.next; 3],
            Spot::OpensLine => [time, row + 1, time],
            Spot::InLine => [time, row, column + 1],
        };
        self.next = self.in_image.iter().fold(self.next, |next, part| next.max(part + 1));
        self.in_image
    }

    fn pass_over(&mut self, tokens: &[u32]) {
        for run in tokens.chunks(256) {
            if is_image(run.iter().fold(0, |bits, id| bits | id)) {
                run.iter().for_each(|&id| _ = self.step(id));
            } else {
                self.next += run.len();
            }
        }
    }
}

/// The patches of one view of an image, which are a tower's rows. They come in square groups of `merge` a side: the groups
/// row by row, and row by row within each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patches {
    pub rows: usize,
    pub columns: usize,
    pub merge: usize,
}

/// A table's row, and how much of it is taken.
pub type Share = (usize, f32);

impl Patches {
    pub fn count(self) -> usize {
        self.rows * self.columns
    }

    pub fn position(self, index: usize) -> Position {
        let Self { columns, merge, .. } = self;
        let group = index / (merge * merge);
        let within = index % (merge * merge);
        let across = columns / merge;
        [0, group / across * merge + within / merge, group % across * merge + within % merge]
    }

    /// The four rows of a square table that a patch lies between, once the table's corners are stretched onto the grid's.
    pub fn shares(self, index: usize, table_rows: usize) -> [Share; 4] {
        let side = table_rows.isqrt();
        let between = |at: usize, length: usize| {
            let exact = (at * (side - 1)) as f64 / (length - 1).max(1) as f64;
            let past = exact.fract() as f32;
            [(exact as usize, 1.0 - past), ((exact as usize + 1).min(side - 1), past)]
        };
        let [_, row, column] = self.position(index);
        let down = between(row, self.rows);
        let across = between(column, self.columns);
        std::array::from_fn(|corner| {
            let (row, of_row) = down[corner / 2];
            let (column, of_column) = across[corner % 2];
            (row * side + column, of_row * of_column)
        })
    }
}
