//! Looks for tags in text that is still arriving.

use super::piece::CALL_CLOSE;

pub(crate) const FUNCTION_OPEN: &str = "<function=";
pub(super) const FUNCTION_CLOSE: &str = "</function>";
pub(super) const PARAMETER_OPEN: &str = "<parameter=";
pub(super) const PARAMETER_CLOSE: &str = "</parameter>";
/// The longest name of a function or a parameter.
const NAME_BYTES: usize = 256;

/// Whether more of a reply will come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// The model has ended it.
    Ended,
    /// A limit or a stop string has ended it, where the model would have gone on.
    Cut,
}

/// Why some text is not what was looked for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Miss {
    Never,
    /// More text may make it so.
    NotYet,
}

/// How far a call's arguments have come. Each has the text that was not read.
pub(super) enum Step<'a> {
    Whole(&'a str),
    Waiting(&'a str),
    /// They cannot be finished.
    Broken(&'a str),
}

impl Flow {
    /// Where a reader has run out of text.
    pub(super) fn ran_out(self, unread: &str) -> Step<'_> {
        if self == Self::Open { Step::Waiting(unread) } else { Step::Broken(unread) }
    }

    /// Once the reply is over, nothing is still to be seen.
    pub(super) fn settle<T>(self, outcome: Result<T, Miss>) -> Result<T, Miss> {
        outcome.map_err(|miss| if self == Self::Open { miss } else { Miss::Never })
    }
}

/// The text after `tag`, which white space may precede.
pub(super) fn past<'a>(text: &'a str, tag: &str) -> Result<&'a str, Miss> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::NotYet } else { Miss::Never })
}

/// The name in a tag that starts with `opening`, and the text after the tag. A line's end does for a missing `>`.
pub(super) fn named<'a>(text: &'a str, opening: &str) -> Result<(&'a str, &'a str), Miss> {
    let rest = past(text, opening)?;
    match rest.bytes().take(NAME_BYTES + 1).position(|byte| matches!(byte, b'>' | b'\n')) {
        Some(0) => Err(Miss::Never),
        Some(end) => {
            let name = rest[..end].trim_matches(['"', ' ', '\r']);
            Ok((name, rest[end..].strip_prefix('>').unwrap_or(&rest[end..])))
        }
        None if rest.len() <= NAME_BYTES => Err(Miss::NotYet),
        None => Err(Miss::Never),
    }
}

/// The first that is found, or else whether any may still be.
pub(super) fn either<T, const N: usize>(attempts: [Result<T, Miss>; N]) -> Result<T, Miss> {
    let is_open = attempts.iter().any(|attempt| matches!(attempt, Err(Miss::NotYet)));
    attempts.into_iter().flatten().next().ok_or(if is_open { Miss::NotYet } else { Miss::Never })
}

/// The first `<` at which `test` does not fail for good, with what it found there. Without one, the end of the text.
pub(super) fn first_tag<T>(
    text: &str,
    flow: Flow,
    mut test: impl FnMut(usize) -> Result<T, Miss>,
) -> (usize, Option<T>) {
    for (at, _) in text.match_indices('<') {
        match flow.settle(test(at)) {
            Ok(found) => return (at, Some(found)),
            Err(Miss::NotYet) => return (at, None),
            Err(Miss::Never) => {}
        }
    }
    (text.len(), None)
}

/// The text after whichever closing marks follow a call's arguments. `None` while more of them may come.
pub(super) fn past_closing(mut text: &str, flow: Flow) -> Option<&str> {
    loop {
        let inner = either([past(text, "}"), past(text, FUNCTION_CLOSE)]);
        match (past(text, CALL_CLOSE), inner) {
            (Ok(rest), _) => return Some(rest),
            (_, Ok(rest)) => text = rest,
            (Err(Miss::Never), Err(Miss::Never)) => return Some(text),
            _ if flow == Flow::Open => return None,
            // The reply ends inside a tag.
            _ => return Some(""),
        }
    }
}
