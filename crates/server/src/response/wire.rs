//! The API's response objects, whole and in chunks.

use rand::Rng;
use rand::distr::Alphanumeric;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};
use tare_engine::Logprobs;
use tare_text::{Piece, Tokenizer};

use crate::job::Endpoint;
use crate::job::{Ending, Progress};

pub fn random_id(prefix: &str) -> String {
    prefix.chars().chain(rand::rng().sample_iter(Alphanumeric).take(24).map(char::from)).collect()
}

/// The least that a token of a reply which is not streamed takes of the request buffers: its log probabilities, once
/// as they are held and once spelled out.
pub fn least_bytes_per_token(endpoint: Endpoint, top_logprobs: Option<usize>) -> usize {
    let entry = match endpoint {
        Endpoint::Chat => r#"{"token":"a","logprob":-1.2345678,"bytes":[97]}"#,
        Endpoint::Text => r#""a":-1.23456789012345"#,
    };
    top_logprobs.map_or(0, |likeliest| 3 * scored_bytes(likeliest) + (likeliest + 1) * entry.len())
}

/// The list of the likeliest is never copied and never grows, so it counts for less.
fn scored_bytes(likeliest: usize) -> usize {
    size_of::<Logprobs>() + likeliest * size_of::<(u32, f32)>() / 2
}

#[derive(Serialize)]
pub struct Envelope<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Value>,
}

#[derive(Serialize)]
pub struct Choice<'a> {
    pub index: usize,
    #[serde(flatten)]
    pub said: Value,
    pub logprobs: Option<Listing<'a>>,
    pub finish_reason: Option<&'static str>,
}

#[derive(Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
}

impl Usage {
    /// `prompt_tokens` comes with the first reply to each prompt, so that a prompt counts once.
    pub fn add(&mut self, ending: &Ending, prompt_tokens: Option<usize>) {
        self.prompt_tokens += prompt_tokens.unwrap_or(0);
        self.cached_tokens += prompt_tokens.map_or(0, |_| ending.cached_tokens);
        self.completion_tokens += ending.completion_tokens;
        self.reasoning_tokens += ending.reasoning_tokens;
    }

    pub fn json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        })
    }
}

/// A stretch of one choice: all of it, or what one chunk carries.
#[derive(Default)]
pub struct Stretch {
    pub content: String,
    reasoning: String,
    calls: Vec<Call>,
    /// Calls begun so far, in this stretch or before it.
    calls_begun: usize,
    /// A scored prompt's first token, which has no probability, and how many more of its tokens begin `scored`.
    pub first_echoed: Option<u32>,
    echoed: usize,
    pub scored: Vec<Logprobs>,
    /// Characters of the tokens before this stretch.
    pub offset: usize,
    pub finish_reason: Option<&'static str>,
}

struct Call {
    index: usize,
    /// `None` where the call began in an earlier stretch.
    name: Option<String>,
    arguments: String,
}

impl Stretch {
    /// Returns a bound on the bytes that this adds, growth and the copy for the response included.
    pub fn add(&mut self, progress: Progress) -> usize {
        let mut bytes = progress.reasoning.len();
        self.reasoning += &progress.reasoning;
        for piece in progress.pieces {
            let (Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text)) = &piece;
            bytes += text.len();
            match (piece, self.calls.last_mut()) {
                (Piece::Text(text), _) => self.content += &text,
                (Piece::Arguments(more), Some(call)) => call.arguments += &more,
                (Piece::Arguments(arguments), None) => {
                    self.calls.push(Call { index: self.calls_begun.saturating_sub(1), name: None, arguments });
                }
                (Piece::Call(name), _) => {
                    self.calls.push(Call { index: self.calls_begun, name: Some(name), arguments: String::new() });
                    self.calls_begun += 1;
                    bytes += 512;
                }
            }
        }
        bytes +=
            progress.echoed.iter().chain(&progress.scored).map(|it| scored_bytes(it.likeliest.len())).sum::<usize>();
        self.echoed += progress.echoed.len();
        self.scored.extend(progress.echoed.into_iter().chain(progress.scored));
        self.finish_reason = progress.ending.map(|ending| ending.reason);
        3 * bytes
    }

    pub fn says_nothing(&self) -> bool {
        self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty() && self.scored.is_empty()
    }

    /// The empty stretch that follows this one.
    pub fn following(&self, tokenizer: &Tokenizer) -> Self {
        let offset = self.offset + self.characters(tokenizer).sum::<usize>();
        Self { calls_begun: self.calls_begun, offset, ..Self::default() }
    }

    fn tokens(&self) -> impl Iterator<Item = u32> {
        self.first_echoed.into_iter().chain(self.scored.iter().map(|scored| scored.drawn.0))
    }

    /// The characters that begin in each of its tokens. An echo spells out special tokens, and a reply does not.
    fn characters(&self, tokenizer: &Tokenizer) -> impl Iterator<Item = usize> {
        let echoed = self.echoed + usize::from(self.first_echoed.is_some());
        self.tokens().enumerate().map(move |(index, token)| {
            let bytes = if index < echoed { tokenizer.token_bytes(token) } else { tokenizer.reply_bytes(token) };
            bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
        })
    }

    /// The keys of a choice that hold the text.
    pub fn said(&self, endpoint: Endpoint, in_chunks: bool) -> Value {
        if endpoint == Endpoint::Text {
            return json!({"text": self.content});
        }
        let mut message = json!({});
        if !in_chunks {
            let content = if self.calls.is_empty() { json!("") } else { Value::Null };
            message = json!({"role": "assistant", "content": content, "refusal": null});
        }
        for (key, text) in [("content", &self.content), ("reasoning_content", &self.reasoning)] {
            if !text.is_empty() {
                message[key] = json!(text);
            }
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.iter().map(|call| call.json(in_chunks)).collect();
        }
        Map::from_iter([(if in_chunks { "delta" } else { "message" }.into(), message)]).into()
    }
}

impl Call {
    fn json(&self, in_chunks: bool) -> Value {
        let mut call = json!({"function": {"arguments": self.arguments}});
        if let Some(name) = &self.name {
            (call["id"], call["type"]) = (random_id("call_").into(), "function".into());
            call["function"]["name"] = json!(name);
        }
        if in_chunks {
            call["index"] = self.index.into();
        }
        call
    }
}

/// Spelled out a token at a time while it is written, since it is a hundred times the size of the text.
pub struct Listing<'a> {
    pub endpoint: Endpoint,
    pub tokenizer: &'a Tokenizer,
    pub stretch: &'a Stretch,
}

struct Each<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Each<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

impl Listing<'_> {
    fn chat_entry(&self, (token, logprob): (u32, f32)) -> Value {
        let bytes = self.tokenizer.token_bytes(token);
        json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes})
    }

    /// Tokens are keys here, so one that is part of a character is spelled `bytes:\xf0\x9f` to keep it distinct.
    fn spelling(&self, token: u32) -> String {
        String::from_utf8(self.tokenizer.token_bytes(token)).unwrap_or_else(|broken| {
            broken.as_bytes().iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}"))
        })
    }
}

impl Serialize for Listing<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        let scored = &self.stretch.scored;
        if self.endpoint == Endpoint::Chat {
            let entry = |scored: &Logprobs| {
                let mut entry = self.chat_entry(scored.drawn);
                entry["top_logprobs"] = scored.likeliest.iter().map(|&likely| self.chat_entry(likely)).collect();
                entry
            };
            map.serialize_entry("content", &Each(|| scored.iter().map(entry)))?;
            map.serialize_entry("refusal", &Value::Null)?;
        } else {
            let likeliest = |scored: &Logprobs| {
                let mut listed = Map::new();
                for &(token, logprob) in scored.likeliest.iter().chain([&scored.drawn]) {
                    listed.entry(self.spelling(token)).or_insert(logprob.into());
                }
                listed
            };
            let Self { stretch, tokenizer, .. } = self;
            let advance = |offset: &mut usize, count: usize| Some(std::mem::replace(offset, *offset + count));
            let each = || stretch.first_echoed.map(|_| None).into_iter().chain(scored.iter().map(Some));
            map.serialize_entry("tokens", &Each(|| stretch.tokens().map(|token| self.spelling(token))))?;
            map.serialize_entry("token_logprobs", &Each(|| each().map(|it| Some(f64::from(it?.drawn.1)))))?;
            map.serialize_entry("top_logprobs", &Each(|| each().map(|it| it.map(likeliest))))?;
            map.serialize_entry("text_offset", &Each(|| stretch.characters(tokenizer).scan(stretch.offset, advance)))?;
        }
        map.end()
    }
}
