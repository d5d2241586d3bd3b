//! From an image's file to the logits, against transformers.

use std::ops::ControlFlow;

use serde_json::{Map, Value, json};
use tare_engine::{
    Builder, Chat, Engine, Error, Image, Kernel, Options, Prompt, Request, Sampling, Spec, Tokenizer,
    USUAL_IMAGE_TOKENS,
};
use tare_models::image_ids::is_image;
use tare_plan::steps::Fusion;
use tare_tests::gguf::{Gguf, Taken};
use tare_tests::tolerance::{self, Tolerance};
use tare_tests::vision::{CHECKPOINTS, CONVERTED, Case, cases, converted, picture};
use tare_tests::{copy_of, edit_json, fixtures, read_f32};
use tare_text::ChatRequest;

use super::{VOCAB, load_with, logits_after, options};

pub fn spec(model: &str) -> Spec {
    super::spec(&format!("vision/{model}"))
}

pub fn seeing(kernel: Kernel, chunk_tokens: usize) -> Options {
    let mut options = options(kernel, "f32", chunk_tokens);
    options.settings.image_tokens = USUAL_IMAGE_TOKENS;
    options
}

pub fn builder(spec: &Spec) -> Builder<'_> {
    Engine::builder(spec).options(seeing(Kernel::Auto, 32))
}

pub fn prompt_of(tokenizer: &Tokenizer, messages: &Value) -> Prompt {
    let request = ChatRequest::take_with_images(&mut Map::from_iter([("messages".into(), messages.clone())])).unwrap();
    tokenizer.chat_prompt(&request.chat).unwrap()
}

fn last_logits(engine: &mut Engine, prompt: &Prompt) -> Vec<f32> {
    let mut sequence = engine.sequence().unwrap();
    sequence.set_images(&prompt.images);
    let mut logits = logits_after(engine, &mut sequence, &prompt.tokens);
    logits.split_off(logits.len() - 4 * VOCAB)
}

/// Off the reference kernel, a tower's keys and values are f16.
fn tolerance_of(kernel: Kernel) -> Tolerance {
    match super::tolerance_of(kernel) {
        Tolerance::Worst(_) if kernel != Kernel::Reference => tolerance::F16_CACHE,
        other => other,
    }
}

#[track_caller]
fn assert_matches(spec: &Spec, model: &str, kernel: Kernel, chunk_tokens: usize, cases: &[Case]) {
    let tokenizer = Tokenizer::load(spec).unwrap();
    let mut engine = load_with(spec, &seeing(kernel, chunk_tokens), &Fusion::ALL);
    for case in cases {
        let prompt = prompt_of(&tokenizer, &case.messages);
        let marker = case.tokens[prompt.images[0].places().start];
        let as_text = Vec::from_iter(prompt.tokens.iter().map(|&id| if is_image(id) { marker } else { id }));
        let label = format!("{model}, {}, {kernel}", case.name);
        assert_eq!(as_text, case.tokens, "{label}");
        tolerance_of(kernel).assert(&last_logits(&mut engine, &prompt), &case.logits, &label);
    }
}

pub fn greedy(tokens: usize) -> Request {
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    Request { sampling, max_tokens: Some(tokens), ..Request::default() }
}

pub fn image(name: &str) -> Image {
    Image::new(name, picture(name)).unwrap()
}

pub fn asking(image: &Image, text: &str) -> Chat {
    let mut chat = Chat::default();
    chat.push("system", "The cache stores the keys");
    chat.push_with_images(std::slice::from_ref(image), text);
    chat
}

#[test]
fn every_checkpoint_matches_transformers_on_every_cpu_kernel() {
    for model in CHECKPOINTS {
        for kernel in Kernel::available() {
            // Chunks of 7 cut each image, and the index's groups.
            assert_matches(
                &spec(model),
                model,
                kernel,
                if kernel == Kernel::Reference { 64 } else { 7 },
                &cases(model),
            );
        }
    }
}

#[test]
fn a_decoder_on_a_gpu_takes_the_rows_of_a_tower_on_the_cpu() {
    for kernel in [Kernel::Portable, Kernel::Tuned] {
        assert_matches(&spec("qwen3-vl"), "qwen3-vl", kernel, 64, &cases("qwen3-vl")[2..3]);
    }
}

#[test]
fn the_tower_alone_matches_transformers() {
    for model in CHECKPOINTS {
        let prompt = prompt_of(&Tokenizer::load(&spec(model)).unwrap(), &cases(model)[0].messages);
        let mut engine = load_with(&spec(model), &seeing(Kernel::Reference, 64), &Fusion::ALL);
        let expected = read_f32(&fixtures().join("vision").join(model).join("tower.f32"));
        tolerance::F32.assert(engine.image_rows(&prompt.images[0]).unwrap(), &expected, model);
    }
}

#[test]
fn the_converters_mmproj_is_found_beside_its_model_and_matches() {
    for model in CONVERTED {
        let folder = converted(model);
        assert_matches(
            &Spec::open(folder.path().join("model.gguf")).unwrap(),
            model,
            Kernel::Reference,
            64,
            &cases(model),
        );
    }
}

#[test]
fn another_models_mmproj_is_not_taken() {
    let folder = converted("qwen3.5");
    let [model, mmproj] = ["model.gguf", "mmproj-model.gguf"].map(|name| folder.path().join(name));
    let sees = |name: &str| Spec::open(folder.path().join(name)).unwrap().sees();
    for name in ["One-2B-Q4_K_M.gguf", "One-2B-UD-Q8_K_XL.gguf"] {
        std::fs::copy(&model, folder.path().join(name)).unwrap();
    }
    std::fs::rename(&model, folder.path().join("One-2B-F32.gguf")).unwrap();
    assert!(sees("One-2B-Q4_K_M.gguf") && sees("One-2B-UD-Q8_K_XL.gguf"));

    std::fs::copy(folder.path().join("One-2B-F32.gguf"), folder.path().join("Two-2B-F32.gguf")).unwrap();
    assert!(!sees("One-2B-Q4_K_M.gguf") && !sees("Two-2B-F32.gguf"));
    std::fs::rename(mmproj, folder.path().join("mmproj-Two-2B-f16.gguf")).unwrap();
    assert!(!sees("One-2B-Q4_K_M.gguf") && sees("Two-2B-F32.gguf"));

    let of = |model: &str| fixtures().join("vision").join(model).join("mmproj-model.gguf");
    for (model, mmproj) in [("qwen3.5", "qwen3-vl"), ("qwen3.5", "smolvlm"), ("smolvlm", "qwen3.5")] {
        assert!(spec(model).with_mmproj(of(mmproj)).unwrap_err().to_string().contains("not a tower for"));
    }
}

#[test]
fn a_tower_in_the_models_own_gguf_matches_as_ollama_names_it() {
    let folder = converted("qwen3.5");
    let path = folder.path().join("mmproj-model.gguf");
    let names = Vec::from_iter(Spec::open(&path).unwrap().tensors.iter().map(|tensor| tensor.name.clone()));
    let tower = spec("qwen3.5").tower().unwrap().description().unwrap();
    let mut mmproj = Gguf::read(&path);
    let mut model = Gguf::read(&folder.path().join("model.gguf"));
    let [first, second] = ["v.patch_embd.weight", "v.patch_embd.weight.1"].map(|name| mmproj.take(name).unwrap());
    let frames = first.bytes.chunks(4 * 16).zip(second.bytes.chunks(4 * 16)).flat_map(|(one, two)| [one, two].concat());
    let mut shape = vec![48 * 3, 2, 4, 4];
    if first.shape[0] == 4 {
        shape.reverse();
    }
    model = model.put("v.patch_embed.weight", Taken { shape, kind: first.kind, bytes: frames.collect() });
    let spellings = [
        ("patch_embd", "patch_embed"),
        ("position_embd", "pos_embed"),
        ("v.post_ln", "v.merger.norm"),
        ("mm.0", "v.merger.linear_fc1"),
        ("mm.2", "v.merger.linear_fc2"),
        (".ln", ".norm"),
        ("ffn_up", "mlp.linear_fc1"),
        ("ffn_down", "mlp.linear_fc2"),
    ];
    for name in names {
        let theirs = spellings.iter().fold(name.clone(), |name, (usual, theirs)| name.replace(usual, theirs));
        if let Some(tensor) = mmproj.take(&name) {
            model = model.put(&theirs, tensor);
        }
    }
    let keys = [
        ("block_count", tower.shape.layers.len() as u32),
        ("embedding_length", 48),
        ("attention.head_count", 2),
        ("patch_size", 4),
        ("shortest_edge", 1024),
        ("longest_edge", 6400),
    ];
    let model =
        keys.into_iter().fold(model, |model, (key, value)| model.number(&format!("qwen35.vision.{key}"), value));
    let alone = tempfile::tempdir().unwrap();
    let spec = Spec::open(model.write(&alone, "blob")).unwrap();
    assert_matches(&spec, "qwen3.5", Kernel::Reference, 64, &cases("qwen3.5"));
}

#[test]
fn planted_faults_are_past_the_tolerance() {
    type Fault = (&'static str, &'static str, fn(&mut Value));
    let faults: [Fault; 4] = [
        ("time for every pair", "config.json", |config| {
            for section in ["rope_scaling", "rope_parameters"] {
                if let Some(pairs) = config["text_config"].pointer_mut(&format!("/{section}/mrope_section")) {
                    *pairs = json!([64, 0, 0]);
                }
            }
        }),
        ("another base in the tower", "config.json", |it| {
            it["vision_config"]["rope_parameters"] = json!({"rope_theta": 100})
        }),
        ("heads of another size", "config.json", |it| it["vision_config"]["num_heads"] = 4.into()),
        ("another mean", "preprocessor_config.json", |it| it["image_mean"] = json!([0.48, 0.46, 0.41])),
    ];
    let case = &cases("qwen3-vl")[0];
    for (name, file, plant) in faults {
        let folder = copy_of("vision/qwen3-vl");
        edit_json(&folder.path().join(file), plant);
        let spec = Spec::open(&folder).unwrap();
        let prompt = prompt_of(&Tokenizer::load(&spec).unwrap(), &case.messages);
        let logits = last_logits(&mut builder(&spec).load().unwrap(), &prompt);
        assert!(tolerance::F16_CACHE.exceeded(&logits, &case.logits).is_some(), "{name}");
    }
}

#[test]
fn a_marker_that_is_typed_claims_no_image() {
    let tokenizer = Tokenizer::load(&spec("qwen3.5")).unwrap();
    let typed = "<|vision_start|><|image_pad|><|vision_end|>";
    let mut chat = Chat::user(typed);
    chat.push_with_images(&[image("plain.png")], typed);
    let prompt = tokenizer.chat_prompt(&chat).unwrap();
    assert_eq!((prompt.images.len(), prompt.image_tokens()), (1, 96));
    assert!(!prompt.tokens.contains(&tokenizer.encode("<|image_pad|>").unwrap()[0]));
}

#[test]
fn an_image_that_the_plan_has_no_room_for_is_refused() {
    let spec = spec("qwen3.5");
    let mut tokenizer = Tokenizer::load(&spec).unwrap();
    let chat = asking(&image("plain.png"), "What");
    let outcome = |tokens: usize, prompt: &Prompt, tokenizer: &Tokenizer| {
        let mut engine = builder(&spec).image_tokens(tokens).load().unwrap();
        let mut sequence = engine.sequence().unwrap();
        engine.generate(&mut sequence, tokenizer, prompt, &greedy(1), |_| ControlFlow::Continue(()))
    };
    let whole = tokenizer.chat_prompt(&chat).unwrap();
    assert!(matches!(outcome(0, &whole, &tokenizer), Err(Error::NoTower)));
    assert!(matches!(outcome(24, &whole, &tokenizer), Err(Error::ImageTooLarge { tokens: 96, most_tokens: 24 })));
    assert!(matches!(outcome(96, &whole.tokens.clone().into(), &tokenizer), Err(Error::ImageNotGiven)));
    tokenizer.limit_images(24);
    let scaled = tokenizer.chat_prompt(&chat).unwrap();
    assert_eq!(scaled.image_tokens(), 24);
    assert!(outcome(24, &scaled, &tokenizer).is_ok());
}
