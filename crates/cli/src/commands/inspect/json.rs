//! `inspect --json`. What cannot be known is null.

use anyhow::Result;
use serde_json::{Map, Value, json};
use tare_formats::{Format, TensorType};
use tare_plan::{Basis, CacheFormula, Tally};

use super::Findings;

pub(super) fn report(findings: &Findings, with_tensors: bool) -> Result<Value> {
    let Findings { spec, audit, cache, .. } = findings;
    let parameters = findings.parameters.as_ref();
    let active = parameters.filter(|parameters| parameters.active_is_known);
    let by_part =
        parameters.map(|p| p.by_part.iter().map(|(role, &n)| (role.name().into(), n.into())).collect::<Map<_, _>>());
    let caches = findings.every_cache().map(|(kind, formula)| Ok((kind.to_string(), cache_json(&formula)?)));
    let by_type = audit.by_type.iter().map(|(kind, tally)| {
        let basis = match kind {
            TensorType::Unknown(_) => Basis::Estimated,
            _ if spec.format == Format::Config => audit.basis,
            _ => Basis::Read,
        };
        (kind.to_string(), tally_json(tally, "basis", json!(basis)))
    });
    let by_role = audit
        .by_role
        .iter()
        .map(|(role, tally)| (role.name().into(), tally_json(tally, "resident", role.is_resident().into())));
    let is_sized = spec.format != Format::Config || spec.quantization.is_none() || !spec.tensors.is_empty();
    let mut report = json!({
        "model": spec.name,
        "architecture": spec.architecture,
        "runs": findings.refusal.is_none(),
        "task": findings.task().0,
        "refusal": findings.refusal,
        "window_tokens": findings.window_tokens(),
        "parameters": {
            "total": parameters.map(|p| p.total),
            "active": active.map(|p| p.active),
            "active_without_embedding": active.map(|p| p.active_without_embedding),
            "non_embedding": parameters.map(|p| p.non_embedding),
            "stored": parameters.map(|p| p.stored),
            "by_part": by_part,
        },
        "kv_bytes_per_token": cache.as_ref().map(CacheFormula::per_token).transpose()?.map(|bytes| bytes.total()),
        "kv": cache.as_ref().map(cache_json).transpose()?,
        "kv_by_type": caches.collect::<Result<Map<_, _>>>()?,
        "tensor_count": (spec.format != Format::Config).then_some(audit.all.tensors),
        "tensor_bytes": is_sized.then_some(audit.all.bytes),
        "resident_bytes": is_sized.then_some(audit.resident_bytes),
        "bits_per_weight": audit.bits_per_weight,
        "expert_bits_per_weight": audit.expert_bits_per_weight,
        "claims": audit.claims,
        "by_type": by_type.collect::<Map<_, _>>(),
        "by_role": by_role.collect::<Map<_, _>>(),
        "files": audit.files,
        "adds_up": (!audit.files.is_empty()).then_some(audit.adds_up()),
        "basis": { "parameters": findings.parameters_basis, "kv": findings.cache_basis, "tensor_bytes": audit.basis },
        "unknown": findings.unknowns,
        "fetched_bytes": spec.fetched_bytes,
    });
    if with_tensors {
        let tensors = spec.tensors.iter().map(|tensor| {
            let kind = tensor.kind.to_string();
            let role = tensor.role.name();
            json!({ "name": tensor.name, "shape": tensor.shape, "type": kind, "role": role, "bytes": tensor.bytes })
        });
        report["tensors"] = tensors.collect();
    }
    Ok(report)
}

fn tally_json(tally: &Tally, key: &str, value: Value) -> Value {
    let Tally { tensors, values, bytes } = tally;
    json!({ "tensors": tensors, "values": values, "bytes": bytes, "bits_per_weight": tally.bits_per_value(), key: value })
}

fn cache_json(formula: &CacheFormula) -> Result<Value> {
    let terms = formula.terms.iter().map(|term| {
        Ok(json!({
            "holds": term.held,
            "layers": term.layers,
            "heads": term.heads,
            "head_dim": term.head_dim,
            "type": term.kind.name(),
            "window_tokens": term.window,
            "bytes_per_token": term.per_token()?.total(),
        }))
    });
    let per_token = formula.per_token()?;
    Ok(json!({
        "bytes_per_token": per_token.total(),
        "payload_bytes_per_token": per_token.payload,
        "scale_bytes_per_token": per_token.scales,
        "statistic_bytes_per_token": per_token.statistics,
        "bytes_per_token_past_windows": formula.per_token_past_windows()?.total(),
        "state_bytes": formula.state_bytes()?,
        "terms": terms.collect::<Result<Vec<_>>>()?,
    }))
}
