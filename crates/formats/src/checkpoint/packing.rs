//! How a quantised checkpoint's config says that its matrices are stored.

use regex::RegexSet;
use safetensors::Dtype;
use serde_json::Value;
use tare_files::{Fields, Result, Role, TensorType, printable};
use tare_models::Weight;
use tare_quant::{BlockScales, BlockType};

/// As a count of rows or columns: all of them.
const WHOLE: u64 = u64::MAX;
const FP8: TensorType = TensorType::Block(BlockType::F8_E4M3);
const INTEGERS: TensorType = TensorType::Plain(Dtype::I32);
const BYTES: TensorType = TensorType::Plain(Dtype::U8);
/// The roles of the matrices that most methods convert.
const LINEAR: &[Role] = &[Role::Attention, Role::FeedForward, Role::Experts];
/// Each method's key for the modules that it leaves as they are.
const SKIP_KEYS: [&str; 5] =
    ["modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "ignore", "exclude_modules"];

/// Values of `bits` each, and `group_bits` of scale and zero point for each group of rows and columns.
#[derive(Clone, Copy, PartialEq)]
struct Layout {
    kind: TensorType,
    bits: u64,
    group_rows: u64,
    group_columns: u64,
    group_bits: f64,
}

impl Layout {
    fn along_rows(kind: TensorType, bits: u64, group_columns: u64, group_bits: f64) -> Self {
        Self { kind, bits, group_rows: 1, group_columns, group_bits }
    }

    /// In the blocks that `key` gives, or else with one scale a matrix.
    fn in_blocks(self, keys: Fields, key: &str) -> Result<Self> {
        let (group_rows, group_columns) = match keys.counts(key, 1 << 20)?.as_deref() {
            Some(&[rows @ 1..=usize::MAX, columns @ 1..=usize::MAX]) => (rows as u64, columns as u64),
            _ => (WHOLE, WHOLE),
        };
        Ok(Self { group_rows, group_columns, ..self })
    }
}

/// The default packs nothing.
#[derive(Default)]
pub(super) struct Packing {
    layout: Option<Layout>,
    roles: &'static [Role],
    skipped: RegexSet,
}

/// The object that describes the packing, wherever the config has it.
pub(super) fn section<'a>(config: Fields<'a>) -> Result<Option<Fields<'a>>> {
    for keys in [Some(config), config.section("text_config")?].into_iter().flatten() {
        for key in ["quantization_config", "compression_config", "quantization"] {
            if keys.get(key).is_some_and(Value::is_object) {
                return keys.section(key);
            }
        }
    }
    Ok(None)
}

/// The method that packed the weights, in capitals.
pub(super) fn method_name(config: Fields) -> Result<Option<String>> {
    let Some(section) = section(config)? else { return Ok(None) };
    Ok(Some(method(config, section)?.map_or("an unnamed method".into(), |method| printable(&method.to_uppercase()))))
}

/// Whether the weights are FP8 with other scales than those that run.
pub(super) fn has_foreign_fp8_blocks(config: Fields) -> Result<bool> {
    let Some(section) = section(config)? else { return Ok(false) };
    Ok(method_name(config)?.as_deref() == Some("FP8")
        && section.counts("weight_block_size", 1 << 20)? != Some(vec![BlockScales::SIDE; 2]))
}

/// MLX and early bitsandbytes do not name themselves.
fn method<'a>(config: Fields<'a>, section: Fields<'a>) -> Result<Option<&'a str>> {
    let is_bitsandbytes = section.get("load_in_4bit").or(section.get("load_in_8bit")).is_some();
    let implied = is_bitsandbytes.then_some("bitsandbytes").or(config.get("quantization").map(|_| "mlx"));
    Ok(section.text("quant_method")?.or(implied))
}

impl Packing {
    /// `None` for a method, or a use of one, whose size is not known.
    pub fn read(config: Fields, keys: Fields) -> Result<Option<Self>> {
        let method = method(config, keys)?.unwrap_or_default().to_ascii_lowercase();
        let fp8 = Layout::along_rows(FP8, 8, WHOLE, 32.0);
        let layout = match method.as_str() {
            "fp8" => Some(fp8.in_blocks(keys, "weight_block_size")?),
            "fbgemm_fp8" => Some(fp8),
            "mxfp4" => Some(Layout::along_rows(TensorType::Block(BlockType::MXFP4), 4, 32, 8.0)),
            "bitsandbytes" => bitsandbytes(keys)?,
            "compressed-tensors" | "compressed_tensors" | "modelopt" => compressed_tensors(keys)?,
            "awq" | "gptq" | "auto-round" | "auto_round" | "" => grouped(keys, |bits| 16 + bits)?,
            "mlx" if keys.text("mode")?.is_none_or(|mode| mode == "affine") => grouped(keys, |_| 32)?,
            "mlx" => grouped(keys, |_| 8)?,
            _ => None,
        };
        let roles = match method.as_str() {
            "mxfp4" => &[Role::Experts],
            "mlx" => {
                &[Role::Attention, Role::FeedForward, Role::Experts, Role::Router, Role::Embedding, Role::Head][..]
            }
            _ if keys.get("lm_head") == Some(&Value::Bool(true)) => {
                &[Role::Attention, Role::FeedForward, Role::Experts, Role::Head]
            }
            _ => LINEAR,
        };
        // GPTQ's `dynamic`, AutoRound's `extra_config` and MLX's paths give single modules widths of their own.
        let mixes_widths = keys.map.iter().any(|(key, value)| {
            let names_modules = matches!(key.as_str(), "dynamic" | "extra_config") || key.contains('.');
            names_modules && value.as_object().is_some_and(|modules| !modules.is_empty()) && !key.ends_with(".gate")
        });
        let packing = |(layout, skipped)| Self { layout: Some(layout), roles, skipped };
        Ok(layout.zip(skipped(keys)).filter(|_| !mixes_widths).map(packing))
    }

    /// A tensor's type and its bytes, scales included. `None` for one that is left as it is.
    pub fn stored(&self, tensor: &Weight) -> Option<(TensorType, u64)> {
        let Layout { kind, bits, group_rows, group_columns, group_bits } = self.layout?;
        let &[.., rows, columns] = &tensor.shape[..] else { return None };
        let is_linear = tensor.name.ends_with(".weight") && !tensor.name.contains("conv1d");
        if !is_linear || !self.roles.contains(&tensor.role) || self.skipped.is_match(&module_name(tensor)) {
            return None;
        }
        let groups = tensor.values() / (rows * columns) * rows.div_ceil(group_rows) * columns.div_ceil(group_columns);
        Some((kind, (tensor.values() * bits + (groups as f64 * group_bits) as u64).div_ceil(8)))
    }
}

/// AWQ, GPTQ, MLX and the like. `group_bits` gives a group's overhead from the width of a value.
fn grouped(keys: Fields, group_bits: impl Fn(u64) -> u64) -> Result<Option<Layout>> {
    let group = group_size(keys)?;
    let bits = keys.number("bits")?.or(keys.number("w_bit")?).filter(|bits| (1.0..=16.0).contains(bits));
    let bits = bits.filter(|bits| bits.fract() == 0.0).map(|bits| bits as u64);
    Ok(bits.map(|bits| Layout::along_rows(INTEGERS, bits, group, group_bits(bits) as f64)))
}

/// A size of -1 means whole rows.
fn group_size(keys: Fields) -> Result<u64> {
    let size = keys.number("group_size")?.or(keys.number("q_group_size")?);
    Ok(size.filter(|&size| size >= 1.0).map_or(WHOLE, |size| size as u64))
}

fn bitsandbytes(keys: Fields) -> Result<Option<Layout>> {
    let loads = |key: &str| -> Result<bool> { Ok(keys.flag(key)?.or(keys.flag(&format!("_{key}"))?) == Some(true)) };
    // Double quantisation stores each block's scale in a byte, with an f32 for every 256 of those.
    let scale_bits = if keys.flag("bnb_4bit_use_double_quant")? == Some(true) { 8.0 + 32.0 / 256.0 } else { 32.0 };
    let eight_bits = loads("load_in_8bit")?.then_some(Layout::along_rows(TensorType::Plain(Dtype::I8), 8, WHOLE, 32.0));
    Ok(loads("load_in_4bit")?.then_some(Layout::along_rows(BYTES, 4, 64, scale_bits)).or(eight_bits))
}

/// Known only where every group of the config packs every linear layer in the same way, with no sparsity.
fn compressed_tensors(keys: Fields) -> Result<Option<Layout>> {
    let is_sparse = keys.get("sparsity_config").is_some_and(|it| it["format"].as_str().is_some_and(|it| it != "dense"));
    let Some(groups) = keys.section("config_groups")?.filter(|_| !is_sparse) else { return Ok(None) };
    let mut layouts = Vec::new();
    for name in groups.map.keys() {
        let group = groups.section(name)?.filter(|group| group.get("targets").is_none_or(|it| it[0] == "Linear"));
        let Some(weights) = group.map(|group| group.section("weights")).transpose()?.flatten() else { return Ok(None) };
        let bits = weights.size("num_bits", 16)?.unwrap_or(8) as u64;
        let zero_bits = if weights.flag("symmetric")? == Some(false) { bits as f64 } else { 0.0 };
        let layout = match (weights.text("type")?, bits, keys.text("format")?) {
            (_, _, Some("dense")) => return Ok(None),
            (Some("float"), 8, _) => Layout::along_rows(FP8, 8, group_size(weights)?, 16.0),
            (Some("float"), _, _) => Layout::along_rows(BYTES, bits, group_size(weights)?, 8.0),
            // These formats give each value a byte, however few of its bits it uses.
            (_, _, Some("int-quantized" | "naive-quantized")) => {
                Layout::along_rows(TensorType::Plain(Dtype::I8), 8, group_size(weights)?, 16.0 + zero_bits)
            }
            _ => Layout::along_rows(INTEGERS, bits, group_size(weights)?, 16.0 + zero_bits),
        };
        let by_block = matches!(weights.text("strategy")?, Some("block" | "tensor"));
        layouts.push(if by_block { layout.in_blocks(weights, "block_structure")? } else { layout });
    }
    Ok(layouts.first().copied().filter(|first| layouts.iter().all(|layout| layout == first)))
}

/// Matches the modules that are left as they are. An entry is a run of a module's dotted parts, in which `*` stands
/// for anything, or a regular expression after `re:`. `None` if one cannot be read.
fn skipped(keys: Fields) -> Option<RegexSet> {
    let entries = SKIP_KEYS.iter().filter_map(|key| keys.get(key)?.as_array()).flatten().filter_map(Value::as_str);
    let pattern = |entry: &str| match entry.replace("language_model.", "").strip_prefix("re:") {
        Some(expression) => format!("^(?:{expression})"),
        None => {
            let parts = regex::escape(entry.replace("language_model.", "").trim_end_matches('.'));
            format!(r"(?:^|\.){}(?:\.|$)", parts.replace(r"\*", ".*"))
        }
    };
    RegexSet::new(entries.map(pattern)).ok()
}

/// What a checkpoint calls the module that holds a tensor. A layer's first expert stands for them all.
fn module_name(tensor: &Weight) -> String {
    tensor.in_checkpoint.replace("{expert}", "0").trim_end_matches(".weight").into()
}
