//! `tare batch`: answers a file of requests, by a server that listens to no one.

mod answers;
mod lines;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use tare_engine::Budget;
use tare_server::{Config, KeepAlive, Server};

use self::answers::Answers;
use self::lines::{Input, Line};
use crate::args::each_model::Apart;
use crate::args::flags::Flags;
use crate::args::server_size::with_server;
use crate::args::serving::ServingArgs;
use crate::model;
use crate::output;
use crate::output::plan::file_type;
use crate::output::progress::Progress;
use crate::output::table::count;
use crate::serving::together;
use crate::serving::wanted::Wanted;

/// No one waits for a reply, so the slots go on to this many if they fit.
const MOST_SLOTS: usize = 16;

const EXAMPLES: &str = "\
Each line of the input is a request, such as:
  {\"custom_id\": \"a\", \"url\": \"/v1/chat/completions\", \"body\": {\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}}

Answers are written as they end, each with its custom_id. A bad line gets an error for an answer, and the status is still 0.
Run the same command again to go on after a stop.

Examples:
  tare batch Qwen/Qwen3-0.6B in.jsonl --out out.jsonl";

/// Answer a file of requests in OpenAI's batch format
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Where the answers go. Those that it has already are kept
    #[arg(long, value_name = "F.jsonl")]
    out: PathBuf,
    #[command(flatten)]
    serving: ServingArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let is_input = same_file::is_same_file(&self.input, &self.out).unwrap_or(false);
        ensure!(!is_input, "--out {} is the input", self.out.display());
        let serving = &self.serving;
        let flags = &flags.with_mmproj(&serving.images, 1)?;
        let (machine, mut settings) = serving.resolve(flags)?;
        serving.size.apply(flags, serving.slots, &machine, &mut settings)?;
        let apart = Apart { quant: None, flags: flags.clone() };
        let wanted =
            Wanted::read(&self.model, apart, serving.quant.mix, settings, serving.defaults(KeepAlive::Forever))?;
        let quant = file_type(&wanted.model.spec);
        let input = Input::index(&self.input, &format!("{} {quant}", wanted.id))?;

        let mut machine = with_server(&machine, serving.size.intake());
        let input_bytes = input.held_bytes(2 * serving.slots.map_or(MOST_SLOTS, usize::from) as u64);
        machine.limits.add(move |_| input_bytes);
        let budget = with_more_slots(model::admit_all(&machine, [(&wanted.model, &wanted.settings)])?)?;

        let mut answers = Answers::open(&self.out)?;
        let pending = answers.pending(&input.lines)?;
        let earlier = input.lines.len() - pending.len();
        if earlier > 0 {
            output::note(format!("{} has {} of the answers already", self.out.display(), count(earlier as u64)));
        }
        let mut sound = Vec::new();
        for line in pending {
            match &line.fault {
                Some(fault) => answers.write_fault(line, fault)?,
                None => sound.push(line),
            }
        }
        let started = Instant::now();
        if !sound.is_empty() {
            let config = together::load(vec![wanted], &machine, &budget, serving.size.intake(), &serving.draft)?;
            answer(Server::new(Config { logs_only_warnings: true, ..config })?, &input, &sound, &mut answers)?;
        }
        answers.finish()?;

        let failed = answers.failures(&input.lines);
        let requests = input.lines.len();
        let seconds = started.elapsed().as_secs_f64();
        if flags.json {
            output::json(&json!({
                "requests": requests, "failed": failed, "earlier": earlier, "seconds": seconds, "quant": quant,
                "slots": budget.plans[0].settings.slots, "planned_bytes": budget.total_bytes(),
                "peak_rss_bytes": tare_engine::peak_rss_bytes(),
            }))?;
        }
        let [answered, failed] = [requests - failed, failed].map(|lines| count(lines as u64));
        output::note(format!("{}: {answered} answered and {failed} failed, in {seconds:.1} s", self.out.display()));
        Ok(ExitCode::SUCCESS)
    }
}

/// They share the pool that the server would have.
fn with_more_slots(mut budget: Budget) -> Result<Budget> {
    let plan = &budget.plans[0];
    if plan.settings.auto.slots {
        let more = budget.spare_slots_of(0).min(MOST_SLOTS.saturating_sub(plan.settings.slots));
        budget.plans[0] = plan.changed(|settings| settings.slots += more)?;
    }
    Ok(budget)
}

fn answer(server: Server, input: &Input, lines: &[&Line], answers: &mut Answers) -> Result<()> {
    let progress = Progress::new(lines.len() as u64, "requests");
    progress.name("answering");
    let texts = lines.iter().map(|&line| Ok((line, input.text_of(line)?)));
    server.answer_lines(texts, |line, outcome| {
        answers.write_outcome(line, &outcome)?;
        progress.advance(1);
        Ok(())
    })?;
    Ok(())
}
