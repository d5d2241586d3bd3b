//! How much memory a chat template may use.
//!
//! A template is a program that comes with a model. Fuel bounds its steps, but one step can double a string, and the
//! interpreter has no limit for that. Only an allocator sees it, so a program that loads strangers' models reports its
//! allocations to [`template_overdraws`].

use std::cell::Cell;

use serde_json::Value;

/// What a template may hold at once, and allocate in all, besides an allowance for the conversation.
pub const TEMPLATE_BYTES: u64 = 1 << 30;
const TOTAL_BYTES: u64 = 8 << 30;

#[derive(Clone, Copy)]
struct Left {
    held: u64,
    total: u64,
}

thread_local!(static LEFT: Cell<Option<Left>> = const { Cell::new(None) });

/// Counts a change in this thread's allocations, and says whether a template that it is rendering has passed its
/// limit. That ends the counting. It allocates nothing.
#[inline]
pub fn template_overdraws(freed_bytes: usize, new_bytes: usize) -> bool {
    let Some(Left { held, total }) = LEFT.get() else { return false };
    let held = held.saturating_add(freed_bytes as u64).checked_sub(new_bytes as u64);
    let total = total.checked_sub(new_bytes.saturating_sub(freed_bytes) as u64);
    LEFT.set(held.zip(total).map(|(held, total)| Left { held, total }));
    LEFT.get().is_none()
}

/// Counts until it is dropped.
pub(crate) struct Allowance;

impl Allowance {
    /// Enough for a template that copies the whole conversation at every message, so that no request can pass it.
    pub fn open(context: &Value, messages: usize) -> Self {
        let copies = weight(context).saturating_mul(16);
        let total = copies.saturating_mul(messages as u64).saturating_add(TOTAL_BYTES);
        LEFT.set(Some(Left { held: copies.saturating_add(TEMPLATE_BYTES), total }));
        Self
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        LEFT.set(None);
    }
}

/// Roughly a value's bytes in memory.
fn weight(value: &Value) -> u64 {
    64 + match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(pairs) => pairs.iter().map(|(key, value)| key.len() as u64 + weight(value)).sum(),
        _ => 0,
    }
}
