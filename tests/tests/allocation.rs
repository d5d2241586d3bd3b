//! A decode step allocates nothing. The count covers every thread, so this test has a process to itself.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tare_engine::{Engine, Kernel, Options, Settings, Streaming};
use tare_formats::{Spec, Weights};
use tare_plan::{CacheType, Plan};
use tare_tests::{BIASED_MODEL, BLOCKS_MODEL, fixtures};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Enough to pass the 16-bit windows of the tiered caches, and for attention to split the cache among threads.
const STEPS: usize = 600;

#[test]
fn a_decode_step_allocates_nothing() {
    let fastest = CacheType::ALL.iter().map(|&cache| (Kernel::Auto, cache));
    let others =
        Kernel::available().filter(|&kernel| kernel != Kernel::Reference).map(|kernel| (kernel, CacheType::F16));
    for (kernel, cache) in fastest.chain(others) {
        for model in
            ["dense", "moe", "window", "hybrid-moe", "next", "flash-next", "gpt-oss", BIASED_MODEL, BLOCKS_MODEL]
        {
            let spec = Spec::open(fixtures().join(model)).unwrap();
            let mut options = Options { kernel, device: "cpu".parse().unwrap(), ..Options::default() };
            let settings = &mut options.settings;
            (settings.key_type, settings.value_type) = (cache, cache);
            (settings.context_tokens, settings.threads) = (STEPS + 2, 2);
            if Plan::new(&spec, settings).is_err() {
                assert_ne!(model, BLOCKS_MODEL, "its head size should suit every cache type");
                continue;
            }
            let loading = Region::new(ALLOCATOR);
            let mut engine = Engine::load(&spec, &options).unwrap();
            assert!(loading.change().allocations > 0, "the allocator does not count");

            assert!(allocates_nothing(&mut engine), "{model}, {kernel}, {cache}");
        }
    }

    let model = tare_tests::experts::many_experts("moe", serde_json::json!({}));
    let spec = Spec::open(model.path()).unwrap();
    // Without the planner, the experts have the least cache.
    let plan = Plan::new(&spec, &Settings { streaming: Streaming::On, ..Options::default().settings }).unwrap();
    let mut engine = Engine::from_plan(plan, &Weights::map(&spec).unwrap(), Kernel::Auto, None).unwrap();
    assert!(allocates_nothing(&mut engine) && engine.expert_reads().hits == 0);
}

/// Threads allocate as they start and end, at times of their own. What steps allocate shows in every pass.
fn allocates_nothing(engine: &mut Engine) -> bool {
    (0..10).any(|_| {
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &[1, 2]).unwrap();
        let decoding = Region::new(ALLOCATOR);
        for step in 0..STEPS {
            engine.feed(&mut sequence, &[step as u32 % 200]).unwrap();
        }
        decoding.change().allocations + decoding.change().reallocations == 0
    })
}
