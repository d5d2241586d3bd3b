use serde_json::json;
use tare_engine::{Backing, Error, Source, Spec, Streaming};
use tare_tests::experts::many_experts;
use tare_tests::fixtures;

use crate::{builder, streamed, tokens};

/// In `many_experts("moe")`: three matrices of 64 × 32 in F16, in each of two layers.
const EXPERT_BYTES: u64 = 3 * 64 * 32 * 2;
const LAYERS: u64 = 2;

#[test]
fn the_cache_is_the_plans_to_the_byte_and_fills_the_bound() {
    let model = many_experts("moe", json!({}));
    let spec = Spec::open(model.path()).unwrap();
    let least = streamed(&builder(&spec), 0.0).admit().unwrap().plan().clone();
    let mapped = builder(&spec).admit().unwrap().plan().weights_bytes();
    assert_eq!(mapped - least.weights_bytes(), LAYERS * 48 * EXPERT_BYTES + 320 * 64 * 2);
    for more in (0..20).map(|step| step * 77_777) {
        let bound = least.total_bytes() + more;
        let engine = builder(&spec).stream_experts(Streaming::On).memory_bytes(bound).load().unwrap();
        assert_eq!(engine.expert_cache_bytes(), engine.plan().expert_cache_bytes());
        // A matrix of one sector may lie across two.
        assert!(bound - engine.plan().total_bytes() < 2 * EXPERT_BYTES, "{more}");
    }
    assert!(builder(&spec).stream_experts(Streaming::On).memory_bytes(least.total_bytes() - 1).admit().is_err());
}

#[test]
fn a_pass_reads_each_missing_expert_once_and_keeps_what_the_next_needs() {
    let model = many_experts("moe", json!({"num_experts_per_tok": 48}));
    let spec = Spec::open(model.path()).unwrap();
    for share in [0.0, 0.4, 1.0] {
        let mut engine = streamed(&builder(&spec).chunk_tokens(16), share).load().unwrap();
        let kept = engine.plan().stream().unwrap().counts()[0] as u64;
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &tokens(32)).unwrap();
        let reads = engine.expert_reads();
        assert_eq!((reads.hits, reads.misses), (kept, 2 * LAYERS * 48 - kept), "{share}");
        assert_eq!(reads.disk_bytes, reads.misses * EXPERT_BYTES);
    }
}

#[test]
fn what_was_needed_last_is_kept() {
    let model = many_experts("moe", json!({"mlp_only_layers": [1, 2]}));
    let spec = Spec::open(model.path()).unwrap();
    let mut engine = streamed(&builder(&spec).chunk_tokens(16), 0.3).load().unwrap();
    assert!((8..16).contains(&engine.plan().stream().unwrap().counts()[0]));
    let mut misses = |token: u32| {
        let earlier = engine.reply_reads();
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &[token]).unwrap();
        engine.reply_reads().since(earlier).misses
    };
    assert_eq!(misses(0), 4);
    let others: u64 = (1..40).map(|token| misses(token) + 1000 * misses(0)).sum();
    assert!((48..1000).contains(&others), "{others}");
}

#[test]
fn a_model_streams_unasked_only_where_nothing_else_fits_and_advice_offers_it() {
    let model = many_experts("moe", json!({"moe_intermediate_size": 2048}));
    let spec = Spec::open(model.path()).unwrap();
    let whole_bytes = builder(&spec).admit().unwrap().plan().total_bytes();
    let streams = |bytes| {
        builder(&spec).stream_experts(Streaming::Auto).memory_bytes(bytes).admit().unwrap().plan().stream().is_some()
    };
    assert!(!streams(whole_bytes) && streams(whole_bytes - 1));

    let Err(Error::DoesNotFit(shortfall)) = builder(&spec).memory_bytes(whole_bytes - 1).admit() else {
        panic!("it should not fit")
    };
    let remedies = shortfall.remedies(&Source::Local { path: model.path().into(), name: None });
    let remedy = remedies.iter().find(|remedy| remedy.streamed_bytes_per_token.is_some()).unwrap();
    assert_eq!(remedy.streamed_bytes_per_token, Some(LAYERS * 4 * 64 * EXPERT_BYTES));
    let within = |bytes| builder(&spec).stream_experts(Streaming::On).memory_bytes(bytes).admit().is_ok();
    assert!(within(remedy.total_bytes) && !within(remedy.total_bytes - 1));
}

#[test]
fn a_dense_model_has_nothing_to_stream_and_random_weights_no_file() {
    let dense = Spec::open(fixtures().join("dense")).unwrap();
    assert_eq!(builder(&dense).stream_experts(Streaming::On).load().unwrap().expert_cache_bytes(), 0);
    let mixture = Spec::open(fixtures().join("moe")).unwrap();
    let refusal = builder(&mixture).stream_experts(Streaming::On).backing(Backing::Random).admit().unwrap_err();
    assert!(refusal.to_string().contains("no file"), "{refusal}");
}
