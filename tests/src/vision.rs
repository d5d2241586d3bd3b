//! The fixtures that see, with what transformers makes of each conversation.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gguf::Gguf;
use crate::{copy_of, fixtures, read_f32};

pub const CHECKPOINTS: [&str; 5] = ["qwen3.5", "qwen3-vl", "qwen3-vl-moe", "flash-next", "smolvlm"];
/// Those with a GGUF and an mmproj from llama.cpp's converter.
pub const CONVERTED: [&str; 3] = ["qwen3.5", "qwen3-vl", "smolvlm"];

pub struct Case {
    pub name: String,
    /// As OpenAI's chat API has them, with the images' data.
    pub messages: Value,
    /// With the marker's id for each row of an image.
    pub tokens: Vec<u32>,
    /// Of the last four tokens.
    pub logits: Vec<f32>,
    pub greedy: Vec<u32>,
}

pub fn picture(name: &str) -> Vec<u8> {
    fs::read(fixtures().join("vision/images").join(name)).unwrap()
}

pub fn base64(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

pub fn image_part(bytes: &[u8]) -> Value {
    json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", base64(bytes))}})
}

pub fn cases(model: &str) -> Vec<Case> {
    let folder = fixtures().join("vision").join(model);
    let all: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
    let read = |mut case: Value| {
        let contents = case["messages"].as_array_mut().unwrap().iter_mut().map(|message| &mut message["content"]);
        for part in contents.filter_map(Value::as_array_mut).flatten().filter(|part| part["type"] == "image") {
            *part = image_part(&picture(part["image"].as_str().unwrap()));
        }
        let name = case["name"].as_str().unwrap().to_owned();
        let [tokens, greedy] = ["tokens", "greedy"].map(|key| serde_json::from_value(case[key].take()).unwrap());
        Case {
            logits: read_f32(&folder.join(format!("{name}.f32"))),
            name,
            messages: case["messages"].take(),
            tokens,
            greedy,
        }
    };
    all.into_iter().map(read).collect()
}

/// A copy of a fixture whose mmproj has the checkpoint's limits on an image's area, which the converter leaves out.
pub fn converted(model: &str) -> TempDir {
    let folder = copy_of(&format!("vision/{model}"));
    let mmproj = Gguf::read(&folder.path().join("mmproj-model.gguf"));
    let limited = mmproj.number("clip.vision.image_min_pixels", 1024).number("clip.vision.image_max_pixels", 6400);
    limited.write(&folder, "mmproj-model.gguf");
    folder
}
