//! One file for each family. To add one, write its file and list it here.

pub mod bert;
pub mod deepseek;
pub mod gemma3;
pub mod gpt_oss;
pub mod llama;
pub mod mistral;
pub mod mixtral;
pub mod qwen2;
pub mod qwen3;
pub mod qwen4;
pub mod qwen_hybrid;
pub mod unknown;

use crate::family::Family;

pub static ALL: &[&Family] = &[
    &qwen3::DENSE,
    &qwen3::MOE,
    &qwen3::VL,
    &qwen3::VL_MOE,
    &qwen_hybrid::DENSE,
    &qwen_hybrid::MOE,
    &qwen_hybrid::NEXT,
    &qwen4::FLASH_NEXT,
    &qwen4::DENSE,
    &qwen4::MOE,
    &qwen2::FAMILY,
    &llama::FAMILY,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &gemma3::FAMILY,
    &gpt_oss::FAMILY,
    &deepseek::FAMILY,
    &bert::FAMILY,
];

/// The family of a config's `model_type`.
pub fn of_model_type(name: &str) -> &'static Family {
    find(|family| family.model_types.contains(&name.trim_end_matches("_text")))
}

/// The family of a class that a config's `architectures` lists.
pub fn of_class(name: &str) -> &'static Family {
    find(|family| family.class == Some(name))
}

/// The family of a GGUF's `general.architecture`.
pub fn of_architecture(name: &str) -> &'static Family {
    find(|family| family.architectures.contains(&name))
}

fn find(is_wanted: impl Fn(&Family) -> bool) -> &'static Family {
    ALL.iter().copied().find(|family| is_wanted(family)).unwrap_or(&unknown::FAMILY)
}
