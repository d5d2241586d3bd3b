#!/usr/bin/env python3
"""Write a GGUF with random weights in a published model's shape, from its config.json or its name in shapes.py.

    benches/synth.py Qwen3-4B m.gguf [--quant Q4_K_M] [--layers 4]

Speed and memory depend on shapes and types, not on values, so the file stands in for the model in a benchmark. Its text
is noise. It takes Qwen3, Qwen3.5 and their successors, Flash-Next and gpt-oss. The file has no prediction layer, and
its tokenizer is the fixtures', padded, unless --tokenizer gives another. Needs gguf and numpy.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from shapes import SHAPES, Config

TOKENIZER = Path(__file__).resolve().parent.parent / "fixtures" / "dense"
PIECE_VALUES = 1 << 26
# What llama.cpp's quantiser takes for rows that are not whole blocks of 256.
NARROW = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
rng = np.random.default_rng(0)


class Mix(NamedTuple):
    file_type: int
    low: Type
    high: Type
    experts: Type | None = None


MIXES = {
    "Q4_K_M": Mix(15, Type.Q4_K, Type.Q6_K),
    "Q8_0": Mix(7, Type.Q8_0, Type.Q8_0),
    "BF16": Mix(32, Type.BF16, Type.BF16),
    "MXFP4_MOE": Mix(38, Type.Q8_0, Type.Q8_0, Type.MXFP4),
}


class Tensor(NamedTuple):
    """`shape` has the rows first. A `spread` of 0 means ones, and a negative one that value throughout."""

    name: str
    shape: tuple[int, ...]
    kind: Type = Type.F32
    spread: float = 0


class Model:
    def __init__(self, config: Config, mix: Mix) -> None:
        self.config = config
        self.mix = mix
        self.hidden: int = config["hidden_size"]
        self.layers: int = config["num_hidden_layers"]
        self.experts: int = config.get("num_experts") or config.get("num_local_experts", 0)
        self.is_hybrid = "linear_num_key_heads" in config
        self.is_gpt_oss = config["model_type"] == "gpt_oss"
        self.streams: int = config.get("hc_count", 0)
        self.unit: float = self.hidden**-0.5
        # Blocks add little to the residual, so each token routes to its own experts.
        self.faint = 0.05 * self.unit

    def architecture(self) -> str:
        if self.is_gpt_oss or self.streams:
            return "gpt-oss" if self.is_gpt_oss else "qwen4exp"
        return ("qwen35" if self.is_hybrid else "qwen3") + ("moe" if self.experts else "")

    def attends(self, layer: int) -> bool:
        return not self.is_hybrid or (layer + 1) % self.config["full_attention_interval"] == 0

    def expert_width(self) -> int:
        return int(self.config.get("moe_intermediate_size") or self.config["intermediate_size"])

    def head_rows(self) -> list[int]:
        """Of each head of the table of n-grams."""
        heads = (self.config["ngram_size"] - 1) * self.config["heads_per_ngram"]
        return [self.config["ngram_vocab_size_base"] + 2 * head + 1 for head in range(heads)]

    def attention(self, mixed: Type) -> Iterator[Tensor]:
        config, hidden, low = self.config, self.hidden, self.mix.low
        heads, head = config["num_attention_heads"], config["head_dim"]
        kv = config["num_key_value_heads"] * head
        queries = heads * head * (2 if self.is_hybrid else 1)  # a hybrid's hold the output gate too
        for name, rows, kind in [("q", queries, low), ("k", kv, low), ("v", kv, mixed)]:
            yield Tensor(f"attn_{name}.weight", (rows, hidden), kind, self.unit)
            if self.is_gpt_oss:
                yield Tensor(f"attn_{name}.bias", (rows,), spread=0.1)
            elif name != "v":
                yield Tensor(f"attn_{name}_norm.weight", (head,))
        yield Tensor("attn_output.weight", (hidden, heads * head), low, self.faint)
        if self.is_gpt_oss:
            yield from [Tensor("attn_output.bias", (hidden,), spread=self.faint), Tensor("attn_sinks.weight", (heads,))]
        for name, count in [("q", config["indexer_n_heads"]), ("k", 1)] if self.streams else []:
            size = config["indexer_head_dim"]
            yield Tensor(f"indexer.{name}_proj.weight", (count * size, hidden), Type.BF16, self.unit)
            yield Tensor(f"indexer.{name}_norm.weight", (size,))

    def delta_net(self, mixed: Type) -> Iterator[Tensor]:
        """With the separate projections that every version of llama.cpp loads."""
        config, hidden, low = self.config, self.hidden, self.mix.low
        heads, head = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head
        yield Tensor("attn_qkv.weight", (channels, hidden), mixed, self.unit)
        for name, rows in [("attn_gate", heads * head), ("ssm_alpha", heads), ("ssm_beta", heads)]:
            yield Tensor(f"{name}.weight", (rows, hidden), low, self.unit)
        yield Tensor("ssm_conv1d.weight", (channels, config["linear_conv_kernel_dim"]), spread=0.5)
        yield Tensor("ssm_a", (heads,), spread=-0.1)
        yield Tensor("ssm_dt.bias", (heads,))
        yield Tensor("ssm_norm.weight", (head,))
        yield Tensor("ssm_out.weight", (hidden, heads * head), low, self.faint)

    def gated(self, suffix: str, stack: tuple[int, ...], width: int, mixed: Type) -> Iterator[Tensor]:
        own = self.mix.experts if stack else None
        into, out = (*stack, width, self.hidden), (*stack, self.hidden, width)
        for name, shape, kind in [("gate", into, self.mix.low), ("up", into, self.mix.low), ("down", out, mixed)]:
            spread = self.faint if name == "down" else self.unit
            yield Tensor(f"ffn_{name}{suffix}.weight", shape, own or kind, spread)
            if self.is_gpt_oss:
                yield Tensor(f"ffn_{name}{suffix}.bias", shape[:-1], spread=spread)

    def feed_forward(self, mixed: Type) -> Iterator[Tensor]:
        if not self.experts:
            yield from self.gated("", (), self.config["intermediate_size"], mixed)
            return
        yield Tensor("ffn_gate_inp.weight", (self.experts, self.hidden), spread=self.unit)
        yield from self.gated("_exps", (self.experts,), self.expert_width(), mixed)
        if self.is_gpt_oss:
            yield Tensor("ffn_gate_inp.bias", (self.experts,), spread=self.unit)
        if self.is_hybrid:
            yield Tensor("ffn_gate_inp_shexp.weight", (self.hidden,), spread=self.unit)
            yield from self.gated("_shexp", (), self.config["shared_expert_intermediate_size"], mixed)

    def entrance(self, norm: str, connection: str) -> Iterator[Tensor]:
        """What a block reads the residual through: a norm, or a blend of the streams."""
        if not self.streams:
            yield Tensor(f"{norm}.weight", (self.hidden,))
            return
        wide, rank = self.streams * self.hidden, self.config["hc_lowrank"]
        yield Tensor(f"{connection}_norm.weight", (wide,))
        yield Tensor(f"{connection}_down.weight", (rank, wide), self.mix.low, self.unit)
        yield Tensor(f"{connection}_up.weight", (wide, rank), self.mix.low, self.unit)
        if connection != "output_hc":
            yield Tensor(f"{connection}_inject.weight", (self.streams, wide), self.mix.low, self.unit)

    def ngram_features(self) -> Iterator[Tensor]:
        wide = self.streams * self.hidden
        yield Tensor("ple_key.weight", (wide, self.hidden), self.mix.low, self.unit)
        yield Tensor("ple_value.weight", (self.hidden, self.hidden), self.mix.low, self.faint)
        yield from (Tensor(f"ple_norm_{name}.weight", (wide,)) for name in ("key", "query", "conv"))
        yield Tensor("ple_conv1d.weight", (wide, self.config["ple_conv_kernel_size"]), spread=0.05)

    def layer(self, index: int) -> Iterator[Tensor]:
        layers = self.layers
        is_edge = index < layers // 8 or index >= 7 * layers // 8 or (index - layers // 8) % 3 == 2
        mixed = self.mix.high if is_edge else self.mix.low
        if index + 1 in self.config.get("ple_layer_ids", []):
            yield from self.ngram_features()
        yield from self.entrance("attn_norm", "hc_attn")
        yield from self.attention(mixed) if self.attends(index) else self.delta_net(mixed)
        yield from self.entrance("post_attention_norm" if self.is_hybrid or self.is_gpt_oss else "ffn_norm", "hc_ffn")
        yield from self.feed_forward(mixed)

    def tensors(self) -> Iterator[Tensor]:
        shape, is_tied = (self.config["vocab_size"], self.hidden), self.config["tie_word_embeddings"]
        if not is_tied:
            yield Tensor("output.weight", shape, self.mix.high, self.unit)
        yield from self.entrance("output_norm", "output_hc")
        if self.streams:
            rows = self.head_rows()
            yield Tensor("per_layer_token_embd.weight", (sum(rows), self.hidden // len(rows)), self.mix.low, 0.3)
        yield Tensor("token_embd.weight", shape, self.mix.high if is_tied else self.mix.low, 0.3)
        for index in range(self.layers):
            yield from (tensor._replace(name=f"blk.{index}.{tensor.name}") for tensor in self.layer(index))


def half(value: float) -> np.ndarray:
    return np.array([value], np.float16).view(np.uint8)


def random_bytes(count: int, kind: Type, spread: float) -> np.ndarray:
    """Valid blocks whose values have a mean near 0."""
    if kind in (Type.F32, Type.BF16):
        values = rng.standard_normal(count, np.float32) if spread > 0 else np.ones(count, np.float32)
        return gguf.quantize(values * (spread or 1), kind).view(np.uint8)
    block_values, size = gguf.GGML_QUANT_SIZES[kind]
    total = count // block_values * size
    blocks = rng.bit_generator.random_raw(-(-total // 8)).view(np.uint8)[:total].reshape(-1, size)
    if kind == Type.Q8_0:
        blocks[:, :2] = half(spread / 74)
        np.maximum(blocks[:, 2:].view(np.int8), -127, out=blocks[:, 2:].view(np.int8))
    elif kind == Type.Q5_0:
        blocks[:, :2] = half(spread / 9.2)
        blocks[:, 1] |= blocks[:, 2] & 0x80  # either sign, or the mean would be half a step
    elif kind == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(spread / 2.9))
    elif kind == Type.Q4_K:
        step = spread / (15 * 4.61)
        blocks[:, :2], blocks[:, 2:4] = half(step), half(7.5 * step)
        blocks[:, 4:12], blocks[:, 12:16] = 0x0F, 0xFF  # every sub-block's scale and minimum is 15
    else:
        blocks[:, 192:208] = np.array([4, -4] * 8, np.int8).view(np.uint8)
        blocks[:, 208:] = half(spread / (4 * 18.5))
    return blocks.reshape(-1)


def add_model(writer: gguf.GGUFWriter, model: Model) -> None:
    config = model.config
    writer.add_block_count(model.layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(model.hidden)
    if "intermediate_size" in config:
        writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config.get("embeds"):
        writer.add_pooling_type(gguf.PoolingType.LAST)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(model.expert_width())
    if model.is_gpt_oss:
        writer.add_sliding_window(config["sliding_window"])
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config["rope_scaling"]["factor"])
        writer.add_rope_scaling_orig_ctx_len(config["rope_scaling"]["original_max_position_embeddings"])


def add_hybrid(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_rope_dimension_count(int(config["head_dim"] * config["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*config.get("mrope_section", [11, 11, 10]), 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    if config.get("num_experts"):
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])


def add_flash_next(writer: gguf.GGUFWriter, model: Model) -> None:
    config, rows = model.config, model.head_rows()
    counts = {
        "hyper_connection.count": model.streams,
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "embedding_length_per_layer_input": model.hidden // len(rows),
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen4exp.{key}", count)
    ratios = [config["indexer_compress_ratio"] * model.attends(layer) for layer in range(model.layers)]
    writer.add_array("qwen4exp.attention.compress_ratios", ratios)
    writer.add_array("qwen4exp.ple.layers", [number - 1 for number in config["ple_layer_ids"]])
    hashing = {
        "layer_multipliers": (rng.integers(1 << 44, size=config["ngram_size"]) | 1).tolist(),
        "head_offsets": [sum(rows[:head]) for head in range(len(rows))],
        "head_vocab_sizes": rows,
    }
    for key, numbers in hashing.items():
        writer.add_key_value(f"qwen4exp.ple.{key}", numbers, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)


def add_tokenizer(writer: gguf.GGUFWriter, size: int, folder: Path = TOKENIZER) -> None:
    def read(name: str) -> str:
        return (folder / name).read_text("utf-8-sig")

    if (folder / "tokenizer.json").exists():
        source = json.loads(read("tokenizer.json"))
        vocabulary, added_tokens = source["model"]["vocab"], source["added_tokens"]
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in source["model"]["merges"]]
    else:
        vocabulary = json.loads(read("vocab.json"))
        by_id = json.loads(read("tokenizer_config.json"))["added_tokens_decoder"]
        added_tokens = [added | {"id": int(index)} for index, added in by_id.items()]
        merges = [line for line in read("merges.txt").splitlines() if not line.startswith("#version")]
    has_template_file = (folder / "chat_template.jinja").exists()
    template = (
        read("chat_template.jinja") if has_template_file else json.loads(read("tokenizer_config.json"))["chat_template"]
    )

    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, index in vocabulary.items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in added_tokens:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def write(model: Model, name: str, tokenizer: Path, out: Path) -> None:
    unfinished = out.with_name(f"{out.name}.part")
    writer = gguf.GGUFWriter(unfinished, model.architecture())
    writer.add_name(f"{name} (random weights)")
    writer.add_file_type(model.mix.file_type)
    writer.add_quantization_version(2)
    add_model(writer, model)
    if model.is_hybrid:
        add_hybrid(writer, model.config)
    if model.streams:
        add_flash_next(writer, model)
    add_tokenizer(writer, model.config["vocab_size"], tokenizer)
    tensors = [it._replace(kind=NARROW.get(it.kind, it.kind)) if it.shape[-1] % 256 else it for it in model.tensors()]
    for tensor in tensors:
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind)
        writer.add_tensor_info(tensor.name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with unfinished.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            values = math.prod(tensor.shape)
            for start in range(0, values, PIECE_VALUES):
                file.write(random_bytes(min(PIECE_VALUES, values - start), tensor.kind, tensor.spread).data)
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
    unfinished.replace(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--quant", type=str.upper, choices=MIXES, help="default: Q4_K_M, or MXFP4_MOE for gpt-oss")
    parser.add_argument("--layers", type=int, help="keep this many, for quicker runs; 4 or more for a hybrid")
    parser.add_argument(
        "--ngram-rows", type=int, help="for each head of Flash-Next's table, which is 35 GB as published"
    )
    parser.add_argument(
        "--tokenizer", type=Path, default=TOKENIZER, help="a folder with a Qwen tokenizer and its template"
    )
    parser.add_argument("--embeds", action="store_true", help="mark it as an embedding model")
    given = parser.parse_args()
    config = SHAPES.get(str(given.config)) or json.loads(given.config.read_text("utf-8-sig"))
    config |= config.get("text_config", {})
    config |= config.get("rope_parameters", {})
    for key, count in [("num_hidden_layers", given.layers), ("ngram_vocab_size_base", given.ngram_rows)]:
        config |= {key: count} if count else {}
    config |= {"embeds": given.embeds}
    mix = MIXES[given.quant or ("MXFP4_MOE" if config["model_type"] == "gpt_oss" else "Q4_K_M")]
    write(Model(config, mix), given.config.name.removesuffix(".json"), given.tokenizer, given.out)


if __name__ == "__main__":
    main()
