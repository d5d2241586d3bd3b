//! Reading models: sound ones, odd ones and broken ones.
// These tests also hold 0.1.0's views of a model to what they gave then.
#![allow(deprecated)]

mod checkpoint;
mod downloads;
mod gguf;
mod mixes;
mod random;
mod remote;
mod repositories;

use std::fmt::Debug;

#[track_caller]
fn says<T: Debug>(result: tare_formats::Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "should say {words:?}: {message}");
}
