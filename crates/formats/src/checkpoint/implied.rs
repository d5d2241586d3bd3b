//! The tensor table of a config that comes without weights, in the types that it declares.

use safetensors::Dtype;
use tare_quant::BlockType;

use crate::blueprint::Blueprint;
use crate::error::Result;
use crate::expected::Expected;
use crate::fields::Fields;
use crate::tensor::{Role, Tensor, TensorType};

/// How a `quantization_config` stores the matrices that it converts.
#[derive(Clone, Copy)]
enum Packing {
    /// A byte a value, and an f32 scale for each block of rows and columns.
    Fp8 { rows: u64, columns: u64 },
    /// Experts only.
    Mxfp4,
    /// AWQ, GPTQ and the like: integers, with a 16-bit scale and a zero point for each group of a row.
    Grouped { bits: u64, group: u64 },
}

pub(super) fn tensors(blueprint: &Blueprint, config: Fields) -> Result<Vec<Tensor>> {
    let (dtype, packing) = (dtype(config)?, packing(config)?);
    let table = blueprint.expected().unwrap_or_default().into_iter().map(|expected| {
        let plain = (dtype.into(), expected.values() * (dtype.bitsize() as u64 / 8));
        let (kind, bytes) = packing.and_then(|packing| packed(&expected, packing)).unwrap_or(plain);
        let Expected { name, shape, role, layer, .. } = expected;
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

fn packing(config: Fields) -> Result<Option<Packing>> {
    let Some(keys) = config.section("quantization_config")? else { return Ok(None) };
    let method = keys.text("quant_method")?.unwrap_or_default().to_ascii_lowercase();
    Ok(match (method.as_str(), keys.counts("weight_block_size", 1 << 20)?.as_deref()) {
        ("fp8", Some(&[rows @ 1..=usize::MAX, columns @ 1..=usize::MAX])) => {
            Some(Packing::Fp8 { rows: rows as u64, columns: columns as u64 })
        }
        ("fp8", _) => Some(Packing::Fp8 { rows: u64::MAX, columns: u64::MAX }),
        ("mxfp4", _) => Some(Packing::Mxfp4),
        _ => {
            // A group size of -1 means whole rows.
            let group = keys.number("group_size")?.filter(|&group| group >= 1.0).map_or(u64::MAX, |group| group as u64);
            keys.size("bits", 16)?.map(|bits| Packing::Grouped { bits: bits as u64, group })
        }
    })
}

fn packed(expected: &Expected, packing: Packing) -> Option<(TensorType, u64)> {
    let converted = matches!(expected.role, Role::Attention | Role::FeedForward | Role::Experts);
    let (&[.., rows, columns], true) = (&expected.shape[..], converted && expected.name.ends_with(".weight")) else {
        return None;
    };
    let values = expected.values();
    match packing {
        Packing::Fp8 { rows: tall, columns: wide } => {
            let scales = values / (rows * columns) * rows.div_ceil(tall) * columns.div_ceil(wide);
            Some((TensorType::Block(BlockType::F8_E4M3), values + 4 * scales))
        }
        Packing::Mxfp4 if expected.role == Role::Experts => {
            Some((TensorType::Block(BlockType::MXFP4), BlockType::MXFP4.checked_bytes(values)?))
        }
        Packing::Mxfp4 => None,
        Packing::Grouped { bits, group } => {
            let groups = values / columns * columns.div_ceil(group);
            Some((TensorType::Plain(Dtype::I32), (values * bits + groups * (16 + bits)).div_ceil(8)))
        }
    }
}
