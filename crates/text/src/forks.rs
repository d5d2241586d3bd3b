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

struct Turn {
    /// The start of what follows the opening token.
    head: String,
    /// The position after the role. The newline is left out, since the turn's text may join it in one token.
    after_role: usize,
}

pub(crate) fn find(prompt: &[u32], opener: u32, decode: impl Fn(&[u32]) -> String) -> Vec<usize> {
    let turn = |at: usize| {
        let head = &prompt[at + 1..prompt.len().min(at + 1 + HEAD_TOKENS)];
        let role_tokens = head.chunks(1).position(|token| decode(token).contains(['\n', ' ', '<']));
        let role_tokens = role_tokens.unwrap_or(if decode(head) == "assistant" { head.len() } else { 0 });
        Turn { head: decode(head), after_role: at + 1 + role_tokens }
    };
    let openings = || (0..prompt.len()).filter(|&at| prompt[at] == opener);
    let reply = openings().next_back().map(turn);
    let is_system = |turn: &Turn| turn.head.starts_with("system") || turn.head.starts_with("developer");
    let after_system = openings().map(turn).find(|turn| !is_system(turn));
    let has_system = openings().next().is_some_and(|first| is_system(&turn(first)));
    let is_question = |turn: &Turn| turn.head.starts_with("user") && !turn.head.starts_with(RESULTS);
    let first_reply = openings().rev().map(turn).take_while(|turn| !is_question(turn)).last();
    let forks = [reply, after_system.filter(|_| has_system), first_reply];
    forks.into_iter().flatten().map(|turn| turn.after_role.min(prompt.len() - 1)).collect()
}
