//! What belongs to one model, or goes wrong in one sequence, stays there.

use std::fs;

use tare_engine::{Engine, Error, Feed, Kernel};
use tare_formats::Spec;
use tare_tests::planted::{Planted, slipped_tensors};
use tare_tests::tolerance;
use tare_tests::{copy_of, fixtures, tokens};

use crate::{load, options};

#[test]
fn a_sequence_of_another_model_with_the_same_shape_is_refused_and_left_whole() {
    let (options, twin) = (options(Kernel::fastest_in_f32(), "f16"), slipped_tensors("dense").next().unwrap());
    let mut own = load("dense", &options);
    let mut other = Engine::load(&Spec::open(&twin.path).unwrap(), &options).unwrap();
    let mut sequence = own.sequence().unwrap();
    own.feed(&mut sequence, &[1, 2, 3]).unwrap();
    let tokenizer = tare_text::Tokenizer::load(&crate::spec("dense")).unwrap();
    let go_on = |_: &_| std::ops::ControlFlow::Continue(());
    let refusals = [
        other.feed(&mut sequence, &[4]).err(),
        other.step(&mut [Feed { sequence: &mut sequence, tokens: &[4] }]).err(),
        other.generate(&mut sequence, &tokenizer, &vec![9].into(), &Default::default(), go_on).err(),
    ];
    assert!(refusals.iter().all(|refusal| matches!(refusal, Some(Error::ForeignSequence))), "{refusals:?}");
    assert_eq!(sequence.tokens(), [1, 2, 3]);
}

#[test]
fn a_row_that_is_not_finite_fails_alone_and_leaves_nothing_behind() {
    const POISON: u32 = 7;
    let model = Planted::with_poisoned_token("moe", POISON as usize);
    let sound: Vec<u32> = (0..300).map(|at| 10 + at * at % 290).collect();
    let poisoned = [&sound[..5], &[POISON], &sound[6..], &[POISON]].concat();
    for kernel in Kernel::available().chain([Kernel::Portable]) {
        for cache in ["f16", "q8_0", "t4"] {
            let mut options = options(kernel, cache);
            (options.settings.slots, options.settings.context_tokens) = (2, 600);
            let mut engine = Engine::load(&Spec::open(&model.path).unwrap(), &options).unwrap();
            let [mut first, mut second] = [(); 2].map(|()| engine.sequence().unwrap());
            let alone = engine.feed(&mut second, &sound[..21]).unwrap().to_vec();
            second.truncate(0);
            let mut feeds = [
                Feed { sequence: &mut first, tokens: &poisoned },
                Feed { sequence: &mut second, tokens: &sound[..21] },
            ];
            let rows: Vec<_> = engine.step_apart(&mut feeds).unwrap().collect();
            assert!(matches!(rows[0], Err(Error::NotFinite { .. })), "{kernel}, {cache}");
            // Candle's 16-bit products round differently in a batch of another size.
            let tolerance = if kernel == Kernel::Portable { tolerance::HALF_ONE_ROW } else { tolerance::F32 };
            tolerance.assert(rows[1].as_ref().unwrap(), &alone, &format!("{kernel}, {cache}"));
            for length in [1, 21, 200] {
                first.truncate(0);
                engine.feed(&mut first, &sound[..length]).unwrap_or_else(|_| panic!("{kernel}, {cache}, {length}"));
                engine.feed(&mut first, &sound[..1]).unwrap_or_else(|_| panic!("{kernel}, {cache}, {length} and 1"));
            }
        }
    }
}

#[test]
fn tensors_at_odd_addresses_give_the_same_logits() {
    let copy = copy_of("llama");
    let sound = fs::read(fixtures().join("llama/model.safetensors")).unwrap();
    let length = u64::from_le_bytes(sound[..8].try_into().unwrap());
    let (header, data) = sound[8..].split_at(length as usize);
    fs::write(copy.path().join("model.safetensors"), [&(length + 1).to_le_bytes(), header, b" ", data].concat())
        .unwrap();
    for kernel in Kernel::available().chain([Kernel::Portable]) {
        let [found, expected] = [copy.path(), &fixtures().join("llama")].map(|model| {
            let mut engine = Engine::load(&Spec::open(model).unwrap(), &options(kernel, "f32")).unwrap();
            let mut sequence = engine.sequence().unwrap();
            engine.feed(&mut sequence, &tokens("llama")).unwrap().to_vec()
        });
        assert_eq!(found, expected, "{kernel}");
    }
}
