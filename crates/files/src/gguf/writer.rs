//! Lays out a GGUF's header, version 3.

use tare_quant::BlockType;

use super::header::{ARRAY, STRING};

/// The default, which therefore needs no key.
pub const ALIGNMENT: u64 = 32;

/// A value of GGUF metadata.
pub trait Field {
    const KIND: u32;
    fn append(&self, bytes: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty = $kind:literal),*) => {$(
        impl Field for $number {
            const KIND: u32 = $kind;
            fn append(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Field for bool {
    const KIND: u32 = 7;
    fn append(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Field for str {
    const KIND: u32 = STRING;
    fn append(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).append(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl Field for String {
    const KIND: u32 = STRING;
    fn append(&self, bytes: &mut Vec<u8>) {
        self.as_str().append(bytes);
    }
}

impl<T: Field> Field for Vec<T> {
    const KIND: u32 = ARRAY;
    fn append(&self, bytes: &mut Vec<u8>) {
        T::KIND.append(bytes);
        (self.len() as u64).append(bytes);
        self.iter().for_each(|item| item.append(bytes));
    }
}

#[derive(Default)]
pub struct Writer {
    pairs: u64,
    metadata: Vec<u8>,
    tensors: u64,
    table: Vec<u8>,
    data_bytes: u64,
}

impl Writer {
    pub fn put<T: Field + ?Sized>(&mut self, key: &str, value: &T) {
        key.append(&mut self.metadata);
        T::KIND.append(&mut self.metadata);
        value.append(&mut self.metadata);
        self.pairs += 1;
    }

    /// A key and its value as another GGUF holds them.
    pub fn put_encoded(&mut self, pair: &[u8]) {
        self.metadata.extend(pair);
        self.pairs += 1;
    }

    /// Lists the next tensor of the data. `shape` is outermost first.
    pub fn list(&mut self, name: &str, shape: &[u64], kind: BlockType, bytes: u64) {
        name.append(&mut self.table);
        (shape.len() as u32).append(&mut self.table);
        shape.iter().rev().for_each(|dimension| dimension.append(&mut self.table));
        kind.id().append(&mut self.table);
        self.data_bytes.append(&mut self.table);
        self.data_bytes += bytes.next_multiple_of(ALIGNMENT);
        self.tensors += 1;
    }

    /// The header, padded to where the data starts.
    pub fn finish(self) -> Vec<u8> {
        let counts = [self.tensors, self.pairs].map(u64::to_le_bytes);
        let mut header =
            [b"GGUF", &3u32.to_le_bytes()[..], counts.as_flattened(), &self.metadata, &self.table].concat();
        header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
        header
    }
}
