//! `tare serve`: has the models planned, loads them and hands them to the server.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::izip;
use serde_json::{Value, json};
use tare_engine::{Budget, CacheType, Machine, Settings, Source};
use tare_server::{Access, Config, Intake, KeepAlive, Loaded, Server};

use crate::args::each_model::EachModel;
use crate::args::flags::Flags;
use crate::args::server_size::with_server;
use crate::args::serving::ServingArgs;
use crate::output::advice::DoesNotFit;
use crate::output::plan::file_type;
use crate::output::table::{count, size};
use crate::output::{self, notes};
use crate::serving::config::{self, Base};
use crate::serving::found::{Common, Finder, any_sees};
use crate::serving::together;
use crate::serving::turns::Turns;
use crate::serving::wanted::Wanted;

/// For models that are loaded on demand.
const USUAL_KEEP_ALIVE: KeepAlive = KeepAlive::For(Duration::from_secs(300));

const EXAMPLES: &str = "\
With no MODEL, it offers all that `tare list` shows. A request loads its model, and idle ones go to make room.

Named models that fit together are loaded at the start. Without --memory, each gets up to 4 slots and a cache of up to
32,768 tokens that they share, as far as free memory allows. With it, the cache grows towards a whole window for each slot,
and then the slots towards 16. `tare fit --serve` shows the plan.

Examples:
  tare serve --port 11434 --memory 24GB
  tare serve --models ~/models --config models.toml --keep-alive 1h
  tare serve Qwen/Qwen3-0.6B
  tare serve chat.gguf code.gguf --alias chat --alias code --memory 12GB --kv q8_0
  tare serve coder.gguf --cache-tokens 64k --cache-dir ~/.cache/tare/prefixes
  TARE_API_KEY=secret tare serve m.gguf --host 0.0.0.0 --allow-host llm.example.com";

/// Serve models over OpenAI's, Anthropic's and Ollama's APIs, within a memory plan
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUF files, checkpoint folders or hub names [default: all that `tare list` shows]
    #[arg(value_name = "MODEL")]
    names: Vec<String>,
    /// Also offer the GGUFs and checkpoints in this folder. May be repeated
    #[arg(long = "models", value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Also offer the models that this file names, each with its own settings
    #[arg(long, value_name = "F.toml")]
    config: Option<PathBuf>,
    /// How long an idle model stays, such as 30s, 5m or 1h. -1 is for ever [default: 5m, or for ever if named models fit together]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    keep_alive: Option<KeepAlive>,
    /// A model's name in the API, once for each in order [default: its file's or hub name]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    alias: Vec<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Required of every request but /health. May be repeated: clients share cached prefixes only under one key. The
    /// variable keeps a key out of the process list
    #[arg(long, value_name = "K", env = "TARE_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// A name that clients reach the server by, or * for any. May be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A site whose pages may call the server, such as https://chat.example.com, or * for any. May be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Seconds that requests have to finish after SIGTERM or Ctrl-C
    #[arg(long, value_name = "S", default_value_t = 300)]
    drain_timeout: u32,
    #[command(flatten)]
    each: EachModel,
    #[command(flatten)]
    serving: ServingArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let flags =
            &flags.with_mmproj(&self.serving.images, if self.has_only_names() { self.names.len() } else { 0 })?;
        let access = self.access();
        access.check()?;
        let (machine, settings) = self.serving.resolve(flags)?;
        let wanted = self.wanted(flags, &machine, &settings)?;
        let (listener, config) = match self.plan_together(&wanted, &machine)? {
            Some((machine, budget)) => self.load_together(wanted, &machine, &budget)?,
            None => self.offer_in_turns(wanted, flags, &machine, settings)?,
        };
        let address = listener.local_addr()?;
        let url = format!("http://{address}");
        let rows = config.loaded.iter().map(announce).collect::<Result<Vec<_>>>()?;
        let listing = config.catalog.listing();
        let planned_bytes = if config.loaded.is_empty() {
            for (name, cause) in &listing.refused {
                output::note(format!("warning: {name} does not run: {cause}"));
            }
            output::note(format!("models to load on demand: {}", listing.offers.len()));
            config.limits.host_bytes
        } else {
            let plans = config.loaded.iter().map(|model| model.engine.plan().clone()).collect();
            Budget { plans, limits: config.limits.clone() }.total_bytes()
        };
        let offered = Vec::from_iter(listing.offers.iter().map(|offer| offer.id.clone()));
        drop(listing);
        if !address.ip().is_loopback() && access.api_keys.is_empty() {
            output::note("warning: anyone who can reach this address can use the server; see --api-key");
        }
        let mut printed = Ok(());
        Server::new(config)?.listen(listener, access, Duration::from_secs(self.drain_timeout.into()), || {
            output::note(format!("listening on {url} within {} of main memory (estimated)", size(planned_bytes)));
            if flags.json {
                printed = output::json(
                    &json!({"url": url, "planned_bytes": planned_bytes, "models": rows, "offered": offered}),
                );
            }
        })?;
        printed?;
        Ok(ExitCode::SUCCESS)
    }

    /// The models of the command line, and then those of the config file.
    fn wanted(&self, flags: &Flags, machine: &Machine, common: &Settings) -> Result<Vec<Wanted>> {
        let models = self.names.len();
        let aliases = self.alias.len();
        ensure!(aliases == 0 || aliases == models, "there are {models} models, and --alias names {aliases}");
        let serving = &self.serving;
        let defaults = serving.defaults(self.keep_alive.unwrap_or(USUAL_KEEP_ALIVE));
        let (aparts, each) = self.each.resolve(flags, common, models)?;
        let mut all = Vec::new();
        for (name, apart, mut settings) in izip!(&self.names, aparts, each) {
            serving.size.apply(flags, serving.slots, machine, &mut settings)?;
            all.push(Wanted::read(name, apart, serving.quant.mix, settings, defaults.clone())?);
        }
        for (wanted, alias) in all.iter_mut().zip(&self.alias) {
            wanted.id.clone_from(alias);
        }
        if let Some(path) = &self.config {
            all.extend(config::read(path, &Base { flags, serving, machine, settings: common, defaults: &defaults })?);
        }
        Ok(all)
    }

    fn has_only_names(&self) -> bool {
        !self.names.is_empty() && self.folders.is_empty() && self.config.is_none()
    }

    /// `None` if the models are to take turns.
    fn plan_together(&self, wanted: &[Wanted], machine: &Machine) -> Result<Option<(Machine, Budget)>> {
        if !self.has_only_names() {
            return Ok(None);
        }
        let machine = with_server(machine, self.serving.size.intake());
        let choice = machine.plan(wanted.iter().map(|it| (&it.model.spec, &it.settings)))?;
        if !choice.budget.fits() && wanted.len() > 1 {
            output::note("the models do not fit together, so they take turns");
            return Ok(None);
        }
        notes::of_choice(&choice);
        if !choice.budget.fits() {
            return Err(DoesNotFit::new(&choice.budget, &machine, std::slice::from_ref(&wanted[0].model.source)).into());
        }
        Ok(Some((machine, choice.budget)))
    }

    /// Before any download, so that a port in use is known at once. Connections wait until the server is ready.
    fn bind(&self) -> Result<TcpListener> {
        TcpListener::bind((self.host.trim_matches(['[', ']']), self.port))
            .with_context(|| format!("cannot listen on {}:{}", self.host, self.port))
    }

    fn load_together(
        &self,
        mut wanted: Vec<Wanted>,
        machine: &Machine,
        budget: &Budget,
    ) -> Result<(TcpListener, Config)> {
        let listener = self.bind()?;
        for wanted in &mut wanted {
            wanted.defaults.keep_alive = self.keep_alive.unwrap_or(KeepAlive::Forever);
        }
        Ok((listener, together::load(wanted, machine, budget, self.serving.size.intake(), &self.serving.draft)?))
    }

    fn offer_in_turns(
        &self,
        wanted: Vec<Wanted>,
        flags: &Flags,
        machine: &Machine,
        mut settings: Settings,
    ) -> Result<(TcpListener, Config)> {
        let serving = &self.serving;
        for folder in &self.folders {
            Source::all_under(folder, 0).context("--models takes a folder")?;
        }
        serving.size.apply(flags, serving.slots, machine, &mut settings)?;
        let may_see = || wanted.iter().any(|it| it.model.spec.sees()) || any_sees(self.names.is_empty(), &self.folders);
        let intake = Intake { swaps_towers: settings.image_tokens > 0 && may_see(), ..serving.size.intake() };
        let turns = Turns::admit(&wanted, machine, intake, flags.ctx)?;
        let listener = self.bind()?;
        let mut finder = None;
        if !self.has_only_names() {
            serving.draft.download(&mut settings)?;
            let defaults = serving.defaults(self.keep_alive.unwrap_or(USUAL_KEEP_ALIVE));
            let machine = turns.machine.clone();
            let common = Common { flags: flags.clone(), quant: serving.quant.mix, settings, defaults, machine };
            finder = Some(Finder::new(common, self.names.is_empty(), self.folders.clone()));
        }
        Ok((listener, turns.offer(wanted, finder, &serving.draft)?))
    }

    fn access(&self) -> Access {
        let own_name = Some(self.host.clone()).filter(|host| !host.contains(':'));
        Access {
            api_keys: self.api_key.clone(),
            hosts: self.allow_host.iter().cloned().chain(own_name).collect(),
            origins: self.allow_origin.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
        }
    }
}

/// Says on stderr what a model has been given, and returns that as JSON.
fn announce(Loaded { offer, engine, .. }: &Loaded) -> Result<Value> {
    let id = &offer.id;
    let plan = engine.plan();
    let Settings { slots, context_tokens, snapshots, .. } = plan.settings;
    let pool = plan.pool().context("a server's plans have pools")?;
    output::note(format!(
        "{id}: {slots} slots of up to {} tokens share a cache of {} at {} (computed), on {}",
        count(context_tokens as u64),
        count(pool.tokens() as u64),
        size(pool.total_bytes()),
        engine.device()
    ));
    if plan.sequence_snapshot_bytes() > 0 {
        output::note(format!(
            "{id}: {slots} × {snapshots} snapshots at {} each (computed)",
            size(plan.one_snapshot_bytes())
        ));
    }
    Ok(json!({
        "id": id,
        "quant": file_type(plan.spec()),
        "slots": slots,
        "context": context_tokens,
        "kv": CacheType::pair_name(plan.settings.cache_types()),
        "cache_tokens": pool.tokens(),
        "snapshot_bytes": plan.snapshot_bytes(),
        "packed_bytes": plan.packed_bytes(),
        "expert_cache_bytes": plan.expert_cache_bytes(),
        "vision_bytes": plan.vision_bytes(),
    }))
}
