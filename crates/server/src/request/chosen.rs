//! From a request to its model: which one it means, and the wait until that is loaded.

use std::ops::{ControlFlow, Deref};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use serde_json::{Map, Value};
use tokio::sync::watch;

use crate::app::App;
use crate::buffers::Buffer;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::registry::keep_alive::KeepAlive;
use crate::registry::state::{Handle, Wish};
use crate::request::body;
use crate::request::fields::Fields;
use crate::request::json_text::{self, Body};

/// A request's model, which stays loaded while this lasts.
#[derive(Clone)]
pub struct Chosen {
    handle: Handle,
    /// As the request spelled it, or else its id.
    pub name: String,
    /// The request's `num_ctx`, or else the model's context.
    pub most_tokens: usize,
    /// For the model to be loaded.
    pub waited: Duration,
}

impl Deref for Chosen {
    type Target = Arc<ServedModel>;

    fn deref(&self) -> &Arc<ServedModel> {
        &self.handle
    }
}

/// What a body says of its model.
pub struct Named {
    pub wish: Wish,
    pub name: String,
    /// The fields that this came from.
    keys: &'static [&'static str],
}

/// On the other APIs `num_ctx` is an unknown field, and so is `keep_alive` for a model that is pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Api {
    Ollama,
    Other,
}

impl Named {
    fn take(app: &App, body: &mut Body, need: Need, api: Api) -> Result<Self> {
        let name = take_fields(body, &["model"]).take::<String>("model")?.filter(|name| !name.is_empty());
        let offer = app.catalog.choose(name.as_deref(), need, &app.journal)?;
        let keys: &[&str] = match api {
            Api::Ollama => &["model", "keep_alive", "num_ctx"],
            Api::Other if offer.is_pinned => &["model"],
            Api::Other => &["model", "keep_alive"],
        };
        let mut fields = take_fields(body, keys);
        let keep_alive = fields.value("keep_alive").map(keep_alive).transpose()?;
        // To Ollama, 0 and -1 mean the default.
        let context_tokens = fields.limit("num_ctx")?.filter(|tokens| (1..usize::MAX).contains(tokens));
        let most = if offer.may_grow { tare_formats::limits::TOKENS } else { offer.card.context_tokens };
        if let Some(tokens) = context_tokens.filter(|&tokens| tokens > most) {
            let fault = format!("is {tokens}, but this server gives {} at most {most}; see its --ctx", offer.id);
            return Err(Refusal::invalid("num_ctx", fault));
        }
        let name = name.unwrap_or_else(|| offer.id.clone());
        Ok(Self { wish: Wish { offer, context_tokens, keep_alive }, name, keys })
    }

    fn chosen(self, handle: Handle, waited: Duration) -> Chosen {
        let most_tokens = self.wish.context_tokens.unwrap_or(handle.context_tokens);
        Chosen { handle, name: self.name, most_tokens, waited }
    }
}

/// Removes some fields from the body and from its `options`. One at the top level wins.
fn take_fields(body: &mut Body, keys: &[&str]) -> Fields {
    let mut taken = Map::new();
    if let Some(Value::Object(options)) = body.fields.get_mut("options") {
        taken.extend(keys.iter().filter_map(|key| options.shift_remove_entry(*key)));
    }
    let own = keys.iter().filter_map(|key| body.fields.shift_remove_entry(*key));
    taken.extend(own.filter(|(_, value)| !value.is_null()));
    Fields::new(String::new(), taken)
}

fn keep_alive(value: Value) -> Result<KeepAlive> {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    text.parse().map_err(|fault| Refusal::invalid("keep_alive", fault))
}

/// What `reader` makes of the body and its model. A drain waits until the receiver is dropped.
pub async fn read<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    need: Need,
    reader: fn(&App, &Chosen, Body) -> Result<T>,
) -> Result<(T, watch::Receiver<()>)> {
    read_unless(app, request, need, |_, _| Ok(None), reader).await
}

/// The same, but if `without_model` has an answer, no model is loaded.
pub async fn read_unless<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    need: Need,
    without_model: fn(&App, &Body) -> Result<Option<T>>,
    reader: fn(&App, &Chosen, Body) -> Result<T>,
) -> Result<(T, watch::Receiver<()>)> {
    let api = if request.uri().path().starts_with("/api/") { Api::Ollama } else { Api::Other };
    let (mut sent, in_flight) = body::receive(app, request).await?;
    let first_reading = app.on_reader(move |app| {
        let mut body = json_text::parse(app, &mut sent.bytes)?;
        if let Some(answer) = without_model(app, &body)? {
            return Ok(ControlFlow::Break(answer));
        }
        let named = Named::take(app, &mut body, need, api)?;
        let handle = app.registry.handle(&mut app.registry.state(), &named.wish);
        // Parsed, a body takes many times its bytes, so it waits as it came.
        let Some(handle) = handle else { return Ok(ControlFlow::Continue((named, sent))) };
        // The request then never waits for room that it holds itself.
        drop(sent);
        reader(app, &named.chosen(handle, Duration::ZERO), body).map(ControlFlow::Break)
    });
    let (named, sent): (Named, Buffer) = match first_reading.await? {
        ControlFlow::Break(read) => return Ok((read, in_flight)),
        ControlFlow::Continue(waiting) => waiting,
    };
    let started = Instant::now();
    let handle = app.registry.wait_for(named.wish.clone(), app.intake.queue).await?;
    let keys = named.keys;
    let chosen = named.chosen(handle, started.elapsed());
    let second_reading = app.on_reader(move |app| {
        let mut body = body::parse(app, sent)?;
        take_fields(&mut body, keys);
        reader(app, &chosen, body)
    });
    Ok((second_reading.await?, in_flight))
}

/// The offer that a body names, for a request to Ollama's API that loads nothing.
pub fn named(app: &App, body: &mut Body) -> Result<Named> {
    Named::take(app, body, Need::Nothing, Api::Ollama)
}
