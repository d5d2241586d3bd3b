//! Which models are loaded, who uses them, and who waits for one.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tare_engine::{Budget, Limits, Plan};
use tokio::sync::oneshot;

use crate::model::ServedModel;
use crate::refusal::{Refusal, Result};
use crate::registry::keep_alive::KeepAlive;
use crate::registry::offer::Offer;

/// The model that a request wants.
#[derive(Clone)]
pub struct Wish {
    pub offer: Arc<Offer>,
    pub context_tokens: Option<usize>,
    pub keep_alive: Option<KeepAlive>,
}

pub struct Resident {
    pub model: Arc<ServedModel>,
    /// The handles to it.
    pub users: usize,
    pub last_used: Instant,
    pub keep_alive: KeepAlive,
    /// It is to make room for another, so it takes no new request.
    pub is_leaving: bool,
}

impl Resident {
    pub fn new(model: Arc<ServedModel>) -> Self {
        Self {
            keep_alive: model.offer.defaults.keep_alive,
            model,
            users: 0,
            last_used: Instant::now(),
            is_leaving: false,
        }
    }

    /// While it is in use, its time has not begun.
    pub fn time_left(&self) -> Option<Duration> {
        let now = Instant::now();
        let idle_since = if self.users > 0 { now } else { self.last_used };
        Some(self.keep_alive.end(idle_since)?.saturating_duration_since(now))
    }

    pub fn has_expired(&self) -> bool {
        self.users == 0 && self.time_left() == Some(Duration::ZERO)
    }

    fn suits(&self, wish: &Wish) -> bool {
        let is_long_enough = wish.context_tokens.is_none_or(|tokens| tokens <= self.model.context_tokens);
        Arc::ptr_eq(&self.model.offer, &wish.offer) && is_long_enough && !self.is_leaving
    }
}

pub struct Waiter {
    /// Each has its own.
    pub ticket: u64,
    pub wish: Wish,
    pub answer: oneshot::Sender<Result<Handle>>,
}

pub struct State {
    pub residents: Vec<Resident>,
    /// In the order that they came.
    pub waiters: VecDeque<Waiter>,
    pub loading: Option<(Arc<Offer>, Plan)>,
    /// As of the latest load.
    pub limits: Limits,
    pub is_closed: bool,
    tickets: u64,
}

impl State {
    /// The models that are loaded or loading.
    pub fn budget(&self) -> Budget {
        let loaded = self.residents.iter().map(|resident| &resident.model.plan);
        let plans = loaded.chain(self.loading.iter().map(|(_, plan)| plan)).cloned().collect();
        Budget { plans, limits: self.limits.clone() }
    }

    /// Whether some waiter's model is loaded and takes requests.
    pub fn can_answer(&self) -> bool {
        self.waiters.iter().any(|waiter| self.residents.iter().any(|resident| resident.suits(&waiter.wish)))
    }

    /// Without those that are about to be unloaded for having been idle.
    pub fn loaded(&self) -> impl Iterator<Item = &Resident> {
        self.residents.iter().filter(|resident| !resident.has_expired())
    }
}

pub struct Registry {
    state: Mutex<State>,
    /// Wakes the thread that loads and unloads.
    changed: Condvar,
}

impl Registry {
    pub fn new(limits: Limits) -> Arc<Self> {
        let state = State {
            residents: Vec::new(),
            waiters: VecDeque::new(),
            loading: None,
            limits,
            is_closed: false,
            tickets: 0,
        };
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    /// Drop no [`Handle`] while this is held.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sleeps until the state changes, or for `longest`.
    pub fn sleep(&self, state: MutexGuard<State>, longest: Duration) {
        drop(self.changed.wait_timeout(state, longest));
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_one();
        result
    }

    /// The model, if it is loaded and takes requests.
    pub fn handle(self: &Arc<Self>, state: &mut State, wish: &Wish) -> Option<Handle> {
        let resident = state.residents.iter_mut().find(|resident| resident.suits(wish))?;
        resident.users += 1;
        resident.keep_alive = wish.keep_alive.unwrap_or(resident.keep_alive);
        Some(Handle(Arc::new(Hold { model: resident.model.clone(), registry: self.clone() })))
    }

    /// The model, once it is loaded. Beside a request for each of its slots, `queue` may wait for it.
    pub async fn wait_for(&self, wish: Wish, queue: usize) -> Result<Handle> {
        let (answer, answered) = oneshot::channel();
        let ticket = self.change(|state| {
            let ahead = state.waiters.iter().filter(|waiter| waiter.wish.offer.id == wish.offer.id).count();
            if ahead >= wish.offer.card.slots + queue {
                return Err(Refusal::queue_is_full(&wish.offer.id));
            }
            state.tickets += 1;
            state.waiters.push_back(Waiter { ticket: state.tickets, wish, answer });
            Ok(state.tickets)
        })?;
        let _place = Place { registry: self, ticket };
        answered.await.unwrap_or_else(|_| Err(Refusal::draining()))
    }

    /// Has a model unloaded as soon as it is idle.
    pub fn dismiss(&self, offer: &Offer) {
        self.change(|state| {
            for resident in state.residents.iter_mut().filter(|resident| resident.model.id == offer.id) {
                resident.keep_alive = KeepAlive::NOT_AT_ALL;
            }
        });
    }

    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }
}

/// A request's place among the waiters, which it gives up if its client leaves.
struct Place<'a> {
    registry: &'a Registry,
    ticket: u64,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.registry.change(|state| state.waiters.retain(|waiter| waiter.ticket != self.ticket));
    }
}

/// Keeps a model loaded until its last clone is dropped.
#[derive(Clone)]
pub struct Handle(Arc<Hold>);

struct Hold {
    model: Arc<ServedModel>,
    registry: Arc<Registry>,
}

impl Deref for Handle {
    type Target = Arc<ServedModel>;

    fn deref(&self) -> &Arc<ServedModel> {
        &self.0.model
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.registry.change(|state| {
            for resident in state.residents.iter_mut().filter(|resident| Arc::ptr_eq(&resident.model, &self.model)) {
                resident.users -= 1;
                resident.last_used = Instant::now();
            }
        });
    }
}
