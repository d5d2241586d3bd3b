use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::args::bound::BoundArgs;
use crate::args::flags::Flags;
use crate::args::quant::QuantArg;
use crate::args::text_file::TextFile;
use crate::model::{ModelArg, about};
use crate::output::plan::file_type;
use crate::output::saving::{Inputs, Saving};
use crate::output::streaming::Cost;
use crate::{interrupt, output};

const EXAMPLES: &str = "\
Examples:
  tare tokenize m.gguf \"Hello, world\" > ids.txt
  tare logits m.gguf --tokens ids.txt --out fast.f32
  tare logits m.gguf --tokens ids.txt --out exact.f32 --kernel reference --kv f32

In Python: numpy.fromfile(\"fast.f32\", \"<f4\").reshape(len(ids), -1)";

/// Write every position's logits to a file, to compare engines or settings
///
/// The file is little-endian f32, shaped [tokens, vocab], with no header. The cache is as long as the list of ids
/// unless --ctx is given.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    /// Token ids, split by white space
    #[arg(long, value_name = "F")]
    tokens: PathBuf,
    /// The file to write. An old one is replaced only once the new one is whole
    #[arg(long, value_name = "F")]
    out: PathBuf,
    #[command(flatten)]
    quant: QuantArg,
    #[command(flatten)]
    bound: BoundArgs,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let ids_file = || self.tokens.display().to_string();
        let tokens = read_ids(&self.tokens, flags.ctx)?;
        let mut options = flags.options_for(tokens.len()).with_context(ids_file)?;
        self.bound.stream.apply(&mut options.settings);
        let mut file = Saving::new(&self.out, &Inputs { models: &[&self.model], files: &[&self.tokens] })?;
        let admitted = ModelArg::to_generate(&self.model, flags, self.quant.mix)?.admit(&options, self.bound.memory)?;
        let mut engine = admitted.fetched(flags)?.load()?;
        let mut sequence = engine.sequence()?;
        let vocab = engine.vocab();
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab) {
            anyhow::bail!("{}: token id {id} is outside the vocabulary of {vocab}", ids_file());
        }

        interrupt::catch()?;
        let fed = engine.feed_all(&mut sequence, &tokens, &mut |logits| file.write_all(bytemuck::cast_slice(logits)));
        match fed {
            Err(tare_engine::Error::Io(cause)) => return Err(cause).context(file.failure),
            other => about(&self.model, other)?,
        }
        file.finish(&[])?;

        if flags.json {
            let cost = Cost::so_far(&engine, tokens.len());
            output::json(&json!({
                "tokens": tokens.len(),
                "vocab": vocab,
                "quant": file_type(engine.plan().spec()),
                "out": self.out.display().to_string(),
                "packed_bytes": engine.plan().packed_bytes(),
                "expert_cache_bytes": engine.expert_cache_bytes(),
                "expert_hit_rate": cost.expert_hit_rate,
                "disk_bytes_per_token": cost.disk_bytes_per_token,
            }))?;
        } else {
            output::note(format!("wrote [{}, {vocab}] f32 to {}", tokens.len(), self.out.display()));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// With a `context`, reading stops once there are more ids than that.
fn read_ids(path: &Path, context: Option<usize>) -> Result<Vec<u32>> {
    let mut file = TextFile::open(path)?;
    let mut bytes = 64 << 10;
    loop {
        let text = file.start(bytes)?;
        if file.has_ended() {
            return parse_ids(&text).context(file.name);
        } else if let Some(context) = context {
            let name = &file.name;
            let words = text.split_whitespace().count();
            ensure!(words <= context, "{name}: at least {words} tokens do not fit a context of {context}; raise --ctx");
        }
        bytes *= 2;
    }
}

fn parse_ids(text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        for word in line.split_whitespace() {
            let cause =
                || format!("line {number}: \"{word:.40}\" is not a token id; give whole numbers split by white space");
            ids.push(word.parse().ok().with_context(cause)?);
        }
    }
    ensure!(!ids.is_empty(), "there are no token ids");
    Ok(ids)
}
