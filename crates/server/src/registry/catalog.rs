//! The models that the server offers, and which of them a request means.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tare_formats::meant_by;

use crate::journal::{Journal, quoted};
use crate::refusal::{Refusal, Result};
use crate::registry::card::Talent;
use crate::registry::offer::Offer;

/// A request for a known model looks at the disk again only after this long.
const FRESH_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Listing {
    pub offers: Vec<Arc<Offer>>,
    /// The name of each model that is on disk and does not run, with the cause.
    pub refused: Vec<(String, String)>,
}

type Scan = Box<dyn FnMut() -> Listing + Send>;

pub struct Catalog {
    latest: Mutex<(Instant, Arc<Listing>)>,
    scan: Option<Mutex<Scan>>,
}

/// What a request wants of its model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Text,
    Embeddings,
    Ranks,
    Nothing,
}

impl Need {
    /// A chat model can be asked to rank too, but does so far worse than a reranker, so it has to be named. Qwen3-Reranker's
    /// checkpoint has an ordinary head, so only its name tells it from a chat model.
    fn is_met_by(self, offer: &Offer, is_named: bool) -> bool {
        let is_called_reranker = || [&offer.id, &offer.card.name].iter().any(|it| it.to_lowercase().contains("rerank"));
        match (self, offer.card.talent) {
            (Self::Ranks, Talent::Generates) => is_named || is_called_reranker(),
            (Self::Text, Talent::Generates) | (Self::Embeddings, Talent::Embeds) | (Self::Ranks, Talent::Ranks) => true,
            (need, _) => need == Self::Nothing,
        }
    }

    pub(crate) fn unmet_by(self, id: &str) -> Refusal {
        Refusal::bad("model_not_supported", format!("{id} cannot {}", self.job())).about("model")
    }

    fn job(self) -> &'static str {
        match self {
            Self::Text => "generate text",
            Self::Embeddings => "give embeddings",
            Self::Ranks => "rank documents",
            Self::Nothing => "answer",
        }
    }
}

fn ids(offers: &[&Arc<Offer>]) -> String {
    Vec::from_iter(offers.iter().map(|offer| offer.id.as_str())).join(", ")
}

impl Listing {
    /// Those that a name fits best, with those that do not run counted in. A whole name wins, and otherwise only the models that
    /// meet the need take part.
    fn named(&self, name: &str, need: Need) -> Vec<Result<&Arc<Offer>, &(String, String)>> {
        let by_id = self.offers.iter().find(|offer| offer.id == name);
        if let Some(offer) = by_id.or_else(|| self.offers.iter().find(|offer| offer.source == name)) {
            return vec![Ok(offer)];
        }
        let able = self.offers.iter().filter(|offer| need.is_met_by(offer, true));
        let all = Vec::from_iter(able.map(Ok).chain(self.refused.iter().map(Err)));
        let names = Vec::from_iter(all.iter().map(|it| it.map_or_else(|(name, _)| name.as_str(), |offer| &offer.id)));
        let mut meant = Vec::from_iter(meant_by(name, &names).into_iter().map(|index| all[index]));
        if meant.iter().any(Result::is_ok) {
            meant.retain(Result::is_ok);
        }
        meant
    }

    /// The one model that a name means.
    pub(crate) fn find(&self, name: &str, need: Need) -> Result<Arc<Offer>> {
        let mut meant = self.named(name, need);
        if meant.is_empty() {
            meant = self.named(name, Need::Nothing);
        }
        let absent = |fault: String| {
            let message = format!("the model \"{}\" {fault}", quoted(name));
            Err(Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
        };
        match meant[..] {
            [Ok(offer)] if need.is_met_by(offer, true) => Ok(offer.clone()),
            [Ok(offer)] => Err(need.unmet_by(&offer.id)),
            [Err((name, cause)), ..] => {
                Err(Refusal::bad("model_not_supported", format!("{name} does not run: {cause}")).about("model"))
            }
            [] if self.offers.is_empty() => {
                absent("is not served here, nor is any other; `tare pull` fetches one".into())
            }
            [] => absent(format!("is not served here; choose from {}", ids(&Vec::from_iter(&self.offers)))),
            _ => absent(format!("could be any of {}", ids(&Vec::from_iter(meant.into_iter().flatten())))),
        }
    }
}

impl Catalog {
    /// Just these models.
    pub fn of(offers: Vec<Arc<Offer>>) -> Self {
        Self { latest: Mutex::new((Instant::now(), Arc::new(Listing { offers, refused: Vec::new() }))), scan: None }
    }

    /// Whatever `scan` finds. It is called again and again, and gives the same offer for a model that has not changed.
    pub fn found_by(mut scan: impl FnMut() -> Listing + Send + 'static) -> Self {
        let first = Arc::new(scan());
        Self { latest: Mutex::new((Instant::now(), first)), scan: Some(Mutex::new(Box::new(scan))) }
    }

    /// As it was last scanned.
    pub fn listing(&self) -> Arc<Listing> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).1.clone()
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.scan.is_some() && self.latest.lock().unwrap_or_else(PoisonError::into_inner).0.elapsed() > FRESH_TIME
    }

    pub(crate) fn can_change(&self) -> bool {
        self.scan.is_some()
    }

    /// It reads new models' headers, so call it on the thread that reads requests, which the plan has room for.
    pub(crate) fn rescanned(&self) -> Arc<Listing> {
        if let Some(scan) = &self.scan {
            let listing = Arc::new(scan.lock().unwrap_or_else(PoisonError::into_inner)());
            *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = (Instant::now(), listing);
        }
        self.listing()
    }

    /// The model for a request. No name reaches the only one that meets the need. So does any name if the operator has named
    /// all the models, since agents send names of their own.
    pub(crate) fn choose(&self, name: Option<&str>, need: Need, journal: &Journal) -> Result<Arc<Offer>> {
        let mut listing = self.listing();
        let mut found = name.map(|name| listing.find(name, need));
        if self.is_stale() || matches!(found, Some(Err(_))) {
            listing = self.rescanned();
            found = name.map(|name| listing.find(name, need));
        }
        let able = Vec::from_iter(listing.offers.iter().filter(|offer| need.is_met_by(offer, false)));
        let is_whole_name = listing.offers.iter().any(|offer| name == Some(&offer.id) || name == Some(&offer.source));
        match (found, &able[..]) {
            (Some(Ok(offer)), _) => Ok(offer),
            (Some(Err(refusal)), _) if is_whole_name || self.can_change() => Err(refusal),
            (_, []) => {
                let unless = if need == Need::Ranks { " unless it is named" } else { "" };
                let message = format!("no model here can {}{unless}", need.job());
                Err(Refusal::bad("model_not_supported", message).about("model"))
            }
            (None, [only]) => Ok(Arc::clone(only)),
            (Some(Err(_)), [only]) => {
                journal.once(format!("requests that name another model go to {}", only.id));
                Ok(Arc::clone(only))
            }
            (Some(Err(refusal)), _) => Err(refusal),
            (None, _) => Err(Refusal::invalid("model", format!("is required; choose from {}", ids(&able)))),
        }
    }
}
