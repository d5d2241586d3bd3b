//! The pool that a scheduler's tasks share: a prefix is read and stored once, and a full pool loses nothing.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_engine::{Builder, CacheType, Engine, Kernel, Options, Scheduler, Spec};
use tare_formats::Weights;
use tare_shim::Shim;
use tare_tests::{relative_error, tolerance};

use crate::recorder::{Recorder, finish, ids};
use crate::spec;

pub fn options(cache: &str) -> Options {
    let (keys, values) = cache.split_once('/').unwrap_or((cache, cache));
    let mut options =
        Options { kernel: Kernel::fastest_in_f32(), device: tare_engine::Device::Cpu, ..Options::default() };
    let settings = &mut options.settings;
    (settings.context_tokens, settings.chunk_tokens, settings.threads) = (1024, 64, 1);
    (settings.key_type, settings.value_type) = (keys.parse().unwrap(), values.parse().unwrap());
    options
}

pub fn pooled<'a>(spec: &'a Spec, cache: &str, slots: usize) -> Builder<'a> {
    Engine::builder(spec).options(options(cache)).slots(slots)
}

pub fn start(builder: Builder) -> Scheduler<Recorder> {
    Scheduler::new(builder.load().unwrap()).unwrap()
}

/// The rows that a task gets from a sequence of its own, in no pool.
pub fn unpooled(engine: &mut Engine, task: &Recorder) -> Vec<f32> {
    let mut sequence = engine.sequence().unwrap();
    let mut rows = engine.feed(&mut sequence, &task.prompt).unwrap().to_vec();
    for draw in 1..task.draws {
        rows.extend(&*engine.feed(&mut sequence, &[task.token(draw)]).unwrap());
    }
    rows
}

pub fn lone_engine(spec: &Spec, cache: &str) -> Engine {
    Engine::load(spec, &options(cache)).unwrap()
}

/// Holds rows to those of a lone run in f32: they may be off by what the cache type costs such a run, and half as much again.
#[track_caller]
pub fn assert_near(spec: &Spec, cache: &str, task: &Recorder) {
    let truth = unpooled(&mut lone_engine(spec, "f32"), task);
    let cost = relative_error(&unpooled(&mut lone_engine(spec, cache), task), &truth);
    let error = relative_error(&task.rows.concat(), &truth);
    assert!(error <= 1.5 * cost + 1e-4, "{}, {cache}: {error} against {cost}", spec.name);
}

pub fn conversation(system: usize, seed: u32, draws: usize) -> Recorder {
    Recorder::new([ids(0, system), ids(seed, 40)].concat(), draws)
}

fn all_caches() -> impl Iterator<Item = String> {
    CacheType::ALL.iter().map(ToString::to_string).chain(["t4/f16".into(), "q8_0/t8".into()])
}

#[test]
fn a_prefix_that_arrives_in_eight_prompts_at_once_is_read_once_and_stored_once() {
    let saved = ["hybrid", "flash-next", "gpt-oss-bf16"].map(|model| ["f16", "t4"].map(|cache| (model, cache.into())));
    let cases = all_caches().map(|cache| ("dense", cache)).chain(saved.concat());
    for (model, cache) in cases {
        let spec = spec(model);
        let mut scheduler = start(pooled(&spec, &cache, 4));
        let ended = finish(&mut scheduler, (1..=8).map(|seed| conversation(800, seed, 5)));
        // The last part of a page is not worth a wait, and a tiered type's newest tokens are not in pages yet.
        let least = if cache.contains('t') { 716 } else { 768 };
        let cached = Vec::from_iter(ended.iter().map(|task| task.cached_tokens));
        assert!(cached[0] == 0 && cached[1..].iter().all(|&tokens| tokens >= least), "{model}, {cache}: {cached:?}");
        let ledger = scheduler.pool_ledger();
        assert_eq!(ledger.held_pages, 0);
        // Alone, a conversation takes 14 pages.
        assert!(ledger.idle_pages <= 14 + 7 * 2, "{model}, {cache}: {ledger:?}");
        [&ended[0], &ended[3], &ended[7]].into_iter().for_each(|task| assert_near(&spec, &cache, task));
    }
}

#[test]
fn pages_change_no_bit() {
    let others = ["window", "flash-next", "qwen4", "gpt-oss"].map(|model| (model, "f16".into()));
    for (model, cache) in all_caches().take(CacheType::ALL.len()).map(|it| ("moe", it)).chain(others) {
        let spec = spec(model);
        let mut engine = lone_engine(&spec, &cache);
        // They grow side by side, so their pages alternate.
        let tasks = [(1, 70), (2, 9), (3, 200)].map(|(seed, length)| Recorder::new(ids(seed, length), 200));
        // A snapshot would end a pass where the lone run does not.
        for task in finish(&mut start(pooled(&spec, &cache, 3).snapshots(0)), tasks) {
            assert!(task.rows.concat() == unpooled(&mut engine, &task), "{model}, {cache}");
        }
    }
}

#[test]
fn the_pool_allocates_what_the_plan_says() {
    let cases = all_caches().map(|cache| ("dense", cache));
    for (model, cache) in
        cases.chain(["hybrid", "window", "mistral", "flash-next", "gpt-oss"].map(|model| (model, "t3".into())))
    {
        let spec = spec(model);
        let scheduler = start(pooled(&spec, &cache, 3).cache_tokens(1500));
        let (plan, pool) = (scheduler.engine().plan(), scheduler.pool_ledger());
        let own = scheduler.slots().flat_map(|(sequence, _)| sequence.ledger()).map(|layer| layer.allocated_bytes);
        let allocated = own.sum::<u64>() + pool.free_pages as u64 * pool.page_bytes + pool.header_bytes;
        assert_eq!(allocated, plan.kv_bytes(), "{model}, {cache}");
    }
    // 24 pages of 64 tokens, in 2 layers of 2 heads of 32 keys and as many values.
    let plan = pooled(&spec("dense"), "f16", 3).cache_tokens(1500).admit().unwrap().plan().clone();
    assert_eq!(plan.kv_bytes(), 24 * 64 * 2 * 2 * 2 * 32 * 2);
}

#[test]
fn a_prefix_outlives_its_slot_and_the_oldest_goes_first() {
    for (model, cache, kept) in [("dense", "f16", 288), ("dense", "t8", 204), ("hybrid", "f16", 299)] {
        let spec = spec(model);
        let mut scheduler = start(pooled(&spec, cache, 1).snapshots(8).cache_tokens(18 * 64));
        let mut cached = |seed| finish(&mut scheduler, [Recorder::new(ids(seed, 300), 1)])[0].cached_tokens;
        assert_eq!([1, 2, 3, 1].map(&mut cached), [0, 0, 0, kept], "{model}, {cache}");
        // The pool holds three. 2 was used longest ago.
        let [.., again] = [4, 5, 1].map(&mut cached);
        assert_eq!((again, cached(2)), (kept, 0), "{model}, {cache}");
    }
}

#[test]
fn a_full_pool_pauses_the_youngest_and_every_reply_is_whole() {
    for (model, cache) in [("dense", "f32"), ("hybrid", "f32"), ("window", "f32"), ("dense", "t8")] {
        let spec = spec(model);
        let mut scheduler = start(pooled(&spec, cache, 3).cache_tokens(1024));
        let ended = finish(&mut scheduler, (1..=4).map(|seed| Recorder::new(ids(seed, 100), 500)));
        assert!(ended[0].prompt == ids(1, 100) && ended[0].losses == 0, "the oldest gave way");
        assert!(ended.iter().any(|task| task.losses > 0), "{model}: the pool was never full");
        assert_eq!((ended.len(), scheduler.pool_ledger().held_pages), (4, 0));
        ended.iter().for_each(|task| assert_near(&spec, cache, task));
    }
}

#[test]
fn only_the_same_salt_finds_a_prefix() {
    let spec = spec("dense");
    let mut scheduler = start(pooled(&spec, "f16", 2));
    let salted = |(seed, salt): (u32, Option<&'static str>)| Recorder { salt, ..conversation(256, seed, 1) };
    let tasks = [(1, Some("a")), (2, Some("b")), (3, None), (4, Some("")), (5, Some("a")), (6, None)];
    let mut ended = finish(&mut scheduler, tasks.map(salted));
    ended.sort_by_key(|task| tasks.iter().position(|&it| salted(it).prompt == task.prompt));
    assert_eq!(Vec::from_iter(ended.iter().map(|task| task.cached_tokens)), [0, 0, 0, 0, 256, 256]);
}

/// Prompts that start as earlier scripts did, with pauses and cancellations, in a pool that is too small.
#[test]
fn any_traffic_gives_each_task_its_own_logits_and_leaks_no_page() {
    let cases = [("dense", "f32"), ("hybrid", "f32"), ("window", "f32"), ("dense", "t8"), ("hybrid", "f32/t8")];
    for (seed, (model, cache)) in (0..).zip(cases) {
        let (spec, mut random) = (spec(model), StdRng::seed_from_u64(seed));
        let mut scheduler = start(pooled(&spec, cache, 3).cache_tokens(1100));
        let mut scripts = vec![ids(0, 600)];
        let mut ended = Vec::new();
        for turn in 1..=80 {
            let earlier = &scripts[scripts.len() - 1 - random.random_range(0..scripts.len().min(6))];
            let kept = if random.random() { earlier.len() } else { random.random_range(1..=earlier.len()) };
            let more = random.random_range(0..3) * random.random_range(0..70);
            let task =
                Recorder::new([&earlier[..kept.min(500)], &ids(turn, more)].concat(), random.random_range(1..350));
            scripts.push(task.prompt.iter().copied().chain((1..task.draws).map(|draw| task.token(draw))).collect());
            scripts.extend(random.random_bool(0.3).then(|| task.prompt.clone()));
            scheduler.submit(task);
            for _ in 0..random.random_range(0..150) {
                scheduler.running().for_each(|task| task.is_paused = random.random_bool(0.1));
                scheduler.cancel_running(|_| random.random_bool(0.001));
                scheduler.step();
            }
            ended.extend(std::iter::from_fn(|| scheduler.take_ended()));
        }
        scheduler.running().for_each(|task| task.is_paused = false);
        ended.extend(finish(&mut scheduler, []));
        assert_eq!(scheduler.pool_ledger().held_pages, 0, "{model}, {cache}");
        let count = |has: fn(&Recorder) -> bool| ended.iter().filter(|task| has(task)).count();
        assert!(count(|task| task.cached_tokens > 0) > 0 && count(|task| task.losses > 0) > 0, "{model}, {cache}");
        let mut engine = lone_engine(&spec, "f32");
        let tolerance = if cache == "f32" { tolerance::F32_FAR } else { tolerance::Q8_0_CACHE };
        for task in &ended {
            tolerance.assert(&task.rows.concat(), &unpooled(&mut engine, task), &format!("{model}, {cache}"));
        }
    }
}

#[test]
fn the_reference_and_a_gpus_two_paths_read_and_write_pages() {
    let cases = [("dense", "f16"), ("dense", "q8_0"), ("dense", "t8"), ("dense", "f16/t8"), ("hybrid", "f16")];
    for (model, cache) in cases {
        for kernel in [Kernel::Reference, Kernel::Portable, Kernel::Tuned] {
            let spec = spec(model);
            let mut options = Options { kernel, ..options(cache) };
            options.settings.slots = 2;
            let engine = match kernel {
                Kernel::Tuned => {
                    options.settings.gpu = Some(Default::default());
                    let plan = tare_engine::Plan::new(&spec, &options.settings).unwrap();
                    Engine::from_plan(plan, &Weights::map(&spec).unwrap(), kernel, Some(Box::new(Shim::default())))
                }
                _ => Engine::load(&spec, &options),
            };
            let mut scheduler = Scheduler::new(engine.unwrap()).unwrap();
            assert_eq!(scheduler.engine().kernel(), kernel);
            let ended = finish(&mut scheduler, [conversation(230, 1, 4), conversation(230, 2, 55)]);
            assert!(ended[1].cached_tokens > 128, "{model}, {cache}, {kernel}");
            let mut engine = lone_engine(&spec, "f32");
            for task in &ended {
                let case = format!("{model}, {cache}, {kernel}");
                tolerance::HALF.assert(&task.rows.concat(), &unpooled(&mut engine, task), &case);
            }
        }
    }
}
