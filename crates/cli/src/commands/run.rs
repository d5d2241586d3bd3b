use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tare_engine::{Completion, Engine, Guesses, Request, Sequence, Stop, Streaming, peak_rss_bytes};
use tare_text::{Chat, Delta, Prompt, Tokenizer};

use crate::args::bound::BoundArgs;
use crate::args::disk::DiskArgs;
use crate::args::draft::DraftArgs;
use crate::args::flags::Flags;
use crate::args::images::{self, ImageArgs};
use crate::args::numbers;
use crate::args::prompt::PromptArgs;
use crate::args::quant::QuantArg;
use crate::args::sampling::SamplingArgs;
use crate::args::schema::SchemaArgs;
use crate::model::{ModelArg, about};
use crate::output::streaming::Cost;
use crate::output::table::{count, size};
use crate::{interrupt, output, template};

/// The longest that a message waits for the packing that went on while it was typed.
const PACKING_TURN: Duration = Duration::from_millis(5);

const EXAMPLES: &str = "\
Examples:
  tare run Qwen/Qwen3-0.6B \"Why is the sky blue?\"
  tare run m.gguf                                     chat on a terminal
  tare run Qwen/Qwen3.5-0.8B --image shot.png \"What does the error say?\"
  git diff | tare run m.gguf --system \"Review this change.\" --no-think -c 16k
  tare run m.gguf \"Name a city and its country, as JSON.\" --json-schema-file city.json
  tare run m.gguf --raw \"Once upon a time\" -n 64 --temp 0 --json";

/// Stream an answer, or chat
///
/// The answer goes to stdout. The model's thinking, and a last line of speeds and memory, go to stderr. With no prompt
/// it reads a pipe, or chats on a terminal.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    #[command(flatten)]
    prompt: PromptArgs,
    /// Continue the text as it stands, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// Show the model a PNG, JPEG, WebP or GIF before the text. May be given more than once
    #[arg(long, value_name = "F", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "S")]
    system: Option<String>,
    /// Ask the model to answer without thinking first
    #[arg(long)]
    no_think: bool,
    /// Ask it to think first, where that is not its habit, as in Qwen3.5-0.8B and 2B
    #[arg(long, conflicts_with = "no_think")]
    think: bool,
    /// How hard to think, for a template that asks: Qwen3.8 takes low, medium and xhigh, and gpt-oss low, medium and high
    #[arg(long, value_name = "LEVEL", conflicts_with_all = ["no_think", "raw"])]
    reasoning_effort: Option<String>,
    /// Close the thinking after this many tokens [default: only if it repeats itself without end]
    #[arg(long, visible_alias = "thinking-budget", value_name = "N", value_parser = numbers::tokens, conflicts_with = "raw")]
    reasoning_budget: Option<usize>,
    /// Stop after this many tokens, thinking included [default: when the model ends or the cache is full]
    #[arg(short = 'n', long, value_name = "N", value_parser = numbers::tokens)]
    max_tokens: Option<usize>,
    /// End the answer just before this text. May be given more than once
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    schema: SchemaArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    quant: QuantArg,
    #[command(flatten)]
    bound: BoundArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    disk: DiskArgs,
    #[command(flatten)]
    images: ImageArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let flags = &flags.with_mmproj(&self.images, 1)?;
        let mut options = flags.options();
        options.settings.auto.context = flags.ctx.is_none();
        options.settings.streaming = Streaming::Auto;
        self.bound.stream.apply(&mut options.settings);
        self.disk.apply(&mut options.settings);
        self.draft.apply(&mut options.settings)?;
        let schema = self.schema.read()?;
        options.settings.has_grammars = schema.is_some();
        let text = self.prompt.open()?;
        ensure!(text.is_some() || !(self.raw || flags.json), "--raw and --json need a PROMPT, --file or a pipe");
        let mut shown = Vec::new();
        for path in &self.image {
            shown.push(images::read(path, &shown)?);
        }
        let model = ModelArg::to_generate(&self.model, flags, self.quant.mix)?;
        if text.is_none() || !shown.is_empty() {
            self.images.apply(&mut options.settings);
        }
        if !shown.is_empty() {
            model.spec.tower()?;
            ensure!(options.settings.image_tokens > 0, "--image needs the tower that --max-image-tokens 0 leaves out");
            options.settings.auto.tower = false;
        }
        let mut admitted = model.admit(&options, self.bound.memory)?.fetched(flags)?;
        self.draft.fetch(&mut admitted.plan)?;
        let started = Instant::now();
        let mut tokenizer = admitted.model.tokenizer()?;
        tokenizer.limit_images(admitted.plan.image_tokens());
        if !self.raw {
            template::check(&tokenizer).with_context(|| format!("{} needs --raw", self.model))?;
        }
        let mut sampling = self.sampling.over(tokenizer.sampling_defaults().into());
        sampling.check()?;
        if let Some(schema) = schema {
            sampling.grammar = Some(schema.grammar(&tokenizer, admitted.plan.spec().vocab())?);
        }
        let SamplingArgs { temp, top_k, top_p, min_p, .. } = self.sampling;
        if sampling.temperature == 0.0 && temp.is_none() && (top_k.is_some() || top_p.or(min_p).is_some()) {
            output::note("warning: this model is greedy by default, so --top-k, --top-p and --min-p need a --temp");
        }

        let mut opening = Chat::default();
        if let Some(system) = &self.system {
            opening.push("system", system);
        }
        if self.think || self.no_think {
            opening.set_thinking(self.think);
        }
        if let Some(level) = &self.reasoning_effort {
            opening.variables.insert("reasoning_effort".into(), level.to_ascii_lowercase().into());
        }
        let capacity = admitted.plan.settings.context_tokens;
        let prompt = match text {
            Some(text) if self.raw => Some(text.raw(&tokenizer, capacity)?),
            Some(text) => Some(about(&self.model, text.in_chat(&tokenizer, &opening, &shown, capacity))?),
            None => None,
        };

        let engine = admitted.load()?;
        let stop = if self.stop.is_empty() { tokenizer.stop_strings().to_vec() } else { self.stop };
        let request = Request { sampling, max_tokens: self.max_tokens, stop };
        let sequence = engine.sequence()?;
        let thinking_tokens = self.reasoning_budget;
        let mut speaker = Speaker { sequence, engine, tokenizer, request, thinking_tokens, name: self.model };
        let load_s = started.elapsed().as_secs_f64();
        match prompt {
            Some(prompt) if flags.json => speaker.report(&prompt, load_s)?,
            Some(prompt) => {
                speaker.speak(&prompt)?;
            }
            None => super::chat::converse(&mut speaker, &opening, shown)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A loaded model with one conversation's cache.
pub struct Speaker {
    name: String,
    engine: Engine,
    pub sequence: Sequence,
    pub tokenizer: Tokenizer,
    request: Request,
    thinking_tokens: Option<usize>,
}

impl Speaker {
    pub fn max_tokens(&self) -> Option<usize> {
        self.request.max_tokens
    }

    /// Packs weights on another thread for as long as `wait` blocks.
    pub fn packing_meanwhile<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut has_more = true;
                while has_more && !is_over.load(Relaxed) {
                    // A file that cannot be read fails the next reply, which says so.
                    has_more = self.engine.pack_for(PACKING_TURN).unwrap_or(false);
                }
            });
            let outcome = wait();
            is_over.store(true, Relaxed);
            outcome
        })
    }

    fn generate(
        &mut self,
        prompt: &Prompt,
        on_text: impl FnMut(&Delta) -> ControlFlow<()>,
    ) -> Result<(Completion, Guesses, Cost)> {
        let Self { name, engine, sequence, tokenizer, request, thinking_tokens } = self;
        let prompt = &Prompt { thinking_tokens: *thinking_tokens, ..prompt.clone() };
        let earlier_prompts = engine.prompt_reads();
        let earlier_replies = engine.reply_reads();
        let (completion, guesses) =
            about(name, engine.generate_counting_guesses(sequence, tokenizer, prompt, request, on_text))?;
        // A reply of one token has had no pass of its own.
        let cost = Cost::of(engine.reply_reads().since(earlier_replies), completion.decode.tokens)
            .or_else(|| Cost::of(engine.prompt_reads().since(earlier_prompts), completion.prefill.tokens));
        Ok((completion, guesses, cost.unwrap_or_default()))
    }

    fn report(&mut self, prompt: &Prompt, load_s: f64) -> Result<()> {
        let (Completion { reply, prefill, decode, cached_tokens }, guesses, cost) =
            self.generate(prompt, |_| ControlFlow::Continue(()))?;
        output::json(&json!({
            "text": reply.content,
            "reasoning": reply.reasoning,
            "tokens": reply.tokens,
            "prompt_tokens": prompt.tokens.len(),
            "image_tokens": prompt.image_tokens(),
            "cached_tokens": cached_tokens,
            "context": self.sequence.capacity(),
            "drafted_tokens": guesses.drafted_tokens,
            "accepted_tokens": guesses.accepted_tokens,
            "stop": reply.stop,
            "device": self.engine.device().to_string(),
            "kernel": self.engine.kernel().to_string(),
            "load_s": load_s,
            "tower_s": self.engine.tower_time().as_secs_f64(),
            "prefill_tokens_per_s": prefill.tokens_per_s(),
            "decode_tokens_per_s": decode.tokens_per_s(),
            "packed_bytes": self.engine.plan().packed_bytes(),
            "expert_cache_bytes": self.engine.expert_cache_bytes(),
            "expert_hit_rate": cost.expert_hit_rate,
            "disk_bytes_per_token": cost.disk_bytes_per_token,
            "quant": output::plan::file_type(self.engine.plan().spec()),
            "planned_bytes": self.engine.plan().total_bytes(),
            "peak_rss_bytes": peak_rss_bytes(),
            "gpu_planned_bytes": self.engine.plan().gpu.as_ref().map(|gpu| gpu.total_bytes()),
            "gpu_used_bytes": crate::machine::used_on_gpu(self.engine.device())?,
        }))
    }

    /// Streams the reply, then a line of speeds and memory.
    pub fn speak(&mut self, prompt: &Prompt) -> Result<Completion> {
        let mut thinking = false;
        let mut mid_line = false;
        let mut written = Ok(());
        let completion = self.generate(prompt, |delta| {
            output::aside(&delta.reasoning);
            thinking |= !delta.reasoning.is_empty();
            if !delta.content.is_empty() {
                if std::mem::take(&mut thinking) {
                    output::note("\n");
                }
                mid_line = !delta.content.ends_with('\n');
                written = output::print(&delta.content);
            }
            if written.is_err() || output::reader_left() || interrupt::raised() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        written?;
        if thinking {
            output::note("");
        } else if mid_line {
            output::line("")?;
        }
        let (completion, guesses, cost) = completion?;
        if !output::reader_left() {
            output::aside(&self.summary(&completion, guesses, cost));
        }
        Ok(completion)
    }

    fn summary(
        &self,
        Completion { reply, cached_tokens, prefill, decode }: &Completion,
        guesses: Guesses,
        cost: Cost,
    ) -> String {
        let streamed = cost.words().map_or(String::new(), |words| format!(" | {words}"));
        let guessed = match guesses.drafted_tokens {
            0 => String::new(),
            drafted => format!(", {} of {drafted} draft tokens kept", guesses.accepted_tokens),
        };
        let cached = if *cached_tokens == 0 { String::new() } else { format!(" after {cached_tokens} cached") };
        let pace = if decode.tokens == 0 { String::new() } else { format!(" at {:.1}/s", decode.tokens_per_s()) };
        let cut = match reply.stop {
            Stop::EndToken | Stop::StopString => String::new(),
            Stop::MaxTokens => ", cut at -n".into(),
            Stop::ContextFull => format!(", cut: the context of {} is full", count(self.sequence.capacity() as u64)),
            Stop::Cancelled => ", interrupted".into(),
        };
        format!(
            "[prompt {} tokens at {:.1}/s{cached} | reply {} tokens{pace}{guessed}{cut}{streamed} | {} planned, {} measured peak | {} {}]\n",
            prefill.tokens,
            prefill.tokens_per_s(),
            reply.tokens.len(),
            size(self.engine.plan().total_bytes()),
            size(peak_rss_bytes()),
            self.engine.device(),
            self.engine.kernel(),
        )
    }
}
