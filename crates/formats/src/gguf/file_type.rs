//! `general.file_type`, which names a GGUF's mix of types.

/// llama.cpp's name for each `general.file_type`.
#[rustfmt::skip]
pub(super) const FILE_TYPES: [&str; 42] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "", "Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L",
    "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ2_XXS", "IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ3_M", "IQ2_S", "IQ2_M", "IQ4_XS", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0",
    "MXFP4_MOE", "NVFP4", "Q1_0", "Q2_0",
];

pub(super) fn file_type_name(id: u64) -> String {
    let name = usize::try_from(id).ok().and_then(|id| FILE_TYPES.get(id)).filter(|name| !name.is_empty());
    name.map_or_else(|| format!("file type {id}"), |name| name.to_string())
}
