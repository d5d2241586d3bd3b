//! The pool's snapshots change what is read, and no result. `benches/src/habits` counts what they save.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_tests::tolerance;

use crate::pool::{lone_engine, pooled, start, unpooled};
use crate::recorder::{Recorder, finish, ids};
use crate::spec;

/// A prompt of these messages, with a fork at the start of each, the last first.
fn chat(messages: &[Vec<u32>], draws: usize) -> Recorder {
    let prompt = messages.concat();
    let mut forks = vec![prompt.len() - 1];
    forks.extend((1..messages.len()).rev().map(|count| messages[..count].concat().len()));
    Recorder { forks, ..Recorder::new(prompt, draws) }
}

/// Chats that go on, branch, lose the ends of replies and have messages edited, in a pool that is too small for them.
#[test]
fn whatever_is_kept_each_task_gets_the_logits_of_a_fresh_run() {
    let cases = [("hybrid", "f32"), ("flash-next", "f32"), ("gpt-oss-bf16", "f32"), ("hybrid", "f32/t8")];
    for (seed, (model, cache)) in (0..).zip(cases) {
        let spec = spec(model);
        let mut random = StdRng::seed_from_u64(seed);
        let mut scheduler = start(pooled(&spec, cache, 2).cache_tokens(1500));
        let mut engine = lone_engine(&spec, "f32");
        let mut chats = vec![vec![ids(0, 150)]; 3];
        let mut reusing = 0;
        for turn in 1..=40 {
            let source = chats[random.random_range(0..3)].clone();
            let messages = &mut chats[random.random_range(0..3)];
            let place = random.random_range(0..messages.len());
            match random.random_range(0..6) {
                0 => *messages = source,
                1 => messages[place].push(11),
                2 => _ = messages.last_mut().unwrap().pop(),
                _ => {}
            }
            if messages.concat().len() > 700 {
                messages.truncate(3);
            }
            messages.push(ids(turn, random.random_range(2..70)));
            let task = finish(&mut scheduler, [chat(messages, random.random_range(3..90))]).remove(0);
            messages.push((1..task.draws).map(|draw| task.token(draw)).collect());
            reusing += usize::from(task.cached_tokens > 0);
            let tolerance = if cache == "f32" { tolerance::F32_FAR } else { tolerance::Q8_0_CACHE };
            tolerance.assert(&task.rows.concat(), &unpooled(&mut engine, &task), &format!("{model}, {cache}, {turn}"));
        }
        assert!(reusing > 20, "{model}, {cache}: {reusing}");
    }
}

#[test]
fn other_conversations_snapshots_change_no_bit_of_a_new_prompt() {
    let spec = spec("hybrid");
    let new_chat = |seed: u32| chat(&Vec::from_iter((0..9).map(|message| ids(seed + 7 * message, 100))), 3);
    let alone = finish(&mut start(pooled(&spec, "f16", 2).cache_tokens(8192)), [new_chat(1)]).remove(0);
    let mut scheduler = start(pooled(&spec, "f16", 2).cache_tokens(8192));
    finish(&mut scheduler, (2..6).map(new_chat));
    assert!(finish(&mut scheduler, [new_chat(1)])[0].rows == alone.rows);
}

#[test]
fn a_prompt_that_was_cancelled_is_gone_on_with_from_another_slot() {
    let spec = spec("hybrid");
    let mut scheduler = start(pooled(&spec, "f16", 1).cache_tokens(2048));
    scheduler.submit(Recorder::new(ids(1, 900), 1));
    (0..5).for_each(|_| _ = scheduler.step());
    scheduler.cancel_running(|_| true);
    finish(&mut scheduler, [Recorder::new(ids(2, 100), 1)]);
    assert_eq!(finish(&mut scheduler, [Recorder::new(ids(1, 900), 1)])[0].cached_tokens, 5 * 64);
}
