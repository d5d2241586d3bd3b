//! The plan's arithmetic against transformers.

mod audit;
mod budget;
mod counts;
mod splits;

use serde_json::Value;
use tare_formats::Spec;
use tare_plan::{CacheFormula, CacheType};

fn from_config(config: &Value) -> Spec {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Spec::open(&folder).unwrap()
}

fn cache(spec: &Spec, kind: CacheType) -> CacheFormula {
    CacheFormula::new(&spec.description().unwrap().states[..], kind, kind)
}

fn per_token(spec: &Spec, kind: CacheType) -> u64 {
    cache(spec, kind).per_token().unwrap().total()
}
