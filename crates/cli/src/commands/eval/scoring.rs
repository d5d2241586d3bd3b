//! Loads each model in turn, and scores its caches against the first model's logits.

use std::fs::File;
use std::io::Seek;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tare_engine::{Baseline, CacheType, Stretch, peak_rss_bytes};

use super::interval;
use super::passages::{self, Named};
use super::recall::{Recall, Trial};
use super::row::{self, Intervals, PassageScore, Row, Run};
use super::subject::{self, CONTROL, Subject};
use crate::model::about;
use crate::output::note;
use crate::output::plan::file_type;
use crate::output::progress::Progress;
use crate::output::streaming::Cost;
use crate::output::table::size;

/// Where a tiered type's window no longer counts for much.
pub(super) const LONG_TOKENS: u64 = 32_768;

/// What every model is given.
pub(super) struct Work {
    pub text: Named,
    pub passages: Vec<Vec<u32>>,
    pub trials: Vec<Trial>,
    pub asked: Vec<[CacheType; 2]>,
    /// The first model rounds activations, so it has a [`CONTROL`].
    pub rounds: bool,
}

/// What the first model leaves for the rows of all.
struct Base {
    stretches: Vec<Stretch>,
    kl_floor: Option<f64>,
}

impl Work {
    pub fn context(&self) -> usize {
        self.passages[0].len() - 1
    }

    fn recalled_tokens(&self) -> usize {
        self.trials.iter().map(|trial| trial.test.prompt.len()).sum()
    }

    /// For each token: its text in three forms, then its id and a score for each type, with room to grow. The pass keys' prompts
    /// and each row's figures come on top.
    pub fn held_bytes(&self, models: usize) -> u64 {
        let tokens = (self.passages.len() * self.context()) as u64;
        let row_bytes = 512 * (self.passages.len() + self.trials.len()) as u64;
        tokens * (3 * passages::TOKEN_BYTES + 16 * (self.asked.len() as u64 + 3))
            + 8 * self.recalled_tokens() as u64
            + row_bytes * (models * self.asked.len()) as u64
    }
}

pub(super) fn score(subjects: Vec<Subject>, work: &Work) -> Result<Vec<Row>> {
    let planned_bytes = subjects.iter().map(|subject| subject.planned_bytes).max().unwrap_or(0);
    let mut record = (subjects.len() > 1).then(|| Record::new(&subjects[0], work)).transpose()?;
    let mut base = None;
    let mut rows = Vec::new();
    let models = subjects.len();
    for (number, subject) in (1..).zip(subjects) {
        let which = if models > 1 { format!(", model {number} of {models}") } else { String::new() };
        let baseline = match &mut record {
            None => Baseline::FirstCache,
            Some(record) if base.is_none() => Baseline::Recording(&mut record.file),
            Some(record) => {
                record.file.rewind()?;
                Baseline::Recorded(&mut record.file)
            }
        };
        let scored = rows_of(&subject, work, baseline, &mut base, &which);
        rows.extend(match (scored, &record) {
            (Err(error), Some(record)) if is_full_disk(&error) => Err(error.context(record.failure())),
            (other, _) => other,
        }?);
        drop(subject);
        tare_heap::give_back();
    }
    for row in &mut rows {
        (row.run.planned_bytes, row.run.peak_rss_bytes) = (planned_bytes, peak_rss_bytes());
    }
    row::compare(&mut rows);
    Ok(rows)
}

fn is_full_disk(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.downcast_ref(), Some(tare_engine::Error::Io(it)) if matches!(it.kind(), StorageFull | QuotaExceeded | FileTooLarge))
}

/// The first model's logits, in a file that has no name and so goes with the process.
struct Record {
    file: File,
    folder: PathBuf,
}

impl Record {
    fn new(base: &Subject, work: &Work) -> Result<Self> {
        // Linux may keep /tmp in memory, which the bound is on.
        let is_default = cfg!(target_os = "linux") && std::env::var_os("TMPDIR").is_none();
        let folder = if is_default { PathBuf::from("/var/tmp") } else { std::env::temp_dir() };
        let file = tempfile::tempfile_in(&folder).with_context(|| failure(&folder))?;
        let tokens: usize = work.passages.iter().map(|passage| passage.len() / 2).sum();
        let bytes = size((4 * tokens * base.admitted.model.spec.vocab()) as u64);
        note(format!("the first model's logits take {bytes} in {} meanwhile", folder.display()));
        Ok(Self { file, folder })
    }

    fn failure(&self) -> String {
        failure(&self.folder)
    }
}

fn failure(folder: &std::path::Path) -> String {
    format!("cannot keep the first model's logits in {}; TMPDIR names another folder", folder.display())
}

/// `which` goes after the name of the work in its progress.
fn rows_of(
    subject: &Subject,
    work: &Work,
    baseline: Baseline,
    base: &mut Option<Base>,
    which: &str,
) -> Result<Vec<Row>> {
    let Subject { admitted, types, .. } = subject;
    let (name, spec) = (&admitted.model.name, &admitted.model.spec);
    let (context, passages) = (work.context(), work.passages.len());
    let mut engine = admitted.load()?;
    // Decode is timed.
    engine.finish_packing()?;
    let cache = |&formats| engine.sequence_as(formats);
    let mut caches = about(name, types.iter().map(cache).collect::<Result<Vec<_>, _>>())?;

    let fed_tokens = passages * context * types.len();
    let shown = Progress::new((fed_tokens + work.recalled_tokens() * work.asked.len()) as u64, "tokens");
    shown.name(format!("scoring{which}"));
    let progress = &mut |tokens: usize| {
        shown.advance(tokens as u64);
        ControlFlow::Continue(())
    };
    let stretches = interval::stretches(passages);
    let scores = about(name, engine.compare_with(baseline, &mut caches, &work.passages, stretches, progress))?;
    let place = |pair| types.iter().position(|&known| known == pair).expect("every type has a cache");
    let base = base.get_or_insert_with(|| Base {
        stretches: scores[0].1.clone(),
        kl_floor: work.rounds.then(|| scores[place(CONTROL)].0.kl_mean),
    });
    let run = Run {
        model: name.clone(),
        revision: subject::revision(spec),
        quant: file_type(spec),
        file_bytes: subject::file_bytes(spec),
        weights_bytes: admitted.plan.all_weights_bytes(),
        text: work.text.clone(),
        context,
        passages,
        scored_tokens: scores[0].0.tokens,
        kl_floor: base.kl_floor,
        device: engine.device().to_string(),
        kernel: engine.kernel().to_string(),
        planned_bytes: 0,
        peak_rss_bytes: 0,
        packed_bytes: engine.plan().packed_bytes(),
        expert_cache_bytes: engine.expert_cache_bytes(),
        streaming: Cost::so_far(&engine, fed_tokens),
        version: env!("CARGO_PKG_VERSION"),
    };
    shown.name(format!("pass keys{which}"));
    let mut rows = Vec::new();
    for &pair in &work.asked {
        let (score, stretches) = &scores[place(pair)];
        let formula = admitted.plan.with(&admitted.plan.settings.clone().with_cache(pair))?.cache;
        let found = work.trials.iter().map(|trial| engine.recall(&mut caches[place(pair)], &trial.test, progress));
        let found = about(name, found.collect::<Result<Vec<_>, _>>())?;
        let cache_bytes = formula.bytes(context as u64)?;
        rows.push(Row {
            kv: CacheType::pair_name(pair),
            formats: pair,
            stretches: stretches.clone(),
            intervals: Intervals::of(stretches, &base.stretches, passages),
            too_close: Vec::new(),
            bits_per_value: formula.bits_per_value(context as u64)?,
            long_bits_per_value: formula.bits_per_value(LONG_TOKENS)?,
            cache_bytes,
            total_bytes: run.weights_bytes + cache_bytes,
            perplexity: score.perplexity,
            kl_mean: score.kl_mean,
            kl_p99: score.kl_p99,
            top1_agreement: score.top1_agreement,
            passage_scores: stretches.chunks(stretches.len() / passages).map(PassageScore::of).collect(),
            decode_tokens_per_s: score.decode.tokens_per_s(),
            recall: Recall::of(&work.trials, &found),
            run: run.clone(),
        });
    }
    Ok(rows)
}
