//! `tare ps`: what a running server has loaded.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::Value;

use crate::args::flags::Flags;
use crate::output;
use crate::output::table::{count, size, table};

const PATIENCE: Duration = Duration::from_secs(10);

/// Show the models that a running server has loaded
#[derive(clap::Args)]
pub struct Args {
    /// The server's address
    #[arg(long, default_value = "http://127.0.0.1:8080")]
    url: String,
    /// The server's key, if it has one
    #[arg(long, value_name = "K", env = "TARE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

#[derive(Serialize)]
struct Row {
    model: String,
    /// Its plan, in main memory.
    bytes: u64,
    gpu_bytes: u64,
    context: u64,
    running: u64,
    /// `None` for a model that stays for ever.
    expires_s: Option<f64>,
}

impl Args {
    pub fn run(self, flags: &Flags) -> Result<ExitCode> {
        let memory = self.ask()?;
        let rows: Option<Vec<Row>> = memory["models"].as_array().and_then(|models| models.iter().map(row).collect());
        let rows = rows.with_context(|| format!("{} is not a tare server of this version", self.url))?;
        if flags.json {
            output::json(&rows)?;
        } else if rows.is_empty() {
            output::note("no model is loaded");
        } else {
            output::line(report(&rows))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn ask(&self) -> Result<Value> {
        let scheme = if self.url.contains("://") { "" } else { "http://" };
        let base = self.url.trim_end_matches('/').trim_end_matches("/v1");
        let mut request = tare_hub::new_agent().get(format!("{scheme}{base}/v1/memory"));
        if let Some(key) = &self.api_key {
            request = request.header("x-api-key", key);
        }
        let sent = request.config().proxy(None).timeout_global(Some(PATIENCE)).build().call();
        let mut response = sent.with_context(|| format!("no server answers at {}; --url names another", self.url))?;
        match response.status().as_u16() {
            200 => Ok(serde_json::from_str(&response.body_mut().read_to_string()?).unwrap_or_default()),
            401 => bail!("{} wants its API key; give --api-key or TARE_API_KEY", self.url),
            status => bail!("{} answered {status} for /v1/memory", self.url),
        }
    }
}

fn row(model: &Value) -> Option<Row> {
    let plan = &model["plan"];
    Some(Row {
        model: model["id"].as_str()?.into(),
        bytes: plan["total_bytes"].as_u64()?,
        gpu_bytes: plan["gpu"]["total_bytes"].as_u64().unwrap_or(0),
        context: plan["context_tokens"].as_u64()?,
        running: model["ledger"]["running"].as_u64()?,
        expires_s: model["expires_s"].as_f64(),
    })
}

fn report(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let stays = match row.expires_s.map(|seconds| seconds.ceil() as u64) {
            None => "for ever".into(),
            Some(seconds @ ..120) => format!("{seconds} s"),
            Some(seconds) => format!("{} min", count(seconds.div_ceil(60))),
        };
        let on_gpu = if row.gpu_bytes == 0 { "none".into() } else { size(row.gpu_bytes) };
        [row.model.clone(), size(row.bytes), on_gpu, count(row.context), count(row.running), stays]
    });
    table(&["model", ">planned", ">on the GPU", ">context", ">replies", ">stays idle"], cells)
}
