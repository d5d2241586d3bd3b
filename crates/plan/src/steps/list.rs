//! All of a program's steps, with the places of their values.

use std::collections::HashMap;
use std::sync::Arc;

use tare_models::{Description, Program, Value};

use super::fuse::{self, Fusion};
use super::places;
use super::step::{Place, Step};

#[derive(Debug)]
pub struct Steps {
    pub model: Arc<Description>,
    pub list: Vec<Step>,
    /// By [`Value`]. One that never leaves its step has none.
    places: Vec<Option<Place>>,
    /// The words that a token takes in the one buffer that holds all activations.
    pub row_words: usize,
}

impl Steps {
    /// `None` for a family with no program. An operation that none of `fusions` covers is a step of its own.
    pub fn new(model: Arc<Description>, fusions: &[Fusion]) -> Option<Self> {
        let program = model.program.as_ref()?;
        let mut list = fuse::fuse(&model, program, fusions);
        let (places, row_words) = places::assign(program, &mut list);
        Some(Self { model, list, places, row_words })
    }

    pub fn program(&self) -> &Program {
        self.model.program.as_ref().expect("steps are made from one")
    }

    /// Where an input or an output of a step is kept.
    pub fn place(&self, value: Value) -> Place {
        self.places[value.0].expect("only a value inside a step has no place")
    }

    /// For a back end that has no one buffer, and whose attention cannot write over its queries: the values that can share
    /// each of its buffers.
    pub fn separate_buffers(&self) -> Vec<Vec<Value>> {
        // Values of one place share a buffer, but for those that stand on attention's result, which share a second.
        let mut is_second = vec![false; self.places.len()];
        let mut buffers: HashMap<(Place, bool), Vec<Value>> = HashMap::new();
        for step in &self.list {
            for &output in &step.outputs {
                let beneath = step.work.overwritten().filter(|&input| self.place(input) == self.place(output));
                is_second[output.0] = beneath.is_some_and(|input| is_second[input.0] != step.attention().is_some());
                buffers.entry((self.place(output), is_second[output.0])).or_default().push(output);
            }
        }
        buffers.into_values().collect()
    }

    pub fn has_experts(&self) -> bool {
        self.list.iter().any(|step| step.experts().is_some())
    }

    /// Those that change a recurrent state.
    pub fn recurring(&self) -> impl Iterator<Item = &Step> {
        self.list.iter().filter(|step| step.has_recurrent_state())
    }

    /// The last step that adds to a sequence's state. After it, only the tokens that need logits have work left.
    pub fn last_with_state(&self) -> Option<usize> {
        self.list.iter().rposition(|step| step.attention().is_some() || step.has_recurrent_state())
    }
}
