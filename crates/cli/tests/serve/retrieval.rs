//! Embeddings, reranking and a prompt's own log probabilities, against transformers.

use serde_json::{Value, json};
use tare_tests::tolerance::F32;
use tare_tests::{expected_logits, fixtures, tokens};

use crate::server::{CHAT, Server, TEXT, chat, tare, with};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn exact(models: &[&str]) -> Server {
    Server::start(&[models, &["--kv", "f32", "--kernel", "scalar", "--chunk", "16", "--device", "cpu"]].concat())
}

fn expected(model: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixtures().join(model).join("expected.json")).unwrap()).unwrap()
}

fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn embeddings_are_transformers_from_texts_or_ids_at_any_size() {
    let expected = expected("embedding");
    for model in ["embedding", "embedding/model.gguf"] {
        let server = exact(&[model]);
        for (input, size) in [("texts", 64), ("ids", 64), ("texts", 8)] {
            let answer = server.ask(EMBEDDINGS, &json!({"input": expected[input], "dimensions": size}));
            let all = expected["embeddings"][size.to_string()].as_array().unwrap();
            assert_eq!(answer["data"].as_array().unwrap().len(), all.len());
            for (index, embedding) in all.iter().enumerate() {
                assert_eq!(answer["data"][index]["index"], index);
                F32.assert(&floats(&answer["data"][index]["embedding"]), &floats(embedding), model);
            }
            let tokens: usize =
                expected["ids"].as_array().unwrap().iter().map(|ids| ids.as_array().unwrap().len()).sum();
            assert_eq!(answer["usage"]["prompt_tokens"], tokens);
        }
    }
}

#[test]
fn scores_are_transformers_and_come_best_first() {
    let expected = expected("reranker");
    for model in ["reranker", "reranker/model.gguf"] {
        let server = exact(&[model]);
        let request = json!({"query": expected["query"], "documents": expected["documents"]});
        let instructed = with(&request, json!({"instruction": expected["instruction"]}));
        for (request, scores) in [(&request, &expected["scores"][0]), (&instructed, &expected["scores"][1])] {
            let results = server.ask(RERANK, request)["results"].take();
            let results = results.as_array().unwrap();
            let found = Vec::from_iter(results.iter().map(|it| it["relevance_score"].as_f64().unwrap() as f32));
            let wanted =
                Vec::from_iter(results.iter().map(|it| floats(scores)[it["index"].as_u64().unwrap() as usize]));
            assert!(found.len() == 3 && found.is_sorted_by(|a, b| a > b));
            F32.assert(&found, &wanted, model);
        }
        let best = server.ask(RERANK, &with(&request, json!({"top_n": 1, "return_documents": true})))["results"].take();
        let [best] = &best.as_array().unwrap()[..] else { panic!("{best}") };
        assert_eq!(best["document"]["text"], expected["documents"][best["index"].as_u64().unwrap() as usize]);
    }
}

#[test]
fn each_request_reaches_the_model_that_can_answer_it_within_one_plan() {
    let server =
        Server::start(&["dense", "embedding", "reranker/model.gguf", "--alias", "a", "--alias", "b", "--alias", "c"]);
    assert_eq!(server.ask(CHAT, &chat(json!({"model": "gpt-4o", "max_tokens": 1})))["model"], "a");
    assert_eq!(server.ask(EMBEDDINGS, &json!({"model": "text-embedding-3-small", "input": "a"}))["model"], "b");
    assert_eq!(server.ask(RERANK, &json!({"query": "a", "documents": [{"text": "b"}]}))["model"], "c");
    for (path, request, param) in [
        (CHAT, chat(json!({"model": "b"})), "model"),
        (EMBEDDINGS, json!({"model": "a", "input": "a"}), "model"),
        (EMBEDDINGS, json!({"input": ""}), "input"),
        (EMBEDDINGS, json!({"input": []}), "input"),
        (EMBEDDINGS, json!({"input": ["a", 1]}), "input"),
        (EMBEDDINGS, json!({"input": [320]}), "input"),
        (EMBEDDINGS, json!({"input": "#".repeat(4096)}), "input"),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), "input"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 65}), "dimensions"),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "int8"}), "encoding_format"),
        (RERANK, json!({"query": "a", "documents": []}), "documents"),
        (RERANK, json!({"query": "a", "documents": [1]}), "documents"),
        (RERANK, json!({"documents": ["a"]}), "query"),
    ] {
        assert_eq!(server.post(path, &request).error(400)["param"], param, "{request}");
    }
    let memory = server.get("/v1/memory").json();
    assert_eq!(memory["models"][1]["plan"]["kv_bytes"], memory["models"][1]["ledger"]["kv_allocated_bytes"]);
    assert!(memory["ledger"]["peak_rss_bytes"].as_u64() < memory["plan"]["total_bytes"].as_u64());

    let ran = tare(&["run", "embedding", "a"]).output().unwrap();
    assert!(ran.status.code() == Some(2) && String::from_utf8_lossy(&ran.stderr).contains("generates no text"));
}

#[test]
fn an_echoed_prompt_has_transformers_log_probabilities_whole_and_streamed() {
    for model in ["dense", "hybrid-moe"] {
        let (server, ids, logits) = (exact(&[model]), tokens(model), expected_logits(model));
        let logprob = |(row, &id): (&[f32], &u32)| row[id as usize] - row.iter().map(|it| it.exp()).sum::<f32>().ln();
        let wanted = Vec::from_iter(logits.chunks(logits.len() / ids.len()).zip(&ids[1..]).map(logprob));
        let request = json!({"prompt": ids, "echo": true, "logprobs": 1, "max_tokens": 0, "temperature": 0});
        // The second time, the cache has the prompt.
        for choice in
            [server.ask(TEXT, &request)["choices"][0].take(), server.stream(TEXT, &request)[0]["choices"][0].take()]
        {
            let found = choice["logprobs"]["token_logprobs"].as_array().unwrap();
            assert!(found[0].is_null() && choice["logprobs"]["top_logprobs"][0].is_null());
            tare_tests::tolerance::F32_FAR.assert(&floats(&found[1..].into()), &wanted, model);
        }
    }
}

#[test]
fn an_echo_lists_an_end_token_and_offsets_that_index_its_text() {
    let request =
        json!({"prompt": ["<|im_start|>é!", "N"], "echo": true, "logprobs": 0, "max_tokens": 1, "temperature": 0});
    let choices = Server::start(&["scripted"]).ask(TEXT, &request)["choices"].take();
    assert_eq!(choices[0]["logprobs"]["tokens"][4], "<|endoftext|>");
    assert_eq!(choices[0]["logprobs"]["text_offset"], json!([0, 12, 13, 13, 14]));
    assert_eq!((&choices[1]["text"], &choices[1]["logprobs"]["tokens"]), (&json!("ND"), &json!(["N", "D"])));
}
