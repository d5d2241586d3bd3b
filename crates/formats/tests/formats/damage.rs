//! Seeded damage to sound headers. Whatever is accepted must be safe to use; nothing may panic.

use std::fs;
use std::io::{Seek, Write};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tare_formats::{Mix, Spec, Weights};
use tare_tests::copy_of;

/// Set `TARE_DAMAGE_CASES` for a longer run.
fn cases() -> usize {
    std::env::var("TARE_DAMAGE_CASES").map_or(1500, |cases| cases.parse().unwrap())
}

fn damage(model: &str, entry: &str, target: &str, change: impl Fn(&mut [u8], &mut SmallRng)) {
    let copy = copy_of(model);
    let (entry, target) = (copy.path().join(entry), copy.path().join(target));
    let mut sound = fs::read(&target).unwrap();
    sound.truncate(Spec::open(&target).unwrap().files.first().map_or(usize::MAX, |file| file.header_bytes as usize));
    let mut file = fs::File::options().write(true).open(&target).unwrap();
    let (mut random, mut refused) = (SmallRng::seed_from_u64(1), 0);
    for _ in 0..cases() {
        let mut bytes = sound.clone();
        (0..random.random_range(1..4)).for_each(|_| change(&mut bytes, &mut random));
        file.rewind().and_then(|()| file.write_all(&bytes)).unwrap();
        let Ok(spec) = Spec::open(&entry) else {
            refused += 1;
            continue;
        };
        drop((spec.text(), spec.with_mix(Mix::ALL[7])));
        if spec.decoder().is_ok() {
            let weights = Weights::map(&spec).unwrap();
            for slot in spec.blueprint.unwrap().expected().unwrap().iter().filter_map(|tensor| tensor.slot) {
                let stored = weights.get(slot).unwrap();
                assert_eq!(stored.bytes().len(), stored.kind.bytes(stored.rows * stored.columns));
            }
        }
    }
    assert!(
        0 < refused && refused < cases(),
        "{refused} refused: the damage is too light or too heavy to test anything"
    );
}

fn digit(bytes: &mut [u8], random: &mut SmallRng) {
    let digits: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
    bytes[*digits.choose(random).unwrap()] = *b"0123456789-e.".choose(random).unwrap();
}

#[test]
fn a_damaged_gguf_header() {
    damage("moe-tied", "model.gguf", "model.gguf", |bytes, random| {
        let (at, any) = (random.random_range(0..bytes.len()), random.random());
        bytes[at] = *[0, 1, 0x7f, 0x80, 0xff, any].choose(random).unwrap();
    });
}

#[test]
fn a_damaged_safetensors_header() {
    damage("moe", "", "model.safetensors", digit);
}

#[test]
fn a_damaged_config() {
    damage("moe", "", "config.json", digit);
}
