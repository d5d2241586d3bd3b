//! The thread that loads and unloads models. It serves the requests that wait for one in the order that they came.
//!
//! A busy model that is in the way of the first of them takes no new request, so it becomes idle and no one starves.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tare_engine::{Budget, CacheType, Plan};

use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::registry::offer::{Loaded, Unloadable};
use crate::registry::state::{Registry, Resident, State, Wish};
use crate::scheduler::{Lane, Order};

/// The longest sleep, when no model's time is running.
const IDLE_TIME: Duration = Duration::from_secs(3600);

pub struct Swapper {
    pub registry: Arc<Registry>,
    pub orders: mpsc::Sender<Order>,
    pub metrics: Arc<Metrics>,
    pub journal: Journal,
    /// Requests that may wait for each model's slots.
    pub queue: usize,
}

/// The plan of the first waiter's model.
struct Planned {
    ticket: u64,
    alone: Budget,
}

impl Swapper {
    /// Returns once the registry is closed.
    pub fn run(self) {
        let mut planned: Option<Planned> = None;
        loop {
            self.answer_waiters();
            let mut state = self.registry.state();
            if state.is_closed {
                return;
            }
            let expired = Vec::from_iter(state.residents.extract_if(.., |resident| resident.has_expired()));
            if !expired.is_empty() {
                drop(state);
                expired.into_iter().for_each(|resident| self.unload(resident, "it was idle"));
                continue;
            }
            let Some((ticket, wish)) = state.waiters.front().map(|first| (first.ticket, first.wish.clone())) else {
                planned = None;
                state.residents.iter_mut().for_each(|resident| resident.is_leaving = false);
                let time = time_to_next_expiry(&state);
                self.registry.sleep(state, time);
                continue;
            };
            let Some(Planned { alone, .. }) = planned.as_ref().filter(|planned| planned.ticket == ticket) else {
                // Those that were leaving for an earlier waiter may be just what this one wants.
                state.residents.iter_mut().for_each(|resident| resident.is_leaving = false);
                drop(state);
                self.answer_waiters();
                planned = self.plan(ticket, &wish);
                continue;
            };
            mark_leaving(&mut state, &wish, alone);
            if state.can_answer() {
                continue;
            } else if state.residents.iter().any(|resident| resident.is_leaving && resident.users > 0) {
                let time = time_to_next_expiry(&state);
                self.registry.sleep(state, time);
                continue;
            }
            let leaving = Vec::from_iter(state.residents.extract_if(.., |resident| resident.is_leaving));
            state.limits = alone.limits.clone();
            state.loading = Some((wish.offer.clone(), alone.plans[0].clone()));
            drop(state);
            for resident in leaving {
                self.unload(resident, &format!("{} needs the room", wish.offer.id));
            }
            self.load(&wish, &alone.plans[0]);
            planned = None;
        }
    }

    /// Gives a handle to each waiter whose model is loaded.
    fn answer_waiters(&self) {
        let mut answered = Vec::new();
        let mut state = self.registry.state();
        for waiter in std::mem::take(&mut state.waiters) {
            match self.registry.handle(&mut state, &waiter.wish) {
                Some(handle) => answered.push((waiter, handle)),
                None => state.waiters.push_back(waiter),
            }
        }
        drop(state);
        for (waiter, handle) in answered {
            // Its client may have just left.
            let _ = waiter.answer.send(Ok(handle));
        }
    }

    /// Answers all who wait with the same wish.
    fn refuse(&self, wish: &Wish, refusal: Refusal) {
        let mut state = self.registry.state();
        for waiter in std::mem::take(&mut state.waiters) {
            if Arc::ptr_eq(&waiter.wish.offer, &wish.offer) && waiter.wish.context_tokens == wish.context_tokens {
                let _ = waiter.answer.send(Err(refusal.clone()));
            } else {
                state.waiters.push_back(waiter);
            }
        }
    }

    /// `None` if the waiter has had its answer.
    fn plan(&self, ticket: u64, wish: &Wish) -> Option<Planned> {
        self.registry.state().waiters.front().filter(|first| first.ticket == ticket)?;
        match guarded(wish, || wish.offer.loader.plan(wish.context_tokens.unwrap_or(1))) {
            Ok(alone) => Some(Planned { ticket, alone }),
            Err(refusal) => {
                self.refuse(wish, refusal);
                None
            }
        }
    }

    fn load(&self, wish: &Wish, plan: &Plan) {
        let started = Instant::now();
        let outcome = guarded(wish, || {
            let (engine, tokenizer) = wish.offer.loader.load(plan)?;
            if let Some(cause) = engine.fallback() {
                self.journal.once(format!("{}: {cause}; using the portable path, which is slower", wish.offer.id));
            }
            let loaded = Loaded { offer: wish.offer.clone(), engine, tokenizer };
            self.install(loaded).map_err(|cause| Unloadable::Failed(cause.to_string()))
        });
        match outcome {
            Ok(()) => {
                let seconds = started.elapsed().as_secs_f64();
                self.journal.line(format!("{}: loaded in {seconds:.3} s | {}", wish.offer.id, summary(plan)));
            }
            Err(refusal) => {
                self.registry.state().loading = None;
                tare_heap::give_back();
                self.refuse(wish, refusal);
            }
        }
    }

    /// Allocates a model's pool, and has the model take requests.
    pub fn install(&self, Loaded { offer, engine, tokenizer }: Loaded) -> tare_engine::Result<()> {
        let metrics = self.metrics.of_model(&offer.id);
        let model = Arc::new(ServedModel::new(offer, &engine, tokenizer, metrics, self.queue));
        let lane = Lane::new(model.clone(), engine, self.journal.clone())?;
        // The scheduler is gone only once the server has stopped.
        let _ = self.orders.send(Order::Add(Box::new(lane)));
        let mut state = self.registry.state();
        state.loading = None;
        state.residents.push(Resident::new(model));
        Ok(())
    }

    /// Returns once the system has the model's memory back.
    fn unload(&self, Resident { model, .. }: Resident, cause: &str) {
        let (back, lane) = mpsc::channel();
        let _ = self.orders.send(Order::Remove { model: model.clone(), back });
        // Freeing gigabytes takes a while, and here no reply waits for that.
        drop(lane.recv());
        model.clear_gauges();
        let line = format!("{}: unloaded, since {cause}", model.id);
        // The last handle has been counted out, and may still be letting go.
        while Arc::strong_count(&model) > 1 {
            thread::yield_now();
        }
        drop(model);
        tare_heap::give_back();
        self.journal.line(line);
    }
}

/// Marks the models that must go before `wish` can be loaded, and no others: idle ones first, and the least recently used first.
/// A busy one that is marked already comes before other busy ones, so that it is never spared in their place.
fn mark_leaving(state: &mut State, wish: &Wish, alone: &Budget) {
    // One of the same name has a shorter context, or files that have since changed.
    let (replaced, mut others): (Vec<_>, Vec<_>) =
        state.residents.iter_mut().partition(|resident| resident.model.id == wish.offer.id);
    others.sort_by_key(|resident| (resident.users > 0, resident.users > 0 && !resident.is_leaving, resident.last_used));
    let plans = others.iter().map(|resident| resident.model.plan.clone()).collect();
    let going = Budget { plans, limits: alone.limits.clone() }.to_unload_for(&alone.plans[0]);
    for (index, resident) in others.into_iter().enumerate() {
        resident.is_leaving = going.as_ref().is_none_or(|going| going.contains(&index));
    }
    replaced.into_iter().for_each(|resident| resident.is_leaving = true);
}

fn time_to_next_expiry(state: &State) -> Duration {
    let idle = state.residents.iter().filter(|resident| resident.users == 0);
    idle.filter_map(Resident::time_left).min().unwrap_or(IDLE_TIME)
}

/// One model's files must not end the thread that all the others need.
fn guarded<T>(wish: &Wish, work: impl FnOnce() -> Result<T, Unloadable>) -> Result<T> {
    let id = &wish.offer.id;
    let failed = |cause: &str| Refusal::load_failed(format!("{id} could not be loaded: {cause}"));
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(done)) => Ok(done),
        Ok(Err(Unloadable::TooLarge(advice))) => {
            let context = wish.context_tokens.map_or(String::new(), |tokens| format!(" with a `num_ctx` of {tokens}"));
            let message = format!("{id} cannot be loaded{context}, even alone");
            Err(Refusal::bad("model_too_large", message).about("model").quoting(advice))
        }
        Ok(Err(Unloadable::Failed(cause))) => Err(failed(&cause)),
        Err(_) => Err(failed("tare failed; its log says where")),
    }
}

fn summary(plan: &Plan) -> String {
    let settings = &plan.settings;
    let megabytes = |bytes: u64| bytes.div_ceil(1_000_000);
    let mut parts = vec![
        format!("{} slots of up to {} tokens", settings.slots, settings.context_tokens),
        format!("{} cache", CacheType::pair_name(settings.cache_types())),
        format!("{} MB planned", megabytes(plan.total_bytes())),
    ];
    if plan.gpu.is_some() {
        parts.push(format!("{} MB on the GPU", megabytes(plan.gpu_bytes())));
    }
    if plan.stream().is_some() {
        parts.push("experts from disk".into());
    }
    parts.join(", ")
}
