use std::ops::ControlFlow;

use candle_core::{D, DType, Device, Tensor};
use tare_engine::{Engine, Error, Kernel, Options, PassKeyTest, Score};
use tare_formats::Spec;
use tare_plan::CacheType::{self, F16, Q4_0, T3};
use tare_tests::{expected_logits, expected_reply, fixtures, tokens};
use tare_text::Tokenizer;

use crate::{VOCAB, fresh, load, options, text};

fn log_softmax(logits: &[f32]) -> Vec<Vec<f64>> {
    let logits = Tensor::from_slice(logits, ((), VOCAB), &Device::Cpu).unwrap().to_dtype(DType::F64).unwrap();
    candle_nn::ops::log_softmax(&logits, D::Minus1).unwrap().to_vec2().unwrap()
}

fn compare(engine: &mut Engine, types: &[CacheType], passages: &[Vec<u32>]) -> Vec<Score> {
    let mut caches: Vec<_> = types.iter().map(|&kind| engine.sequence_as([kind, kind]).unwrap()).collect();
    let mut read = 0;
    let mut count = |tokens| {
        read += tokens;
        ControlFlow::Continue(())
    };
    let scores = engine.compare(&mut caches, passages, &mut count).unwrap();
    assert_eq!(read, types.len() * passages.iter().map(|passage| passage.len() - 1).sum::<usize>());
    scores
}

#[test]
fn f16_perplexity_is_transformers() {
    for model in ["dense", "moe"] {
        let (tokens, expected) = (tokens(model), log_softmax(&expected_logits(model)));
        let surprise: f64 = (20..40).map(|at| -expected[at][tokens[at + 1] as usize]).sum();
        let score = &compare(&mut load(model, &options([F16; 2], 512)), &[F16], &[tokens])[0];
        assert!((score.perplexity / (surprise / 20.0).exp() - 1.0).abs() < 1e-3, "{model}: {score:?}");
        assert_eq!((score.tokens, score.kl_mean, score.top1_agreement), (20, 0.0, 1.0));
    }
}

#[test]
fn scores_at_any_chunk_are_those_of_decoding_each_cache_alone() {
    let (types, passages) = ([F16, Q4_0, T3], [text(401, 0), text(401, 1)]);
    // Where a prompt attends in 16 bits, a few cached values land on other levels, which moves single tokens' scores by several
    // percent. This kernel attends in f32 throughout.
    let options = |types, chunk_tokens| Options { kernel: Kernel::Cpu("scalar"), ..options(types, chunk_tokens) };
    let decoded = types.map(|kind| -> Vec<_> {
        let halves = passages.iter().map(|passage| fresh("dense", &options([kind; 2], 1), &passage[..400]));
        halves.flat_map(|logits| log_softmax(&logits[200 * VOCAB..])).collect()
    });
    let top = |row: &[f64]| (0..VOCAB).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    for (chunk_tokens, slots) in [(1, 3), (1, 1), (50, 1), (512, 3)] {
        let mut options = options([F16; 2], chunk_tokens);
        options.settings.slots = slots;
        for (score, rows) in compare(&mut load("dense", &options), &types, &passages).iter().zip(&decoded).skip(1) {
            let pairs = || decoded[0].iter().zip(rows);
            let mut kl: Vec<f64> =
                pairs().map(|(p, q)| p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum()).collect();
            kl.sort_by(f64::total_cmp);
            let agreement = pairs().filter(|(p, q)| top(p) == top(q)).count() as f64 / 400.0;
            let found = [score.kl_mean, score.kl_p99, score.top1_agreement];
            let expected = [kl.iter().sum::<f64>() / 400.0, kl[395], agreement];
            let agrees = found.iter().zip(expected).all(|(found, expected)| (found / expected - 1.0).abs() < 0.02);
            assert!(agrees, "chunks of {chunk_tokens}: {found:?} for {expected:?}");
            assert_eq!((score.tokens, score.decode.tokens), (400, 128));
        }
    }
}

#[test]
fn bad_passages_and_a_cancelled_run_are_errors() {
    let mut engine = load("dense", &options([F16; 2], 64));
    let caches = &mut [engine.sequence().unwrap()];
    let mut run = |passage: &[u32]| engine.compare(caches, &[passage.to_vec()], &mut |_| ControlFlow::Break(()));
    assert!(matches!(run(&[1]), Err(Error::NothingToScore)));
    assert!(matches!(run(&[1, 320]), Err(Error::Token { id: 320, .. })));
    assert!(matches!(run(&[1, 2]), Err(Error::Cancelled)));
}

#[test]
fn pass_keys_are_stated_where_they_say_and_recalled_only_when_every_token_is_right() {
    let tokenizer = Tokenizer::load(&Spec::open(fixtures().join("dense")).unwrap()).unwrap();
    let mut test = PassKeyTest::new(&tokenizer, &[65; 512], 3).unwrap();
    for (key, quarter) in test.keys.iter().zip(1..) {
        let asked = tokenizer.decode(&[&key.question[..], &key.answer].concat());
        assert!(tokenizer.decode(&test.prompt[key.position..]).starts_with(&asked[asked.rfind('\n').unwrap()..]));
        assert!(key.position.abs_diff(128 * quarter) < 100, "{}", key.position);
        assert!(test.prompt.len() + key.question.len() + key.answer.len() <= 512);
    }
    assert!(matches!(PassKeyTest::new(&tokenizer, &[65; 50], 3), Err(Error::NoRoomForKeys { .. })));

    // A random model knows no keys, so the answer here is what transformers has it say.
    let (prompt, reply) = (tokens("dense"), expected_reply("dense", 1.0));
    test.prompt = prompt[..30].to_vec();
    test.keys.iter_mut().for_each(|key| (key.question, key.answer) = (prompt[30..].to_vec(), reply[..4].to_vec()));
    test.keys[1].answer[3] ^= 1;
    let mut engine = load("dense", &options([F16; 2], 16));
    let mut cache = engine.sequence().unwrap();
    assert_eq!(engine.recall(&mut cache, &test, &mut |_| ControlFlow::Continue(())).unwrap(), [true, false, true]);
}
