//! Gives each activation a place in one buffer, which values share as their lives end.

use tare_models::{Program, Value};

use super::step::{Place, Step};

/// Sets each step's `live` and `inner`. Returns every value's place, and the words that a token takes in all.
pub(super) fn assign(program: &Program, steps: &mut [Step]) -> (Vec<Option<Place>>, usize) {
    let mut last_use = vec![0; program.nodes.len()];
    for (index, step) in steps.iter().enumerate() {
        step.inputs.iter().for_each(|input| last_use[input.0] = index);
    }
    program.results().for_each(|result| last_use[result.0] = usize::MAX);

    let mut places: Vec<Option<Place>> = vec![None; program.nodes.len()];
    let mut live: Vec<Value> = Vec::new();
    let mut row_words = 0;
    for (index, step) in steps.iter_mut().enumerate() {
        let mut taken: Vec<Place> = live.iter().filter_map(|value| places[value.0]).collect();
        let is_spare = |&value: &Value| last_use[value.0] == index && !step.work.reads_beside(value);
        let reused = step.work.overwritten().filter(is_spare).and_then(|value| places[value.0]);
        for &output in &step.outputs {
            places[output.0] = Some(reused.unwrap_or_else(|| take_first_gap(&mut taken, program.width(output))));
        }
        step.inner = take_first_gap(&mut taken, step.inner.width);
        row_words = taken.iter().map(|place| place.words().end).fold(row_words, usize::max);
        live.extend(&step.outputs);
        live.retain(|value| last_use[value.0] > index);
        step.live.clone_from(&live);
    }
    (places, row_words)
}

fn take_first_gap(taken: &mut Vec<Place>, width: usize) -> Place {
    taken.sort_by_key(|place| place.start);
    let mut start = 0;
    for place in taken.iter() {
        if place.start >= start + width {
            break;
        }
        start = start.max(place.words().end);
    }
    taken.push(Place { start, width });
    Place { start, width }
}
