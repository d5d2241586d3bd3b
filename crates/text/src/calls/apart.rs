//! Makes sound JSON of calls that come apart from the content, as Harmony's do.

use std::mem;
use std::sync::Arc;

use serde_json::{Value, json};

use super::mend::{Mender, mended};
use super::piece::{Piece, Pieces};
use super::scan::{Flow, Step};
use super::types::{Signature, ToolTypes};

pub(super) struct ApartCalls {
    tools: Arc<ToolTypes>,
    only_one: bool,
    pub holds_until_whole: bool,
    pub is_full: bool,
    call: Option<OpenCall>,
}

struct OpenCall {
    name: String,
    held: String,
    /// Present once the call has been passed on.
    mender: Option<Mender>,
}

impl ApartCalls {
    pub fn new(only_one: bool, tools: Arc<ToolTypes>) -> Self {
        Self { tools, only_one, holds_until_whole: false, is_full: false, call: None }
    }

    pub fn is_in_call(&self) -> bool {
        self.call.is_some()
    }

    pub fn push(&mut self, piece: Piece, pieces: &mut Pieces) {
        match piece {
            Piece::Call(name) => {
                self.read(Flow::Ended, pieces);
                self.is_full |= self.only_one && pieces.calls > 0;
                if !self.is_full {
                    self.call = Some(OpenCall { name, held: String::new(), mender: None });
                }
            }
            _ if self.is_full => {}
            Piece::Arguments(text) | Piece::Text(text) => match &mut self.call {
                Some(call) => {
                    call.held += &text;
                    self.read(Flow::Open, pieces);
                }
                None => pieces.prose(&text),
            },
        }
    }

    /// Unless `flow` is open, this ends the call's message.
    pub fn read(&mut self, flow: Flow, pieces: &mut Pieces) {
        let Some(mut call) = self.call.take() else { return };
        let held = mem::take(&mut call.held);
        let is_object = held.trim_start().starts_with('{');
        let signature = Signature::new(&self.tools, &call.name);
        if call.mender.is_none() {
            if flow == Flow::Open && (self.holds_until_whole || !is_object) {
                self.call = Some(OpenCall { held, ..call });
                return;
            }
            if flow == Flow::Ended && is_object && mended(&held, flow).is_err() {
                return pieces.text(&held);
            }
            pieces.begin_call(&call.name);
            if !is_object && flow == Flow::Cut {
                return pieces.arguments(&held);
            } else if !is_object {
                pieces.arguments(&as_object(&held, &signature).to_string());
                return pieces.finish_call();
            }
        }
        let mut json = String::new();
        let step = call.mender.get_or_insert_with(|| Mender::typed(signature)).read(&held, flow, &mut json);
        pieces.arguments(&json);
        match step {
            Step::Waiting(rest) => self.call = Some(OpenCall { held: rest.into(), ..call }),
            Step::Whole(rest) => {
                pieces.finish_call();
                pieces.follows_call = true;
                pieces.prose(rest);
            }
            Step::Broken(rest) => {
                pieces.follows_call = false;
                pieces.text(rest);
            }
        }
    }
}

/// The arguments of a call that gave a text and no object: its function's only parameter, or else one that the tool will name
/// in its complaint.
fn as_object(text: &str, signature: &Signature) -> Value {
    if text.trim().is_empty() {
        return json!({});
    }
    json!({signature.only_parameter().unwrap_or("arguments"): text})
}
