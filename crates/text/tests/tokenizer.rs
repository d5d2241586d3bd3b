use std::fs;

use serde_json::{Value, json};
use tare_formats::{SamplingDefaults, Spec, TextAssets, TokenizerSource};
use tare_text::{Chat, Thinking, Tokenizer};

const DENSE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/dense");

fn assets(file: &str) -> TextAssets {
    Spec::open(format!("{DENSE}/{file}")).unwrap().text().unwrap().unwrap()
}

fn both() -> [Tokenizer; 2] {
    ["model.safetensors", "model.gguf"].map(|file| Tokenizer::new(assets(file)).unwrap())
}

/// A GGUF vocabulary with merges that only some splitting rules let happen.
fn gguf(model: &str, pre: Option<&str>, merges: &[&str]) -> tare_text::Result<Tokenizer> {
    let tokens = ["1", "2", "12", "122", "1221", "(", "a", "(a"].map(String::from).to_vec();
    let merges = merges.iter().map(|merge| merge.to_string()).collect();
    let tokenizer =
        TokenizerSource::Gguf { model: model.into(), pre: pre.map(Into::into), tokens, kinds: vec![], merges };
    Tokenizer::new(TextAssets { tokenizer, ..assets("model.gguf") })
}

fn edited(edit: impl FnOnce(&mut Value)) -> tare_text::Result<Tokenizer> {
    let mut file = serde_json::from_slice(&fs::read(format!("{DENSE}/tokenizer.json")).unwrap()).unwrap();
    edit(&mut file);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tokenizer.json");
    fs::write(&path, format!("\u{FEFF}{file}\r\n")).unwrap();
    let bos_token = Some("<|endoftext|>".into());
    Tokenizer::new(TextAssets { tokenizer: TokenizerSource::Json(path), bos_token, ..assets("model.safetensors") })
}

#[track_caller]
fn assert_refused(tokenizer: tare_text::Result<Tokenizer>, cause: &str) {
    let error = tokenizer.err().expect("an error").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn ids_are_transformers() {
    let expected: Value = serde_json::from_str(include_str!("../../../fixtures/text/expected.json")).unwrap();
    for tokenizer in both() {
        for (text, ids) in expected["tokens"].as_object().unwrap() {
            assert_eq!(json!(tokenizer.encode(text).unwrap()), *ids, "{text:?}");
        }
    }
}

#[test]
fn every_byte_comes_back() {
    let text: String = ('\0'..='\u{2FF}').chain("東🦀<|im_end|><think>".chars()).collect();
    for tokenizer in both() {
        assert_eq!(tokenizer.decode(&tokenizer.encode(&text).unwrap()), text);
    }
}

#[test]
fn both_end_tokens_end_a_reply_and_print_nothing() {
    for tokenizer in both() {
        let ends = tokenizer.encode("<|endoftext|><|im_end|>").unwrap();
        assert_eq!(tokenizer.end_tokens(), ends);
        // 319 is a row of the embedding that has no token.
        assert!([ends[0], ends[1], 319].iter().all(|&token| tokenizer.reply_bytes(token).is_empty()));
        assert_eq!(tokenizer.reply_bytes(tokenizer.encode("</think>").unwrap()[0]), b"</think>");
    }
}

#[test]
fn thinking_off_ends_the_prompt_in_an_empty_block() {
    for tokenizer in both() {
        let mut chat = Chat::user("Hi");
        assert_eq!(tokenizer.chat_prompt(&chat).unwrap().thinking, Thinking::Possible);
        chat.set_thinking(false);
        let prompt = tokenizer.chat_prompt(&chat).unwrap();
        assert!(tokenizer.decode(&prompt.tokens).ends_with("assistant\n<think>\n\n</think>\n\n"));
        assert_eq!(prompt.thinking, Thinking::Off);
    }
}

#[test]
fn only_a_thinking_model_gets_qwen3s_sampling_when_it_gives_none() {
    let [checkpoint, thinking] = both();
    assert_eq!(
        SamplingDefaults { do_sample: Some(true), ..*thinking.sampling_defaults() },
        *checkpoint.sampling_defaults()
    );
    assert_eq!(*gguf("gpt2", Some("qwen2"), &[]).unwrap().sampling_defaults(), SamplingDefaults::default());
}

#[test]
fn a_ggufs_pre_selects_the_splitting_rule() {
    let words = |pre| {
        let tokenizer = gguf("gpt2", Some(pre), &["1 2", "12 2", "122 1", "( a"]).unwrap();
        tokenizer.encode("1221(a").unwrap().iter().map(|&id| tokenizer.decode(&[id])).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(words("qwen2"), "1 2 2 1 (a");
    assert_eq!(words("llama-bpe"), "122 1 (a");
    assert_eq!(words("smollm"), "1 2 2 1 ( a");
    assert_eq!(words("gpt-2"), "1221 ( a");
    assert_refused(gguf("gpt2", Some("tekken"), &[]), "tokenizer.ggml.pre is \"tekken\"");
    assert_refused(gguf("gpt2", None, &[]), "tokenizer.ggml.pre is missing");
}

#[test]
fn damaged_and_foreign_tokenizers_are_errors() {
    assert_refused(gguf("llama", Some("qwen2"), &[]), "only byte-level BPE");
    assert_refused(gguf("gpt2", Some("qwen2"), &["12"]), "not two tokens");
    assert_refused(gguf("gpt2", Some("qwen2"), &["1221 1221"]), "gives no token");
    assert_refused(gguf("gpt2", Some("qwen2"), &["1 x"]), "`x`");
    assert_refused(edited(|file| file["decoder"] = Value::Null), "only byte-level BPE");
    assert_refused(edited(|file| file["model"]["vocab"] = json!([])), "tokenizer.json");
}

#[test]
fn added_tokens_keep_their_ids_across_a_gap() {
    let tokenizer = edited(|file| file["added_tokens"][3]["id"] = 315.into()).unwrap();
    assert_eq!(tokenizer.encode("<think>").unwrap(), [315]);
}

#[test]
fn a_start_token_opens_a_raw_prompt_once() {
    let by_flag = TextAssets { add_bos: true, bos_token: Some("<|endoftext|>".into()), ..assets("model.gguf") };
    let by_flag = Tokenizer::new(by_flag).unwrap();
    let expected = by_flag.encode("<|endoftext|>ok").unwrap();
    let by_post_processor = edited(|file| {
        let single = json!([{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        file["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": {"s": {"id": "s", "ids": [expected[0]], "tokens": ["<|endoftext|>"]}}});
    });
    for tokenizer in [by_flag, by_post_processor.unwrap()] {
        assert_eq!(tokenizer.raw_prompt("ok").unwrap().tokens, expected);
        assert_eq!(tokenizer.raw_prompt("<|endoftext|>ok").unwrap().tokens, expected);
        assert_eq!(tokenizer.encode("ok").unwrap(), expected[1..]);
    }
    assert_eq!(edited(|_| {}).unwrap().raw_prompt("ok").unwrap().tokens, expected[1..]);
}

#[test]
fn a_publishers_stop_string_that_is_a_control_token_ends_a_reply_only_as_that_token() {
    let stop = vec!["<|im_start|>".into(), "END".into()];
    let tokenizer = Tokenizer::new(TextAssets { stop, ..assets("model.gguf") }).unwrap();
    assert_eq!(tokenizer.stop_strings(), ["END"]);
    assert_eq!(tokenizer.decode(tokenizer.end_tokens()), "<|endoftext|><|im_start|><|im_end|>");
}

#[test]
fn a_thinking_model_that_gives_only_a_penalty_gets_qwens_sampling_with_it() {
    let with = |sampling| *Tokenizer::new(TextAssets { sampling, ..assets("model.gguf") }).unwrap().sampling_defaults();
    let penalty = SamplingDefaults { repetition_penalty: Some(1.05), ..SamplingDefaults::default() };
    assert_eq!(
        with(penalty),
        SamplingDefaults { temperature: Some(0.6), top_k: Some(20), top_p: Some(0.95), ..penalty }
    );
    let greedy = SamplingDefaults { do_sample: Some(false), ..penalty };
    assert_eq!(with(greedy), greedy);
}
