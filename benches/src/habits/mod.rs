//! Agents' habits, replayed through a scheduler, to count the prompt tokens that a model has to read.
//!
//! Replies are scripted, so the counts depend on a model's kinds of layer and not on its weights.

mod client;
mod replay;

use self::client::{Client, Role};
pub use self::client::{Exchange, Sizes};
pub use self::replay::{Replayed, Replayer};

/// A model with snapshots may read this many times the tokens that a dense model reads.
pub const MOST_RATIO: f64 = 1.25;

/// One way in which a client's prompts follow from its earlier ones.
pub struct Habit {
    pub name: &'static str,
    act: fn(&mut Client),
}

pub const HABITS: [Habit; 14] = [
    Habit { name: "sub-agents", act: sub_agents },
    Habit { name: "sub-agents, one system prompt", act: sub_agents_with_one_system_prompt },
    Habit { name: "sub-agents, six at once", act: sub_agents_at_once },
    Habit { name: "sub-agents, long-running", act: long_sub_agents },
    Habit { name: "edit: any message", act: edits_of_any_message },
    Habit { name: "edit: three questions back", act: edits_three_questions_back },
    Habit { name: "edit: the last question", act: edits_of_the_last_question },
    Habit { name: "edit: a reminder removed", act: reminders_removed },
    Habit { name: "edit: old results cleared", act: old_results_cleared },
    Habit { name: "edit: the system prompt's end", act: edits_of_the_system_prompt },
    Habit { name: "edit: a call reformatted", act: calls_reformatted },
    Habit { name: "compaction", act: compaction },
    Habit { name: "thinking dropped at once", act: thinking_dropped_at_once },
    Habit { name: "thinking dropped after calls", act: thinking_dropped_after_calls },
];

/// A main agent hands work to four sub-agents in turn, each with a system prompt of its own, and then goes on.
fn sub_agents(client: &mut Client) {
    let mut main = client.new_chat(client.sizes.system_tokens);
    client.take_turns(&mut main, client.sizes.turns);
    for _ in 0..4 {
        let mut agent = client.new_chat(client.sizes.system_tokens / 8);
        client.take_turns(&mut agent, 4);
    }
    client.take_turns(&mut main, 2);
}

fn sub_agents_with_one_system_prompt(client: &mut Client) {
    let start = client.new_chat(client.sizes.system_tokens);
    let mut main = start.clone();
    client.take_turns(&mut main, client.sizes.turns);
    for _ in 0..2 {
        for _ in 0..4 {
            client.take_turns(&mut start.clone(), 4);
        }
        client.take_turns(&mut main, 1);
    }
}

/// There are more of them than slots.
fn sub_agents_at_once(client: &mut Client) {
    let mut main = client.new_chat(client.sizes.system_tokens);
    client.take_turns(&mut main, 3);
    let mut agents = vec![client.new_chat(client.sizes.system_tokens / 8); 6];
    for _ in 0..4 {
        for agent in &mut agents {
            client.take_turns(agent, 1);
        }
    }
    client.take_turns(&mut main, 2);
}

fn long_sub_agents(client: &mut Client) {
    let mut main = client.new_chat(client.sizes.system_tokens);
    client.take_turns(&mut main, client.sizes.turns);
    client.sizes.message_tokens /= 4;
    for _ in 0..5 {
        let mut agent = client.new_chat(client.sizes.system_tokens / 16);
        client.take_turns(&mut agent, 16);
    }
    client.take_turns(&mut main, 1);
}

fn edits_of_any_message(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    client.take_turns(&mut chat, 2);
    for _ in 0..2 * client.sizes.turns {
        let edited = client.pick(1..chat.len());
        let place = client.pick(0..chat[edited].text.len());
        chat[edited].text.insert(place, client.text(1)[0]);
        client.take_turns(&mut chat, 1);
    }
}

fn edits_three_questions_back(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    client.take_turns(&mut chat, 3);
    for _ in 0..2 * client.sizes.turns {
        let edited = chat.len() - 6;
        chat[edited].text.extend(client.text(4));
        client.take_turns(&mut chat, 1);
    }
}

/// Each question is taken back, with its reply, and put in other words.
fn edits_of_the_last_question(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    for _ in 0..client.sizes.turns {
        client.take_turns(&mut chat, 1);
        chat.truncate(chat.len() - 2);
        client.take_turns(&mut chat, 1);
    }
}

/// Only the latest question ends with a reminder.
fn reminders_removed(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    let reminder = client.text(client.sizes.message_tokens / 3);
    for _ in 0..2 * client.sizes.turns {
        let mut question = client.message(Role::User);
        let own_tokens = question.text.len();
        question.text.extend(&reminder);
        chat.push(question);
        let asked = chat.len() - 1;
        client.ask(&mut chat);
        chat[asked].text.truncate(own_tokens);
    }
}

/// A stub takes the place of every tool's result but the last three.
fn old_results_cleared(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    let stub = client.text(8);
    client.take_turns(&mut chat, 1);
    for _ in 0..2 * client.sizes.turns {
        chat.push(client.message(Role::Tool));
        for old in chat.iter_mut().rev().filter(|message| message.role == Role::Tool).skip(3) {
            old.text.clone_from(&stub);
        }
        client.ask(&mut chat);
    }
}

/// The time is written near the end of the system prompt.
fn edits_of_the_system_prompt(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    let place = chat[0].text.len() * 9 / 10;
    for _ in 0..client.sizes.turns {
        chat[0].text[place..place + 4].copy_from_slice(&client.text(4));
        client.take_turns(&mut chat, 1);
    }
}

/// A long reply comes back with its last tokens written otherwise.
fn calls_reformatted(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    chat.push(client.message(Role::User));
    for _ in 0..client.sizes.turns {
        client.ask_with_thinking(&mut chat);
        let reply = chat.last_mut().expect("it has just been written");
        reply.text.truncate(reply.text.len() - 4);
        chat.push(client.message(Role::Tool));
    }
}

/// The model is asked for a summary, which then takes the place of all but the latest turn.
fn compaction(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    for _ in 0..3 {
        client.take_turns(&mut chat, client.sizes.turns);
        let latest_turn = chat[chat.len() - 2..].to_vec();
        client.take_turns(&mut chat, 1);
        let mut summary = chat.pop().expect("it has just been written");
        summary.role = Role::User;
        chat.truncate(1);
        chat.push(summary);
        chat.extend(latest_turn);
    }
    client.take_turns(&mut chat, 2);
}

fn thinking_dropped_at_once(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    for _ in 0..client.sizes.turns {
        chat.push(client.message(Role::User));
        client.ask_with_thinking(&mut chat);
        chat.iter_mut().for_each(|message| message.thinking.clear());
    }
}

/// Thinking stays through a question's calls, and goes at the next question.
fn thinking_dropped_after_calls(client: &mut Client) {
    let mut chat = client.new_chat(client.sizes.system_tokens);
    for _ in 0..3 {
        chat.push(client.message(Role::User));
        client.ask_with_thinking(&mut chat);
        for _ in 0..client.sizes.turns / 2 {
            chat.push(client.message(Role::Tool));
            client.ask_with_thinking(&mut chat);
        }
        chat.iter_mut().for_each(|message| message.thinking.clear());
    }
}

#[cfg(test)]
mod tests {
    use super::{HABITS, MOST_RATIO, Replayer, Sizes};

    /// A short system prompt, so that it hides little of what is read again.
    const SMALL: Sizes = Sizes { system_tokens: 600, message_tokens: 150, turns: 6 };

    fn reads_nearly_what_a_dense_model_does(fixture: &str) {
        let dense = Replayer::of_fixture("dense").unwrap();
        let model = Replayer::of_fixture(fixture).unwrap();
        for habit in &HABITS {
            let exchanges = model.exchanges(habit, SMALL, 1).unwrap();
            let read = model.replay(&exchanges).unwrap().read_tokens;
            let least = dense.replay(&exchanges).unwrap().read_tokens;
            assert!(read as f64 <= MOST_RATIO * least as f64, "{}: {read} against {least}", habit.name);
        }
    }

    #[test]
    fn a_hybrid_reads_nearly_what_a_dense_model_does() {
        reads_nearly_what_a_dense_model_does("hybrid");
    }

    #[test]
    fn so_does_a_model_with_small_windows() {
        reads_nearly_what_a_dense_model_does("gpt-oss-bf16");
    }
}
