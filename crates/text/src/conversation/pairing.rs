//! Puts each tool's result in the place of its call. Templates show no ids, so a model pairs the two by their order.

use serde_json::{Value, json};

/// Stands for the result of a call that has none, where a later call's result would otherwise be taken for it.
const NO_RESULT: &str = "[This call gave no result.]";

pub(crate) fn is_result(message: &Value) -> bool {
    matches!(message["role"].as_str(), Some("tool" | "function" | "ipython"))
}

pub(crate) fn calls_of(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

/// The messages, with each that has calls followed by their results, in the calls' order.
pub(crate) fn pair(messages: Vec<Value>) -> Vec<Value> {
    let mut paired = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(message) = messages.next() {
        if calls_of(&message).is_empty() {
            paired.push(message);
            continue;
        }
        // Some clients keep each call, or the text after the calls, as a message of its own.
        let mut replies = vec![message];
        while let Some(reply) = messages.next_if(|next| next["role"] == "assistant") {
            replies.push(reply);
        }
        let mut following = Vec::new();
        while let Some(other) = messages.next_if(|next| next["role"] != "assistant") {
            following.push(other);
        }
        let mut results = take_results(&replies, &mut following).into_iter();
        let has_text_between = replies.iter().any(|reply| calls_of(reply).is_empty());
        let mut unplaced = Vec::new();
        for reply in replies {
            let own: Vec<Option<Value>> = results.by_ref().take(calls_of(&reply).len()).collect();
            let answered = own.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
            let filled = own.into_iter().zip(calls_of(&reply)).take(answered);
            unplaced.extend(filled.map(|(result, call)| result.unwrap_or_else(|| no_result(call))));
            paired.push(reply);
            if !has_text_between {
                paired.append(&mut unplaced);
            }
        }
        paired.append(&mut unplaced);
        paired.extend(following.into_iter().filter(|message| !message.is_null()));
    }
    paired
}

/// The result of each call in `replies`, found by its id, else by its function's name, else by its place. Each leaves a
/// null in `following`.
fn take_results(replies: &[Value], following: &mut [Value]) -> Vec<Option<Value>> {
    let calls: Vec<&Value> = replies.iter().flat_map(calls_of).collect();
    let ways: [fn(&Value, &Value) -> bool; 3] = [
        |call, result| !call["id"].is_null() && call["id"] == result["tool_call_id"],
        |call, result| lacks_id(call, result) && call["function"]["name"] == result["name"],
        lacks_id,
    ];
    let mut results = vec![None; calls.len()];
    for belongs in ways {
        for message in following.iter_mut().filter(|message| is_result(message)) {
            if let Some(index) = (0..calls.len()).find(|&at| results[at].is_none() && belongs(calls[at], message)) {
                results[index] = Some(message.take());
            }
        }
    }
    results
}

fn lacks_id(call: &Value, result: &Value) -> bool {
    [&call["id"], &result["tool_call_id"]].into_iter().any(|id| id.is_null() || id == "")
}

fn no_result(call: &Value) -> Value {
    json!({"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": NO_RESULT})
}
