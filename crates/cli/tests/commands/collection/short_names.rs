//! A word that is short for a cached model's name.

use super::machine::{Machine, assert_refused};

#[test]
fn any_command_takes_a_short_name_that_only_one_model_has() {
    let machine = Machine::of_two_ggufs();
    assert_refused(&machine.run(&["tokenize", "model", "hi"]), &["model", "tare list"]);
    machine.json(&["pull", "owner/model:Q8_0"]);
    let whole = machine.json(&["fit", "owner/model:Q8_0", "--memory", "1GB"]);
    for short in ["model", "MODEL:q8_0", "q8_0"] {
        assert_eq!(machine.json(&["fit", short, "--memory", "1GB"]), whole, "{short}");
    }
    assert_eq!(machine.offline(&["run", "model", "hi", "-n", "1"]).status, Some(0));
    assert_refused(&machine.run(&["fit", "model.gguf"]), &["no such file"]);

    machine.json(&["pull", "owner/model:Q4_K_M"]);
    for command in [&["inspect", "model"][..], &["rm", "model", "--yes"]] {
        assert_refused(&machine.run(command), &["owner/model:Q4_K_M", "owner/model:Q8_0"]);
    }
    machine.json(&["rm", "model:q8_0", "--yes"]);
    assert_eq!(machine.listed(), ["owner/model:Q4_K_M"]);
}
