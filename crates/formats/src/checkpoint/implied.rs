//! The tensor table of a config that comes without weights, in the types that it declares.

use safetensors::Dtype;
use tare_files::{Fields, Result, Tensor};
use tare_models::Weight;

use super::packing::{self, Packing};

/// Empty where the config declares a packing whose size is not known.
pub(super) fn tensors(weights: &[Weight], config: Fields) -> Result<Vec<Tensor>> {
    let packing = match packing::section(config)? {
        None => Packing::default(),
        Some(section) => match Packing::read(config, section)? {
            Some(packing) => packing,
            None => return Ok(Vec::new()),
        },
    };
    packed_by(&packing, weights, config)
}

/// For the weights that no packing takes in.
pub(super) fn unpacked(weights: &[Weight], config: Fields) -> Result<Vec<Tensor>> {
    packed_by(&Packing::default(), weights, config)
}

fn packed_by(packing: &Packing, weights: &[Weight], config: Fields) -> Result<Vec<Tensor>> {
    let dtype = dtype(config)?;
    let table = weights.iter().map(|weight| {
        let plain = (dtype.into(), weight.values() * (dtype.bitsize() as u64 / 8));
        let (kind, bytes) = packing.stored(weight).unwrap_or(plain);
        let Weight { name, shape, role, layer, .. } = weight.clone();
        Tensor { name, shape, kind, role, layer, file: 0, offset: 0, bytes }
    });
    Ok(table.collect())
}

fn dtype(config: Fields) -> Result<Dtype> {
    for keys in [Some(config), config.section("text_config")?].into_iter().flatten() {
        for key in ["dtype", "torch_dtype"] {
            match keys.text(key)?.map(|name| name.trim_start_matches("torch.")) {
                Some("bfloat16") => return Ok(Dtype::BF16),
                Some("float16") => return Ok(Dtype::F16),
                Some("float32") => return Ok(Dtype::F32),
                None | Some("auto") => {}
                Some(_) => return Err(keys.wrong(key, "bfloat16, float16 or float32")),
            }
        }
    }
    Ok(Dtype::BF16)
}
