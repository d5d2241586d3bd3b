//! `fit --serve`: the plan that `serve` makes from the same flags.

use serde_json::Value;
use tare_engine::Plan;
use tare_plan::Basis;
use tare_server::Needs;

use super::findings::Findings;
use super::text;
use crate::output::advice;
use crate::output::plan::cache_tokens;
use crate::output::table::{count, size, table};

pub(super) fn json(findings: &Findings, needs: &Needs) -> Value {
    let plans = &findings.budget.plans;
    let mut json = findings.json();
    json["server_bytes"] = needs.total_bytes().into();
    json["server"] = needs.json();
    json["context"] = plans.iter().map(|plan| plan.settings.context_tokens).max().into();
    json["cache_tokens"] = plans.iter().map(cache_tokens).max().into();
    json["slots"] = plans.first().map(|plan: &Plan| plan.settings.slots).into();
    json
}

pub(super) fn report(findings: &Findings, needs: &Needs) -> String {
    let budget = &findings.budget;
    let row = |name: &str, bytes: u64, basis: String| {
        [format!("  {}", name.replace('_', " ")), count(bytes), size(bytes), basis]
    };
    let parts = needs.parts.map(|(name, bytes)| row(name, bytes, Basis::Estimated.to_string()));
    let parts = parts.into_iter().chain([row("total", needs.total_bytes(), String::new())]);
    let mut sections = text::models(&budget.plans);
    sections.push(format!("The server\n{}", table(&["", ">bytes", ">", ""], parts)));
    sections.push(text::verdict_by_device(findings));
    sections.extend(text::past_windows(&budget.plans));
    if !budget.fits() {
        sections.push(advice::describe(&findings.remedies));
        if budget.plans.len() > 1 {
            sections.push("As they are, `tare serve` would load them in turns, if each fits alone.".into());
        }
    }
    sections.join("\n\n")
}
