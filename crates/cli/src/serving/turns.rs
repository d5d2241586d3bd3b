//! Models that take turns in memory. Each is loaded when a request wants it.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tare_engine::{Budget, Machine};
use tare_server::{Catalog, Config, Intake, Offer};

use crate::args::draft::DraftArgs;
use crate::args::server_size::with_server;
use crate::model::about;
use crate::output;
use crate::output::advice::DoesNotFit;
use crate::output::table::size;
use crate::serving::found::Finder;
use crate::serving::on_disk::{OnDisk, Sizing};
use crate::serving::wanted::Wanted;

/// The context that the limits on a request are for, unless a model is given a longer one.
const USUAL_TOKENS: usize = 32_768;

pub struct Turns {
    pub machine: Machine,
    intake: Intake,
}

impl Turns {
    /// Refuses a named model that does not fit even alone. `context` is the one that all others are given, if any.
    pub fn admit(wanted: &[Wanted], machine: &Machine, intake: Intake, context: Option<usize>) -> Result<Self> {
        let given = wanted.iter().filter(|it| !it.settings.auto.context).map(|it| it.settings.context_tokens);
        let intake = Intake { swapped_tokens: given.chain(context).chain([USUAL_TOKENS]).max(), ..intake };
        let machine = with_server(machine, intake).for_swapping();
        let empty = Budget { plans: Vec::new(), limits: machine.limits.clone() };
        let [needed, limit] = [empty.total_bytes(), empty.limits.host_bytes].map(size);
        ensure!(
            empty.fits(),
            DoesNotFit(format!("the server does not fit: it needs {needed} before any model, and has {limit}"))
        );
        for Wanted { model, settings, .. } in wanted {
            let budget = about(&model.name, machine.plan([(&model.spec, settings)]))?.budget;
            if !budget.fits() {
                let DoesNotFit(advice) = DoesNotFit::new(&budget, &machine, std::slice::from_ref(&model.source));
                return Err(DoesNotFit(format!("with {} alone, {advice}", model.name)).into());
            }
        }
        Ok(Self { machine, intake })
    }

    /// Downloads the named models. `finder` adds to them.
    pub fn offer(self, wanted: Vec<Wanted>, finder: Option<Finder>, draft: &DraftArgs) -> Result<Config> {
        let mut named: Vec<Arc<Offer>> = Vec::new();
        for Wanted { id, mut model, flags, mut settings, defaults } in wanted {
            model.fetch()?;
            draft.download(&mut settings)?;
            let sizing = Sizing::Alone(settings);
            let on_disk = OnDisk {
                source: model.local_source()?,
                flags,
                quant: model.quant,
                sizing,
                machine: self.machine.clone(),
            };
            named.push(Arc::new(about(&model.name, on_disk.offer(id, model.name.clone(), defaults))?));
        }
        let catalog = match finder {
            Some(mut finder) => Catalog::found_by(move || finder.scan(&named)),
            None => Catalog::of(named),
        };
        Ok(Config {
            catalog,
            loaded: Vec::new(),
            limits: self.machine.limits,
            intake: self.intake,
            log: |line| output::note(line),
            logs_only_warnings: false,
        })
    }
}
