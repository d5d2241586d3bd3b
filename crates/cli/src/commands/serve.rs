//! `tare serve`: sizes the plan, loads the models and hands them to the server.

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::izip;
use serde_json::json;
use tare_engine::{Options, Pack, Streaming, has_room_to_pack};
use tare_formats::{Mix, Source, Spec};
use tare_plan::{FreeMemory, Plan, Settings};
use tare_server::{Access, Config, Loaded, Server, ServerPlan};

use super::sizing::{self, Room, Sizing};
use crate::admission::{self, DoesNotFit};
use crate::disk::DiskArgs;
use crate::draft::DraftArgs;
use crate::each_model::{Apart, EachModel};
use crate::flags::{self, Flags};
use crate::model::{Model, about, file_type};
use crate::streaming::StreamArgs;
use crate::table::{count, size};
use crate::{cache_choice, memory, output};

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
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_memory)]
    memory: Option<u64>,
    /// Replies that each model writes at once
    #[arg(long, value_name = "N")]
    slots: Option<NonZeroUsize>,
    /// Required of every request but /health. May be repeated: clients share cached prefixes only under one key. The
    /// variable keeps a key out of the process list
    #[arg(long, value_name = "K", env = "TARE_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// Close a reply's thinking after this many tokens, where the request gives no budget
    #[arg(long, visible_alias = "thinking-budget", value_name = "N", value_parser = flags::tokens)]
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
    stream: StreamArgs,
    #[command(flatten)]
    each: EachModel,
    #[command(flatten)]
    sizing: Sizing,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    disk: DiskArgs,
}

impl Args {
    pub fn run(mut self, flags: &Flags) -> Result<ExitCode> {
        let (models, aliases) = (self.models.len(), self.alias.len());
        ensure!(aliases == 0 || aliases == models, "there are {models} models, and --alias names {aliases}");
        let access = self.access();
        access.check()?;
        let flags = &self.draft.planned(&self.disk.planned(&self.stream.planned(flags, Streaming::Auto)))?;
        let mut options = flags.options().resolved()?;
        let each = self.each.resolve(flags, models)?;
        for (name, apart) in self.models.iter_mut().zip(&each) {
            apart.quant.map_or(Ok(()), |mix| take_type(name, mix))?;
        }
        let plan = self.plan(flags, &each, &mut options)?;
        // Before the download, so that a port in use is known at once. Connections wait until the models are loaded.
        let listener = TcpListener::bind((self.host.trim_matches(['[', ']']), self.port))
            .with_context(|| format!("cannot listen on {}:{}", self.host, self.port))?;
        let address = listener.local_addr()?;
        let loaded = self.load(flags, &each, &plan, &options)?;

        let mut rows = Vec::new();
        for (Loaded { id, engine, .. }, plan) in loaded.iter().zip(&plan.models) {
            let Settings { slots, context_tokens: context, .. } = plan.settings;
            let pool = plan.pool().context("a server's plans have pools")?;
            output::note(format!(
                "{id}: {slots} slots of up to {} tokens share a cache of {} at {} (computed), on {}",
                count(context as u64),
                count(pool.tokens() as u64),
                size(pool.total_bytes()),
                engine.device()
            ));
            if plan.sequence_snapshot_bytes() > 0 {
                let (snapshots, each) = (plan.extras().snapshots, size(plan.one_snapshot_bytes()));
                output::note(format!("{id}: {slots} × {snapshots} snapshots at {each} each (computed)"));
            }
            rows.push(json!({"id": id, "slots": slots, "context": context, "kv": cache_choice::name(plan.cache_formats()), "cache_tokens": pool.tokens(), "snapshot_bytes": plan.snapshot_bytes(), "packed_bytes": engine.plan().packed_bytes(), "expert_cache_bytes": plan.expert_cache_bytes()}));
        }
        if !address.ip().is_loopback() && access.api_keys.is_empty() {
            output::note("warning: anyone who can reach this address can use the server; see --api-key");
        }
        let (url, planned_bytes) = (format!("http://{address}"), plan.total_bytes());
        let drain_time = Duration::from_secs(self.drain_timeout.into());
        let server = Server::new(
            listener,
            loaded,
            plan,
            Config { access, drain_time, thinking_tokens: self.reasoning_budget, log: |line| output::note(line) },
        )?;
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

    /// From headers alone, so that what cannot run or fit is not downloaded.
    fn plan(&self, flags: &Flags, each: &[Apart], options: &mut Options) -> Result<ServerPlan> {
        let sources = self.models.iter().map(|name| Source::parse(name)).collect::<Result<Vec<_>, _>>()?;
        let runnable = |(name, apart, spec): (&String, &Apart, tare_formats::Result<Spec>)| {
            about(name, spec.and_then(|spec| spec.check_runs().and(apart.flags.scaled(spec))))
        };
        let specs =
            izip!(&self.models, each, tare_engine::read_all(&sources)).map(runnable).collect::<Result<Vec<_>>>()?;
        let free_bytes = FreeMemory::now().map_or(u64::MAX, |free| free.bytes);
        let (gpu_memory_bytes, gpu_origin) = memory::on_gpu(options)?;
        let memory_bytes = self.memory.unwrap_or(free_bytes);
        let own = each.iter().map(|apart| apart.own).collect();
        let room = Room { memory_bytes, is_given: self.memory.is_some(), gpu_memory_bytes, slots: self.slots, own };
        let plan = self.sizing.choose(&specs, room, flags, options)?;
        if !plan.fits() {
            return Err(misfit(&plan, &sources, &gpu_origin).into());
        } else if plan.total_bytes() > free_bytes {
            let (total, free) = (size(plan.total_bytes()), size(free_bytes));
            output::note(format!("warning: the plan takes {total}, and only {free} is free now"));
        }
        Ok(plan)
    }

    fn load(&self, flags: &Flags, each: &[Apart], plan: &ServerPlan, options: &Options) -> Result<Vec<Loaded>> {
        let open = |(name, apart): (&String, &Apart)| {
            let model = Model::open(name)?;
            Ok(Model { spec: apart.flags.scaled(model.spec)?, ..model })
        };
        let models = self.models.iter().zip(each).map(open).collect::<Result<Vec<_>>>()?;
        let fetched = |(model, plan): (&Model, &Plan)| self.draft.fetched(plan.draft().chosen(), &model.spec);
        let mut drafts = models.iter().zip(&plan.models).map(fetched).collect::<Result<Vec<_>>>()?.into_iter();
        let tokenizers = models.iter().map(Model::tokenizer).collect::<Result<Vec<_>>>()?;
        let mut aliases = self.alias.iter().cloned();
        let mut loaded = Vec::new();
        let has_room = has_room_to_pack(plan.total_bytes(), plan.models.iter().map(Plan::runtime_bytes).sum());
        for ((model, tokenizer), plan) in models.into_iter().zip(tokenizers).zip(&plan.models) {
            let options = Options { settings: plan.settings.clone(), ..options.clone() };
            let builder = model.builder(flags, &options).extras(plan.extras()).draft(drafts.next().unwrap_or_default());
            let has_to_page = !has_room && flags.pack == Pack::Auto && plan.stream().is_none();
            let builder = if has_to_page { builder.pack(Pack::Off) } else { builder };
            let engine = model.load(&self.disk.apply(builder))?;
            self.disk.note_if_unused(plan);
            let id = aliases.next().unwrap_or_else(|| plan.spec().name.clone());
            loaded.push(Loaded { id, source: model.name, engine, tokenizer });
        }
        Ok(loaded)
    }
}

/// Makes a repository's name that of its file of one type. Any other model must be of that type already.
fn take_type(name: &mut String, mix: Mix) -> Result<()> {
    match Source::parse(name)? {
        Source::Hub(model) if model.tag.is_none() => *name = format!("{name}:{mix}"),
        source => {
            let found = file_type(&Spec::read(&source)?);
            ensure!(
                found == mix.to_string(),
                "{name} is {found}, not {mix}; here quant= picks a file of a hub repository"
            );
        }
    }
    Ok(())
}

fn misfit(plan: &ServerPlan, sources: &[Source], gpu_origin: &str) -> DoesNotFit {
    let budget = plan.budget();
    let need = if budget.gpu_bytes() > budget.gpu_memory_bytes {
        format!("{} on the GPU, and {} is {gpu_origin}", size(budget.gpu_bytes()), size(budget.gpu_memory_bytes))
    } else {
        let [total, own, memory] = [plan.total_bytes(), plan.server_bytes(), plan.requested.memory_bytes].map(size);
        let origin = if plan.requested.fill_memory { "given" } else { "free" };
        format!("{total}, of which {own} is for requests, and {memory} is {origin}")
    };
    let remedies = sizing::remedies(plan, sources);
    DoesNotFit(format!("the server does not fit: it needs {need}\n{}", admission::describe(&remedies)))
}
