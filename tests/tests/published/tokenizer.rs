//! Qwen3's published tokenizer, in each of the three forms that it comes in.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use candle_core::quantized::gguf_file::{self, Value as Gguf};
use serde_json::{Value, json};
use tare_formats::{Spec, TokenizerSource};
use tare_tests::{copy_of, edit_json};
use tare_text::{Chat, Tokenizer};

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Fills the fixture's `tokenizer.json`, which has Qwen's pipeline, with Qwen's vocabulary.
fn write_tokenizer_json(folder: &Path, vocab: &Value, merges: &[&str], added: &Value) {
    let path = folder.join("tokenizer.json");
    let mut file = read_json(&path);
    file["model"]["vocab"] = vocab.clone();
    file["model"]["merges"] = merges.iter().map(|merge| json!(merge.split_once(' '))).collect();
    let with_id = |(id, token): (&String, &Value)| {
        let mut token = token.clone();
        token["id"] = id.parse::<u32>().unwrap().into();
        token
    };
    file["added_tokens"] = added.as_object().unwrap().iter().map(with_id).collect();
    fs::write(path, file.to_string()).unwrap();
}

/// A GGUF of metadata alone, written by Candle, that names one end token as the published files do.
fn write_gguf(path: &Path, rule: &str, vocab: &Value, merges: &[&str], config: &Value) {
    let text = |text: &str| Gguf::String(text.into());
    let mut tokens: Vec<_> = (0..151_936).map(|id| (text(&format!("[PAD{id}]")), Gguf::I32(5))).collect();
    for (token, id) in vocab.as_object().unwrap() {
        tokens[id.as_u64().unwrap() as usize] = (text(token), Gguf::I32(1));
    }
    for (id, token) in config["added_tokens_decoder"].as_object().unwrap() {
        let kind = if token["special"] == true { 3 } else { 4 };
        tokens[id.parse::<usize>().unwrap()] = (text(token["content"].as_str().unwrap()), Gguf::I32(kind));
    }
    let (tokens, kinds) = tokens.into_iter().unzip();
    let metadata = [
        ("general.architecture", &text("vocabulary")),
        ("tokenizer.ggml.model", &text("gpt2")),
        ("tokenizer.ggml.pre", &text(rule)),
        ("tokenizer.ggml.tokens", &Gguf::Array(tokens)),
        ("tokenizer.ggml.token_type", &Gguf::Array(kinds)),
        ("tokenizer.ggml.merges", &Gguf::Array(merges.iter().map(|merge| text(merge)).collect())),
        ("tokenizer.ggml.eos_token_id", &Gguf::U32(151_645)),
        ("tokenizer.chat_template", &text(config["chat_template"].as_str().unwrap())),
    ];
    gguf_file::write(&mut BufWriter::new(File::create(path).unwrap()), &metadata, &[]).unwrap();
}

fn check(model: &Path, vectors: &Path) {
    let tokenizer = Tokenizer::load(&Spec::open(model).unwrap()).unwrap();
    let [texts, ids] =
        ["inp", "out"].map(|end| fs::read_to_string(vectors.join(format!("ggml-vocab-qwen2.gguf.{end}"))));
    let (texts, ids) = (texts.unwrap(), ids.unwrap());
    let cases: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").zip(ids.lines()).collect();
    assert_eq!(cases.len(), 46);
    for (text, ids) in cases {
        let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
        assert_eq!(tokenizer.encode(text).unwrap(), ids, "{text:?}");
        assert_eq!(tokenizer.decode(&ids), text);
    }
    let long = texts.repeat(100) + &"<|im_end|>1".repeat(9000);
    assert!(tokenizer.encode_in_pieces(&long).unwrap() == tokenizer.encode(&long).unwrap());
    assert_eq!(tokenizer.raw_prompt("The KV cache stores one key and one value per token.").unwrap().tokens.len(), 12);
    assert_eq!(tokenizer.end_tokens(), [151_643, 151_645]);
    assert!(tokenizer.end_tokens().iter().all(|&token| tokenizer.reply_bytes(token).is_empty()));

    let mut chat = Chat::user("Hi");
    chat.set_thinking(false);
    assert!(tokenizer.chat_prompt(&chat).unwrap().tokens.ends_with(&[151_667, 271, 151_668, 271]));
}

pub fn all_46_vectors_pass_from_tokenizer_json_from_a_gguf_and_from_vocab_and_merges() {
    let (qwen, vectors) = (crate::data("qwen3-tokenizer"), crate::data("tokenizer-vectors"));
    let copy = copy_of("dense");
    let folder = copy.path();
    for file in ["vocab.json", "merges.txt", "tokenizer_config.json", "generation_config.json"] {
        fs::write(folder.join(file), fs::read(qwen.join(file)).unwrap()).unwrap();
    }
    let mut model = read_json(&folder.join("config.json"));
    model["eos_token_id"] = 151_645.into();
    fs::write(folder.join("config.json"), model.to_string()).unwrap();
    let (vocab, config) = (read_json(&qwen.join("vocab.json")), read_json(&qwen.join("tokenizer_config.json")));
    let merges = fs::read_to_string(qwen.join("merges.txt")).unwrap();
    let merges: Vec<_> = merges.lines().filter(|line| !line.starts_with("#version")).collect();

    write_tokenizer_json(folder, &vocab, &merges, &config["added_tokens_decoder"]);
    check(folder, &vectors);
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    check(folder, &vectors);
    write_gguf(&folder.join("model.gguf"), "qwen2", &vocab, &merges, &config);
    check(&folder.join("model.gguf"), &vectors);
}

/// Qwen3.5's own vocabulary is not at hand, so its rule is tried on Qwen3's.
pub fn the_qwen35_rule_splits_as_in_llama_cpp() {
    let expected: Value = serde_json::from_str(include_str!("../../../fixtures/text/splitting.json")).unwrap();
    assert_ne!(expected["qwen35"], expected["qwen2"]);
    let check = |model: &Path, rule: &str| {
        let tokenizer = Tokenizer::load(&Spec::open(model).unwrap()).unwrap();
        let texts = expected["texts"].as_array().unwrap().iter();
        let found: Value = texts.map(|text| tokenizer.encode(text.as_str().unwrap()).unwrap()).collect();
        assert_eq!(found, expected[rule], "{model:?}");
    };
    let (qwen, copy) = (crate::data("qwen3-tokenizer"), copy_of("dense"));
    let folder = copy.path();
    let (vocab, mut config) = (read_json(&qwen.join("vocab.json")), read_json(&qwen.join("tokenizer_config.json")));
    let merges = fs::read_to_string(qwen.join("merges.txt")).unwrap();
    let merges: Vec<_> = merges.lines().filter(|line| !line.starts_with("#version")).collect();
    for rule in ["qwen2", "qwen35"] {
        write_gguf(&folder.join("model.gguf"), rule, &vocab, &merges, &config);
        check(&folder.join("model.gguf"), rule);
    }

    // As it is once saved again: Qwen2's rule, which only the model's type shows to be wrong.
    for (model, rule) in [("dense", "qwen2"), ("next", "qwen2"), ("hybrid", "qwen35"), ("flash-next", "qwen35")] {
        let saved = copy_of(model);
        write_tokenizer_json(saved.path(), &vocab, &merges, &config["added_tokens_decoder"]);
        check(saved.path(), rule);
        let exported = Tokenizer::export(Spec::open(&saved).unwrap().text().unwrap().unwrap(), 151_936).unwrap();
        assert!(matches!(exported.tokenizer, TokenizerSource::Gguf { pre: Some(pre), .. } if pre == rule), "{model}");
    }

    // As Qwen3.5 is published: Qwen2's class, and a pattern of its own in both files.
    let pattern = &expected["pattern"];
    write_tokenizer_json(folder, &vocab, &merges, &config["added_tokens_decoder"]);
    edit_json(&folder.join("tokenizer.json"), |file| {
        file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern.clone();
    });
    check(folder, "qwen35");
    let exported = Tokenizer::export(Spec::open(folder).unwrap().text().unwrap().unwrap(), 151_936).unwrap();
    assert!(matches!(exported.tokenizer, TokenizerSource::Gguf { pre: Some(pre), .. } if pre == "qwen35"));
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    config["pretokenize_regex"] = pattern.clone();
    fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
    for file in ["vocab.json", "merges.txt"] {
        fs::write(folder.join(file), fs::read(qwen.join(file)).unwrap()).unwrap();
    }
    check(folder, "qwen35");
    // Its vocabulary has 201 tokens that no merge makes.
    for (missing, loads) in [(201, true), (202, false)] {
        fs::write(folder.join("merges.txt"), merges[..merges.len() - missing].join("\n")).unwrap();
        assert_eq!(Tokenizer::load(&Spec::open(folder).unwrap()).is_ok(), loads);
    }
}

pub fn merges_that_were_cut_short_are_refused() {
    let (qwen, copy) = (crate::data("qwen3-tokenizer"), copy_of("dense"));
    fs::remove_file(copy.path().join("tokenizer.json")).unwrap();
    for file in ["vocab.json", "tokenizer_config.json"] {
        fs::write(copy.path().join(file), fs::read(qwen.join(file)).unwrap()).unwrap();
    }
    let merges = fs::read_to_string(qwen.join("merges.txt")).unwrap();
    for lines in [1000, merges.lines().count() - 1] {
        fs::write(copy.path().join("merges.txt"), merges.lines().take(lines).collect::<Vec<_>>().join("\n")).unwrap();
        let error = Tokenizer::load(&Spec::open(&copy).unwrap()).err().unwrap().to_string();
        assert!(error.contains("merges.txt") && error.contains("no merge makes"), "{error}");
    }
}
