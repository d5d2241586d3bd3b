//! Finds where a conversation's later prompts will part from this one, from its turns in Qwen's markup,
//! `<|im_start|>ROLE\nTEXT<|im_end|>`, or in Harmony.
//!
//! A template writes a past reply otherwise than the model did. It drops the thinking, at once or when the user asks the
//! next question, and a client may trim or reformat the rest.

pub(crate) const TURN_OPEN: &str = "<|im_start|>";
/// Opens a user's turn that holds only results of calls.
const RESULTS: &str = "user\n<tool_response>";
/// Enough to spell either that or a role, even a byte at a time.
const HEAD_TOKENS: usize = RESULTS.len();

/// The edges of earlier turns than so many are left out.
const MOST_TURNS: usize = 64;
/// `<|im_end|>` and its newline, and a token of text that more text may merge with.
const CLOSING_TOKENS: usize = 3;

struct Turn {
    /// The start of what follows the opening token.
    head: String,
    /// The position of that token.
    start: usize,
    /// The position after the role. The newline is left out, since the turn's text may join it in one token.
    after_role: usize,
}

/// The first four are the start of the reply, the end of the system prompt, the start of the first reply to the latest
/// question, and the start of that question; the first stands in for any that the prompt lacks. Then come the start of each
/// turn and the end of the one before it, from the last turn back, for a client that edits its history.
pub(crate) fn find(prompt: &[u32], opener: u32, decode: impl Fn(&[u32]) -> String) -> Vec<usize> {
    let turn = |at: usize| {
        let head = &prompt[at + 1..prompt.len().min(at + 1 + HEAD_TOKENS)];
        let role_tokens = head.chunks(1).position(|token| decode(token).contains(['\n', ' ', '<']));
        let role_tokens = role_tokens.unwrap_or(if decode(head) == "assistant" { head.len() } else { 0 });
        Turn { head: decode(head), start: at, after_role: at + 1 + role_tokens }
    };
    let openings = || (0..prompt.len()).filter(|&at| prompt[at] == opener);
    let Some(reply) = openings().next_back().map(turn) else { return Vec::new() };
    let is_system = |turn: &Turn| turn.head.starts_with("system") || turn.head.starts_with("developer");
    let has_system = openings().next().is_some_and(|first| is_system(&turn(first)));
    let after_system = if has_system { openings().map(turn).find(|turn| !is_system(turn)) } else { None };
    let is_question = |turn: &Turn| turn.head.starts_with("user") && !turn.head.starts_with(RESULTS);
    let first_reply = openings().rev().map(turn).take_while(|turn| !is_question(turn)).last();
    let question = openings().rev().map(turn).find(is_question);

    let mut forks = vec![reply.after_role];
    for named in [after_system, first_reply, question] {
        forks.push(named.as_ref().unwrap_or(&reply).after_role);
    }
    for turn in openings().rev().take(MOST_TURNS).filter(|&at| at > 0).map(turn) {
        forks.extend([turn.after_role, turn.start.saturating_sub(CLOSING_TOKENS)]);
    }
    forks.into_iter().map(|fork| fork.min(prompt.len() - 1)).collect()
}
