use serde_json::json;
use tare_formats::{Mix, Spec, Stored, Weights};

use crate::stored;

fn values(stored: &Stored) -> Vec<f32> {
    let mut values = vec![0.0; stored.rows * stored.columns];
    stored.kind.decoder().unwrap()(stored.bytes(), &mut values);
    values
}

fn spec(mix: Mix) -> Spec {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 1024, "moe_intermediate_size": 256, "num_hidden_layers": 1,
        "num_attention_heads": 2, "head_dim": 128, "vocab_size": 1024, "max_position_embeddings": 64,
        "num_experts": 16, "num_experts_per_tok": 2, "rope_theta": 1e6,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Spec::open(&folder).unwrap().with_mix(mix).unwrap()
}

#[test]
fn random_weights_are_valid_blocks_of_the_intended_size_in_every_mix() {
    for mix in Mix::every() {
        let spec = spec(mix);
        let weights = Weights::random(&spec).unwrap();
        let spreads = [
            ("token_embd.weight", 0, 0.3),
            ("output_norm.weight", 0, 1.0),
            ("blk.0.attn_q.weight", 0, 1.0 / 32.0),
            ("blk.0.ffn_down_exps.weight", 15, 0.05 / 32.0),
        ];
        for (name, expert, spread) in spreads {
            let values = values(&stored(&spec, &weights, name, expert));
            let found = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
            assert!((0.5..2.0).contains(&(found / spread)), "{mix} {name}: {found}");
        }
    }
}

#[test]
fn tokens_spread_over_the_experts() {
    let spec = spec("q4_k_m".parse().unwrap());
    let weights = Weights::random(&spec).unwrap();
    let [embedding, router] =
        ["token_embd.weight", "blk.0.ffn_gate_inp.weight"].map(|name| values(&stored(&spec, &weights, name, 0)));
    let mut loads = [0; 16];
    for token in embedding.chunks(1024) {
        let score = |row: &[f32]| row.iter().zip(token).map(|(a, b)| a * b).sum::<f32>();
        let mut scores: Vec<_> = router.chunks(1024).map(score).enumerate().collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        scores[..2].iter().for_each(|&(expert, _)| loads[expert] += 1);
    }
    // An even share is 128.
    assert!(loads.iter().all(|load| (50..256).contains(load)), "{loads:?}");
}
