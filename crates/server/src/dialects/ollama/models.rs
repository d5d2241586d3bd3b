//! What Ollama's clients ask about the models: `tags`, `ps`, `show` and `version`. None of these loads one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::response::Response;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::app::App;
use crate::buffers::Buffer;
use crate::dialects::status::context_tokens;
use crate::refusal::Result;
use crate::registry::card::{Card, Talent};
use crate::registry::offer::Offer;
use crate::registry::state::Resident;
use crate::request::chosen;
use crate::request::json_text::Body;
use crate::response::non_streaming::{self, json};

/// The version of Ollama whose API this is. Clients compare it with the least that they need.
const API_VERSION: &str = "0.14.0";
/// How far off the end of a model that stays for ever is said to be. Ollama's own `ps` then prints "Forever".
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub async fn version() -> Response {
    json(&json!({"version": API_VERSION, "tare": env!("CARGO_PKG_VERSION")}))
}

/// Clients expect every name to have a tag.
fn name(offer: &Offer) -> String {
    let name = offer.id.strip_prefix("ollama:").unwrap_or(&offer.id);
    if name.contains(':') { name.into() } else { format!("{name}:latest") }
}

fn timestamp(time: SystemTime) -> String {
    Timestamp::try_from(time).unwrap_or_default().to_string()
}

/// It changes with the files, but is no hash of their content.
fn fingerprint(offer: &Offer) -> String {
    let facts = format!("{} {} {}", offer.id, offer.card.file_bytes, timestamp(offer.card.modified));
    digest(&SHA256, facts.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn details(card: &Card) -> Value {
    let parameter_size = match card.parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    json!({
        "parent_model": "",
        "format": if card.is_gguf { "gguf" } else { "safetensors" },
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": parameter_size,
        "quantization_level": card.quant,
    })
}

fn capabilities(card: &Card) -> Vec<&'static str> {
    let all = [
        ("completion", card.talent == Talent::Generates),
        ("embedding", card.talent == Talent::Embeds),
        ("tools", card.calls_tools),
        ("thinking", card.thinks),
        ("vision", card.sees),
    ];
    all.into_iter().filter(|&(_, has)| has).map(|(name, _)| name).collect()
}

fn entry(offer: &Offer, bytes: u64) -> Value {
    json!({
        "name": name(offer),
        "model": name(offer),
        "modified_at": timestamp(offer.card.modified),
        "size": bytes,
        "digest": fingerprint(offer),
        "details": details(&offer.card),
        "capabilities": capabilities(&offer.card),
    })
}

pub async fn tags(State(app): State<Arc<App>>) -> Result<Response> {
    let models: Value = app.listing().await?.offers.iter().map(|offer| entry(offer, offer.card.file_bytes)).collect();
    Ok(json(&json!({"models": models})))
}

pub async fn ps(State(app): State<Arc<App>>) -> Response {
    let loaded = |resident: &Resident| {
        let model = &resident.model;
        // Clients work out where a model runs from its share on the GPU.
        let is_all_on_gpu = model.plan.gpu.is_some() && !model.plan.is_split();
        let host_bytes = if is_all_on_gpu { 0 } else { model.plan.total_bytes() };
        let mut entry = entry(&model.offer, host_bytes + model.plan.gpu_bytes());
        entry["size_vram"] = model.plan.gpu_bytes().into();
        entry["context_length"] = model.context_tokens.into();
        entry["expires_at"] = timestamp(SystemTime::now() + resident.time_left().unwrap_or(FOREVER)).into();
        entry
    };
    let models: Value = app.registry.state().loaded().map(loaded).collect();
    json(&json!({"models": models}))
}

pub fn show(app: &App, mut body: Body) -> Result<Buffer> {
    // The older key. Go's client sends both, with one of them empty.
    if let Some(name) = body.fields.shift_remove("name").filter(|name| name.as_str().is_some_and(|it| !it.is_empty())) {
        body.fields.insert("model".into(), name);
    }
    let offer = chosen::named(app, &mut body)?.wish.offer;
    let card = &offer.card;
    let context = context_tokens(&app.registry.state(), &offer);
    let key = |name: &str| format!("{}.{name}", card.architecture);
    let shown = json!({
        "modelfile": "",
        "parameters": format!("num_ctx {context}"),
        "template": card.jinja.as_deref().unwrap_or_default(),
        "system": offer.defaults.system.as_deref().unwrap_or_default(),
        "details": details(card),
        "model_info": {
            "general.architecture": card.architecture,
            "general.basename": offer.id,
            "general.parameter_count": card.parameters,
            key("context_length"): context,
            key("embedding_length"): card.hidden,
            key("block_count"): card.layers,
        },
        "capabilities": capabilities(card),
        "modified_at": timestamp(card.modified),
    });
    non_streaming::leased(&app.buffers, 0, &shown)
}
