//! What the server says of itself: models, memory, health and metrics.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::app::App;
use crate::metrics::{self, Totals};
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::registry::offer::Offer;
use crate::registry::state::{self, Resident};
use crate::response::non_streaming::json;

/// The context that a request which asks for none would get now.
pub fn context_tokens(state: &state::State, offer: &Offer) -> usize {
    let loaded = state.loaded().find(|resident| resident.model.id == offer.id);
    loaded.map_or(offer.card.context_tokens, |resident| resident.model.context_tokens)
}

fn card(app: &App, offer: &Offer) -> Value {
    json!({
        "id": offer.id,
        "object": "model",
        "created": app.started,
        "owned_by": "tare",
        "max_model_len": context_tokens(&app.registry.state(), offer),
        "vision": offer.card.sees,
    })
}

pub async fn models(State(app): State<Arc<App>>) -> Result<Response> {
    let cards: Value = app.listing().await?.offers.iter().map(|offer| card(&app, offer)).collect();
    Ok(json(&json!({"object": "list", "data": cards})))
}

pub async fn model(State(app): State<Arc<App>>, id: Result<Path<String>, PathRejection>) -> Result<Response> {
    let Path(id) = id.map_err(|cause| Refusal::invalid("model", cause))?;
    let offer = app.listing().await?.find(&id, Need::Nothing)?;
    Ok(json(&card(&app, &offer)))
}

pub async fn health(State(app): State<Arc<App>>) -> Result<Response> {
    if app.is_draining() { Err(Refusal::draining()) } else { Ok(json(&json!({"status": "ok"}))) }
}

pub async fn version() -> Response {
    json(&json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<Response> {
    let state = app.registry.state();
    let mut totals = Totals {
        planned_bytes: state.budget().total_bytes(),
        buffer_bytes: app.buffers.used_bytes(),
        running: 0,
        waiting: state.waiters.len(),
        cache_share: 0.0,
    };
    for Resident { model, .. } in &state.residents {
        let ledger = model.ledger();
        model.set_gauges(&ledger);
        totals.running += ledger.sum(|slot| slot.busy.into());
        totals.waiting += ledger.waiting;
        totals.cache_share = totals.cache_share.max(ledger.held_share());
    }
    drop(state);
    let text = app.metrics.render(&totals).map_err(Refusal::internal)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}

pub async fn memory(State(app): State<Arc<App>>) -> Result<Response> {
    let listing = if app.catalog.is_stale() { app.listing().await? } else { app.catalog.listing() };
    let resident = tare_engine::resident_bytes();
    let state = app.registry.state();
    let budget = state.budget();
    let needs = app.intake.needs(&budget.plans);
    Ok(json(&json!({
        "plan": {
            "memory_bytes": budget.limits.host_bytes,
            "total_bytes": budget.total_bytes(),
            "server_bytes": needs.total_bytes(),
            "server": needs.json(),
            "server_basis": "estimated",
            "max_body_bytes": app.needs.body_bytes,
            "queue": app.intake.queue,
        },
        "ledger": {
            "basis": "measured",
            "rss_bytes": resident.map(|(all, _)| all).or_else(tare_engine::rss_bytes),
            "mapped_rss_bytes": resident.map(|(_, mapped)| mapped),
            "peak_rss_bytes": tare_engine::peak_rss_bytes(),
            "request_buffers_bytes": app.buffers.used_bytes(),
        },
        "models": state.loaded().map(model_memory).collect::<Value>(),
        "offered": listing.offers.iter().map(|offer| offered(&state, offer)).collect::<Value>(),
    })))
}

fn offered(state: &state::State, offer: &Offer) -> Value {
    let stage = if state.loading.as_ref().is_some_and(|(loading, _)| loading.id == offer.id) {
        "loading"
    } else if state.loaded().any(|resident| resident.model.id == offer.id) {
        "loaded"
    } else if state.waiters.iter().any(|waiter| waiter.wish.offer.id == offer.id) {
        "waiting"
    } else {
        "unloaded"
    };
    json!({
        "id": offer.id,
        "state": stage,
        "vision": offer.card.sees,
        "chats": offer.card.jinja.is_some(),
        "thinks": offer.card.switches_thinking,
        "context_tokens": context_tokens(state, offer),
    })
}

fn model_memory(resident: &Resident) -> Value {
    let model = &resident.model;
    let plan = &model.plan;
    let ledger = model.ledger();
    let pool = plan.pool().expect("a server's plans have pools");
    let formula_bytes = ledger.used_by(pool.page_bytes, |slot| plan.cache.bytes(slot.tokens as u64).unwrap_or(0));
    json!({
        "id": model.id,
        "chats": model.offer.card.jinja.is_some(),
        "thinks": model.offer.card.switches_thinking,
        "expires_s": resident.time_left().map(|time| time.as_secs_f64()),
        "plan": {
            "total_bytes": plan.total_bytes(),
            "slots": plan.settings.slots,
            "context_tokens": plan.settings.context_tokens,
            "cache_tokens": pool.tokens(),
            "pages": pool.pages,
            "page_bytes": pool.page_bytes,
            "weights_bytes": plan.weights_bytes(),
            "packed_bytes": plan.packed_bytes(),
            "kv_bytes": plan.kv_bytes(),
            "kv_used_bytes": formula_bytes,
            "state_bytes": plan.state_bytes(),
            "snapshots": plan.settings.snapshots,
            "snapshot_bytes": plan.snapshot_bytes(),
            "draft_bytes": plan.draft_bytes(),
            "vision_bytes": plan.vision_bytes(),
            "expert_cache_bytes": plan.expert_cache_bytes(),
            "disk_bytes_per_token": plan.stream().map(|stream| stream.disk_bytes_per_token()),
            "scratch_bytes": plan.scratch_bytes(),
            "runtime_bytes": plan.runtime_bytes(),
            "gpu": plan.gpu.as_ref().map(|gpu| json!({
                "weights_bytes": gpu.weights_bytes,
                "kv_bytes": gpu.kv_bytes,
                "snapshot_bytes": gpu.snapshot_bytes,
                "total_bytes": gpu.total_bytes(),
            })),
            "basis": {
                "weights": plan.weights_basis,
                "kv": plan.kv_basis,
                "scratch": plan.scratch_basis,
                "runtime": "estimated",
            },
        },
        "ledger": {
            "basis": "read",
            "kv_allocated_bytes": ledger.allocated_bytes(),
            "kv_used_bytes": ledger.used_bytes(),
            "snapshot_bytes": ledger.pool.snapshot_bytes,
            "packed_bytes": ledger.packed_bytes,
            "expert_cache_bytes": ledger.expert_cache_bytes,
            "expert_hit_rate": ledger.expert_reads.hit_rate(),
            "disk_bytes": ledger.expert_reads.disk_bytes,
            "pages": {"held": ledger.pool.held_pages, "idle": ledger.pool.idle_pages, "free": ledger.pool.free_pages},
            "running": ledger.sum(|slot| slot.busy.into()),
            "waiting": ledger.waiting,
            "slots": ledger.slots,
        },
    })
}
