//! More requests than slots, clients that misbehave, and shutting down.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::server::{Server, TEXT, endless, ids, joined, read_all};

/// Far more tokens than a test has time for.
const VAST: &str = "1024k";

#[test]
fn a_full_queue_answers_429_and_hanging_up_makes_room() {
    let server = Server::start(&["scripted", "--slots", "1", "--queue", "1", "-c", VAST]);
    for stream in [false, true] {
        let running = server.open(TEXT, &endless(json!({"stream": stream})));
        server.await_load(1, 0);
        let waiting = server.open(TEXT, &endless(json!({"stream": stream})));
        server.await_load(1, 1);
        let refused = server.post(TEXT, &endless(json!({"stream": stream})));
        assert_eq!(refused.error(429)["type"], "rate_limit_error");
        assert_eq!(refused.headers["retry-after"], "1");
        drop(waiting);
        server.await_load(1, 0);
        drop(running);
        server.await_load(0, 0);
    }
    assert_eq!(server.metric("tare_replies_abandoned_total"), 4.0);
}

#[test]
fn a_client_that_stops_reading_loses_its_slot_to_one_that_waits() {
    let server = Server::start(&["scripted", "--slots", "1", "-c", VAST]);
    let unread = server.open(TEXT, &endless(json!({"stream": true, "logprobs": 20})));
    server.await_load(1, 0);
    assert_eq!(server.ask(TEXT, &endless(json!({"max_tokens": 3})))["choices"][0]["text"], "###");
    assert!(read_all(unread).contains("reply_not_read"));
}

#[test]
fn a_short_request_does_not_wait_for_a_long_prompt() {
    let server = Server::start(&["scripted", "--slots", "2", "-c", VAST]);
    let _long = server.open(TEXT, &endless(json!({"prompt": "#".repeat(1_000_000)})));
    server.await_load(1, 0);
    assert_eq!(server.ask(TEXT, &endless(json!({"prompt": "E"})))["choices"][0]["text"], "ND!");
    assert!(server.await_load(1, 0)["models"][0]["ledger"]["slots"][0]["tokens"].as_u64().unwrap() < 1_000_000);
}

#[cfg(unix)]
#[test]
fn sigterm_finishes_what_is_running_and_waiting_and_takes_no_more() {
    let server = Server::start(&["scripted", "--slots", "1", "-c", VAST]);
    let running = server.open(TEXT, &endless(json!({"prompt": "a private prompt #"})));
    server.await_load(1, 0);
    let waiting = server.open(TEXT, &endless(json!({"stream": true, "max_tokens": 500})));
    server.await_load(1, 1);
    server.terminate();
    while server.get("/health").status == 200 {}
    assert_eq!(server.post(TEXT, &endless(json!({}))).error(503)["code"], "draining");
    drop(running);
    let answer = read_all(waiting);
    assert!(answer.matches('#').count() == 500 && answer.contains("data: [DONE]"), "{answer}");
    let ended = server.wait();
    assert!(ended.status.success() && !String::from_utf8_lossy(&ended.stderr).contains("private"), "{ended:?}");
}

#[cfg(unix)]
#[test]
fn draining_has_a_limit() {
    let server = Server::start(&["scripted", "--slots", "1", "-c", VAST, "--drain-timeout", "0"]);
    let _running = server.open(TEXT, &endless(json!({})));
    server.await_load(1, 0);
    server.terminate();
    assert!(String::from_utf8_lossy(&server.wait().stderr).contains("stopped before every request had finished"));
}

#[test]
fn a_thousand_mixed_requests_leak_nothing_and_cross_no_answers() {
    let server = Server::start(&["dense", "--slots", "3", "-c", "512", "--device", "cpu"]);
    let request = |seed: usize| json!({"prompt": ids(seed, 3 + seed * seed * 4), "temperature": 1, "seed": seed, "ignore_eos": true});
    let alone: Vec<_> = (0..11).map(|seed| server.ask(TEXT, &request(seed))["choices"][0]["text"].take()).collect();
    assert!((1..11).all(|seed| !alone[..seed].contains(&alone[seed])));
    let next = AtomicUsize::new(0);
    let client = || {
        while let turn @ ..1000 = next.fetch_add(1, Ordering::Relaxed) {
            let seed = turn % 11;
            match turn % 7 {
                0 => drop(server.send("POST", TEXT, &[], b"{\"prompt\": [").error(400)),
                1 => drop(server.post(TEXT, &request(12)).error(400)),
                2 => {
                    let left = json!({"prompt": ids(20 + seed, 200), "max_tokens": 300, "stream": true});
                    server.open(TEXT, &left).read_exact(&mut vec![0; 30 * seed]).unwrap();
                }
                3 | 4 => assert_eq!(joined(&server.stream(TEXT, &request(seed)), "/text"), alone[seed]),
                _ => assert_eq!(server.ask(TEXT, &request(seed))["choices"][0]["text"], alone[seed]),
            }
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(client))));
    server.await_load(0, 0);
    server.await_memory(|memory| memory["ledger"]["request_buffers_bytes"] == 0);
}
