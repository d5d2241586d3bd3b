//! Times each drafter against none, on real weights, and fails if a token differs.
//!
//!     target/release/speculation MODEL DRAFT_MODEL [TURNS] [WORD]
//!
//! A turn writes one greedy reply with the drafter and one without, in a new engine each. With a word, only the rows whose
//! label has it are run.

use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use tare_benches::{FEWEST_TURNS, Ratio};
use tare_engine::{Chat, Completion, Device, Draft, Engine, Guesses, Options, Request, Source, Spec, Tokenizer};

const REPLY_TOKENS: usize = 160;

const PASSAGE: &str = "The harbour was built in three stages. First a wall of loose stone was tipped from barges until it \
    stood above the highest tide. Two summers later the town raised the money for a quay, and masons faced the inner side \
    with granite. The last stage, a lighthouse at the end of the wall, took longest, because every winter the sea carried \
    off whatever had been left unfinished. When the lamp was lit at last, the fishing fleet had already moved north to \
    follow the herring, and for thirty years the only regular visitor was a boat that brought coal and took away slate. \
    Today the basin is full of yachts, and the keeper's house sells ice cream.";

const FILE: &str = "def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, count, price = line.strip().split(\",\")
            orders.append({\"name\": name, \"count\": int(count), \"price\": float(price)})
    return orders


def total_price(orders):
    total = 0.0
    for order in orders:
        total += order[\"count\"] * order[\"price\"]
    return total


def largest_order(orders):
    best = None
    for order in orders:
        if best is None or order[\"count\"] > best[\"count\"]:
            best = order
    return best";

fn open(name: &str) -> Result<Spec> {
    Ok(Spec::read(&Source::parse(name)?.fetch(&mut |_, _, _| ())?)?)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [model, small, rest @ ..] = &arguments[..] else {
        anyhow::bail!("usage: speculation MODEL DRAFT [TURNS] [WORD]")
    };
    let turns = rest.first().map_or(Ok(FEWEST_TURNS), |turns| turns.parse()).context("TURNS is a count")?;
    ensure!(turns >= FEWEST_TURNS, "an interval needs at least {FEWEST_TURNS} turns");
    let spec = open(model)?;
    let small = Draft::Model(open(small)?.into());
    let tokenizer = Tokenizer::load(&spec)?;

    let repeat = format!("Repeat this passage word for word.\n\n{PASSAGE}");
    let edit = format!("Rename `total_price` to `sum_prices`, and give back the whole file.\n\n```python\n{FILE}\n```");
    let code =
        "Write a Python class for a singly linked list, with append, prepend, delete and find. Give only the code.";
    let prose = "Write a short story about a woman who inherits a bakery in a town that she has never seen.";
    let rows = [
        ("repeat, n-grams", &*repeat, &Draft::Ngram, 2.5),
        ("edit, n-grams", &edit, &Draft::Ngram, 2.5),
        ("code, draft model", code, &small, 1.3),
        ("prose, n-grams", prose, &Draft::Ngram, 0.97),
        ("prose, draft model", prose, &small, 0.97),
    ];
    println!("{:<20}{:>8}{:>16}{:>8}  95% interval, {turns} turns", "", "plain/s", "accepted", "ratio");
    for (label, text, draft, target) in
        rows.into_iter().filter(|row| rest.get(1).is_none_or(|word| row.0.contains(word)))
    {
        let mut chat = Chat::default();
        chat.push("user", text);
        let prompt = tokenizer.chat_prompt(&chat)?;
        let reply = |draft: &Draft| -> Result<(Completion, Guesses)> {
            let options = Options { device: Device::Cpu, ..Options::default() };
            let mut engine = Engine::builder(&spec).options(options).draft(draft.clone()).load()?;
            engine.finish_packing()?;
            let mut sequence = engine.sequence()?;
            let request = Request { max_tokens: Some(REPLY_TOKENS), ..Request::default() };
            let go_on = |_: &_| ControlFlow::Continue(());
            Ok(engine.generate_counting_guesses(&mut sequence, &tokenizer, &prompt, &request, go_on)?)
        };
        let mut pairs = Vec::new();
        let mut guesses = Guesses::default();
        for turn in 0..turns {
            let mut order = [&Draft::Off, draft];
            order.rotate_left(turn % 2);
            let mut replies = [reply(order[0])?, reply(order[1])?];
            replies.rotate_left(turn % 2);
            ensure!(replies[0].0.reply == replies[1].0.reply, "{label}: guessing changed the reply");
            guesses += replies[1].1;
            pairs.push(replies.map(|(completion, _)| completion.decode.tokens_per_s()));
        }
        let Ratio { estimate, low, high } = Ratio::of(&pairs);
        let plain = pairs.iter().map(|pair| pair[0]).sum::<f64>() / turns as f64;
        let kept = format!("{} of {}", guesses.accepted_tokens / turns, guesses.drafted_tokens / turns);
        println!("{label:<20}{plain:>8.1}{kept:>16}{estimate:>8.2}  {low:.2} to {high:.2}; the target is {target}");
    }
    Ok(())
}
