//! A transformers checkpoint (safetensors beside a `config.json`), or a config alone, read into a [`Spec`].

mod file_names;
mod hashing;
mod implied;
mod packing;
mod tokenizer;
mod tower;
mod unread;

use serde_json::{Map, Value};
use tare_files::safetensors::Checkpoint;
use tare_files::{Error, Fields, OpenFile, Opener, Result, Role, optional, printable};
use tare_models::names::{self, Name};
use tare_models::{Config, Description, Family, Pooling, Shape, families};

use self::file_names::HADAMARD_MANIFEST;
pub(crate) use self::file_names::{CONFIG, SIDECARS, SPLIT_TOKENIZER, TOKENIZER};
pub(crate) use self::tokenizer::{text_assets, tokenizer_files};
use crate::spec::unapplied;
use crate::spec::{Format, Spec};

pub(crate) fn describe(opener: &Opener, Checkpoint { entry, files, tensors }: Checkpoint) -> Result<Spec> {
    let mut spec = Spec::new(entry.to_string(), Format::Safetensors, files, tensors)?;
    if entry.local().is_ok_and(|path| tokenizer_files(path).is_none()) {
        spec.tokenizer_size = Some((0, 0));
    }
    let location = entry.sibling(CONFIG)?;
    match optional(opener.open(&location))? {
        Some(stream) => {
            spec.origin = location.to_string();
            let config = stream.json()?;
            apply_config(&mut spec, &config)?;
            tower::attach(&mut spec, opener, &entry, Fields::new(&location.to_string(), &config));
        }
        None => spec.incomplete = Some(format!("there is no {CONFIG} beside it")),
    }
    hashing::take_stored(&mut spec)?;
    if entry.local().is_ok_and(|path| path.with_file_name(HADAMARD_MANIFEST).exists()) {
        spec.refuse(format!("its weights are rotated, as {HADAMARD_MANIFEST} says, and tare does not undo that"));
    }
    // sentence-transformers keeps there how a text's states become one.
    if let Some(model) = spec.description().filter(|model| model.shape.pooling.is_some())
        && let Some(stream) = optional(opener.open(&entry.sibling("1_Pooling/config.json")?))?
        && !pools_last_token(&stream.json()?)
    {
        spec.describe(Description::new(model.family, Shape { pooling: None, ..model.shape.clone() }));
    }
    Ok(spec)
}

/// Older versions have a flag for each mode, and newer ones name it.
fn pools_last_token(pooling: &Map<String, Value>) -> bool {
    pooling.iter().all(|(key, value)| match key.as_str() {
        "pooling_mode" => value == "lasttoken",
        "pooling_mode_lasttoken" => value != false,
        other => !other.starts_with("pooling_mode_") || value != true,
    })
}

pub(crate) fn describe_config(stream: OpenFile) -> Result<Spec> {
    let origin = stream.location.to_string();
    Spec::of_config(&origin, &stream.json()?)
}

impl Spec {
    /// The model that a `config.json` with these keys describes.
    #[doc(hidden)]
    pub fn of_config(name: &str, config: &Map<String, Value>) -> Result<Self> {
        let mut spec = Self::new(name.into(), Format::Config, Vec::new(), Vec::new())?;
        spec.name = printable(name);
        apply_config(&mut spec, config)?;
        if spec.architecture == "unknown" {
            return Err(Error::invalid(name, "this JSON is not a model's config: it has no `model_type`"));
        }
        if let Some(model) = spec.description() {
            spec.set_tensors(implied::tensors(&model.weights, Fields::new(name, config))?)?;
        }
        tower::attach_implied(&mut spec, Fields::new(name, config));
        Ok(spec)
    }
}

fn class_of<'a>(config: Fields<'a>) -> Result<Option<&'a str>> {
    Ok(config.list("architectures")?.and_then(|classes| classes.first()?.as_str()))
}

fn apply_config(spec: &mut Spec, config: &Map<String, Value>) -> Result<()> {
    let origin = spec.origin.clone();
    let config = Fields::new(&origin, config);
    let by_class =
        class_of(config)?.map(|class| families::of_class(class).model_types.first().copied().unwrap_or(class));
    let Some(model_type) = config.text("model_type")?.or(by_class) else {
        spec.incomplete = Some("`model_type` is missing".into());
        return Ok(());
    };
    spec.architecture = printable(model_type);
    spec.quantization = packing::method_name(config)?;
    let family = families::of_model_type(model_type);
    match shape(spec, family, config) {
        Ok(shape) => spec.describe(Description::new(family, shape)),
        Err(Error::Invalid { cause, .. }) if !family.is_known() => {
            spec.incomplete = Some(printable(&format!("architecture `{model_type}`: {cause}")));
        }
        Err(error) => return Err(error),
    }
    if family.runs() {
        let sections = [Some(config), config.section("text_config")?].into_iter().flatten();
        let stock_class = family.class.unwrap_or_default();
        let doubtful = Vec::from_iter(sections.flat_map(|keys| unread::doubtful_keys(keys, stock_class)));
        if let Some(cause) = unapplied::refusal(&doubtful) {
            spec.refuse(cause);
        }
    }
    Ok(())
}

/// What the family reads from the config, with what the tensors add.
fn shape(spec: &Spec, family: &Family, outer: Fields) -> Result<Shape> {
    let mut filled = outer.section("text_config")?.unwrap_or(outer).map.clone();
    for &(key, value) in family.defaults {
        filled.entry(key).or_insert(value.into());
    }
    let lacks_head = spec.format != Format::Config && spec.tensors.iter().all(|tensor| tensor.role != Role::Head);
    let mut shape = (family.from_config)(&Config { keys: Fields::new(outer.file, &filled), outer, lacks_head })?;
    // A bare decoder, saved without a head. Qwen3-Embedding's config calls it a language model all the same.
    if lacks_head && spec.tensor("embed_tokens.weight").is_some() {
        shape.embeds = true;
        shape.tied = true;
    }
    let classifies =
        spec.tensor("score.weight").is_some() || class_of(outer)?.is_some_and(|it| it.ends_with("Classification"));
    if shape.embeds && !classifies && spec.architecture == "qwen3" {
        shape.pooling = Some(Pooling::Embedding);
    }
    if packing::has_foreign_fp8_blocks(outer)? {
        shape.obstacles.push("its FP8 `weight_block_size` is not Qwen's, [128, 128]; use the model's GGUF".into());
    }
    let side = |name: Name, axis: usize| spec.named(&name.in_checkpoint(Some(0)))?.shape.get(axis).copied();
    let sides = [side(names::ALL_GATES_AND_UPS, 1), side(names::ALL_DOWNS, 2)];
    shape.has_transposed_experts = family.is(&families::qwen3::VL_MOE) && sides == [Some(shape.hidden as u64); 2];
    let layers = shape.layers.len();
    if spec.tensors.iter().any(|tensor| tensor.role.is_resident() && tensor.layer >= Some(layers)) {
        shape.obstacles.push(format!("it has tensors beyond the {layers} layers of its config"));
    }
    Ok(shape)
}
