//! A client that holds chats of random tokens, and notes each prompt that it sends.

use std::ops::Range;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tare_engine::Tokenizer;

/// The fixtures' tokens for the letters, which spell no markup.
const LETTERS: &str = "a b c d e f g h i j k l m n o p q r s t u v w x y z";

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub system_tokens: usize,
    /// On average. Each message has from half as many to half as many again.
    pub message_tokens: usize,
    /// Questions in a stretch of the main conversation.
    pub turns: usize,
}

/// A prompt, and the reply that the model is made to write.
pub struct Exchange {
    pub prompt: Vec<u32>,
    pub reply: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone)]
pub(super) struct Message {
    pub role: Role,
    pub thinking: Vec<u32>,
    pub text: Vec<u32>,
}

pub(super) struct Client {
    pub sizes: Sizes,
    pub exchanges: Vec<Exchange>,
    random: StdRng,
    letters: Vec<u32>,
    /// What starts a message of each [`Role`], in their order.
    headers: Vec<Vec<u32>>,
    closer: Vec<u32>,
}

impl Client {
    pub fn new(tokenizer: &Tokenizer, sizes: Sizes, seed: u64) -> Result<Self> {
        let (headers, closer) = if tokenizer.speaks_harmony() {
            let roles = ["system", "user", "assistant", "functions.f"];
            (roles.map(|role| format!("<|start|>{role}<|message|>")), "<|end|>")
        } else {
            let roles = ["system\n", "user\n", "assistant\n", "user\n<tool_response>\n"];
            (roles.map(|role| format!("<|im_start|>{role}")), "<|im_end|>\n")
        };
        let mut letters = Vec::new();
        for letter in LETTERS.split(' ') {
            letters.extend(tokenizer.encode(letter)?);
        }
        Ok(Self {
            sizes,
            exchanges: Vec::new(),
            random: StdRng::seed_from_u64(seed),
            letters,
            headers: headers.iter().map(|header| tokenizer.encode(header)).collect::<Result<_, _>>()?,
            closer: tokenizer.encode(closer)?,
        })
    }

    pub fn pick(&mut self, range: Range<usize>) -> usize {
        self.random.random_range(range)
    }

    pub fn text(&mut self, tokens: usize) -> Vec<u32> {
        (0..tokens).map(|_| self.letters[self.random.random_range(0..self.letters.len())]).collect()
    }

    fn text_of_about(&mut self, tokens: usize) -> Vec<u32> {
        let tokens = self.pick(tokens / 2..tokens * 3 / 2);
        self.text(tokens)
    }

    pub fn message(&mut self, role: Role) -> Message {
        Message { role, thinking: Vec::new(), text: self.text_of_about(self.sizes.message_tokens) }
    }

    pub fn new_chat(&mut self, system_tokens: usize) -> Vec<Message> {
        vec![Message { role: Role::System, thinking: Vec::new(), text: self.text(system_tokens) }]
    }

    /// Adds so many questions to a chat, each with its reply.
    pub fn take_turns(&mut self, chat: &mut Vec<Message>, turns: usize) {
        for _ in 0..turns {
            chat.push(self.message(Role::User));
            self.ask(chat);
        }
    }

    /// Sends a chat, and adds the reply to it.
    pub fn ask(&mut self, chat: &mut Vec<Message>) {
        let reply = self.message(Role::Assistant);
        self.send(chat, reply);
    }

    /// The same, for a reply that first thinks for twice as long as it speaks.
    pub fn ask_with_thinking(&mut self, chat: &mut Vec<Message>) {
        let mut reply = self.message(Role::Assistant);
        reply.thinking = self.text_of_about(2 * self.sizes.message_tokens);
        self.send(chat, reply);
    }

    fn send(&mut self, chat: &mut Vec<Message>, reply: Message) {
        let mut prompt = Vec::new();
        for message in chat.iter() {
            for part in [&self.headers[message.role as usize], &message.thinking, &message.text, &self.closer] {
                prompt.extend(part);
            }
        }
        prompt.extend(&self.headers[Role::Assistant as usize]);
        self.exchanges.push(Exchange { prompt, reply: [&reply.thinking[..], &reply.text].concat() });
        chat.push(reply);
    }
}
