use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tare_formats::{Conversion, Format, Importance, Mix, Mmproj, Source, Spec};
use tare_text::Tokenizer;

use crate::args::flags::Flags;
use crate::interrupt;
use crate::model::{ModelArg, about};
use crate::output::saving::{Inputs, Saving};
use crate::output::table::{count, size};
use crate::output::{self, note};

const EXAMPLES: &str = "\
Examples:
  tare quantize Qwen/Qwen3-0.6B qwen3-0.6b-q4_k_m.gguf --type Q4_K_M
  tare quantize model-bf16.gguf model-iq4_xs.gguf --type iq4_xs --imatrix imatrix.gguf
  tare fit Qwen/Qwen3-8B --quant Q4_K_M        what the result would cost, without a download";

/// Write a model as one GGUF in another type, which llama.cpp also loads
///
/// The tokenizer, the chat template and the sampling defaults go with it. Each tensor gets the type that llama.cpp's
/// quantiser would give it. Memory use does not grow with the model. An image tower goes to mmproj-OUT.gguf.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a checkpoint folder or a hub name
    model: String,
    /// The file to write. An old one is replaced only once the new one is whole
    #[arg(value_name = "OUT.gguf")]
    out: PathBuf,
    /// F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_0, Q4_K_M, Q4_0, IQ4_NL, IQ4_XS, Q3_K_M, Q2_K or MXFP4_MOE
    #[arg(long = "type", value_name = "T")]
    mix: Mix,
    /// An importance matrix of this model, from llama.cpp's llama-imatrix. It makes a better file, most of all under 5 bits
    #[arg(long, value_name = "F")]
    imatrix: Option<PathBuf>,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        self.mix.check_writes()?;
        // The headers and the new file come first, so that nothing is downloaded in vain.
        let headers = Spec::read(&Source::parse(&self.model)?)?;
        headers.check_runs()?;
        let vocab = headers.vocab();
        let importance = self.imatrix.as_ref().map(Importance::open).transpose()?;
        let inputs = Inputs { models: &[&self.model], files: &Vec::from_iter(self.imatrix.as_deref()) };
        let mut file = Saving::new(&self.out, &inputs)?;
        let mmproj_path =
            self.out.with_file_name(format!("mmproj-{}", self.out.file_name().unwrap_or_default().display()));
        let mmproj_file = headers.sees().then(|| Saving::new(&mmproj_path, &inputs)).transpose()?;
        let ModelArg { spec, .. } = ModelArg::open(&self.model)?;
        let text = if spec.format == Format::Gguf { None } else { spec.text()? };
        let text = about(&self.model, text.map(|text| Tokenizer::export(text, vocab)).transpose())?;
        if text.is_none() && spec.format != Format::Gguf {
            note(format!("warning: {} has no tokenizer, so the file will take token ids only", self.model));
        }
        let conversion = Conversion::weighted(&spec, self.mix, text.as_ref(), importance)?;
        drop(text);
        if conversion.rounds_again() {
            note("warning: the weights are already quantised; a 16-bit source would give a better file");
        }

        let bytes = conversion.bytes();
        let out = self.out.display();
        note(format!("writing {out} as {}: {} ({} bytes)", self.mix, size(bytes), count(bytes)));
        interrupt::catch()?;
        let style = ProgressStyle::with_template("{wide_bar} {decimal_bytes}/{decimal_total_bytes} {eta}")?;
        let bar = ProgressBar::new(bytes).with_style(style);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(flags.options().settings.threads).build()?;
        pool.install(|| conversion.write(&mut bar.wrap_write(&mut file), self.out.display()))?;
        bar.finish_and_clear();
        let mut mmproj_name = None;
        if let Some((mmproj, mut file)) = Mmproj::of(&spec, self.mix).zip(mmproj_file) {
            let name = mmproj_name.insert(mmproj_path.display().to_string());
            note(format!("writing the image tower to {name}"));
            mmproj.write(&mut file, name)?;
            file.finish(&[])?;
        }
        file.finish(&[])?;

        if flags.json {
            output::json(
                &json!({"out": out.to_string(), "type": self.mix.to_string(), "bytes": bytes, "mmproj": mmproj_name}),
            )?;
        } else {
            note(format!("wrote {out}"));
        }
        Ok(ExitCode::SUCCESS)
    }
}
