//! Qwen3.8-Flash-Next, and Qwen4 and Qwen4-MoE, which are made of its parts.
//!
//! The mixers and feed-forwards are Qwen3.5's. Around them, the residual is several *streams* that each block reads a blend
//! of; attention sees only what an *index* chooses; and a table of *n-grams* adds to the streams before an early layer.

use tare_files::limits::{HEAD_DIM, HEADS, HIDDEN, LAYERS, VOCAB, WIDTH};
use tare_files::{Fields, Result};

use super::qwen_hybrid::{self, TILED, feed_forward_with_shared, mixer};
use crate::counted;
use crate::export::{Export, Key};
use crate::family::Family;
use crate::headers::{Config, GgufHeader};
use crate::names::{INDEX_KEY, INDEX_QUERY, NGRAM_TABLE, Name};
use crate::ngrams::{Hashing, Ngrams, Recipe};
use crate::program::{Focus, Value};
use crate::shape::{Activation, IndexHeads, Shape, Streams};
use crate::weight::Change;
use crate::writer::Writer;

const MOST_STREAMS: usize = 64;
const MOST_TABLES: usize = 8;
const MOST_NGRAM_TOKENS: usize = 8;
const MOST_HEADS_AN_NGRAM: usize = 16;
const MOST_TAPS: usize = 64;
const MOST_HEAD_ROWS: usize = 1 << 28;

/// The tensors by which a block reads the streams, and writes to them.
struct Connection {
    norm: Name,
    down: Name,
    up: Name,
    inject: Name,
    /// Only in a GGUF: `inject` under `down`.
    merged: Name,
}

macro_rules! connection {
    ($gguf:literal, $checkpoint:literal) => {
        Connection {
            norm: Name(concat!($gguf, "_norm.weight"), concat!($checkpoint, ".hc_norm.weight")),
            down: Name(concat!($gguf, "_down.weight"), concat!($checkpoint, ".input_mix_weight_down.weight")),
            up: Name(concat!($gguf, "_up.weight"), concat!($checkpoint, ".input_mix_weight_up.weight")),
            inject: Name(concat!($gguf, "_inject.weight"), concat!($checkpoint, ".block_inject_weight.weight")),
            merged: Name(concat!($gguf, "_down_inject.weight"), ""),
        }
    };
}

const OF_MIXER: Connection = connection!("hc_attn", "attn_hyper_connection");
const OF_FEED_FORWARD: Connection = connection!("hc_ffn", "mlp_hyper_connection");
const OF_HEAD: Connection = connection!("output_hc", "model.hyper_connection_mixer");
const INDEX_QUERY_NORM: Name = Name("indexer.q_norm.weight", "self_attn.indexer.q_layernorm.weight");
const INDEX_KEY_NORM: Name = Name("indexer.k_norm.weight", "self_attn.indexer.k_layernorm.weight");
/// `<|image_pad|>` in the published vocabulary.
const IMAGE_TOKEN: usize = 248_056;

const NGRAM_KEY: Name = Name("ple_key.weight", "ple.key_proj.weight");
const NGRAM_VALUE: Name = Name("ple_value.weight", "ple.value_proj.weight");
const NGRAM_KEY_NORM: Name = Name("ple_norm_key.weight", "ple.norm_key.weight");
const NGRAM_QUERY_NORM: Name = Name("ple_norm_query.weight", "ple.norm_query.weight");
const NGRAM_RESULT_NORM: Name = Name("ple_norm_conv.weight", "ple.norm_conv.weight");
const NGRAM_CONVOLUTION: Name = Name("ple_conv1d.weight", "ple.conv1d.weight");

pub static FLASH_NEXT: Family = Family {
    model_types: &["qwen4_exp"],
    class: Some("Qwen4ExpForCausalLM"),
    architectures: &["qwen4exp"],
    defaults: &[("full_attention_interval", 4), ("head_dim", 256)],
    from_config,
    from_gguf,
    write,
    write_predictor: None,
    export: Some(export),
};

pub static MOE: Family =
    Family { model_types: &["qwen4_moe"], class: Some("Qwen4MoeForCausalLM"), architectures: &[], ..FLASH_NEXT };

pub static DENSE: Family = Family {
    model_types: &["qwen4"],
    class: Some("Qwen4ForCausalLM"),
    defaults: &[("full_attention_interval", 4), ("head_dim", 256), ("indexer_n_heads", 16)],
    export: Some(|_| Err("a dense Qwen4")),
    ..MOE
};

fn write(p: &Writer) {
    let (Some(streams), Some(index)) = (p.shape.streams, p.shape.index) else {
        unreachable!("both readers give these")
    };
    let p = p.with_norms(Change::PlusOne);
    let mut residual = p.repeat(p.embed(), streams.count);
    for (number, (p, layer)) in p.layers().enumerate() {
        if let Some(ngrams) = p.shape.ngrams.iter().find(|ngrams| ngrams.layer == number) {
            residual = p.add(residual, ngram_features(&p, residual, ngrams, streams.count));
        }
        residual = connected(&p, residual, &OF_MIXER, streams, |x| {
            let chosen = layer.mixer.heads().map(|_| (choose_groups(&p, x, index), index));
            mixer(&p, x, layer, Focus { sinks: None, chosen })
        });
        residual = connected(&p, residual, &OF_FEED_FORWARD, streams, |x| feed_forward_with_shared(&p, x, layer));
    }
    let normed = p.norm_runs(residual, OF_HEAD.norm, p.shape.hidden);
    let low = p.linear(normed, OF_HEAD.down, streams.rank, false);
    p.logits_without_norm(blend(&p, normed, low, OF_HEAD.up, streams.count));
    counted::image_encoder(&p);
}

/// A block reads a blend of the streams, and each stream gains its own share of the result.
fn connected(
    p: &Writer,
    residual: Value,
    names: &Connection,
    streams: Streams,
    block: impl Fn(Value) -> Value,
) -> Value {
    let Streams { count, rank } = streams;
    let normed = p.norm_runs(residual, names.norm, p.shape.hidden);
    let [low, scores] = p.linears(normed, [(names.down, rank), (names.inject, count)], names.merged, false);
    let change = block(blend(p, normed, low, names.up, count));
    let shares = p.times(p.sigmoid(p.times(scores, 1.0 / count as f32)), 2.0);
    p.add(residual, p.multiply(p.repeat(change, count), shares))
}

/// The mean of the streams, each under gates that come from `low`.
fn blend(p: &Writer, normed: Value, low: Value, up: Name, count: usize) -> Value {
    let share = 1.0 / count as f32;
    let gates = p.sigmoid(p.linear(p.silu(p.times(low, share)), up, p.width(normed), false));
    p.times(p.fold(p.multiply(gates, normed), count), share)
}

/// A group's key is the mean of its tokens', turned by the position of the first.
fn choose_groups(p: &Writer, x: Value, heads: IndexHeads) -> Value {
    let IndexHeads { queries, dim, group_tokens, .. } = heads;
    let [q, k] = p.linears(x, [(INDEX_QUERY, queries * dim), (INDEX_KEY, dim)], Name("", INDEX_QUERY.1), false);
    let q = p.rotate(p.norm_heads(q, INDEX_QUERY_NORM, dim), dim);
    let k = p.rotate_back(p.norm(p.average(k, group_tokens), INDEX_KEY_NORM), dim, group_tokens - 1);
    p.index(q, k, heads)
}

/// Each stream takes the n-grams' value as far as it agrees with their key, and a convolution of that.
fn ngram_features(p: &Writer, residual: Value, ngrams: &Ngrams, count: usize) -> Value {
    let hidden = p.shape.hidden;
    let rows = p.lookup(ngrams);
    let keys = p.linear(rows, NGRAM_KEY, count * hidden, false);
    let value = p.linear(rows, NGRAM_VALUE, hidden, false);
    let products =
        p.multiply(p.norm_runs(keys, NGRAM_KEY_NORM, hidden), p.norm_runs(residual, NGRAM_QUERY_NORM, hidden));
    let scores = p.times(p.total(products, count), (hidden as f32).sqrt().recip());
    let gated = p.multiply(p.repeat(value, count), p.sigmoid(p.activate(scores, Activation::SignedRoot)));
    let normed = p.norm_runs(gated, NGRAM_RESULT_NORM, hidden);
    let dilation = ngrams.hashing.multipliers.len();
    p.add(gated, p.silu(p.convolve_dilated(normed, NGRAM_CONVOLUTION, ngrams.taps, dilation)))
}

fn from_config(config: &Config) -> Result<Shape> {
    let keys = config.keys;
    let size = |key, most, usual| keys.size(key, most).map(|given| given.unwrap_or(usual));
    let kinds = ["indexed_attention", "full_attention", "linear_attention"];
    let mut shape = qwen_hybrid::decoder_in_config(config, 1.0, &kinds, keys.flag("norm_topk_prob")?.unwrap_or(true))?;
    match keys.text("output_gate_type")? {
        None | Some("silu") => {}
        Some("sigmoid") => shape.delta_gate = Activation::Sigmoid,
        Some(gate) => shape.obstacles.push(format!("`output_gate_type` `{gate}` is not supported")),
    }
    if size("indexer_kv_heads", HEADS, 1)? != 1 {
        return Err(keys.wrong("indexer_kv_heads", "1"));
    }
    let group_tokens = size("indexer_compress_ratio", HEADS, 4)?;
    let index = IndexHeads {
        queries: size("indexer_n_heads", HEADS, 4)?,
        dim: size("indexer_head_dim", HEAD_DIM, 256)?,
        group_tokens,
        groups: whole_groups(keys, "indexer_budget", group_tokens)?,
    };
    let streams = Streams { count: size("hc_count", MOST_STREAMS, 4)?, rank: size("hc_lowrank", HIDDEN, 320)? };
    Ok(Shape { streams: Some(streams), index: Some(index), ngrams: ngrams_in_config(config, &shape)?, ..shape })
}

/// The groups in a budget of tokens.
fn whole_groups(keys: Fields, budget: &str, group_tokens: usize) -> Result<usize> {
    let tokens = keys.size(budget, WIDTH)?.unwrap_or(2048);
    let groups = tokens.is_multiple_of(group_tokens).then_some(tokens / group_tokens);
    groups.ok_or_else(|| keys.wrong(budget, &format!("a multiple of the {group_tokens} tokens in a group")))
}

/// The tokens in the longest n-gram, and the heads of all lengths together.
fn ngram_sizes(keys: Fields, tokens: &str, heads: &str) -> Result<(usize, usize)> {
    match keys.size(tokens, MOST_NGRAM_TOKENS)?.unwrap_or(3) {
        1 => Err(keys.wrong(tokens, "2 or more")),
        longest => Ok((longest, (longest - 1) * keys.size(heads, MOST_HEADS_AN_NGRAM)?.unwrap_or(8))),
    }
}

fn ngrams_in_config(config: &Config, shape: &Shape) -> Result<Vec<Ngrams>> {
    let keys = config.keys;
    let image = config.outer.count("image_token_id", VOCAB)?.unwrap_or(IMAGE_TOKEN);
    let mut numbers = keys.counts("ple_layer_ids", shape.layers.len())?.unwrap_or_default();
    numbers.sort_unstable();
    numbers.dedup();
    if numbers.contains(&0) || numbers.len() > MOST_TABLES {
        return Err(keys.wrong("ple_layer_ids", &format!("at most {MOST_TABLES} layers, counted from 1")));
    }
    let table = |(number, layer): (usize, usize)| {
        let (tokens, heads) = ngram_sizes(keys, "ngram_size", "heads_per_ngram")?;
        let width = keys.size("ple_embed_dim", HIDDEN)?.unwrap_or(shape.hidden);
        if !width.is_multiple_of(heads) {
            return Err(keys.wrong("ple_embed_dim", &format!("a multiple of the {heads} heads of the n-grams")));
        }
        let ends = keys.counts("eos_token_id", VOCAB)?.unwrap_or_default();
        let restart = *ends.first().ok_or_else(|| keys.absent("eos_token_id"))?;
        let recipe = Recipe {
            number,
            tokens,
            heads,
            vocab: shape.vocab,
            seed: keys.count("seed", u32::MAX as usize)?.unwrap_or(1234) as u64,
            least_rows: keys.size("ngram_vocab_size_base", MOST_HEAD_ROWS)?.unwrap_or(20_000_000) as u64,
        };
        let hashing = recipe.hashing(restart as u32, image as u32);
        let multiple = keys.size("make_ngram_vocab_size_divisible_by", VOCAB)?.unwrap_or(128);
        let rows = (hashing.heads[heads - 1].end as usize).next_multiple_of(multiple);
        let taps = keys.size("ple_conv_kernel_size", MOST_TAPS)?.unwrap_or(4);
        Ok(Ngrams { layer: layer - 1, hashing, rows, row_width: width / heads, taps })
    };
    numbers.into_iter().enumerate().map(table).collect()
}

fn from_gguf(gguf: &GgufHeader) -> Result<Shape> {
    const RATIOS: &str = "attention.compress_ratios";
    let keys = gguf.keys;
    let shape = qwen_hybrid::from_gguf(gguf)?;
    let attending = (0..shape.layers.len()).filter(|&layer| shape.layers[layer].mixer.heads().is_some());
    let mut ratios = attending.map(|layer| gguf.per_layer(RATIOS, HEADS, layer)).collect::<Result<Vec<_>>>()?;
    ratios.dedup();
    let [Some(group_tokens @ 1..)] = ratios[..] else {
        return Err(keys.wrong(RATIOS, "the same number above 0 for each layer that has attention"));
    };
    let index = IndexHeads {
        queries: keys.required("attention.indexer.head_count", HEADS)?,
        dim: keys.required("attention.indexer.key_length", HEAD_DIM)?,
        group_tokens,
        groups: whole_groups(keys, "attention.indexer.top_k", group_tokens)?,
    };
    let streams = Streams {
        count: keys.required("hyper_connection.count", MOST_STREAMS)?,
        rank: keys.required("hyper_connection.low_rank", HIDDEN)?,
    };
    let ngrams = match keys.counts("ple.layers", LAYERS)?.unwrap_or_default()[..] {
        [] => Vec::new(),
        [layer] if layer < shape.layers.len() => vec![ngrams_in_gguf(gguf, layer)?],
        _ => return Err(keys.wrong("ple.layers", "one of the layers")),
    };
    Ok(Shape { delta_gate: Activation::Sigmoid, streams: Some(streams), index: Some(index), ngrams, ..shape })
}

fn ngrams_in_gguf(gguf: &GgufHeader, layer: usize) -> Result<Ngrams> {
    let keys = gguf.keys;
    let (tokens, heads) = ngram_sizes(keys, "ple.ngram_size", "ple.heads_per_ngram")?;
    let restart = keys.count("ple.eos_token_id", VOCAB)?.ok_or_else(|| keys.absent("ple.eos_token_id"))?;
    let hashing = Hashing {
        image: keys.count("ple.image_token_id", VOCAB)?.unwrap_or(IMAGE_TOKEN) as u32,
        multipliers: keys.wide("ple.layer_multipliers", tokens)?,
        heads: Hashing::ranges(&keys.wide("ple.head_offsets", heads)?, &keys.wide("ple.head_vocab_sizes", heads)?),
        restart: restart as u32,
    };
    let stored = gguf.tensor(NGRAM_TABLE, None).and_then(|table| table.shape.first().copied());
    let rows = stored.unwrap_or(hashing.heads[heads - 1].end).min((heads * MOST_HEAD_ROWS) as u64) as usize;
    let row_width = keys.required("embedding_length_per_layer_input", HIDDEN / heads)?;
    Ok(Ngrams { layer, hashing, rows, row_width, taps: keys.required("ple.conv_kernel", MOST_TAPS)? })
}

fn export(shape: &Shape) -> Result<Export, &'static str> {
    let (Some(streams), Some(index)) = (shape.streams, shape.index) else { unreachable!("both readers give these") };
    if shape.delta_gate != Activation::Sigmoid {
        return Err("this architecture with an `output_gate_type` other than sigmoid");
    }
    let mut export = qwen_hybrid::export("qwen4exp", shape, TILED)?;
    let ratios = shape.layers.iter().map(|layer| layer.mixer.heads().map_or(0, |_| index.group_tokens));
    export.keys.extend([
        ("hyper_connection.count", Key::Count(streams.count)),
        ("hyper_connection.low_rank", Key::Count(streams.rank)),
        ("attention.indexer.head_count", Key::Count(index.queries)),
        ("attention.indexer.key_length", Key::Count(index.dim)),
        ("attention.indexer.top_k", Key::Count(index.groups * index.group_tokens)),
        ("attention.compress_ratios", Key::Counts(ratios.collect())),
    ]);
    let Ngrams { layer, hashing, row_width, taps, .. } = match &shape.ngrams[..] {
        [] => return Ok(export),
        [only] if only.hashing.heads.len() * only.row_width == shape.hidden => only,
        _ => return Err("several tables of n-grams, or one with its own `ple_embed_dim`"),
    };
    let Hashing { multipliers, heads, restart, image } = hashing;
    export.keys.extend([
        ("ple.layers", Key::Counts(vec![*layer])),
        ("ple.ngram_size", Key::Count(multipliers.len())),
        ("ple.heads_per_ngram", Key::Count(heads.len() / (multipliers.len() - 1))),
        ("ple.conv_kernel", Key::Count(*taps)),
        ("ple.eos_token_id", Key::Count(*restart as usize)),
        ("ple.image_token_id", Key::Count(*image as usize)),
        ("embedding_length_per_layer_input", Key::Count(*row_width)),
        ("ple.layer_multipliers", Key::Wide(multipliers.clone())),
        ("ple.head_offsets", Key::Wide(heads.iter().map(|rows| rows.start).collect())),
        ("ple.head_vocab_sizes", Key::Wide(heads.iter().map(|rows| rows.end - rows.start).collect())),
    ]);
    Ok(export)
}
