//! `--draft`, in `run` and `fit`.

use serde_json::Value;
use tare_tests::{copy_of, edit_json};

use crate::{json, name, refuses, succeeds};

const PROMPT: &str = "one two three, one two three, one two three, one two";

fn run(model: &str, flags: &str) -> Value {
    let fixed = ["run", model, "--raw", PROMPT, "-n", "80", "--seed", "3", "--top-k", "2", "--device", "cpu"];
    json(&[&fixed[..], &Vec::from_iter(flags.split_whitespace())].concat())
}

#[test]
fn every_drafter_gives_the_same_tokens_and_counts_its_guesses() {
    let plain = run("predictor", "--draft OFF");
    assert_eq!((&plain["drafted_tokens"], &plain["accepted_tokens"]), (&0.into(), &0.into()));
    assert_eq!(run("predictor", "")["tokens"], plain["tokens"]);
    for draft in ["ngram", "mtp", "predictor/model.gguf"] {
        let guessing = run("predictor", &format!("--draft {draft} --draft-tokens 3"));
        assert_eq!(guessing["tokens"], plain["tokens"], "{draft}");
        let [drafted, accepted] = ["drafted_tokens", "accepted_tokens"].map(|key| guessing[key].as_u64().unwrap());
        assert!(drafted > accepted && (accepted > 10 || !draft.ends_with("gguf")), "{draft}: {guessing}");

        let fit = json(&["fit", "predictor", "--draft", draft, "--draft-tokens", "3", "--device", "cpu"]);
        assert_eq!(fit["total_bytes"], guessing["planned_bytes"], "{draft}");
        let parts = ["weights", "kv", "scratch", "runtime", "snapshot", "draft"];
        let sum: u64 = parts.iter().map(|part| fit["models"][0][format!("{part}_bytes")].as_u64().unwrap()).sum();
        assert_eq!(fit["total_bytes"], sum);
    }
    let flags = ["-n", "9", "--temp", "0", "--draft", "predictor", "--draft-tokens", "2"];
    let ran = succeeds(&[&["run", "predictor", "--raw", PROMPT], &flags[..]].concat());
    assert!(ran.stderr.contains("draft tokens kept"), "{ran:?}");
}

#[test]
fn auto_never_turns_a_fit_into_a_misfit_or_shortens_the_context() {
    let fit = |flags: &[&str]| json(&[&["fit", "predictor", "-c", "512", "--device", "cpu"], flags].concat());
    assert_eq!(fit(&[])["models"][0]["draft"]["guessers"], serde_json::json!(["ngram", "mtp"]));
    let least = fit(&["--draft", "off"])["total_bytes"].to_string() + "B";
    let [auto, off] = ["auto", "off"].map(|draft| fit(&["--memory", &least, "--draft", draft]));
    assert_eq!((&auto["draft_bytes"], &auto["memory_context"]), (&0.into(), &off["memory_context"]));
    assert!(succeeds(&["fit", "predictor", "--device", "cpu"]).stdout.contains("up to 17 tokens by ngram and mtp"));
}

#[test]
fn a_drafter_that_cannot_work_is_refused() {
    refuses(&["run", "dense", "hi", "--draft", "mtp"], &["no prediction layer"]);
    refuses(&["run", "dense", "hi", "--draft", "n-gram"], &["--draft takes auto, off, ngram, mtp or a model"]);
    refuses(&["run", "dense", "hi", "--draft", "embedding"], &["embedding model"]);
    refuses(&["run", "dense", "hi", "--draft-tokens", "0"], &["--draft-tokens"]);
    let wide = copy_of("dense");
    let config = wide.path().join("config.json");
    edit_json(&config, |config| config["vocab_size"] = 2000.into());
    refuses(&["fit", name(&config), "--draft", "dense"], &["2000 tokens", "has 320"]);
}
