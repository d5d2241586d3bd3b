//! `/tokenize` and `/detokenize`, in llama.cpp's form and in vLLM's.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tare_text::{Controls, Rendered, Tokenizer};

use crate::app::App;
use crate::buffers::Buffer;
use crate::dialects::completions::input::conversation;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::request::chosen::Chosen;
use crate::request::fields::Fields;
use crate::request::json_text::Body;
use crate::request::prompts::{self, Prompts};
use crate::response::non_streaming;

#[derive(Serialize)]
struct Tokenized<'a> {
    tokens: Listing<'a>,
    count: usize,
    max_model_len: usize,
}

/// Pieces are made one at a time as they are written, since they take far more memory than ids.
struct Listing<'a> {
    ids: &'a [u32],
    pieces_from: Option<&'a Tokenizer>,
}

impl Serialize for Listing<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(tokenizer) = self.pieces_from else { return self.ids.serialize(serializer) };
        serializer.collect_seq(self.ids.iter().map(|&id| {
            let text = String::from_utf8(tokenizer.token_bytes(id));
            json!({"id": id, "piece": text.map_or_else(|part| Value::from(part.into_bytes()), Value::from)})
        }))
    }
}

/// The text may be longer than the context, since clients count it to learn whether it is.
pub fn tokenize(app: &App, model: &Chosen, body: Body) -> Result<Buffer> {
    let Body { prompts, fields } = body;
    let mut fields = Fields::new(String::new(), fields);
    let parses_special = fields.take("parse_special")?;
    fields.only("return_token_strs", &[json!(false)])?;
    let with_pieces = fields.flag("with_pieces")?;
    let start_key = fields.spelling(&["add_special", "add_special_tokens"]);
    let with_start = fields.take(start_key)?;
    let (param, given) = text(app, model, prompts, &mut fields)?;
    fields.finish(&app.journal);

    let (text, usual) = match &given {
        Text::Given(text) => (text, Controls::Everywhere),
        Text::Rendered(rendered) => (&rendered.text, rendered.controls()),
    };
    let controls = match parses_special {
        Some(true) => Controls::Everywhere,
        Some(false) if param != "messages" => Controls::Nowhere,
        _ => usual,
    };
    let mut ids = encode(app, model, text, controls, param)?;
    // Only vLLM's `prompt` gets the start token unasked.
    if with_start.unwrap_or(param == "prompt") {
        ids = model.tokenizer.with_start(ids).tokens;
    }
    let tokens = Listing { ids: &ids, pieces_from: with_pieces.then_some(&model.tokenizer) };
    // An image is listed as its marker, and counted in full.
    let count = ids.len() + if let Text::Rendered(rendered) = &given { rendered.added_tokens() } else { 0 };
    non_streaming::leased(&app.buffers, 0, &Tokenized { tokens, count, max_model_len: model.context_tokens })
}

/// The ids of a text that need not fit the context.
pub fn encode(app: &App, model: &ServedModel, text: &str, controls: Controls, param: &str) -> Result<Vec<u32>> {
    // So many ids stay inside the plan's allowance for reading a body.
    let most = app.needs.body_bytes / 2;
    let encoded = model.tokenizer.encode_within(text, controls, most);
    encoded
        .map_err(|cause| Refusal::invalid(param, "cannot be tokenized").quoting(cause))?
        .map_err(|_| Refusal::invalid(param, format!("has more than the limit of {most} tokens")))
}

enum Text {
    Given(String),
    Rendered(Rendered),
}

/// The text, after the name of the field that gave it.
fn text(app: &App, model: &ServedModel, prompt: Option<Prompts>, fields: &mut Fields) -> Result<(&'static str, Text)> {
    match (fields.take("content")?, prompt, fields.left().contains_key("messages")) {
        (Some(text), None, false) => Ok(("content", Text::Given(text))),
        (None, Some(Prompts::Text(text)), false) => Ok(("prompt", Text::Given(text))),
        (None, Some(_), false) => Err(Refusal::invalid("prompt", "must be a text")),
        (None, None, true) => Ok(("messages", Text::Rendered(conversation(fields, model)?.render(app, model)?))),
        _ => Err(Refusal::bad("invalid_value", "give exactly one of `content`, `prompt` and `messages`")),
    }
}

pub fn detokenize(app: &App, model: &Chosen, body: Body) -> Result<Buffer> {
    #[derive(Serialize)]
    struct Detokenized<'a> {
        content: &'a str,
        prompt: &'a str,
    }
    let mut fields = Fields::new(String::new(), body.fields);
    let ids: Vec<u32> = fields.need("tokens")?;
    fields.finish(&app.journal);
    prompts::check_ids(model, &ids, "tokens")?;

    // The bytes, and their text, in which one that is not UTF-8 becomes three. Each may have room for twice its length.
    let bytes: usize = ids.iter().map(|&id| model.tokenizer.token_bytes(id).len()).sum();
    let lease = app.buffers.lease(2 * (1 + 3) * bytes)?;
    let text = model.tokenizer.decode(&ids);
    non_streaming::leased(&app.buffers, lease.bytes(), &Detokenized { content: &text, prompt: &text })
}
