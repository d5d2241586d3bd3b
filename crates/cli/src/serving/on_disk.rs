//! A model whose files are on this machine, which the server loads whenever it likes.

use anyhow::Result;
use tare_engine::{Budget, Engine, Machine, Plan, Settings, Source, Spec, Tokenizer};
use tare_formats::Mix;
use tare_server::{Card, Defaults, Loader, Offer, Unloadable};
use tare_text::ChatTemplate;

use crate::args::draft::check_drafter;
use crate::args::flags::Flags;
use crate::model::ModelArg;
use crate::output::advice::DoesNotFit;
use crate::output::hints;
use crate::output::plan::file_type;

#[derive(Clone)]
pub enum Sizing {
    /// By the planner, with the machine to itself, each time that it is loaded.
    Alone(Settings),
    /// As in this budget's one plan, which fits beside those of all the other models.
    Fixed(Budget),
}

pub struct OnDisk {
    /// Never the hub's.
    pub source: Source,
    pub flags: Flags,
    pub quant: Option<Mix>,
    pub sizing: Sizing,
    pub machine: Machine,
}

impl OnDisk {
    /// The headers as they are now, since the files may have been replaced.
    fn spec(&self) -> Result<Spec> {
        let spec = self.flags.applied_to(Spec::read(&self.source)?)?;
        let mut model = ModelArg { name: spec.name.clone(), source: self.source.clone(), spec, quant: None };
        if let Some(mix) = self.quant {
            model = model.quantized(mix)?;
        }
        model.spec.check_runs()?;
        Ok(model.spec)
    }

    /// Whether or not it fits.
    fn budget(&self, least_tokens: usize) -> Result<Budget> {
        let spec = self.spec()?;
        let settings = match &self.sizing {
            Sizing::Alone(settings) => settings,
            Sizing::Fixed(budget) => {
                return Ok(Budget { plans: vec![Plan::new(&spec, &budget.plans[0].settings)?], ..budget.clone() });
            }
        };
        let machine = self.machine.for_swapping();
        let plan = |settings: &Settings| anyhow::Ok(machine.plan([(&spec, settings)])?.budget);
        let usual = plan(settings)?;
        if usual.context_tokens() >= least_tokens {
            return Ok(usual);
        }
        let with_context = |tokens: usize| {
            let mut settings = Settings { context_tokens: tokens, cache_tokens: Some(tokens), ..settings.clone() };
            settings.auto.context = false;
            settings.auto.cache_tokens = false;
            plan(&settings)
        };
        // Some clients ask for a little more with each turn, and each rise would be a new load.
        let window = spec.window_tokens().filter(|&window| window >= least_tokens).unwrap_or(usize::MAX);
        let roomy =
            with_context(least_tokens.next_multiple_of(least_tokens.next_power_of_two().div_ceil(4)).min(window))?;
        if roomy.fits() { Ok(roomy) } else { with_context(least_tokens) }
    }

    /// Reads the model's headers and its chat template.
    pub fn offer(self, id: String, source: String, defaults: Defaults) -> Result<Offer> {
        let budget = self.budget(1)?;
        let plan = &budget.plans[0];
        let assets = plan.spec().text()?.ok_or(tare_text::Error::NoTokenizer)?;
        let template = assets.chat_template.map(|jinja| ChatTemplate::new(jinja, None, None));
        let card = Card::new(plan, file_type(plan.spec()), template.as_ref());
        let may_grow = matches!(&self.sizing, Sizing::Alone(it) if it.auto.context && it.auto.cache_tokens);
        Ok(Offer { id, source, card, defaults, may_grow, is_pinned: false, loader: Box::new(self) })
    }
}

fn failed(error: anyhow::Error) -> Unloadable {
    Unloadable::Failed(hints::explain(&error))
}

impl Loader for OnDisk {
    fn plan(&self, least_tokens: usize) -> Result<Budget, Unloadable> {
        let budget = self.budget(least_tokens).map_err(failed)?;
        if !budget.fits() {
            let DoesNotFit(advice) = DoesNotFit::new(&budget, &self.machine, std::slice::from_ref(&self.source));
            return Err(Unloadable::TooLarge(advice));
        }
        Ok(budget)
    }

    fn load(&self, plan: &Plan) -> Result<(Engine, Tokenizer), Unloadable> {
        let load = || {
            check_drafter(plan)?;
            // First, so that the tokenizer's passing peak does not stack on the weights.
            let tokenizer = Tokenizer::load(plan.spec())?;
            anyhow::Ok((self.machine.load(plan)?, tokenizer))
        };
        load().map_err(failed)
    }
}
