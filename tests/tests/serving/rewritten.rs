//! A model's file that changes while the model runs.

use std::fs::{self, File};
use std::path::Path;

use tare_engine::{Pack, Spec};
use tare_tests::copy_of;

use crate::disk::{AMPLE_BYTES, files, restarted};
use crate::pool::{lone_engine, pooled, start};
use crate::recorder::{Recorder, finish, ids};

/// Weights of the same shapes, with the second half of the file scaled a little.
fn retrained(weights: &[u8]) -> Vec<u8> {
    let mut other = weights.to_vec();
    let half = weights.len() / 4 * 2;
    other[half..].iter_mut().step_by(2).for_each(|low_byte| *low_byte ^= 0x40);
    other
}

fn task(seed: u32) -> Recorder {
    Recorder::new(ids(seed, 300), 2)
}

/// As `cp -p` from a file of the same age would.
fn rewrite_keeping_time(path: &Path, bytes: &[u8]) {
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

#[test]
#[cfg(unix)]
fn nothing_that_is_computed_after_a_rewrite_is_stored() {
    for model in ["dense", "hybrid"] {
        for keeps_time in [false, true] {
            let copy = copy_of(model);
            let folder = tempfile::tempdir().unwrap();
            let spec = Spec::open(copy.path()).unwrap();
            let path = copy.path().join("model.safetensors");
            let weights = fs::read(&path).unwrap();
            let expected = finish(&mut start(pooled(&spec, "f16", 2)), [task(2)]).remove(0).rows;

            // Weights that have been packed are no longer the file's.
            let mut scheduler = start(pooled(&spec, "f16", 2).pack(Pack::Off).cache_dir(folder.path(), AMPLE_BYTES));
            finish(&mut scheduler, [task(1)]);
            let stored = files(folder.path());
            if keeps_time {
                rewrite_keeping_time(&path, &retrained(&weights));
            } else {
                fs::write(&path, retrained(&weights)).unwrap();
            }
            let meanwhile = finish(&mut scheduler, [task(2)]).remove(0);
            assert!(meanwhile.rows != expected, "the other weights change nothing");
            assert!(
                keeps_time
                    || meanwhile.failure.unwrap().to_string().contains("model.safetensors: the file has changed")
            );
            // The pool may still hold what the other weights gave.
            rewrite_keeping_time(&path, &weights);
            finish(&mut scheduler, [task(2)]);
            assert_eq!(files(folder.path()), stored, "{model}");

            let later = restarted(&spec, "f16", folder.path(), AMPLE_BYTES, task(2));
            assert!(later.cached_tokens == 0 && later.rows == expected, "{model}");
            assert!(restarted(&spec, "f16", folder.path(), AMPLE_BYTES, task(1)).cached_tokens >= 256, "{model}");
        }
    }
}

#[test]
#[cfg(unix)]
fn a_rewritten_file_is_an_error_from_then_on_and_a_replaced_one_is_none() {
    let copy = copy_of("dense");
    let spec = Spec::open(copy.path()).unwrap();
    let path = copy.path().join("model.safetensors");
    let weights = fs::read(&path).unwrap();
    let feed = |engine: &mut tare_engine::Engine| {
        let mut sequence = engine.sequence().unwrap();
        engine.feed(&mut sequence, &ids(1, 20)).map(|logits| logits.to_vec()).map_err(|error| error.to_string())
    };

    let mut engine = lone_engine(&spec, "f16");
    let expected = feed(&mut engine).unwrap();
    let other = copy.path().join("other");
    fs::write(&other, retrained(&weights)).unwrap();
    fs::rename(&other, &path).unwrap();
    assert_eq!(feed(&mut engine), Ok(expected));

    let mut engine = lone_engine(&spec, "f16");
    let loaded_at = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, "").unwrap();
    assert!(feed(&mut engine).unwrap_err().contains("the file was shortened"));
    fs::write(&path, retrained(&weights)).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(loaded_at).unwrap();
    assert!(feed(&mut engine).unwrap_err().contains("Load the model again"));
}
