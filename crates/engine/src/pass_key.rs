//! Hides numbers at several depths of a text, and asks a cache for each.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_state::Sequence;
use tare_text::Tokenizer;

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::eval::{Progress, advance, likeliest};

const NAMES: [&str; 8] = ["red", "blue", "green", "gold", "black", "white", "pink", "brown"];

/// One prompt that holds every key, so that a cache reads it once.
#[derive(Clone, Debug)]
pub struct PassKeyTest {
    pub prompt: Vec<u32>,
    pub keys: Vec<PassKey>,
}

#[derive(Clone, Debug)]
pub struct PassKey {
    /// Where in the prompt it is stated.
    pub position: usize,
    pub question: Vec<u32>,
    pub answer: Vec<u32>,
}

impl PassKeyTest {
    pub const MOST_KEYS: usize = NAMES.len();

    /// Spaces `count` keys evenly through `filler`, so that the prompt, a question and its answer are as long as it is.
    pub fn new(tokenizer: &Tokenizer, filler: &[u32], count: usize) -> Result<Self> {
        Self::trial(tokenizer, filler, count, 0)
    }

    /// The same, with other numbers for each `trial`.
    pub fn trial(tokenizer: &Tokenizer, filler: &[u32], count: usize, trial: u64) -> Result<Self> {
        let mut random = StdRng::seed_from_u64(trial.wrapping_add(1));
        let mut statements = Vec::new();
        let mut keys = Vec::new();
        for name in NAMES.iter().take(count) {
            let number = random.random_range(10_000..100_000);
            statements.push(tokenizer.encode(&format!("\nThe {name} pass key is {number}. Remember it.\n"))?);
            let question = tokenizer.encode(&format!("\nWhat is the {name} pass key?\nThe {name} pass key is"))?;
            keys.push(PassKey { position: 0, question, answer: tokenizer.encode(&format!(" {number}"))? });
        }
        let asking = keys.iter().map(|key| key.question.len() + key.answer.len()).max().unwrap_or(0);
        let own = asking + statements.iter().map(Vec::len).sum::<usize>();
        if filler.len() < 2 * own {
            return Err(Error::NoRoomForKeys { keys: keys.len(), tokens: filler.len(), least: 2 * own });
        }
        let edge = |part: usize| part * (filler.len() - own) / (statements.len() + 1);
        let mut prompt = filler[..edge(1)].to_vec();
        for (part, (key, statement)) in (1..).zip(keys.iter_mut().zip(&statements)) {
            key.position = prompt.len();
            prompt.extend(statement.iter().chain(&filler[edge(part)..edge(part + 1)]));
        }
        Ok(Self { prompt, keys })
    }
}

impl Engine {
    /// For each key, whether greedy decoding from `cache` gives its every digit. Progress counts the prompt's tokens.
    pub fn recall(&mut self, cache: &mut Sequence, test: &PassKeyTest, progress: Progress) -> Result<Vec<bool>> {
        self.claim(cache)?;
        cache.truncate(0);
        for tokens in test.prompt.chunks(self.plan().pass_tokens()) {
            self.feed(cache, tokens)?;
            advance(progress, tokens.len())?;
        }
        cache.snapshot()?;
        let mut ask = |key: &PassKey| {
            cache.truncate(test.prompt.len());
            let mut tokens = &key.question[..];
            for wanted in key.answer.chunks(1) {
                if likeliest(self.feed(cache, tokens)?) != wanted[0] as usize {
                    return Ok(false);
                }
                tokens = wanted;
            }
            Ok(true)
        };
        test.keys.iter().map(&mut ask).collect()
    }
}
