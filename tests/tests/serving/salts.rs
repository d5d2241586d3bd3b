//! A task learns nothing of what was read under another salt.

use tare_engine::Scheduler;

use crate::disk::AMPLE_BYTES;
use crate::pool::{pooled, start};
use crate::recorder::{Recorder, finish, ids};
use crate::spec;

const MODELS: [(&str, &str); 6] = [
    ("dense", "f16"),
    ("dense", "t8"),
    ("hybrid", "f16"),
    ("hybrid", "t8"),
    ("gpt-oss-bf16", "f16"),
    ("window", "f16"),
];

/// The same prompt again, its next turn, and one that has only its start.
fn followers(salt: Option<&'static str>) -> [Recorder; 3] {
    let first = opener(salt);
    let reply = (1..first.draws).map(|draw| first.token(draw));
    let next_turn = first.prompt.iter().copied().chain(reply).chain(ids(2, 20)).collect();
    let parting = [&first.prompt[..250], &ids(3, 60)].concat();
    [first.prompt.clone(), next_turn, parting].map(|prompt| Recorder { prompt, draws: 2, ..opener(salt) })
}

fn opener(salt: Option<&'static str>) -> Recorder {
    // One snapshot is in the first page, which has no parent to tell salts apart.
    Recorder { salt, forks: vec![299, 200, 30], ..Recorder::new(ids(1, 300), 70) }
}

fn run(scheduler: &mut Scheduler<Recorder>, task: Recorder) -> Recorder {
    finish(scheduler, [task]).remove(0)
}

#[test]
fn a_salt_separates_pages_snapshots_a_slots_leftovers_and_files() {
    for (model, cache) in MODELS {
        let spec = spec(model);
        // With one slot, each task gets the very sequence that the last one left.
        let builder = || pooled(&spec, cache, 1).snapshots(8).cache_tokens(4096);
        for (own, other) in [(Some("a"), Some("b")), (Some(""), None)] {
            for (follower, stranger) in followers(own).into_iter().zip(followers(other)) {
                let expected = run(&mut start(builder()), stranger.clone());
                let folder = tempfile::tempdir().unwrap();
                let mut scheduler = start(builder().cache_dir(folder.path(), AMPLE_BYTES));
                run(&mut scheduler, opener(own));
                let stranger = run(&mut scheduler, stranger);
                assert!(stranger.cached_tokens == 0 && stranger.rows == expected.rows, "{model}, {cache}");
                // That would hold as well if nothing were ever reused.
                assert!(model == "window" || run(&mut scheduler, follower).cached_tokens > 0, "{model}, {cache}");
            }
        }
    }
}

#[test]
fn a_task_does_not_wait_for_one_with_another_salt() {
    for (model, cache) in MODELS {
        let spec = spec(model);
        let mut scheduler = start(pooled(&spec, cache, 2));
        scheduler.submit(opener(Some("a")));
        scheduler.submit(opener(Some("b")));
        scheduler.fill_slots();
        assert_eq!(scheduler.waiting().len(), 0, "{model}, {cache}");
    }
}
