//! Reads the `prompt` of `/v1/completions`: a text, token ids, a mix of the two, or a list of any of those.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tare_text::{Controls, Prompt};

use crate::job::Input;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};

/// The field as it was written. Neighbouring ids are kept together, at four bytes each.
pub enum Prompts {
    Text(String),
    /// Someone's text within a format that the server writes. No field is read as this.
    Plain(String),
    Ids(Vec<u32>),
    Id(u32),
    List(Vec<Prompts>),
    Malformed,
}

impl Prompts {
    /// A list with a bare id in it is one prompt, and any other is a list of prompts.
    pub fn each(self) -> Vec<Self> {
        match self {
            Self::List(items) if !items.is_empty() && !items.iter().any(|item| matches!(item, Self::Ids(_))) => items,
            one => vec![one],
        }
    }

    /// The texts and runs of ids that one prompt is made of.
    pub fn parts(self) -> Vec<Self> {
        match self {
            Self::List(parts) => parts,
            one => vec![one],
        }
    }

    /// One prompt's tokens. One that begins with text gets the model's start token, if `with_start`.
    pub fn read(self, model: &ServedModel, with_start: bool, param: &str) -> Result<Input> {
        let parts = self.parts();
        let starts = with_start && matches!(parts.first(), Some(Self::Text(_)));
        let mut tokens = Vec::new();
        for part in parts {
            match part {
                Self::Text(text) => tokens.extend(encode(model, &text, Controls::Everywhere, tokens.len(), param)?),
                Self::Plain(text) => tokens.extend(encode(model, &text, Controls::Nowhere, tokens.len(), param)?),
                Self::Ids(ids) => tokens.extend(ids),
                _ => return Err(Refusal::invalid(param, "must be a text, token ids, or a list of either")),
            }
        }
        input(model, if starts { model.tokenizer.with_start(tokens) } else { tokens.into() }, 0, param)
    }
}

/// The tokens of a text that follows `earlier_tokens`. One that cannot fit is not tokenized to its end.
pub fn encode(
    model: &ServedModel,
    text: &str,
    controls: Controls,
    earlier_tokens: usize,
    param: &str,
) -> Result<Vec<u32>> {
    let encoded = model.tokenizer.encode_within(text, controls, model.context_tokens.saturating_sub(earlier_tokens));
    encoded.map_err(|cause| Refusal::invalid(param, "cannot be tokenized").quoting(cause))?.map_err(|overflow| {
        Refusal::too_long(earlier_tokens + overflow.tokens, overflow.uncounted_bytes, model.context_tokens).about(param)
    })
}

/// The last `passing_tokens` will not be in the conversation's next prompt.
pub fn input(model: &ServedModel, mut prompt: Prompt, passing_tokens: usize, param: &str) -> Result<Input> {
    let tokens = prompt.tokens.len();
    if tokens == 0 {
        Err(Refusal::invalid(param, "is empty"))
    } else if tokens > model.context_tokens {
        Err(Refusal::too_long(tokens, 0, model.context_tokens).about(param))
    } else {
        if prompt.images.is_empty() {
            check_ids(model, &prompt.tokens, param)?;
        }
        prompt.tokens.shrink_to_fit();
        Ok(Input { forks: model.tokenizer.forks(&prompt.tokens), prompt, lasting_tokens: tokens - passing_tokens })
    }
}

pub fn check_ids(model: &ServedModel, ids: &[u32], param: &str) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= model.vocab) {
        Some(id) => Err(Refusal::invalid(param, format!("has token {id}, outside the vocabulary of {}", model.vocab))),
        None => Ok(()),
    }
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader)
    }
}

/// Takes any JSON, so that a wrong type is refused as this field's fault and not as the body's.
struct Reader;

impl<'de> Visitor<'de> for Reader {
    type Value = Prompts;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Prompts, E> {
        Ok(Prompts::Text(text.into()))
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Prompts, E> {
        Ok(id.try_into().map_or(Prompts::Malformed, Prompts::Id))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Prompts, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            match (item, list.last_mut()) {
                (Prompts::Id(id), Some(Prompts::Ids(ids))) => ids.push(id),
                (Prompts::Id(id), _) => list.push(Prompts::Ids(vec![id])),
                (_, Some(Prompts::Malformed)) => {}
                (other, _) => list.push(other),
            }
        }
        Ok(if matches!(list.last(), Some(Prompts::Malformed)) { Prompts::Malformed } else { Prompts::List(list) })
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Prompts, A::Error> {
        IgnoredAny.visit_map(entries).map(|_| Prompts::Malformed)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<Prompts, E> {
        Ok(Prompts::Malformed)
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<Prompts, E> {
        Ok(Prompts::Malformed)
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<Prompts, E> {
        Ok(Prompts::Malformed)
    }

    fn visit_unit<E: Error>(self) -> Result<Prompts, E> {
        Ok(Prompts::Malformed)
    }
}
