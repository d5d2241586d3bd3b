//! `inspect` for a reader.

use anyhow::Result;
use tare_formats::{Format, TensorType, printable};
use tare_plan::{Audit, CacheFormula, Held, Parameters, Tally};

use super::Findings;
use crate::output::table::{count, size, table};

pub(super) fn report(findings: &Findings, with_tensors: bool) -> Result<String> {
    let Findings { spec, audit, .. } = findings;
    let mut sections = vec![heading(findings)];
    sections.extend(findings.parameters.as_ref().map(|counts| parameters(findings, counts)));
    sections.extend(findings.cache.as_ref().map(|formula| cache(findings, formula)).transpose()?);
    if audit.all.tensors > 0 {
        sections.extend([by_type(audit), by_role(audit), bits(audit)]);
    }
    if spec.format != Format::Config {
        sections.push(files(audit));
    }
    if with_tensors {
        let rows = spec.tensors.iter().map(|tensor| {
            let shape = format!("{:?}", tensor.shape);
            [printable(&tensor.name), shape, tensor.kind.to_string(), tensor.role.name().into(), count(tensor.bytes)]
        });
        sections.push(table(&["tensor", "shape, rows first", "type", "role", ">bytes"], rows));
    }
    let fetched = (spec.fetched_bytes > 0).then(|| format!("Fetched {} of headers.", size(spec.fetched_bytes)));
    let notes: Vec<String> = findings.unknowns.iter().cloned().chain(fetched).collect();
    sections.extend((!notes.is_empty()).then(|| notes.join("\n")));
    Ok(sections.join("\n\n"))
}

fn heading(findings: &Findings) -> String {
    let spec = &findings.spec;
    let layers = spec.description().map_or(String::new(), |model| format!(", {} layers", model.shape.layers.len()));
    let window = findings.window_tokens().map_or(String::new(), |n| format!(", made for {} tokens", count(n as u64)));
    let (task, command) = findings.task();
    let purpose = if spec.embeds() { format!(" for {task}") } else { String::new() };
    let condition = if spec.format == Format::Config { ", given its weights" } else { "" };
    let verdict = match &findings.refusal {
        Some(cause) => format!("Counted, but `tare {command}` does not take it: {cause}."),
        None => format!("`tare {command}` takes this model{purpose}{condition}."),
    };
    let runs = if findings.refusal.is_some() { "; tare cannot run it" } else { "" };
    format!("{}: {}{layers}{window}{runs}\n{verdict}", spec.name, spec.architecture)
}

fn parameters(findings: &Findings, counts: &Parameters) -> String {
    let active = |values| if counts.active_is_known { count(values) } else { "unknown".into() };
    let parts =
        counts.by_part.iter().map(|(role, &values)| [format!("  {}", role.name().replace('_', "-")), count(values)]);
    let sums = [
        ("total", count(counts.total)),
        ("non-embedding", count(counts.non_embedding)),
        ("active, with the embedding (as Qwen counts)", active(counts.active)),
        ("active, without it (as OpenAI counts)", active(counts.active_without_embedding)),
        ("stored values", count(counts.stored)),
    ];
    let rows = parts.chain(sums.map(|(name, figure)| [name.into(), figure]));
    table(&["Parameters", &format!(">{}", findings.parameters_basis)], rows)
}

fn cache(findings: &Findings, formula: &CacheFormula) -> Result<String> {
    if formula.terms.is_empty() {
        return Ok("Cache: none. An embedding model reads a text in one pass.".into());
    }
    let terms = formula.terms.iter().map(|term| {
        let (bytes, remark) = match (term.held, term.window) {
            (Held::State, _) => (term.bytes(1)?.total(), "once a conversation; it does not grow".into()),
            (Held::Index, _) => {
                (term.bytes(term.row_tokens as u64)?.total(), format!("every {} tokens", term.row_tokens))
            }
            (_, Some(window)) => (term.per_token()?.total(), format!("a token, for the last {}", count(window as u64))),
            (_, None) => (term.per_token()?.total(), "a token".into()),
        };
        let width = bytes as f64 / (term.layers * term.heads * term.head_dim).max(1) as f64;
        let layers = term.layers;
        let heads = term.heads;
        let head_dim = count(term.head_dim as u64);
        let kind = term.kind;
        let product = format!("{layers} × {heads} × {head_dim} × {width} ({kind})");
        Ok([format!("  {}", term.held.name()), product, count(bytes), remark])
    });
    let basis = format!(">{}", findings.cache_basis);
    let terms = table(&["Cache", "layers × heads × size × bytes", &basis, ""], terms.collect::<Result<Vec<_>>>()?);

    let window = findings.window_tokens().unwrap_or(4096) as u64;
    let has_windows = formula.terms.iter().any(|term| term.window.is_some());
    let types = findings.every_cache().map(|(kind, formula)| {
        let token = formula.per_token()?;
        let mut row = vec![format!("  {kind}")];
        row.extend([token.payload, token.scales, token.statistics, token.total()].map(count));
        row.extend(has_windows.then_some(count(formula.per_token_past_windows()?.total())));
        row.push(size(formula.bytes(window)?));
        Ok(row)
    });
    let at_window = format!(">{} tokens", count(window));
    let mut headings = vec!["Cache type", ">payload", ">scales", ">statistics", ">bytes a token"];
    headings.extend(has_windows.then_some(">once windows fill").into_iter().chain([at_window.as_str()]));
    Ok(format!("{terms}\n\n{}", table(&headings, types.collect::<Result<Vec<_>>>()?)))
}

fn tally_row(name: &str, tally: &Tally, remark: &str) -> [String; 6] {
    let bits = tally.bits_per_value().map_or(String::new(), |bits| format!("{bits:.4}"));
    [name.into(), count(tally.tensors), count(tally.values), count(tally.bytes), bits, remark.into()]
}

fn tally_table(title: &str, audit: &Audit, rows: impl Iterator<Item = [String; 6]>) -> String {
    table(&[title, ">tensors", ">values", &format!(">bytes, {}", audit.basis), ">bits", ""], rows)
}

fn by_type(audit: &Audit) -> String {
    let rows = audit.by_type.iter().map(|(kind, tally)| {
        tally_row(&format!("  {kind}"), tally, if let TensorType::Unknown(_) = kind { "estimated" } else { "" })
    });
    tally_table("By type", audit, rows.chain([tally_row("all", &audit.all, "")]))
}

fn by_role(audit: &Audit) -> String {
    let (resident, apart): (Vec<_>, Vec<_>) = audit.by_role.iter().partition(|(role, _)| role.is_resident());
    let rows = |roles: Vec<(&tare_formats::Role, &Tally)>, remark| -> Vec<_> {
        roles
            .iter()
            .map(|(role, tally)| tally_row(&format!("  {}", role.name().replace('_', "-")), tally, remark))
            .collect()
    };
    let mut minimum = <[String; 6]>::default();
    (minimum[0], minimum[3]) = ("resident minimum".into(), count(audit.resident_bytes));
    let rows = [rows(resident, ""), vec![minimum], rows(apart, "need not be resident")];
    tally_table("By role", audit, rows.into_iter().flatten())
}

fn bits(audit: &Audit) -> String {
    let mut text = format!("Real bits a weight: {:.4}", audit.bits_per_weight.unwrap_or(0.0));
    text.extend(audit.expert_bits_per_weight.map(|bits| format!(", and {bits:.4} in the experts")));
    for claim in &audit.claims {
        let bits = claim.bits.map_or(String::new(), |bits| format!(" ({bits} bits)"));
        let verdict = if claim.agrees { "" } else { ", which disagrees with the tensors" };
        text += &format!("\n  its {} says {}{bits}{verdict}", claim.by, claim.mix);
    }
    text
}

fn files(audit: &Audit) -> String {
    let rows = audit.files.iter().map(|file| {
        let accounted = file.header_bytes + file.tensor_bytes + file.padding_bytes;
        let verdict = match (file.adds_up, file.bytes) {
            (Some(false), Some(bytes)) => format!("does not add up: off by {}", count(bytes.abs_diff(accounted))),
            (Some(_), _) => "adds up".into(),
            (None, _) => "the server gives no size".into(),
        };
        let [header, tensors, padding] = [file.header_bytes, file.tensor_bytes, file.padding_bytes].map(count);
        [
            format!("  {}", printable(&file.name)),
            header,
            tensors,
            padding,
            file.bytes.map_or("?".into(), count),
            verdict,
        ]
    });
    table(&["File", ">header", ">+ tensors", ">+ padding", ">size, read", ""], rows)
}
