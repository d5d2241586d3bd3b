//! A mixture that does not fit the server's memory.

use serde_json::{Value, json};
use tare_tests::experts::many_experts;

use crate::server::{Server, TEXT, ids};

#[test]
fn it_streams_unasked_within_the_bound_and_the_server_outlives_its_file() {
    let model = many_experts("moe", json!({"moe_intermediate_size": 2048, "hidden_size": 256}));
    let path = model.path().to_str().unwrap();
    let request =
        |seed| json!({"model": "big", "prompt": ids(seed, 150), "max_tokens": 8, "temperature": 0, "logprobs": 1});
    let answers = |server: &Server| {
        std::thread::scope(|scope| {
            let asking = [1, 2, 3].map(|seed| scope.spawn(move || server.ask(TEXT, &request(seed))["choices"].take()));
            asking.map(|thread| thread.join().unwrap())
        })
    };
    let names = [path, "dense", "--alias", "big", "--alias", "small", "--slots", "3", "-c", "256"];
    let expected = answers(&Server::start(&names));
    let server = Server::start(&[&names[..], &["--memory", "450MB"]].concat());
    assert_eq!(answers(&server), expected);

    let memory = server.await_memory(|memory| memory["models"][0]["ledger"]["expert_hit_rate"].as_f64() > Some(0.0));
    let bytes = |value: &Value| value.as_u64().unwrap();
    assert!(bytes(&memory["ledger"]["peak_rss_bytes"]) <= bytes(&memory["plan"]["total_bytes"]), "{memory}");
    assert!((440_000_000..=450_000_000).contains(&bytes(&memory["plan"]["total_bytes"])), "{memory}");
    let big = &memory["models"][0];
    assert_eq!(big["ledger"]["expert_cache_bytes"], big["plan"]["expert_cache_bytes"]);

    std::fs::write(model.path().join("model.safetensors"), "").unwrap();
    for seed in [4, 5] {
        let error = server.post(TEXT, &request(seed)).error(500);
        assert!(error["message"].as_str().unwrap().contains("model.safetensors"), "{error}");
    }
    server.ask(TEXT, &json!({"model": "small", "prompt": "a", "max_tokens": 1}));
    assert!(server.log().contains("using --stream-experts"));
}
