use tare_engine::{CacheCheck, Engine, Kernel};
use tare_tests::tokens;

use crate::{load, options};

fn engine(model: &str, cache: &str, context_tokens: usize) -> Engine {
    let mut options = options(Kernel::Auto, cache);
    options.settings.context_tokens = context_tokens;
    load(model, &options)
}

/// Sets the cache that `live` fills beside the plan for `dense` with 128 tokens of f16.
fn check(mut live: Engine) -> CacheCheck {
    let mut sequence = live.sequence().unwrap();
    live.feed(&mut sequence, &tokens("dense")[..12]).unwrap();
    CacheCheck::new(engine("dense", "f16", 128).plan(), &sequence)
}

#[test]
fn a_wrongly_sized_cache_fails_the_check() {
    // Keys and values, 2 layers, 2 KV heads, 32 values of 2 bytes.
    const TOKEN_BYTES: u64 = 2 * 2 * 2 * 32 * 2;
    for (fault, live, used_bytes, allocated_bytes) in [
        (None, engine("dense", "f16", 128), 12 * TOKEN_BYTES, 128 * TOKEN_BYTES),
        (Some("wider values"), engine("dense", "f32", 128), 24 * TOKEN_BYTES, 256 * TOKEN_BYTES),
        (Some("a third layer"), engine("moe", "f16", 128), 18 * TOKEN_BYTES, 192 * TOKEN_BYTES),
        (Some("one KV head"), engine("qwen2", "f16", 128), 6 * TOKEN_BYTES, 64 * TOKEN_BYTES),
        (Some("twice the capacity"), engine("dense", "f16", 256), 12 * TOKEN_BYTES, 256 * TOKEN_BYTES),
    ] {
        let check = check(live);
        assert_eq!(check.formula_bytes, 12 * TOKEN_BYTES);
        assert_eq!((check.used_bytes, check.allocated_bytes), (used_bytes, allocated_bytes), "{fault:?}");
        assert_eq!(check.matches(), fault.is_none(), "{fault:?}");
    }
}
