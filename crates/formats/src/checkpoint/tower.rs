//! The image tower that a checkpoint's config describes.

use serde_json::{Map, Value};
use tare_files::{Fields, Location, Opener, Result, Role, optional};
use tare_models::{Design, towers};

use super::file_names::{IMAGE_PROCESSOR, PROCESSOR};
use super::implied;
use crate::spec::{Format, Spec};

/// `None` where the model has none of a design that is known.
fn design(spec: &Spec, config: Fields) -> Option<Design> {
    config.get("vision_config")?;
    towers::of_model_type(&spec.architecture).filter(|&design| spec.takes(design))
}

pub(super) fn attach(spec: &mut Spec, opener: &Opener, entry: &Location, config: Fields) {
    if let Some(design) = design(spec, config)
        && spec.tensors.iter().any(|tensor| tensor.role == Role::Vision)
    {
        spec.set_tower(stored(spec, design, opener, entry, config));
    }
}

/// For a config alone.
pub(super) fn attach_implied(spec: &mut Spec, config: Fields) {
    if let Some(design) = design(spec, config) {
        spec.set_tower(computed(spec, design, config));
    }
}

fn stored(spec: &Spec, design: Design, opener: &Opener, entry: &Location, config: Fields) -> Result<Spec> {
    let read = |name| optional(opener.open(&entry.sibling(name)?))?.map(|stream| stream.json()).transpose();
    let (name, keys) = match read(PROCESSOR)?.and_then(|mut all| all.remove("image_processor")) {
        Some(Value::Object(keys)) => (PROCESSOR, keys),
        _ => (IMAGE_PROCESSOR, read(IMAGE_PROCESSOR)?.unwrap_or_default()),
    };
    spec.own_tower(towers::from_config(design, config, Fields::new(name, &keys), spec.hidden())?)
}

fn computed(spec: &Spec, design: Design, config: Fields) -> Result<Spec> {
    let model = towers::from_config(design, config, Fields::new(config.file, &Map::new()), spec.hidden())?;
    let tensors = implied::unpacked(&model.weights, config)?;
    let mut tower = Spec::new(format!("{}'s image tower", spec.origin), Format::Config, Vec::new(), tensors)?;
    tower.describe(model);
    tower.check_runs()?;
    Ok(tower)
}
