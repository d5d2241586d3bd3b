//! A GGUF's tables, read into a [`Spec`].

pub(crate) mod export;
mod file_type;
mod tokenizer;
mod unread;

use std::cell::RefCell;

use serde_json::Value;
use tare_files::gguf::{Gguf, header};
use tare_files::{Error, Fields, Result, Role, limits, printable};
use tare_models::{Description, Design, GgufHeader, families, towers};

pub(crate) use self::tokenizer::text_assets;
use crate::spec::unapplied;
use crate::spec::{Format, Spec};

pub(crate) fn describe(Gguf { files, metadata, tensors }: Gguf) -> Result<Spec> {
    let origin = files[0].location.to_string();
    let fields = Fields::new(&origin, &metadata);
    let architecture = fields.text("general.architecture")?;
    let mut spec = Spec::new(origin.clone(), Format::Gguf, files, Vec::new())?;
    // The architecture decides by which names a tensor is found.
    spec.architecture = printable(architecture.unwrap_or(&spec.architecture));
    spec.set_tensors(tensors)?;
    spec.declared_mix = fields.get("general.file_type").and_then(Value::as_u64).map(file_type::file_type_name);
    let length = |key| fields.get(key).and_then(|array| array["length"].as_u64()).unwrap_or(0).min(limits::ARRAY_ITEMS);
    spec.tokenizer_size = Some((length(header::TOKENS), length(header::MERGES)));
    let Some(architecture) = architecture else {
        spec.incomplete = Some("`general.architecture` is missing".into());
        return Ok(spec);
    };
    let prefix = format!("{architecture}.");
    let family = families::of_architecture(architecture);
    let looked_up = RefCell::default();
    let keys = Fields { prefix: &prefix, looked_up: Some(&looked_up), ..fields };
    // What the tensors show can be reported even where the metadata is lacking, or follows other rules.
    let lacking = ["block_count", "embedding_length", "attention.head_count"].iter().any(|key| keys.get(key).is_none());
    match (family.from_gguf)(&GgufHeader::new(keys, &spec.tensors, &|name| spec.tensor(name))) {
        Ok(mut shape) => {
            if family.runs() {
                shape.obstacles.extend(unapplied::refusal(&unread::doubtful_keys(keys, &looked_up.borrow())));
            }
            spec.describe(Description::new(family, shape));
        }
        Err(Error::Invalid { cause, .. }) if lacking || !family.is_known() => {
            spec.incomplete = Some(printable(&format!("architecture `{architecture}`: {cause}")));
        }
        Err(error) => return Err(error),
    }
    if spec.takes(Design::Qwen) && spec.tensors.iter().any(|tensor| tensor.role == Role::Vision) {
        let keys = Fields { prefix: &format!("{prefix}vision."), ..fields };
        let tower = towers::from_own_gguf(keys, &spec.tensors, spec.hidden());
        spec.set_tower(tower.and_then(|tower| spec.own_tower(tower)));
    }
    Ok(spec)
}
