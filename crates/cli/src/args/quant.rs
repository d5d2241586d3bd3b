//! `--quant`, for a command that runs a model.

use tare_formats::Mix;

#[derive(clap::Args)]
pub struct QuantArg {
    /// Quantise the weights as they load, as `quantize` would, such as to Q4_K_M. For a repository of GGUFs, take its file
    /// of that type
    #[arg(long = "quant", value_name = "TYPE")]
    pub mix: Option<Mix>,
}
