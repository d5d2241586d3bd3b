//! Reading models: sound ones, odd ones and broken ones.

mod checkpoint;
mod downloads;
mod gguf;
mod mixes;
mod random;
mod remote;
mod repositories;

use std::fmt::Debug;

use tare_formats::{Result, Spec, Stored, Weights};
use tare_models::Shape;

/// Fails on a model that generates no text.
fn shape_of(spec: &Spec) -> Result<Shape> {
    spec.check_generates()?;
    Ok(spec.runnable()?.shape.clone())
}

/// The weight that a GGUF calls `name`, or one expert of that stack.
fn stored(spec: &Spec, weights: &Weights, name: &str, expert: usize) -> Stored {
    let model = spec.description().unwrap();
    let weight = model.weights.iter().find(|weight| weight.name == name).unwrap();
    weights.stored(weight, expert).unwrap().gathered().unwrap()
}

#[track_caller]
fn says<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "should say {words:?}: {message}");
}
