//! A hybrid's conversations, whose state can go back only to a snapshot.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, unthinking, with};

fn request(messages: &[(&str, &str)]) -> Value {
    let messages: Value = messages.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
    unthinking(json!({"messages": messages, "temperature": 0, "max_tokens": 6, "logprobs": true}))
}

fn logprobs(answer: &Value) -> Vec<f32> {
    let tokens = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    tokens.iter().map(|token| token["logprob"].as_f64().unwrap() as f32).collect()
}

#[test]
fn a_turn_reads_what_is_new_and_gives_the_answer_of_a_fresh_process() {
    let arguments =
        ["hybrid", "--slots", "2", "--kv", "f32", "--kernel", "scalar", "--chunk", "48", "--snapshots", "2"];
    let server = Server::start(&arguments);
    // `#` merges with nothing, so each is a token.
    let system = ("system", &*"#".repeat(300));
    let first = [system, ("user", "##")];
    let second = [system, ("user", "##"), ("assistant", "###"), ("user", "####")];
    for (messages, read) in
        [(&first[..], None), (&second, Some(22)), (&second, Some(5)), (&[system, ("user", "#")], Some(11))]
    {
        let answer = server.ask(CHAT, &request(messages));
        let count = |pointer| answer["usage"].pointer(pointer).unwrap().as_u64().unwrap();
        let all = count("/prompt_tokens");
        assert_eq!(all - count("/prompt_tokens_details/cached_tokens"), read.unwrap_or(all));
        let fresh = Server::start(&arguments).ask(CHAT, &request(messages));
        assert_eq!(answer["choices"][0]["message"], fresh["choices"][0]["message"]);
        tare_tests::tolerance::F32_FAR.assert(&logprobs(&answer), &logprobs(&fresh), "logprobs");
    }
    server.await_load(0, 0);
    let memory = server.get("/v1/memory").json();
    let [plan, ledger] = ["plan", "ledger"].map(|side| &memory["models"][0][side]);
    let state_bytes = plan["state_bytes"].as_u64().unwrap();
    assert_eq!([&plan["snapshot_bytes"], &ledger["snapshot_bytes"]], [4 * state_bytes; 2]);
    assert_eq!([&plan["kv_bytes"], &plan["kv_used_bytes"]], [&ledger["kv_allocated_bytes"], &ledger["kv_used_bytes"]]);

    let salted = server.ask(CHAT, &with(&request(&first), json!({"cache_salt": "other"})));
    assert_eq!(salted["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
}

/// A client's chat, in which each message is a run of one sign. Those merge with nothing, so each is a token.
struct Agent(Vec<(&'static str, String)>);

impl Agent {
    fn new(sign: &str, system_tokens: usize) -> Self {
        Self(vec![("system", sign.repeat(system_tokens))])
    }

    /// Asks a question, and returns the tokens that the server read for it.
    fn ask(&mut self, server: &Server) -> u64 {
        self.0.push(("user", "#".repeat(150)));
        let answer = server.ask(CHAT, &request(&Vec::from_iter(self.0.iter().map(|(role, text)| (*role, &**text)))));
        self.0.push(("assistant", "%".repeat(100)));
        let count = |pointer| answer["usage"].pointer(pointer).unwrap().as_u64().unwrap();
        count("/prompt_tokens") - count("/prompt_tokens_details/cached_tokens")
    }
}

#[test]
fn with_no_flags_a_main_agent_outlasts_its_sub_agents_and_an_edit_keeps_what_precedes_it() {
    let server = Server::start(&["hybrid"]);
    let mut main = Agent::new("#", 500);
    let reads = [(); 10].map(|()| main.ask(&server));
    let turn_tokens = reads[9];
    assert!(turn_tokens < 300, "{reads:?}");
    for sign in ["$", "&", "*", "+"] {
        let mut agent = Agent::new(sign, 300);
        for _ in 0..4 {
            agent.ask(&server);
        }
    }
    assert_eq!(main.ask(&server), turn_tokens);

    let reads = [(); 3].map(|()| {
        let last_question = main.0.len() - 2;
        main.0[last_question].1.insert(0, '!');
        main.ask(&server)
    });
    // That question and its reply are read again, and the new one.
    assert!(reads[1..].iter().all(|&read| read < turn_tokens + 170), "{reads:?}");
}

#[test]
fn an_image_is_refused_by_name() {
    let server = Server::start(&["hybrid"]);
    let content =
        json!([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    let error = server.post(CHAT, &json!({"messages": [{"role": "user", "content": content}]})).error(400);
    assert!(error["message"].as_str().unwrap().contains("image_url"), "{error}");
}
