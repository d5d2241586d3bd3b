//! The one typed request that every dialect reads its JSON into.
//!
//! Clients send one server's fields to another, so those that no API has to itself are read here, for all of them.

use std::time::Duration;

use serde_json::{Value, json};
use tare_engine::Request;

use crate::app::App;
use crate::job::{Input, Rules};
use crate::limits;
use crate::refusal::Result;
use crate::request::answer::Answer;
use crate::request::chosen::Chosen;
use crate::request::conversation::Conversation;
use crate::request::fields::Fields;
use crate::request::sampling::{self, OwnNames};
use crate::request::unsupported;

pub struct Asked {
    pub manner: Manner,
    pub subject: Subject,
    pub answer: Option<Answer>,
}

/// What is to be replied to.
pub enum Subject {
    Conversation(Box<Conversation>),
    Texts(Vec<Input>),
}

/// How the replies are to be written and sent.
pub struct Manner {
    pub model: Chosen,
    /// Replies to each prompt.
    pub n: usize,
    pub request: Request,
    pub rules: Rules,
    pub echo: bool,
    pub stream_usage: bool,
    /// Whether each chunk of a reply has the usage so far, as vLLM's has.
    pub continuous_usage: bool,
}

impl Manner {
    pub fn read(fields: &mut Fields, app: &App, model: &Chosen, names: OwnNames) -> Result<Self> {
        let is_streamed = fields.flag("stream")?;
        let mut options = fields.object("stream_options")?;
        let stream_usage = options.flag("include_usage")?;
        let continuous_usage = options.flag("continuous_usage_stats")? && stream_usage;
        options.finish(&app.journal);
        let choices = fields.spelling(&["n", "n_cmpl"]);
        let n = fields.count(choices, 1..=limits::CHOICES)?.unwrap_or(1);
        fields.only("best_of", &[json!(n)])?;
        unsupported::check(fields)?;
        let (request, mut rules) = sampling::read(fields, model, names)?;
        rules.is_streamed = is_streamed;
        rules.reports_reading = fields.flag("return_progress")? && is_streamed;
        Ok(Self { model: model.clone(), n, request, rules, echo: false, stream_usage, continuous_usage })
    }

    /// For an API whose response has room for one choice, and none for log probabilities or for progress.
    pub fn read_one(fields: &mut Fields, app: &App, model: &Chosen, names: OwnNames) -> Result<Self> {
        for key in ["n", "n_cmpl"] {
            fields.only(key, &[json!(1)])?;
        }
        fields.only("logprobs", &[json!(false)])?;
        fields.only("n_probs", &[json!(0)])?;
        fields.only("top_logprobs", &[json!(0)])?;
        fields.value("return_progress");
        Self::read(fields, app, model, names)
    }

    /// Reads what applies to any conversation, and refuses what applies only to a text.
    pub fn read_for_conversation(&mut self, fields: &mut Fields, conversation: &mut Conversation) -> Result<()> {
        let budget = fields.spelling(&["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"]);
        conversation.thinking_tokens = fields.limit(budget)?;
        conversation.leaves_thinking_in_content = fields.take::<String>("reasoning_format")?.as_deref() == Some("none");
        self.rules.hides_reasoning = fields.take("include_reasoning")? == Some(false);
        fields.only("echo", &[json!(false)])?;
        fields.only("suffix", &[json!("")])?;
        fields.only("n_indent", &[json!(0)])
    }

    /// Reads where a completion for an editor is to end.
    pub fn read_for_texts(&mut self, fields: &mut Fields) -> Result<()> {
        self.rules.least_indent = fields.count("n_indent", 0..=u32::MAX as usize)?.unwrap_or(0);
        let milliseconds = fields.limit("t_max_predict_ms")?.filter(|&it| it != 0 && it != usize::MAX);
        self.rules.time_for_lines = milliseconds.map(|it| Duration::from_millis(it as u64));
        Ok(())
    }
}

/// A body's fields. Ollama's clients put the sampling fields in `options`, and a field at the top level wins over those.
pub fn fields_of(mut body: serde_json::Map<String, Value>) -> Fields {
    body.retain(|_, value| !value.is_null());
    if body.get("options").is_some_and(Value::is_object)
        && let Some(Value::Object(options)) = body.shift_remove("options")
    {
        for (key, value) in options {
            body.entry(key).or_insert(value);
        }
    }
    Fields::new(String::new(), body)
}
