//! The figures that Prometheus scrapes.

use std::sync::atomic::AtomicU64;

use axum::http::StatusCode;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type ByModel<M> = Family<[(&'static str, String); 1], M>;

pub struct Metrics {
    registry: Registry,
    responses: Family<[(&'static str, u16); 1], Counter>,
    planned_bytes: Gauge,
    resident_bytes: Gauge,
    buffer_bytes: Gauge,
    running: Gauge,
    waiting: Gauge,
    cache_share: Gauge<f64, AtomicU64>,
    of_model: Box<dyn Fn(&str) -> ModelMetrics + Send + Sync>,
}

/// The whole server at the moment of a scrape.
pub struct Totals {
    pub planned_bytes: u64,
    pub buffer_bytes: usize,
    pub running: u64,
    /// For a slot, or for their model.
    pub waiting: usize,
    /// Of the fullest pool.
    pub cache_share: f64,
}

pub struct ModelMetrics {
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub completion_tokens: Counter,
    pub decode_steps: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub abandoned: Counter,
    pub failed: Counter,
    pub recomputed: Counter,
    pub first_token: Histogram,
    pub slots: Gauge,
    pub running: Gauge,
    pub waiting: Gauge,
    pub used_bytes: Gauge,
    pub allocated_bytes: Gauge,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Registers the figures that each model has, and returns what gives one model's.
fn add_by_model(registry: &mut Registry) -> impl Fn(&str) -> ModelMetrics + use<> {
    let mut counter = |name, help| add::<ByModel<Counter>>(registry, name, help);
    let prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that reached a slot");
    let cached_tokens = counter("cached_tokens", "Prompt tokens that were not read again");
    let completion_tokens = counter("completion_tokens", "Tokens drawn");
    let decode_steps = counter("decode_steps", "Passes over the weights for running replies");
    let drafted_tokens = counter("drafted_tokens", "Draft tokens that a pass verified");
    let accepted_tokens = counter("accepted_tokens", "Draft tokens that saved a pass");
    let abandoned = counter("replies_abandoned", "Replies whose client left or stopped reading");
    let failed = counter("replies_failed", "Replies that ended in an error");
    let recomputed = counter("replies_recomputed", "Times that a reply gave its pages up, to be read again");
    let mut gauge = |name, help| add::<ByModel<Gauge>>(registry, name, help);
    let slots = gauge("slots", "Replies that can run at once");
    let running = gauge("requests_running", "Slots in use");
    let waiting = gauge("requests_waiting", "Requests in the queue");
    let used_bytes = gauge("cache_used_bytes", "Cache that holds tokens");
    let allocated_bytes = gauge("cache_allocated_bytes", "Cache reserved");
    let first_token =
        ByModel::<Histogram>::new_with_constructor(|| Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 15)));
    registry.register("first_token_seconds", "From joining the queue to the first token", first_token.clone());
    move |id: &str| {
        let label = [("model", id.to_string())];
        ModelMetrics {
            prompt_tokens: prompt_tokens.get_or_create_owned(&label),
            cached_tokens: cached_tokens.get_or_create_owned(&label),
            completion_tokens: completion_tokens.get_or_create_owned(&label),
            decode_steps: decode_steps.get_or_create_owned(&label),
            drafted_tokens: drafted_tokens.get_or_create_owned(&label),
            accepted_tokens: accepted_tokens.get_or_create_owned(&label),
            abandoned: abandoned.get_or_create_owned(&label),
            failed: failed.get_or_create_owned(&label),
            recomputed: recomputed.get_or_create_owned(&label),
            first_token: first_token.get_or_create_owned(&label),
            slots: slots.get_or_create_owned(&label),
            running: running.get_or_create_owned(&label),
            waiting: waiting.get_or_create_owned(&label),
            used_bytes: used_bytes.get_or_create_owned(&label),
            allocated_bytes: allocated_bytes.get_or_create_owned(&label),
        }
    }
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        // Routers look for these names.
        let running = add(&mut registry, "vllm:num_requests_running", "Slots in use, over all models");
        let waiting = add(&mut registry, "vllm:num_requests_waiting", "Requests that wait for a slot or for a model");
        let cache_share =
            add(&mut registry, "vllm:kv_cache_usage_perc", "The share of the fullest pool that replies hold");
        let own = registry.sub_registry_with_prefix("tare");
        Self {
            planned_bytes: add(own, "planned_bytes", "The memory plan's total"),
            responses: add(own, "responses", "HTTP responses, by status"),
            resident_bytes: add(own, "resident_bytes", "Resident memory, mapped weights included"),
            buffer_bytes: add(own, "request_buffer_bytes", "Request buffers in use"),
            of_model: Box::new(add_by_model(own)),
            running,
            waiting,
            cache_share,
            registry,
        }
    }

    /// A model that is loaded again goes on with its counts.
    pub fn of_model(&self, id: &str) -> ModelMetrics {
        (self.of_model)(id)
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn render(&self, totals: &Totals) -> Result<String, std::fmt::Error> {
        self.resident_bytes.set(tare_engine::rss_bytes().unwrap_or(0) as i64);
        self.planned_bytes.set(totals.planned_bytes as i64);
        self.buffer_bytes.set(totals.buffer_bytes as i64);
        self.running.set(totals.running as i64);
        self.waiting.set(totals.waiting as i64);
        self.cache_share.set(totals.cache_share);
        let mut text = String::new();
        encode(&mut text, &self.registry).map(|()| text)
    }
}
