//! Safetensors, in one file or in shards with an index, as one table of tensors.

use std::collections::BTreeSet;
use std::io::Read;

use safetensors::tensor::Metadata;
use tare_hub::{Error, Result, optional};

use crate::fields::Fields;
use crate::limits;
use crate::location::Location;
use crate::role::classify;
use crate::sniff::Content;
use crate::stream::{OpenFile, Opener};
use crate::tensor::{ModelFile, Tensor, truncated};

pub const INDEX: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    /// The index, or the only file.
    pub entry: Location,
    pub files: Vec<ModelFile>,
    pub tensors: Vec<Tensor>,
}

/// Reads the checkpoint that a safetensors file belongs to.
pub fn read_around(opener: &Opener, stream: OpenFile) -> Result<Checkpoint> {
    let file = stream.location.clone();
    let name = stream.location.file_name();
    let index = file.sibling(INDEX)?;
    let is_shard = name.contains("-of-");
    // A server may answer anything for a file that it lacks, so it is asked only where an index is likely.
    if (is_shard || file.local().is_ok())
        && let Some(listing) = optional(opener.open(&index))?
    {
        let shards = shard_names(listing)?;
        if shards.contains(&name) {
            return read_shards(opener, &index, &shards);
        }
    } else if is_shard && !name.contains("-of-00001") {
        return Err(Error::missing(index, format!("the index is missing, and {name} is only one shard")));
    }
    let (piece, tensors) = read_header(stream, 0)?;
    Ok(Checkpoint { entry: file, files: vec![piece], tensors })
}

pub fn read_indexed(opener: &Opener, index: OpenFile) -> Result<Checkpoint> {
    let location = index.location.clone();
    read_shards(opener, &location, &shard_names(index)?)
}

/// The files that an index names, each once.
pub fn shard_names(index: OpenFile) -> Result<Vec<String>> {
    let file = index.location.to_string();
    let index = index.json()?;
    let fields = Fields::new(&file, &index);
    let files = fields.section("weight_map")?.ok_or_else(|| fields.absent("weight_map"))?.map.values();
    let shards: Option<BTreeSet<_>> = files.map(|name| name.as_str().map(String::from)).collect();
    let shards = shards.filter(|shards| (1..=limits::SHARDS).contains(&(shards.len() as u64)));
    shards
        .map(Vec::from_iter)
        .ok_or_else(|| fields.wrong("weight_map", &format!("tensors in 1 to {} files", limits::SHARDS)))
}

fn read_shards(opener: &Opener, index: &Location, shards: &[String]) -> Result<Checkpoint> {
    let mut files = Vec::new();
    let mut tensors = Vec::new();
    for name in shards {
        let location = index.sibling(name)?;
        let absent = || Error::missing(&location, "this shard is in the index, but is missing");
        let (file, found) = read_header(optional(opener.open(&location))?.ok_or_else(absent)?, files.len())?;
        files.push(file);
        tensors.extend(found);
        if tensors.len() as u64 > limits::TENSORS {
            return Err(Error::invalid(location, format!("the shards pass the limit of {} tensors", limits::TENSORS)));
        }
    }
    Ok(Checkpoint { entry: index.clone(), files, tensors })
}

fn read_header(mut stream: OpenFile, file: usize) -> Result<(ModelFile, Vec<Tensor>)> {
    if stream.content()? != Content::Safetensors {
        return Err(Error::invalid(&stream.location, "not a safetensors file"));
    }
    let OpenFile { location, bytes, mut reader } = stream;
    let mut length = [0; 8];
    reader.read_exact(&mut length).map_err(|cause| Error::io(&location, cause))?;
    let length = u64::from_le_bytes(length);
    let most = limits::HEADER_BYTES;
    if length > most {
        return Err(Error::invalid(location, format!("the header claims {length} bytes, past the limit of {most}")));
    }
    let mut json = Vec::new();
    let header_bytes = 8 + length;
    reader.take(length).read_to_end(&mut json).map_err(|cause| Error::io(&location, cause))?;
    if (json.len() as u64) < length {
        return Err(truncated(&location, 8 + json.len() as u64, header_bytes));
    }
    // Deserialising checks that the tensors tile the data, and that each one's size follows from its shape.
    let metadata: Metadata = serde_json::from_slice(&json)
        .map_err(|cause| Error::invalid(&location, format!("the safetensors header is invalid: {cause}")))?;
    let needed = header_bytes.saturating_add(metadata.data_len() as u64);
    if let Some(bytes) = bytes.or(Some(limits::MODEL_SIZE)).filter(|&bytes| bytes < needed) {
        return Err(truncated(&location, bytes, needed));
    }
    let describe = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let ((role, layer), (start, end)) = (classify(&name), info.data_offsets);
        let shape = info.shape.iter().map(|&dimension| dimension as u64).collect();
        let offset = header_bytes + start as u64;
        let bytes = (end - start) as u64;
        Tensor { name, shape, kind: info.dtype.into(), role, layer, file, offset, bytes }
    };
    let mut tensors: Vec<Tensor> = metadata.tensors().into_iter().map(describe).collect();
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
    Ok((ModelFile { location, bytes, header_bytes, alignment: 1 }, tensors))
}
