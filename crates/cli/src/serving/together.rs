//! Models that fit together, and are all loaded before the server starts.

use std::sync::Arc;

use anyhow::Result;
use tare_engine::{Budget, Machine};
use tare_server::{Card, Catalog, Config, Intake, KeepAlive, Loaded, Offer};

use crate::args::draft::DraftArgs;
use crate::model::Admitted;
use crate::output;
use crate::output::plan::file_type;
use crate::serving::on_disk::{OnDisk, Sizing};
use crate::serving::wanted::Wanted;

/// Fetches and loads the models, of which `budget` has the plans.
pub fn load(
    wanted: Vec<Wanted>,
    machine: &Machine,
    budget: &Budget,
    intake: Intake,
    draft: &DraftArgs,
) -> Result<Config> {
    let mut fetched = Vec::new();
    for (Wanted { id, model, flags, defaults, .. }, plan) in wanted.into_iter().zip(&budget.plans) {
        let mut admitted = Admitted { model, machine: machine.clone(), plan: plan.clone() }.fetched(&flags)?;
        draft.fetch(&mut admitted.plan)?;
        fetched.push((id, admitted, flags, defaults));
    }
    let tokenizers = fetched.iter().map(|(_, admitted, ..)| admitted.model.tokenizer()).collect::<Result<Vec<_>>>()?;
    let mut loaded = Vec::new();
    for ((id, admitted, flags, defaults), tokenizer) in fetched.into_iter().zip(tokenizers) {
        let engine = admitted.load()?;
        let Admitted { model, machine, plan } = admitted;
        let card = Card::new(&plan, file_type(plan.spec()), tokenizer.template().ok());
        let sizing = Sizing::Fixed(Budget { plans: vec![plan], limits: budget.limits.clone() });
        let loader = Box::new(OnDisk { source: model.local_source()?, flags, quant: model.quant, sizing, machine });
        let is_pinned = defaults.keep_alive == KeepAlive::Forever;
        let offer = Arc::new(Offer { id, source: model.name, card, defaults, may_grow: false, is_pinned, loader });
        loaded.push(Loaded { offer, engine, tokenizer });
    }
    Ok(Config {
        catalog: Catalog::of(loaded.iter().map(|model| model.offer.clone()).collect()),
        loaded,
        limits: budget.limits.clone(),
        intake,
        log: |line| output::note(line),
        logs_only_warnings: false,
    })
}
