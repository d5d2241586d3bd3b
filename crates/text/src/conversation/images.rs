//! Images in a conversation. A message's text has a *stand-in* where each was, so that it stays one string until it is rendered.
//!
//! A stand-in is the image's hash between two marks. The mark is random, so no one's text can hold it.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use serde_json::{Value, json};
use tare_images::Image;

use crate::template::control::random_mark;

pub(crate) static MARK: LazyLock<String> = LazyLock::new(random_mark);

fn key(image: &Image) -> String {
    format!("{:032x}", image.hash())
}

/// The image that a stand-in with this key is for.
pub(crate) fn find<'a>(images: &'a [Image], wanted: &str) -> Option<&'a Image> {
    images.iter().find(|image| key(image) == wanted)
}

/// The images and then the text, as one message's content.
pub(crate) fn before(images: &[Image], text: &str) -> String {
    let stand_ins = images.iter().map(|image| format!("{0}{1}{0}", *MARK, key(image)));
    Vec::from_iter(stand_ins.chain((!text.is_empty()).then(|| text.into()))).join("\n")
}

/// Content as a list of parts. `part_of` makes an image's from its key. Parts were joined by line ends, which go again.
pub(crate) fn parts(content: &str, mark: &str, mut part_of: impl FnMut(&str) -> Value) -> Value {
    let pieces = Vec::from_iter(content.split(mark));
    let mut parts = Vec::new();
    for (index, &piece) in pieces.iter().enumerate() {
        if index % 2 == 1 {
            parts.push(part_of(piece));
            continue;
        }
        let text = if index > 0 { piece.strip_prefix('\n').unwrap_or(piece) } else { piece };
        let text = if index + 1 < pieces.len() { text.strip_suffix('\n').unwrap_or(text) } else { text };
        if !text.is_empty() || pieces.len() == 1 {
            parts.push(json!({"type": "text", "text": text}));
        }
    }
    parts.into()
}

/// As OpenAI's chat API has it.
pub(crate) fn with_data(image: &Image) -> Value {
    let url = format!("data:{};base64,{}", image.media_type(), STANDARD.encode(image.bytes()));
    json!({"type": "image_url", "image_url": {"url": url}})
}

/// Takes the images out of the user's messages and the tools' results, in any API's spelling, and leaves stand-ins.
///
/// One that cannot be read is an error in the user's newest message, which can still be taken back. Anywhere else it comes
/// again with each request, so the model is told instead. `param` is what the request calls the list, and `known_fault`
/// tells what an earlier decoding of an image has found.
pub fn take_images(messages: &mut [Value], param: &str, known_fault: KnownFault) -> Result<Vec<Image>, String> {
    let role_of = |message: &Value| message["role"].as_str().unwrap_or_default().trim().to_ascii_lowercase();
    let last_turn = messages.iter().rposition(|message| !matches!(&*role_of(message), "system" | "developer"));
    let mut taker = Taker { images: Vec::new(), is_question: false, known_fault };
    for (index, message) in messages.iter_mut().enumerate() {
        let role = role_of(message);
        if message.is_object() && !matches!(&*role, "system" | "developer" | "assistant") {
            taker.is_question = last_turn == Some(index) && role == "user";
            taker.take_from(message, &format!("{param}[{index}]"))?;
        }
    }
    Ok(taker.images)
}

type KnownFault<'a> = &'a dyn Fn(&Image) -> Option<String>;

struct Taker<'a> {
    images: Vec<Image>,
    is_question: bool,
    known_fault: KnownFault<'a>,
}

impl Taker<'_> {
    fn take_from(&mut self, message: &mut Value, name: &str) -> Result<(), String> {
        for key in ["content", "output"] {
            let parts = match message.get_mut(key) {
                Some(Value::Array(parts)) => &mut parts[..],
                Some(part @ Value::Object(_)) => std::slice::from_mut(part),
                _ => continue,
            };
            for (index, part) in parts.iter_mut().enumerate() {
                let name = format!("{name}.{key}[{index}]");
                match part["type"].as_str() {
                    Some("image" | "image_url" | "input_image") => *part = self.text_for(&name, data_in(part))?,
                    Some("tool_result") => {
                        self.is_question = false;
                        self.take_from(part, &name)?;
                    }
                    _ => {}
                }
            }
        }
        self.take_list(message, name)
    }

    /// Ollama's, which come before the text.
    fn take_list(&mut self, message: &mut Value, name: &str) -> Result<(), String> {
        let listed = match message.get_mut("images") {
            Some(Value::Array(listed)) => listed,
            Some(Value::String(one)) if !one.is_empty() => return Err(format!("{name}.images must be a list")),
            _ => return Ok(()),
        };
        let mut parts = Vec::new();
        for (index, data) in std::mem::take(listed).into_iter().enumerate() {
            parts.push(self.text_for(&format!("{name}.images[{index}]"), data.as_str())?);
        }
        if !parts.is_empty() {
            match message["content"].take() {
                Value::Array(others) => parts.extend(others),
                Value::Null => {}
                text => parts.push(json!({"type": "text", "text": text})),
            }
            message["content"] = parts.into();
        }
        Ok(())
    }

    /// The part of text that takes an image's place.
    fn text_for(&mut self, name: &str, data: Option<&str>) -> Result<Value, String> {
        let sound = read(name, data).and_then(|image| match (self.known_fault)(&image) {
            Some(fault) => Err(format!("{name}: {fault}")),
            None => Ok(image),
        });
        let text = match sound {
            Ok(image) => {
                let text = before(std::slice::from_ref(&image), "");
                self.images.push(image);
                text
            }
            Err(cause) if self.is_question => return Err(cause),
            Err(cause) => format!("[An image was left out here: {cause}]"),
        };
        Ok(json!({"type": "text", "text": text}))
    }
}

fn data_in(part: &Value) -> Option<&str> {
    let places = ["/image_url/url", "/image_url", "/source/data", "/source/url", "/data", "/image", "/url"];
    places.iter().find_map(|place| part.pointer(place)?.as_str())
}

/// From base64, bare or in a `data:` URL.
fn read(name: &str, data: Option<&str>) -> Result<Image, String> {
    let no_data = || format!("{name}: send the image itself, in base64 or a `data:` URL; no file or address is opened");
    let data = data.ok_or_else(no_data)?.trim();
    let encoded = match data.split_once(':') {
        None => data,
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("data") => rest.split_once(',').ok_or_else(no_data)?.1,
        Some(_) => return Err(no_data()),
    };
    // Some encoders break the lines.
    let unbroken = Vec::from_iter(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()));
    let bytes = STANDARD_PAD_INDIFFERENT
        .decode(unbroken)
        .map_err(|_| format!("{name}: the image is not base64, or is too large"))?;
    Image::new(name, bytes).map_err(|error| error.to_string())
}
