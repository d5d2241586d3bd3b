use tare_engine::{Answer, Error, Generation, Prompt, Request, Sampling, Scheduler, Task, Tokenizer};
use tare_tests::planted::Planted;
use tare_tests::{expected_reply, tokens};

use crate::recorder::{Recorder, finish};
use crate::{builder, spec};

fn recorder(length: u32, draws: usize) -> Recorder {
    Recorder { prompt: (0..length).map(|at| 10 + (at * at + length) % 290).collect(), draws, ..Recorder::default() }
}

fn scheduler<T: Task>(model: &str, slots: usize) -> Scheduler<T> {
    Scheduler::new(builder(&spec(model)).slots(slots).load().unwrap()).unwrap()
}

#[test]
fn more_answers_than_slots_each_get_transformers_reply_and_a_prompt_is_read_once() {
    for model in ["dense", "moe"] {
        let tokenizer = Tokenizer::load(&spec(model)).unwrap();
        let prompt = Prompt { tokens: tokens(model), ..tokenizer.raw_prompt("a").unwrap() };
        let request = Request { max_tokens: Some(24), ..Request::default() };
        let answers = (0..5).map(|label| Answer::new(label, &tokenizer, prompt.clone(), &request, 256).unwrap());
        let ended = finish(&mut scheduler(model, 2), answers);
        let reuse: Vec<_> = ended.iter().map(|answer| (answer.label(), answer.cached_tokens())).collect();
        assert_eq!(reuse.iter().filter(|&&(label, cached)| cached == if label < 2 { 0 } else { 41 }).count(), 5);
        for answer in ended {
            assert_eq!(answer.into_reply().unwrap().tokens, expected_reply(model, 1.0), "{model}");
        }
    }
}

#[test]
fn a_whole_chunk_of_a_prompt_shares_a_pass_with_every_other_reply() {
    let mut scheduler = scheduler("moe", 3);
    [5, 6].into_iter().for_each(|length| scheduler.submit(recorder(length, 50)));
    let first = scheduler.step();
    scheduler.submit(recorder(70, 2));
    let passes = [first, scheduler.step(), scheduler.step(), scheduler.step(), scheduler.step()];
    assert_eq!(passes.map(|pass| (pass.prompt_tokens, pass.reply_tokens)), [(11, 0), (32, 2), (32, 2), (6, 2), (0, 3)]);
}

#[test]
fn other_tasks_change_no_bit_of_a_tasks_logits() {
    let shapes = [(3, 30), (100, 6), (33, 12), (64, 3), (9, 9)];
    for model in ["dense", "moe", "mistral", "biases", "hybrid", "hybrid-moe"] {
        let together = finish(&mut scheduler(model, 3), shapes.map(|(length, draws)| recorder(length, draws)));
        assert_eq!(together.len(), shapes.len());
        for task in together {
            let alone = finish(&mut scheduler(model, 1), [recorder(task.prompt.len() as u32, task.draws)]);
            assert!(task.rows.len() == task.draws && task.rows == alone[0].rows, "{model}, {}", task.prompt.len());
        }
    }
}

#[test]
fn replies_that_are_sampled_side_by_side_equal_those_written_alone() {
    let spec = spec("dense");
    let tokenizer = Tokenizer::load(&spec).unwrap();
    let asked = |label: usize| {
        let prompt = Prompt { tokens: recorder(3 + 17 * label as u32, 0).prompt, ..tokenizer.raw_prompt("a").unwrap() };
        let sampling = Sampling {
            temperature: 1.5,
            repetition_penalty: 1.3,
            logit_bias: vec![(20, 4.0)],
            seed: Some(label as u64),
            top_logprobs: Some(3),
            ..Sampling::default()
        };
        (prompt, Request { sampling, max_tokens: Some(30), ..Request::default() })
    };
    let answers = (0..8).map(|label| {
        let (prompt, request) = asked(label);
        Answer::new(label, &tokenizer, prompt, &request, 256).unwrap()
    });
    let engine = builder(&spec).slots(8).load().unwrap();
    let together = finish(&mut Scheduler::new(engine).unwrap(), answers);
    assert_eq!(together.len(), 8);
    let mut alone = builder(&spec).load().unwrap();
    for answer in together {
        let (prompt, request) = asked(answer.label());
        let mut sequence = alone.sequence().unwrap();
        let mut generation = Generation::new(&prompt, &request, 256).unwrap();
        let mut unread = prompt.tokens.clone();
        while !unread.is_empty() {
            generation.accept(&tokenizer, alone.feed(&mut sequence, &unread).unwrap()).unwrap();
            unread = Vec::from_iter(generation.next_token());
        }
        assert_eq!(answer.into_reply().unwrap(), generation.into_reply());
    }
}

#[test]
fn a_task_that_cannot_go_on_fails_alone() {
    let poisoned = Planted::with_poisoned_token("moe", 7);
    let with = |prompt: Vec<u32>| Recorder { prompt, draws: 3, ..Recorder::default() };
    let tasks = [with(vec![]), with(vec![320]), with(vec![1; 257]), with(vec![7]), recorder(255, 9), recorder(20, 40)];
    let ended = finish(&mut scheduler(poisoned.path.to_str().unwrap(), 3), tasks);
    let failures: Vec<_> = ended.iter().map(|task| task.failure.as_deref()).collect();
    let [Some(Error::EmptyPrompt), Some(Error::Token { .. }), Some(Error::PromptTooLong { .. }), rest @ ..] =
        &failures[..]
    else {
        panic!("{failures:?}");
    };
    assert!(
        matches!(rest, [Some(Error::NotFinite { .. }), Some(Error::PromptTooLong { tokens: 257, .. }), None]),
        "{rest:?}"
    );
    assert_eq!(ended[5].rows.len(), 40);
}

#[test]
fn a_paused_task_keeps_its_slot_until_it_is_cancelled() {
    let mut scheduler = scheduler("dense", 1);
    scheduler.submit(Recorder { is_paused: true, ..recorder(4, 2) });
    scheduler.submit(recorder(5, 1));
    scheduler.submit(recorder(6, 1));
    assert_eq!((scheduler.step(), scheduler.waiting().len()), (Default::default(), 2));
    assert_eq!(scheduler.cancel_waiting(|task| task.prompt.len() == 5).len(), 1);
    assert_eq!(scheduler.cancel_running(|task| task.is_paused).len(), 1);
    assert_eq!(Vec::from_iter(finish(&mut scheduler, []).iter().map(|task| task.prompt.len())), [6]);
}
