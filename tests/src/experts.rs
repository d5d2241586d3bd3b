//! A mixture with more experts than the fixtures have, so that a cache of them can be too small.

use std::fs;

use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// A checkpoint with random weights, in the shape of a fixture but for 48 experts and the keys of `more`.
pub fn many_experts(fixture: &str, more: Value) -> TempDir {
    let folder = crate::copy_of(fixture);
    let config = folder.path().join("config.json");
    crate::edit_json(&config, |config| {
        config["num_experts"] = 48.into();
        config["num_experts_per_tok"] = 4.into();
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    });
    let model = tare_formats::Spec::open(config).unwrap().description().unwrap();
    let mut random = SmallRng::seed_from_u64(1);
    let mut header = Map::new();
    let mut data = Vec::new();
    for weight in &model.weights {
        let shape = &weight.shape[usize::from(weight.experts().is_some())..];
        let is_taps = weight.name.contains("conv1d");
        let shape = if is_taps { vec![shape[0], 1, shape[1]] } else { shape.to_vec() };
        let reach = if shape.len() == 1 { 1.0 } else { 2.0 / (weight.columns() as f32).sqrt() };
        for expert in 0..weight.experts().unwrap_or(1) {
            let start = data.len();
            let values = (0..shape.iter().product::<u64>()).map(|_| f16::from_f32(random.random_range(-reach..reach)));
            data.extend(values.flat_map(f16::to_le_bytes));
            let entry = json!({"dtype": "F16", "shape": shape, "data_offsets": [start, data.len()]});
            header.insert(weight.in_checkpoint.replace("{expert}", &expert.to_string()), entry);
        }
    }
    let header = Value::Object(header).to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    // Some fixtures have a GGUF of the old shape beside it.
    let _ = fs::remove_file(folder.path().join("model.gguf"));
    folder
}
