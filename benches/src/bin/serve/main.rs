//! Holds `tare serve` to its targets, and fails if it misses one.
//!
//!     cargo build --release -p tare -p tare-benches
//!     target/release/serve streams MODEL   one stream against `tare bench`, and four against one
//!     target/release/serve paging MODEL    decode in the pool against a cache of its own, at two depths
//!     target/release/serve prefix MODEL    eight conversations on one long prompt against one, and that one after a restart
//!     target/release/serve soak MODEL      10,000 mixed requests in a pool that is too small, and the peak against the plan
//!     target/release/serve swaps FOLDER    2,000 mixed requests to a folder's GGUFs, of which two fit, and a swap against `tare run`

mod client;
mod paging;
mod soak;
mod swaps;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use tare_benches::median;

use crate::client::{Server, TOPICS, decode_rate, greedy, in_parallel};

const ROUNDS: usize = 5;
const REPLY_TOKENS: usize = 64;
const PREFIX_TOKENS: usize = 8000;
const SUFFIX_TOKENS: usize = 16;
const CONVERSATIONS: usize = 8;

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [part, model] if part == "streams" => streams(model),
        [part, model] if part == "paging" => paging::measure(model),
        [part, model] if part == "prefix" => prefix(model),
        [part, model] if part == "soak" => soak::run(model),
        [part, folder] if part == "swaps" => swaps::run(folder),
        _ => bail!("usage: serve streams|paging|prefix|soak MODEL, or serve swaps FOLDER"),
    }
}

fn streams(model: &str) -> Result<()> {
    let server = Server::start(&[model, "--slots", "4", "--ctx", "4096", "--draft", "off"])?;
    let prompts = [0, 1, 2, 3].map(|index| format!("{} is known for many things, among them", TOPICS[index]));
    // With its prompt already read, a request's time is all decode steps: one for each token after the first.
    let rate = |prompts: &[String]| -> Result<f64> {
        prompts.iter().try_for_each(|prompt| server.text(&greedy(prompt.as_str(), 1)).map(drop))?;
        let started = Instant::now();
        in_parallel(prompts.len(), |index| {
            let mut request = greedy(prompts[index].as_str(), REPLY_TOKENS);
            request["ignore_eos"] = true.into();
            server.streamed_text(request).map(drop)
        })?;
        Ok((prompts.len() * (REPLY_TOKENS - 1)) as f64 / started.elapsed().as_secs_f64())
    };
    let round = |_| {
        let alone = decode_rate(model, REPLY_TOKENS)?;
        Ok([alone, rate(&prompts[..1])?, rate(&prompts)?])
    };
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let [alone, one, four] = [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    println!("tare bench: {alone:.1} tokens a second");
    println!("one stream: {one:.1}, {:.2} times tare bench", one / alone);
    println!("four streams: {four:.1}, {:.2} times one", four / one);
    ensure!(one >= 0.95 * alone, "one stream is over 5% slower than tare bench");
    ensure!(four >= 2.0 * one, "four streams give less than twice one");
    Ok(())
}

fn prefix(model: &str) -> Result<()> {
    // In a new server: the seconds until each of so many conversations has its first token, and the cache that they take.
    let first_tokens = |conversations: usize, flags: &[&str]| -> Result<(f64, f64)> {
        let server = Server::start(&[&[model, "--slots", "8", "--cache-tokens", "16k"], flags].concat())?;
        let started = Instant::now();
        in_parallel(conversations, |index| {
            let suffix = (0..SUFFIX_TOKENS).map(|at| 1 + index + at);
            let prompt: Vec<_> = (0..PREFIX_TOKENS).map(|at| at * 7 % 251).chain(suffix).collect();
            server.text(&greedy(prompt, 1)).map(drop)
        })?;
        let seconds = started.elapsed().as_secs_f64();
        // The ledger follows the last reply.
        std::thread::sleep(Duration::from_millis(200));
        let pages = server.figure("/models/0/ledger/pages/idle")?;
        Ok((seconds, pages * server.figure("/models/0/plan/page_bytes")?))
    };
    let (one_s, one_bytes) = first_tokens(1, &[])?;
    let (all_s, all_bytes) = first_tokens(CONVERSATIONS, &[])?;
    println!("one conversation: {one_s:.2} s, {:.0} MB of pages", one_bytes / 1e6);
    println!(
        "{CONVERSATIONS} at once: {:.2} times as long, {:.2} times the pages",
        all_s / one_s,
        all_bytes / one_bytes
    );

    let folder = tempfile::tempdir()?;
    let on_disk = ["--cache-dir", folder.path().to_str().context("the temporary folder's name is not UTF-8")?];
    let (writing_s, _) = first_tokens(1, &on_disk)?;
    let restarted_s = median((0..ROUNDS).map(|_| Ok(first_tokens(1, &on_disk)?.0)).collect::<Result<_>>()?);
    println!(
        "with --cache-dir: {writing_s:.2} s; after a restart {restarted_s:.3} s, {:.0} times sooner",
        one_s / restarted_s
    );
    ensure!(all_s < 1.3 * one_s && all_bytes < 1.3 * one_bytes, "together they take 1.3 times one, or more");
    ensure!(one_s >= 20.0 * restarted_s, "after a restart it is less than 20 times sooner");
    Ok(())
}
