//! A GGUF, whole or in shards, as one table of keys and one of tensors.

use serde_json::{Map, Value};
use tare_hub::{Error, Result, optional};
use tare_quant::BlockType;

use super::header;
use crate::fields::Fields;
use crate::limits;
use crate::role::classify;
use crate::stream::{OpenFile, Opener};
use crate::tensor::{ModelFile, Tensor, TensorType, truncated};

pub struct Gguf {
    pub files: Vec<ModelFile>,
    /// That of the first file.
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Tensor>,
}

/// A file name of the form `stem-00002-of-00003.gguf`.
pub struct Shard<'a> {
    pub stem: &'a str,
    pub number: usize,
    pub count: usize,
    extension: &'a str,
}

impl<'a> Shard<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (before, after) = name.rsplit_once("-of-")?;
        let (stem, number) = before.rsplit_once('-')?;
        let (count, extension) = after.split_at_checked(5)?;
        let digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
        Some(Self { stem, number: digits(number)?, count: digits(count)?, extension })
    }

    /// The names of the whole set.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}{}", self.stem, self.count, self.extension))
    }
}

/// One file's header, checked against the file's size.
struct Piece {
    file: ModelFile,
    metadata: Map<String, Value>,
    tensors: Vec<Tensor>,
    /// Its place in a set, from 0, and the size of the set.
    split: (usize, usize),
}

impl Gguf {
    /// `stream` may be any file of the set.
    pub fn read(opener: &Opener, stream: OpenFile) -> Result<Self> {
        let mut whole = Self { files: Vec::new(), metadata: Map::new(), tensors: Vec::new() };
        for (index, piece) in whole_set(opener, read_piece(stream)?)?.into_iter().enumerate() {
            whole.tensors.extend(piece.tensors.into_iter().map(|tensor| Tensor { file: index, ..tensor }));
            whole.files.push(piece.file);
            whole.metadata.extend(piece.metadata);
        }
        let first = whole.files[0].location.to_string();
        let keys = Fields::new(&first, &whole.metadata);
        let found = whole.tensors.len();
        let key = "split.tensors.count";
        if whole.files.len() > 1 && keys.count(key, limits::TENSORS as usize)?.is_some_and(|count| count != found) {
            return Err(keys.wrong(key, &format!("the {found} tensors of the shards")));
        }
        Ok(whole)
    }
}

fn whole_set(opener: &Opener, given: Piece) -> Result<Vec<Piece>> {
    let (location, (place, count)) = (given.file.location.clone(), given.split);
    if count <= 1 {
        return Ok(vec![given]);
    }
    let name = location.file_name();
    let Some(shard) = Shard::of(&name).filter(|shard| (shard.number, shard.count) == (place + 1, count)) else {
        let number = place + 1;
        let cause = format!("this is shard {number} of {count}, so its name must end -{number:05}-of-{count:05}.gguf");
        return Err(Error::invalid(location, cause));
    };
    let mut given = Some(given);
    let mut pieces = Vec::new();
    let mut tensors = 0;
    for (index, name) in shard.names().enumerate() {
        let location = location.sibling(&name)?;
        let piece = match given.take_if(|_| index == place) {
            Some(piece) => piece,
            None => {
                let absent = || Error::missing(&location, format!("shard {} of {count} is missing", index + 1));
                let mut stream = optional(opener.open(&location))?.ok_or_else(absent)?;
                stream.content()?;
                read_piece(stream)?
            }
        };
        if piece.split != (index, count) {
            return Err(Error::invalid(location, format!("its metadata does not make it shard {}", index + 1)));
        }
        tensors += piece.tensors.len() as u64;
        if tensors > limits::TENSORS {
            return Err(Error::invalid(location, format!("the shards pass the limit of {} tensors", limits::TENSORS)));
        }
        // Only the first shard's metadata describes the model.
        pieces.push(if index == 0 { piece } else { Piece { metadata: Map::new(), ..piece } });
    }
    Ok(pieces)
}

fn read_piece(mut stream: OpenFile) -> Result<Piece> {
    let header = header::parse(&mut stream, None)?;
    let OpenFile { location, bytes, .. } = stream;
    let name = location.to_string();
    let fields = Fields::new(&name, &header.metadata);
    let alignment = fields.size("general.alignment", 1 << 30)?.unwrap_or(32) as u64;
    if !alignment.is_power_of_two() {
        return Err(fields.wrong("general.alignment", "a power of two"));
    }
    let shards = limits::SHARDS as usize;
    let split = (fields.count("split.no", shards)?.unwrap_or(0), fields.count("split.count", shards)?.unwrap_or(1));
    let mut header_bytes = header.bytes.next_multiple_of(alignment);
    if header.entries.is_empty() {
        header_bytes = header_bytes.min(bytes.unwrap_or(u64::MAX));
    }
    let file = ModelFile { location, bytes, header_bytes, alignment };
    let mut tensors = header.entries.into_iter().map(|entry| place(entry, &file)).collect::<Result<Vec<_>>>()?;
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.values() > 0));
    tell_q2_0_apart(&mut tensors, &file);
    check_extents(&mut tensors, &file)?;
    Ok(Piece { file, metadata: header.metadata, tensors, split })
}

fn place(entry: header::Entry, file: &ModelFile) -> Result<Tensor> {
    let header::Entry { name, shape, type_id, offset } = entry;
    let invalid = |cause: String| Error::invalid(&file.location, format!("tensor `{name}` {cause}"));
    let values = shape.iter().try_fold(1u64, |values, &dimension| values.checked_mul(dimension));
    let values = values.filter(|&values| values <= limits::MODEL_SIZE);
    let values = values.ok_or_else(|| invalid(format!("has shape {shape:?}, past the limit of 2^56 values")))?;
    if offset > limits::MODEL_SIZE || !offset.is_multiple_of(file.alignment) {
        return Err(invalid(format!("has offset {offset}: out of range, or not aligned to {}", file.alignment)));
    }
    let (kind, bytes) = match BlockType::from_id(type_id) {
        Some(kind) => {
            let row = shape.last().copied().unwrap_or(1);
            let bytes = kind.checked_bytes(row).and(kind.checked_bytes(values));
            let ragged = || invalid(format!("has rows of {row} values, which are not whole {kind} blocks"));
            (TensorType::Block(kind), bytes.ok_or_else(ragged)?)
        }
        None => (TensorType::Unknown(type_id), 0),
    };
    let (role, layer) = classify(&name);
    Ok(Tensor { name, shape, kind, role, layer, file: 0, offset: file.header_bytes + offset, bytes })
}

/// Two layouts have Q2_0's number, and only the room between the sorted tensors says which a file has. It has the smaller
/// if that fills the room of each, and the larger overruns some.
fn tell_q2_0_apart(tensors: &mut [Tensor], file: &ModelFile) {
    let is_q2_0 = |tensor: &Tensor| tensor.kind == TensorType::Block(BlockType::Q2_0);
    let smaller_bytes = |tensor: &Tensor| {
        BlockType::PQ2_0.checked_bytes(*tensor.shape.last()?).and(BlockType::PQ2_0.checked_bytes(tensor.values()))
    };
    let ends = tensors.iter().skip(1).map(|next| next.offset).chain(file.bytes);
    let rooms = tensors.iter().zip(ends).map(|(tensor, end)| (tensor, end.saturating_sub(tensor.offset)));
    let mut rooms = rooms.filter(|(tensor, _)| is_q2_0(tensor));
    let fills = |(tensor, room): (&Tensor, u64)| {
        smaller_bytes(tensor).is_some_and(|bytes| (bytes..=bytes.next_multiple_of(file.alignment)).contains(&room))
    };
    if rooms.clone().any(|(tensor, room)| tensor.bytes > room) && rooms.all(fills) {
        for tensor in tensors.iter_mut().filter(|tensor| is_q2_0(tensor)) {
            if let Some(bytes) = smaller_bytes(tensor) {
                (tensor.kind, tensor.bytes) = (TensorType::Block(BlockType::PQ2_0), bytes);
            }
        }
    }
}

/// Sizes tensors of unknown type by the gap after them, and refuses overlaps. They are sorted as they lie.
fn check_extents(tensors: &mut [Tensor], file: &ModelFile) -> Result<()> {
    for index in 0..tensors.len() {
        let next = tensors.get(index + 1).map(|next| next.offset);
        let tensor = &mut tensors[index];
        if let TensorType::Unknown(_) = tensor.kind {
            let unsized_file = || Error::invalid(&file.location, "the server does not give the file's size");
            let gap = next.or(file.bytes).ok_or_else(unsized_file)?.saturating_sub(tensor.offset);
            tensor.bytes = gap.max(tensor.values().min(1));
        }
        if next.is_some_and(|next| tensor.offset + tensor.bytes > next) {
            let first = &tensors[index].name;
            let second = &tensors[index + 1].name;
            return Err(Error::invalid(&file.location, format!("tensors `{first}` and `{second}` overlap")));
        }
    }
    match (tensors.last().map(|last| last.offset + last.bytes), file.bytes) {
        (Some(needed), Some(bytes)) if needed > bytes => Err(truncated(&file.location, bytes, needed)),
        _ => Ok(()),
    }
}
