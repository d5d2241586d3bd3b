//! A transformers checkpoint (safetensors beside a `config.json`), or a config alone, read into a [`Spec`].

mod config;
mod implied;
mod packing;
mod passed_over;
mod rope;
mod tokenizer;
mod vision;

use std::collections::BTreeSet;
use std::io::Read;

use safetensors::tensor::Metadata;
use serde_json::{Map, Value};

pub(crate) use self::tokenizer::{text_assets, tokenizer_files};
use crate::blueprint::Family;
use crate::error::{Error, Result, optional, printable};
use crate::fields::Fields;
use crate::location::{Location, Opener, Stream};
use crate::sniff::{Content, sniff};
use crate::spec::{Format, ModelFile, Spec, truncated};
use crate::tensor::{Role, Tensor};
use crate::{limits, names};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const SPLIT_TOKENIZER: [&str; 2] = ["vocab.json", "merges.txt"];
pub(crate) const SIDECARS: [&str; 6] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// Reads the checkpoint that a safetensors file belongs to.
pub(crate) fn read_around(opener: &Opener, stream: Stream) -> Result<Spec> {
    let (file, name) = (stream.location.clone(), stream.location.file_name());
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
    assemble(opener, &file, vec![piece], tensors)
}

pub(crate) fn read_indexed(opener: &Opener, index: Stream) -> Result<Spec> {
    let location = index.location.clone();
    read_shards(opener, &location, &shard_names(index)?)
}

pub(crate) fn read_config(stream: Stream) -> Result<Spec> {
    let origin = stream.location.to_string();
    let config = stream.json()?;
    let mut spec = Spec::new(origin.clone(), Format::Config, Vec::new(), Vec::new())?;
    describe(&mut spec, &config)?;
    if spec.architecture == "unknown" {
        return Err(Error::invalid(origin, "this JSON is not a model's config: it has no `model_type`"));
    }
    if let Some(blueprint) = &spec.blueprint {
        spec.set_tensors(implied::tensors(blueprint, Fields::new(&origin, &config))?)?;
    }
    Ok(spec)
}

pub(crate) fn shard_names(index: Stream) -> Result<BTreeSet<String>> {
    let file = index.location.to_string();
    let index = index.json()?;
    let fields = Fields::new(&file, &index);
    let files = fields.section("weight_map")?.ok_or_else(|| fields.absent("weight_map"))?.map.values();
    let shards: Option<BTreeSet<_>> = files.map(|name| name.as_str().map(String::from)).collect();
    let shards = shards.filter(|shards| (1..=limits::SHARDS).contains(&(shards.len() as u64)));
    shards.ok_or_else(|| fields.wrong("weight_map", &format!("tensors in 1 to {} files", limits::SHARDS)))
}

fn read_shards(opener: &Opener, index: &Location, shards: &BTreeSet<String>) -> Result<Spec> {
    let (mut files, mut tensors) = (Vec::new(), Vec::new());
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
    assemble(opener, index, files, tensors)
}

fn assemble(opener: &Opener, entry: &Location, files: Vec<ModelFile>, tensors: Vec<Tensor>) -> Result<Spec> {
    let mut spec = Spec::new(entry.to_string(), Format::Safetensors, files, tensors)?;
    if entry.local().is_ok_and(|path| tokenizer_files(path).is_none()) {
        spec.tokenizer_size = Some((0, 0));
    }
    let location = entry.sibling(CONFIG)?;
    match optional(opener.open(&location))? {
        Some(stream) => {
            spec.origin = location.to_string();
            describe(&mut spec, &stream.json()?)?;
        }
        None => spec.incomplete = Some(format!("there is no {CONFIG} beside it")),
    }
    Ok(spec)
}

/// Fills in what a config says.
fn describe(spec: &mut Spec, config: &Map<String, Value>) -> Result<()> {
    let origin = spec.origin.clone();
    let fields = Fields::new(&origin, config);
    let Some(model_type) = config::model_type(fields)? else {
        spec.incomplete = Some("`model_type` is missing".into());
        return Ok(());
    };
    spec.architecture = printable(model_type);
    spec.quantization = config::quantization(fields)?;
    let family = Family::of_model_type(model_type);
    let lacks_head = spec.format != Format::Config && spec.tensors.iter().all(|tensor| tensor.role != Role::Head);
    match config::blueprint(family, fields, lacks_head) {
        Ok(mut blueprint) => {
            // A bare decoder, saved without a head. Qwen3-Embedding's config calls it a language model all the same.
            if lacks_head && spec.tensor("embed_tokens.weight").is_some() {
                (blueprint.embeds, blueprint.tied) = (true, true);
            }
            if family.runs() {
                passed_over::in_config(fields);
            }
            let layers = blueprint.layers.len();
            if spec.tensors.iter().any(|tensor| tensor.role.is_resident() && tensor.layer >= Some(layers)) {
                blueprint.obstacles.push(format!("it has tensors beyond the {layers} layers of its config"));
            }
            spec.set_blueprint(blueprint);
        }
        Err(Error::Invalid { cause, .. }) if family == Family::Unknown => {
            spec.incomplete = Some(printable(&format!("architecture `{model_type}`: {cause}")));
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

fn read_header(mut stream: Stream, file: usize) -> Result<(ModelFile, Vec<Tensor>)> {
    if sniff(&mut stream)? != Content::Safetensors {
        return Err(Error::invalid(&stream.location, "not a safetensors file"));
    }
    let Stream { location, bytes, mut reader } = stream;
    let mut length = [0; 8];
    reader.read_exact(&mut length).map_err(|cause| Error::io(&location, cause))?;
    let (length, most) = (u64::from_le_bytes(length), limits::HEADER_BYTES);
    if length > most {
        return Err(Error::invalid(location, format!("the header claims {length} bytes, past the limit of {most}")));
    }
    let (mut json, header_bytes) = (Vec::new(), 8 + length);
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
        let ((role, layer), (start, end)) = (names::classify(&name), info.data_offsets);
        let shape = info.shape.iter().map(|&dimension| dimension as u64).collect();
        let (offset, bytes) = (header_bytes + start as u64, (end - start) as u64);
        Tensor { name, shape, kind: info.dtype.into(), role, layer, file, offset, bytes }
    };
    let mut tensors: Vec<Tensor> = metadata.tensors().into_iter().map(describe).collect();
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
    Ok((ModelFile { location, bytes, header_bytes, alignment: 1 }, tensors))
}
