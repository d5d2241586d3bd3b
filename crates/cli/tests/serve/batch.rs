//! `tare batch`, beside the server.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tare_tests::vision::{cases, image_part, picture};
use tempfile::TempDir;

use crate::server::{CHAT, Server, TEXT, chat, ids, path, tare};

struct Job {
    _folder: TempDir,
    input: PathBuf,
    out: PathBuf,
}

impl Job {
    fn new(text: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [input, out] = ["in.jsonl", "out.jsonl"].map(|name| folder.path().join(name));
        fs::write(&input, text).unwrap();
        Self { _folder: folder, input, out }
    }

    fn command(&self, model: &str) -> Command {
        tare(&["batch", model, path(&self.input), "--out", path(&self.out)])
    }

    #[track_caller]
    fn run(&self, model: &str) -> Value {
        let ran = self.command(model).output().unwrap();
        assert!(ran.status.success(), "{ran:?}");
        serde_json::from_slice(&ran.stdout).unwrap()
    }

    #[track_caller]
    fn is_refused(&self, model: &str, words: &str) {
        let before = fs::read(&self.out).ok();
        let ran = self.command(model).output().unwrap();
        assert!(ran.status.code() == Some(2) && String::from_utf8_lossy(&ran.stderr).contains(words), "{ran:?}");
        assert_eq!(fs::read(&self.out).ok(), before);
    }

    fn answers(&self) -> Vec<Value> {
        fs::read_to_string(&self.out).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn line(custom_id: impl Into<Value>, url: &str, body: &Value) -> String {
    format!("{}\n", json!({"custom_id": custom_id.into(), "method": "POST", "url": url, "body": body}))
}

#[test]
fn each_answer_is_the_servers_and_a_common_start_is_read_once() {
    let of_text = |seed| json!({"prompt": ([ids(0, 200), ids(seed, 5)].concat()), "temperature": 0, "logprobs": 1});
    let mut requests = Vec::from_iter((1..30).map(|seed| (TEXT, of_text(seed))));
    requests.push((CHAT, chat(json!({"model": "gpt-4o", "max_tokens": 9, "temperature": 1, "seed": 3}))));
    let text: String = requests.iter().enumerate().map(|(at, (url, body))| line(at.to_string(), url, body)).collect();
    let server = Server::start(&["dense"]);
    for saved in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n\r\n").trim_end())] {
        let job = Job::new(saved);
        let report = job.run("dense");
        assert!(
            report["failed"] == 0 && report["peak_rss_bytes"].as_u64() <= report["planned_bytes"].as_u64(),
            "{report}"
        );
        let answers = job.answers();
        assert_eq!(answers.len(), requests.len());
        let mut cached_tokens = 0;
        for answer in answers {
            let (url, body) = &requests[answer["custom_id"].as_str().unwrap().parse::<usize>().unwrap()];
            let response = &answer["response"];
            assert_eq!(json!([response["status_code"], answer["error"]]), json!([200, null]));
            assert_eq!(response["body"]["choices"], server.ask(url, body)["choices"]);
            cached_tokens += response["body"]["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        }
        assert!(cached_tokens >= 28 * 192, "{cached_tokens}");
    }
}

#[test]
fn a_bad_line_gets_its_own_error_once() {
    let good = json!({"prompt": "E", "temperature": 0});
    let bad = [
        ("{\"custom_id\": \n".into(), "not a JSON object"),
        ("[\"a\"]\n".into(), "not a JSON object"),
        ("null\n".into(), "not a JSON object"),
        ("null\n".into(), "not a JSON object"),
        (line(Value::Null, TEXT, &good), "`custom_id` is required"),
        (line("good", TEXT, &good), "same `custom_id`"),
        (line("url", "/v1/memory", &good), "`url`"),
        (line("body", TEXT, &json!("E")), "`body`"),
        (line("stream", TEXT, &json!({"prompt": "E", "stream": true})), "`stream`"),
        (line("long", TEXT, &json!({"prompt": vec![1; 5000]})), "too long"),
    ];
    let text: String = bad.iter().map(|(line, _)| line.as_str()).collect();
    let job = Job::new([line("good", TEXT, &good).as_bytes(), text.as_bytes(), b"{\"custom_id\": \"\xff\"}"].concat());
    for earlier in [0, bad.len() + 2] {
        let report = job.run("scripted");
        assert_eq!(json!([report["failed"], report["earlier"]]), json!([bad.len() + 1, earlier]));
    }
    let by_line = BTreeMap::from_iter(
        job.answers().into_iter().map(|answer| (answer["error"]["line"].as_u64().unwrap_or(1), answer)),
    );
    assert_eq!((job.answers().len(), by_line.len()), (bad.len() + 2, bad.len() + 2));
    assert_eq!(by_line[&1]["response"]["body"]["choices"][0]["text"], "ND!");
    for (number, (_, words)) in (2..).zip(bad) {
        assert!(by_line[&number]["error"]["message"].as_str().unwrap().contains(words), "{}", by_line[&number]);
    }
}

#[test]
fn after_a_kill_or_a_cut_nothing_is_lost_or_repeated() {
    const LINES: usize = 400;
    let body = |at: usize| json!({"prompt": "#", "temperature": 0, "max_tokens": 100 + at % 50});
    let job = Job::new((0..LINES).map(|at| line(at, TEXT, &body(at))).collect::<String>());
    let mut child = job.command("scripted").spawn().unwrap();
    while fs::metadata(&job.out).map_or(0, |file| file.len()) < 2000 {
        std::thread::yield_now();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let written = fs::read(&job.out).unwrap();
    let first_end = written.iter().position(|&byte| byte == b'\n').unwrap();
    for kept in [written.len(), first_end, first_end + 40, 5] {
        fs::write(&job.out, &written[..kept]).unwrap();
        assert!(job.run("scripted")["earlier"].as_u64().unwrap() < LINES as u64);
        let whole = written[..kept].iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
        assert!(fs::read(&job.out).unwrap().starts_with(&written[..whole]));
        let mut answered =
            Vec::from_iter(job.answers().iter().map(|answer| answer["custom_id"].as_u64().unwrap() as usize));
        answered.sort_unstable();
        assert_eq!(answered, Vec::from_iter(0..LINES));
    }
}

#[test]
fn an_output_that_is_something_else_is_left_alone() {
    let job = Job::new(line("a", TEXT, &json!({"prompt": "E"})));
    job.run("scripted");
    job.is_refused("dense", "another model or to another request");
    fs::write(&job.input, line("a", TEXT, &json!({"prompt": "N"}))).unwrap();
    job.is_refused("scripted", "another model or to another request");
    for notes in ["my notes", "my notes\n"] {
        fs::write(&job.out, notes).unwrap();
        job.is_refused("scripted", "line 1");
    }
    fs::write(&job.out, "").unwrap();
    let held = fs::File::open(&job.out).unwrap();
    held.lock().unwrap();
    job.is_refused("scripted", "another `tare batch`");
    Job { out: job.input.clone(), ..job }.is_refused("scripted", "is the input");
}

#[test]
fn images_are_answered_as_by_the_server_and_a_damaged_one_fails_only_its_line() {
    let model = "vision/qwen3.5";
    let cut = json!([{"role": "user", "content": [image_part(&picture("plain.png")[..200])]}]);
    let chats = [cut].into_iter().chain(cases("qwen3.5").into_iter().map(|case| case.messages));
    let bodies = Vec::from_iter(chats.map(|messages| json!({"messages": messages, "temperature": 0, "max_tokens": 8})));
    let job = Job::new(String::from_iter(bodies.iter().enumerate().map(|(at, body)| line(at.to_string(), CHAT, body))));
    job.run(model);

    let server = Server::start(&[model]);
    let answers = job.answers();
    assert_eq!(answers.len(), bodies.len());
    for answer in answers {
        let response = &answer["response"];
        match answer["custom_id"].as_str().unwrap().parse::<usize>().unwrap() {
            0 => assert_eq!(response["status_code"], 400),
            at => assert_eq!(response["body"]["choices"], server.ask(CHAT, &bodies[at])["choices"]),
        }
    }
}
