//! A name means one file, whatever else the cache holds.

use std::fs;

use tare_tests::hub::{COMMIT, Hub, REPOSITORY};

use super::machine::{LATER, Machine, assert_refused, gguf};

/// The name, the file that it means, and another that it would match alone, with a tag for that.
const RIVALS: [[&str; 4]; 5] = [
    ["owner/model:Q4_K_M", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "UD-Q4_K_M"],
    ["owner/model", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "UD-Q4_K_M"],
    ["owner/model:latest", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "Q8_0"],
    ["owner/model:q8_0", "m-Q8_0.gguf", "m-Q8_0-v0.gguf", "m-Q8_0-v0.gguf"],
    ["owner/model:Compact", "m-APEX-Compact.gguf", "m-APEX-I-Compact.gguf", "m-APEX-I-Compact.gguf"],
];

/// Only `rival` is in the cache.
fn with_rival(meant: &str, rival: &str) -> Machine {
    let machine = Machine::of(Hub::new([(meant, gguf("dense")), (rival, gguf("qwen2"))]));
    machine.json(&["pull", &format!("{REPOSITORY}:{rival}")]);
    machine
}

#[test]
fn a_name_does_not_pass_to_another_file_when_its_own_is_absent() {
    for [model, meant, rival, rivals_tag] in RIVALS {
        let machine = with_rival(meant, rival);
        let rivals_name = format!("{REPOSITORY}:{rivals_tag}");
        assert_eq!(machine.listed(), [rivals_name.as_str()]);
        assert_refused(&machine.offline(&["run", model, "a"]), &["HF_HUB_OFFLINE", &rivals_name]);
        assert_refused(&machine.run(&["rm", model, "--yes"]), &[meant, &rivals_name]);
        assert_eq!(machine.offline(&["tokenize", &rivals_name, "a"]).status, Some(0));

        assert_eq!(machine.run(&["tokenize", model, "a"]).status, Some(0));
        assert_eq!(fs::read(machine.snapshot().join(meant)).unwrap(), gguf("dense"), "{model}");
    }
}

#[test]
fn rm_twice_deletes_once_in_a_cache_that_another_program_filled() {
    for [model, meant, rival, _] in RIVALS {
        let machine = with_rival(meant, rival);
        machine.json(&["pull", model]);
        machine.forget_records();
        machine.json(&["rm", &format!("{REPOSITORY}:{meant}"), "--yes"]);
        assert_refused(&machine.run(&["rm", model, "--yes"]), &[meant]);
        assert_refused(&machine.offline(&["run", model, "a"]), &["HF_HUB_OFFLINE"]);
        assert!(machine.snapshot().join(rival).exists());
    }
}

#[test]
fn with_no_list_of_files_the_hub_is_asked() {
    for [model, meant, rival, _] in RIVALS {
        let machine = with_rival(meant, rival);
        machine.forget_records();
        assert_eq!(machine.run(&["tokenize", model, "a"]).status, Some(0));
        assert!(machine.snapshot().join(meant).exists(), "{model}");
    }
}

#[test]
fn a_variant_answers_to_the_plain_tag_only_where_it_is_known_to_be_alone() {
    let files = ["model-UD-Q4_K_M.gguf", "model-UD-Q4_K_XL.gguf", "model-Q8_0.gguf"];
    let machine = Machine::of(Hub::new(files.map(|file| (file, gguf("dense")))));
    for file in files {
        machine.json(&["pull", &format!("{REPOSITORY}:{file}")]);
    }
    assert_eq!(machine.listed(), ["owner/model:Q8_0", "owner/model:UD-Q4_K_M", "owner/model:UD-Q4_K_XL"]);
    machine.forget_records();
    let plain = ["tokenize", "owner/model:Q4_K_M", "a"];
    assert_refused(&machine.offline(&plain), &["owner/model:UD-Q4_K_M"]);
    assert_refused(&machine.run(&["rm", "owner/model:Q4_K_M", "--yes"]), &["owner/model:UD-Q4_K_M"]);
    assert_eq!(machine.offline(&["tokenize", "owner/model:Q4_K_XL", "a"]).status, Some(0));

    machine.hub.state().requests.clear();
    for arguments in [["tokenize", "owner/model:Q8_0", "a"], plain, plain] {
        assert_eq!(machine.run(&arguments).status, Some(0));
    }
    assert_eq!(machine.hub.state().requests.len(), 1);
    assert_eq!(machine.offline(&plain).status, Some(0));
}

#[test]
fn rm_does_not_reach_a_variant_in_an_earlier_revision() {
    let machine = Machine::of(Hub::new([("m-UD-Q4_K_M.gguf", gguf("dense"))]));
    machine.json(&["pull", "owner/model:Q4_K_M"]);
    machine.hub.state().push(LATER, "m-UD-Q4_K_M.gguf", gguf("yarn"));
    machine.hub.state().push(LATER, "m-Q4_K_M.gguf", gguf("qwen2"));
    machine.json(&["pull", "owner/model:Q4_K_M"]);
    machine.json(&["rm", "owner/model:Q4_K_M", "--yes"]);
    let earlier = format!("owner/model@{COMMIT}:UD-Q4_K_M");
    assert_refused(&machine.run(&["rm", "owner/model:Q4_K_M", "--yes"]), &[&earlier]);
    machine.json(&["rm", "owner/model:UD-Q4_K_M", "--yes"]);
    assert!(!machine.repository().exists());
}

#[test]
fn a_draft_model_is_not_listed_and_its_whole_name_deletes_it() {
    let machine = with_rival("m-Q8_0.gguf", "dflash-m-Q4_0.gguf");
    machine.json(&["pull", REPOSITORY]);
    assert_eq!(machine.listed(), ["owner/model:Q8_0"]);
    assert_eq!(machine.json(&["rm", "owner/model:dflash-m-Q4_0.gguf", "--yes"])["freed_bytes"], gguf("qwen2").len());
}

#[test]
fn a_revision_whose_file_ends_in_a_newline_runs_as_it_is_listed() {
    let machine = Machine::of_two_ggufs();
    machine.json(&["pull", REPOSITORY]);
    fs::write(machine.repository().join("refs/main"), format!("{COMMIT}\r\n")).unwrap();
    assert_eq!(machine.listed(), ["owner/model:Q4_K_M"]);
    assert_eq!(machine.offline(&["tokenize", "owner/model:Q4_K_M", "a"]).status, Some(0));
}
