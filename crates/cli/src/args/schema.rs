//! The flags that hold an answer to a JSON schema.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;
use tare_confine::Helper;
use tare_engine::{Grammar, Grammars, Tokenizer};
use tare_formats::read_text;

#[derive(clap::Args)]
pub struct SchemaArgs {
    /// Hold each answer to this JSON Schema, such as '{"type": "object"}'. The model is not shown it, so ask for JSON too
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// The same from a file
    #[arg(long, value_name = "F", conflicts_with = "json_schema")]
    json_schema_file: Option<PathBuf>,
}

pub struct Schema {
    /// The flag or the file.
    origin: String,
    value: Value,
}

impl SchemaArgs {
    pub fn read(&self) -> Result<Option<Schema>> {
        let (origin, text, fault) = match (&self.json_schema, &self.json_schema_file) {
            (Some(text), _) => ("--json-schema".into(), text.clone(), "is not JSON; --json-schema-file takes a file"),
            (_, Some(path)) => (path.display().to_string(), read_text(path)?, "is not JSON"),
            _ => return Ok(None),
        };
        let value = serde_json::from_str(&text).with_context(|| format!("{origin} {fault}"))?;
        Ok(Some(Schema { origin, value }))
    }
}

impl Schema {
    /// One that is known to compile within the plan. Call it before the weights are loaded, as it starts the helper.
    pub fn grammar(self, tokenizer: &Tokenizer, vocab: usize) -> Result<Grammar> {
        let grammar = Grammars::new(tokenizer, vocab)?.json_schema(self.value).with_context(|| self.origin.clone())?;
        Helper::default().try_grammar(grammar.as_lark()).context(self.origin)?;
        Ok(grammar)
    }
}
