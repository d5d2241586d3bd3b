//! `tare serve`: has the models planned, loads them and hands them to the server.

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::izip;
use serde_json::{Value, json};
use tare_engine::{Budget, CacheType, Machine, Settings};
use tare_server::{Access, Config, Loaded, Server};

use crate::args::bound::StreamArgs;
use crate::args::disk::DiskArgs;
use crate::args::draft::DraftArgs;
use crate::args::each_model::{Apart, EachModel};
use crate::args::flags::Flags;
use crate::args::numbers;
use crate::args::quant::QuantArg;
use crate::args::server_size::ServerSize;
use crate::model::{self, Admitted, ModelArg, about};
use crate::output;
use crate::output::plan::file_type;
use crate::output::table::{count, size};

const EXAMPLES: &str = "\
Without --memory, each model gets up to 4 slots and a cache of up to 32,768 tokens that they share, as far as free memory
allows. With it, the cache grows towards a whole window for each slot, and then the slots towards 16. A conversation may
grow to the model's window, as far as the cache goes. `tare fit --serve` shows the plan.

Examples:
  tare serve Qwen/Qwen3-0.6B
  tare serve chat.gguf code.gguf --alias chat --alias code --memory 12GB --kv q8_0
  tare serve coder.gguf --cache-tokens 64k --cache-dir ~/.cache/tare/prefixes
  TARE_API_KEY=secret tare serve m.gguf --host 0.0.0.0 --allow-host llm.example.com";

/// Serve models over OpenAI's and Anthropic's APIs, within a memory plan
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// GGUF files, checkpoint folders or hub names
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// A model's name in the API, once for each in order [default: its file's or hub name]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    alias: Vec<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Main memory for everything, such as 8GB or 8GiB. The plan turns it into cache and slots
    #[arg(long, value_name = "SIZE", value_parser = numbers::parse_memory)]
    memory: Option<u64>,
    /// Replies that each model writes at once
    #[arg(long, value_name = "N")]
    slots: Option<NonZeroUsize>,
    /// Required of every request but /health. May be repeated: clients share cached prefixes only under one key. The
    /// variable keeps a key out of the process list
    #[arg(long, value_name = "K", env = "TARE_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// Close a reply's thinking after this many tokens, where the request gives no budget
    #[arg(long, visible_alias = "thinking-budget", value_name = "N", value_parser = numbers::tokens)]
    reasoning_budget: Option<usize>,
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
    quant: QuantArg,
    #[command(flatten)]
    stream: StreamArgs,
    #[command(flatten)]
    each: EachModel,
    #[command(flatten)]
    size: ServerSize,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    disk: DiskArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let models = self.models.len();
        let aliases = self.alias.len();
        ensure!(aliases == 0 || aliases == models, "there are {models} models, and --alias names {aliases}");
        let access = self.access();
        access.check()?;
        let mut options = flags.options();
        self.stream.apply(&mut options.settings);
        self.disk.apply(&mut options.settings);
        self.draft.apply(&mut options.settings)?;
        let mut machine = Machine::here(&options, self.memory)?;
        let (aparts, mut each) = self.each.resolve(flags, &options.settings, models)?;
        self.size.apply(flags, self.slots, &mut machine, &mut each)?;
        let models = self.read(&aparts)?;
        let budget = model::admit_all(&machine, models.iter().zip(&each))?;
        // Before the download, so that a port in use is known at once. Connections wait until the models are loaded.
        let listener = TcpListener::bind((self.host.trim_matches(['[', ']']), self.port))
            .with_context(|| format!("cannot listen on {}:{}", self.host, self.port))?;
        let address = listener.local_addr()?;
        let loaded = self.load(models, &aparts, &machine, &budget)?;
        let rows = loaded.iter().map(announce).collect::<Result<Vec<_>>>()?;
        if !address.ip().is_loopback() && access.api_keys.is_empty() {
            output::note("warning: anyone who can reach this address can use the server; see --api-key");
        }
        let url = format!("http://{address}");
        let planned_bytes = budget.total_bytes();
        let config = Config {
            access,
            intake: self.size.intake(),
            drain_time: Duration::from_secs(self.drain_timeout.into()),
            thinking_tokens: self.reasoning_budget,
            log: |line| output::note(line),
        };
        let server = Server::new(listener, loaded, budget, config)?;
        output::note(format!("listening on {url} within {} of main memory (estimated)", size(planned_bytes)));
        if flags.json {
            output::json(&json!({"url": url, "planned_bytes": planned_bytes, "models": rows}))?;
        }
        server.run()?;
        Ok(ExitCode::SUCCESS)
    }

    fn access(&self) -> Access {
        let own_name = Some(self.host.clone()).filter(|host| !host.contains(':'));
        Access {
            api_keys: self.api_key.clone(),
            hosts: self.allow_host.iter().cloned().chain(own_name).collect(),
            origins: self.allow_origin.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
        }
    }

    /// Only the headers, so that what cannot run or fit is not downloaded.
    fn read(&self, aparts: &[Apart]) -> Result<Vec<ModelArg>> {
        let read = |(name, apart): (&String, &Apart)| {
            let model = about(name, ModelArg::to_load(name, &apart.flags, apart.quant.or(self.quant.mix)))?;
            about(name, model.spec.check_runs()).and(Ok(model))
        };
        self.models.iter().zip(aparts).map(read).collect()
    }

    fn load(&self, models: Vec<ModelArg>, aparts: &[Apart], machine: &Machine, budget: &Budget) -> Result<Vec<Loaded>> {
        let mut all = Vec::new();
        for (model, apart, plan) in izip!(models, aparts, &budget.plans) {
            let admitted = Admitted { model, machine: machine.clone(), plan: plan.clone() };
            let mut admitted = admitted.fetched(&apart.flags)?;
            self.draft.fetch(&mut admitted.plan)?;
            all.push(admitted);
        }
        let tokenizers = all.iter().map(|admitted| admitted.model.tokenizer()).collect::<Result<Vec<_>>>()?;
        let mut loaded = Vec::new();
        for (index, (admitted, tokenizer)) in all.into_iter().zip(tokenizers).enumerate() {
            let id = self.alias.get(index).unwrap_or(&admitted.plan.spec().name).clone();
            loaded.push(Loaded { id, engine: admitted.load()?, source: admitted.model.name, tokenizer });
        }
        Ok(loaded)
    }
}

/// Says on stderr what a model has been given, and returns that as JSON.
fn announce(Loaded { id, engine, .. }: &Loaded) -> Result<Value> {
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
    }))
}
