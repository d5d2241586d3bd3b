//! What both forms of a call have in common.

pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    /// A call of this function begins.
    Call(String),
    /// More of the latest call's arguments, as JSON text.
    Arguments(String),
}
