"""The sizes of the models that the benchmarks time, under the keys of a config.json."""

from typing import Any

Config = dict[str, Any]


def shape(kind: str, layers: int, hidden: int, heads: tuple[int, int, int], **more: Any) -> Config:
    """`heads` is those of the queries, those of the keys, and their size."""
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        **more,
    }


def experts(count: int, active: int, width: int) -> Config:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}


def hybrid(value_heads: int) -> Config:
    return {
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e7,
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
    }


QWEN3: Config = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6}
TIED: Config = {"tie_word_embeddings": True}
FLASH_NEXT: Config = {
    "shared_expert_intermediate_size": 640,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 4,
    "eos_token_id": 248_044,
}
GPT_OSS: Config = {
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096},
    "sliding_window": 128,
}
SHAPES: dict[str, Config] = {
    "Qwen3-0.6B": shape("qwen3", 28, 1024, (16, 8, 128), intermediate_size=3072, **QWEN3, **TIED),
    "Qwen3-4B": shape("qwen3", 36, 2560, (32, 8, 128), intermediate_size=9728, **QWEN3, **TIED),
    "Qwen3-30B-A3B": shape("qwen3_moe", 48, 2048, (32, 4, 128), **QWEN3, **experts(128, 8, 768)),
    "Qwen3.5-0.8B": shape("qwen3_5_text", 24, 1024, (8, 2, 256), intermediate_size=3584, **hybrid(16), **TIED),
    "Qwen3.6-35B-A3B": shape("qwen3_5_moe_text", 40, 2048, (16, 2, 256), **hybrid(32), **experts(256, 8, 512))
    | {"shared_expert_intermediate_size": 512},
    "Qwen3.8-Flash-Next": shape("qwen4_exp_text", 48, 2560, (24, 2, 256), **hybrid(48), **experts(512, 10, 640))
    | FLASH_NEXT,
    "gpt-oss-20b": shape("gpt_oss", 24, 2880, (64, 8, 64), intermediate_size=2880, **GPT_OSS, **experts(32, 4, 2880)),
}
