//! What the server says of itself: models, memory, health and metrics.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tare_engine::Plan;
use tare_text::ChatTemplate;

use crate::app::App;
use crate::metrics;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::response::non_streaming::json;

fn card(app: &App, model: &ServedModel) -> Value {
    json!({
        "id": model.id,
        "object": "model",
        "created": app.started,
        "owned_by": "tare",
        "max_model_len": model.context_tokens,
    })
}

pub async fn models(State(app): State<Arc<App>>) -> Response {
    json(&json!({"object": "list", "data": app.models.iter().map(|model| card(&app, model)).collect::<Value>()}))
}

pub async fn model(State(app): State<Arc<App>>, id: Result<Path<String>, PathRejection>) -> Result<Response> {
    let Path(id) = id.map_err(|cause| Refusal::invalid("model", cause))?;
    Ok(json(&card(&app, &app.models[app.find(&id)?])))
}

pub async fn health(State(app): State<Arc<App>>) -> Result<Response> {
    if app.is_draining() { Err(Refusal::draining()) } else { Ok(json(&json!({"status": "ok"}))) }
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<Response> {
    app.models.iter().for_each(|model| model.set_gauges());
    let text = app.metrics.render(app.buffers.used_bytes()).map_err(Refusal::internal)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}

pub async fn memory(State(app): State<Arc<App>>) -> Response {
    let budget = &app.budget;
    let resident = tare_engine::resident_bytes();
    let parts = app.needs.json();
    json(&json!({
        "plan": {
            "memory_bytes": budget.limits.host_bytes,
            "total_bytes": budget.total_bytes(),
            "server_bytes": app.needs.total_bytes(),
            "server": parts,
            "server_basis": "estimated",
            "max_body_bytes": app.needs.body_bytes,
            "queue": app.queue,
        },
        "ledger": {
            "basis": "measured",
            "rss_bytes": resident.map(|(all, _)| all).or_else(tare_engine::rss_bytes),
            "mapped_rss_bytes": resident.map(|(_, mapped)| mapped),
            "peak_rss_bytes": tare_engine::peak_rss_bytes(),
            "request_buffers_bytes": app.buffers.used_bytes(),
        },
        "models": app.models.iter().zip(&budget.plans).map(|(model, plan)| model_memory(model, plan)).collect::<Value>(),
    }))
}

fn model_memory(model: &ServedModel, plan: &Plan) -> Value {
    let ledger = model.ledger();
    let pool = plan.pool().expect("a server's plans have pools");
    let formula_bytes = ledger.used_by(pool.page_bytes, |slot| plan.cache.bytes(slot.tokens as u64).unwrap_or(0));
    json!({
        "id": model.id,
        "chats": model.generates && model.tokenizer.template().is_ok(),
        "thinks": model.tokenizer.template().is_ok_and(ChatTemplate::switches_thinking),
        "plan": {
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
