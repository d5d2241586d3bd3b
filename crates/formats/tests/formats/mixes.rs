//! Each mix, against llama.cpp's own quantiser.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tare_formats::{Mix, Spec};

#[test]
fn every_mix_types_its_tensors_as_llama_cpp_does() {
    let text = std::fs::read_to_string(tare_tests::fixtures().join("mixes.json")).unwrap();
    for case in serde_json::from_str::<Vec<Value>>(&text).unwrap() {
        let spec = Spec::of_config("config", case["config"].as_object().unwrap()).unwrap();
        for mix in Mix::every().filter(|mix| !["F32", "F16", "BF16"].contains(&&*mix.to_string())) {
            let typed = spec.with_mix(mix).unwrap();
            typed.check_runs().unwrap();
            let mut counts = BTreeMap::<_, u32>::new();
            for tensor in typed.tensors.iter().filter(|tensor| tensor.kind.to_string() != "F32") {
                *counts.entry(format!("{} {}", tensor.name.rsplit('.').nth(1).unwrap(), tensor.kind)).or_default() += 1;
            }
            assert_eq!(json!(counts), case["mixes"][mix.to_string()], "{} as {mix}", case["name"]);
        }
    }
}
