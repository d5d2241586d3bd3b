//! Guessing ahead changes nothing that a client sees.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, format, tare, unthinking, with};

#[test]
fn with_schemas_biases_stops_and_log_probabilities() {
    let digits = json!({"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 2}, "minItems": 20});
    let requests = [
        format(digits),
        json!({"logit_bias": {"100": 9, "101": 9}, "logprobs": true, "top_logprobs": 3, "frequency_penalty": 0.1}),
        json!({"logit_bias": {"100": 9, "101": 9}, "n": 2, "repeat_penalty": 1.2, "repeat_last_n": 4}),
        json!({"top_k": 2, "stop": ["e", "an"]}),
    ];
    let answers = |server: &Server| -> Vec<Value> {
        let ask = |(seed, request): (usize, &Value)| {
            let sampling = json!({"seed": seed, "temperature": seed as f64 / 8.0, "max_tokens": 70});
            let answer = server.ask(CHAT, &with(&unthinking(request.clone()), sampling));
            json!([answer["choices"], answer["usage"]["completion_tokens"]])
        };
        requests.iter().cycle().take(12).enumerate().map(ask).collect()
    };
    let plain = Server::start(&["predictor", "--draft", "off"]);
    let expected = answers(&plain);
    assert_eq!(plain.metric("tare_drafted_tokens_total"), 0.0);
    assert_eq!(answers(&Server::start(&["predictor"])), expected);
    for draft in ["ngram", "predictor/model.gguf"] {
        let flags = ["predictor", "--draft", draft, "--draft-tokens", "4", "--memory", "2GB"];
        let server = Server::start(&flags);
        assert_eq!(answers(&server), expected, "{draft}");
        let [drafted, accepted] = ["drafted", "accepted"].map(|it| server.metric(&format!("tare_{it}_tokens_total")));
        assert!(drafted > accepted && accepted > 0.0, "{draft}: {accepted} of {drafted}");

        let fit = tare(&[&["fit", "--serve"], &flags[..]].concat()).output().unwrap();
        let fit: Value = serde_json::from_slice(&fit.stdout).unwrap();
        let memory = server.get("/v1/memory").json();
        assert_eq!(fit["total_bytes"], memory["plan"]["total_bytes"]);
        assert_eq!(fit["draft_bytes"], memory["models"][0]["plan"]["draft_bytes"]);
    }
}
