//! The binary layout of a GGUF's header: metadata, then the tensor table.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use serde_json::{Map, Value, json};
use tare_hub::{Error, Result};

use crate::limits;
use crate::stream::OpenFile;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const KINDS: &str = "tokenizer.ggml.token_type";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;
/// Array items kept for a whole header; enough for every per-layer list. Other arrays leave `{"length": n}`.
const KEPT_ITEMS: u64 = 1 << 15;

pub struct Header {
    pub metadata: Map<String, Value>,
    /// Where each pair of `metadata` lies in the file.
    pub spans: Vec<Range<usize>>,
    pub entries: Vec<Entry>,
    /// Without the padding that follows it.
    pub bytes: u64,
}

pub struct Entry {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<u64>,
    pub type_id: u32,
    /// From the start of the data.
    pub offset: u64,
}

#[derive(Default)]
pub struct Vocabulary {
    pub tokens: Vec<String>,
    pub kinds: Vec<i32>,
    pub merges: Vec<String>,
}

/// The tokenizer's long arrays are skipped unless there is a `vocabulary` to fill.
pub fn parse(stream: &mut OpenFile, mut vocabulary: Option<&mut Vocabulary>) -> Result<Header> {
    let mut reader = Reader { stream, position: 0, items_left: KEPT_ITEMS };
    if reader.array()? != *b"GGUF" {
        return Err(reader.invalid("not a GGUF"));
    }
    match reader.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 1..=3) => return Err(reader.invalid("a big-endian GGUF is not read")),
        version => return Err(reader.invalid(format!("GGUF version {version} is not read; versions 2 and 3 are"))),
    }
    let tensors = reader.length("the tensor count", limits::TENSORS)?;
    let pairs = reader.length("the metadata count", limits::METADATA_ENTRIES)?;
    let mut metadata = Map::new();
    let mut spans = Vec::new();
    for _ in 0..pairs {
        let start = reader.position as usize;
        let key = reader.string(limits::NAME_BYTES)?;
        let kind = reader.u32()?;
        let value = match (vocabulary.as_deref_mut(), key.as_str(), kind) {
            (Some(vocabulary), TOKENS, ARRAY) => reader.list(&key, &mut vocabulary.tokens, into_string)?,
            (Some(vocabulary), MERGES, ARRAY) => reader.list(&key, &mut vocabulary.merges, into_string)?,
            (Some(vocabulary), KINDS, ARRAY) => {
                reader.list(&key, &mut vocabulary.kinds, |kind| kind.as_i64()?.try_into().ok())?
            }
            _ => reader.value(kind, 0, !matches!(key.as_str(), TOKENS | MERGES | KINDS | "tokenizer.ggml.scores"))?,
        };
        if metadata.contains_key(&key) {
            return Err(reader.invalid(format!("metadata key `{key}` appears twice")));
        }
        metadata.insert(key, value);
        spans.push(start..reader.position as usize);
    }
    let entries = (0..tensors).map(|_| reader.entry()).collect::<Result<_>>()?;
    Ok(Header { metadata, spans, entries, bytes: reader.position })
}

fn into_string(value: Value) -> Option<String> {
    if let Value::String(text) = value { Some(text) } else { None }
}

struct Reader<'a> {
    stream: &'a mut OpenFile,
    position: u64,
    items_left: u64,
}

impl Reader<'_> {
    fn invalid(&self, cause: impl std::fmt::Display) -> Error {
        Error::invalid(&self.stream.location, cause)
    }

    fn failed(&self, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                self.invalid("the file is truncated, as by an incomplete download: it ends inside its header")
            }
            _ => Error::io(&self.stream.location, cause),
        }
    }

    /// Accounts for bytes about to be read, before anything is allocated for them.
    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        if self.position > limits::HEADER_BYTES {
            return Err(self.invalid(format!("the header is past the limit of {} bytes", limits::HEADER_BYTES)));
        }
        match self.stream.bytes {
            Some(size) if self.position > size => Err(self.failed(io::ErrorKind::UnexpectedEof.into())),
            _ => Ok(()),
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.stream.reader.read_exact(&mut bytes).map_err(|cause| self.failed(cause))?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn length(&mut self, what: &str, most: u64) -> Result<u64> {
        match self.u64()? {
            length if length <= most => Ok(length),
            length => Err(self.invalid(format!("{what} is {length}, past the limit of {most}"))),
        }
    }

    fn skip(&mut self, mut bytes: u64) -> Result<()> {
        self.advance(bytes)?;
        while bytes > 0 {
            let step = match self.stream.reader.fill_buf() {
                Ok([]) => return Err(self.failed(io::ErrorKind::UnexpectedEof.into())),
                Ok(buffered) => bytes.min(buffered.len() as u64),
                Err(cause) => return Err(self.failed(cause)),
            };
            self.stream.reader.consume(step as usize);
            bytes -= step;
        }
        Ok(())
    }

    fn string(&mut self, most: u64) -> Result<String> {
        let length = self.length("a string's length", most)?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.stream.reader.read_exact(&mut bytes).map_err(|cause| self.failed(cause))?;
        String::from_utf8(bytes)
            .map_err(|_| self.invalid(format!("the string before byte {} is not UTF-8", self.position)))
    }

    fn value(&mut self, kind: u32, depth: u64, keep: bool) -> Result<Value> {
        // JSON has no NaN, and a null would pass for an absent key.
        let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            STRING if keep => self.string(limits::STRING_BYTES)?.into(),
            STRING => {
                let length = self.length("a string's length", limits::STRING_BYTES)?;
                self.skip(length).map(|()| Value::Null)?
            }
            ARRAY => self.items(depth + 1, keep)?,
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float(f64::from_le_bytes(self.array()?)),
            _ => return Err(self.invalid(format!("unknown metadata type {kind} before byte {}", self.position))),
        })
    }

    fn items(&mut self, depth: u64, keep: bool) -> Result<Value> {
        if depth > limits::ARRAY_DEPTH {
            return Err(self.invalid(format!("arrays nest past the limit of {}", limits::ARRAY_DEPTH)));
        }
        let kind = self.u32()?;
        let length = self.length("an array's length", limits::ARRAY_ITEMS)?;
        if keep && length <= self.items_left.min(limits::LAYERS as u64) {
            self.items_left -= length;
            return (0..length).map(|_| self.value(kind, depth, true)).collect();
        }
        for _ in 0..length {
            self.value(kind, depth, false)?;
        }
        Ok(if depth == 1 { json!({ "length": length }) } else { Value::Null })
    }

    fn list<T>(&mut self, key: &str, items: &mut Vec<T>, convert: fn(Value) -> Option<T>) -> Result<Value> {
        let kind = self.u32()?;
        let length = self.length("an array's length", limits::ARRAY_ITEMS)?;
        items.reserve_exact(length.min(1 << 19) as usize);
        for _ in 0..length {
            let item = convert(self.value(kind, 1, true)?);
            items.push(item.ok_or_else(|| self.invalid(format!("`{key}` holds values of the wrong type")))?);
        }
        Ok(json!({ "length": length }))
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.string(limits::NAME_BYTES)?;
        let rank = self.u32()?;
        let most = limits::TENSOR_DIMENSIONS;
        if u64::from(rank) > most {
            return Err(self.invalid(format!("tensor `{name}` has {rank} dimensions, past the limit of {most}")));
        }
        let mut shape = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}
