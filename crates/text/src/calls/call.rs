//! One call, from its opening tag to the end of its arguments. A model that writes the other form than its own is read too.

use std::sync::Arc;

use super::json;
use super::mend::Mender;
use super::piece::{CALL_CLOSE, CALL_OPEN};
use super::scan::{FUNCTION_CLOSE, FUNCTION_OPEN, Flow, Miss, PARAMETER_OPEN, Step, either, named, past, past_closing};
use super::types::{Signature, ToolTypes};
use super::xml::XmlArguments;
use super::xml_value::Patience;

#[derive(Clone)]
pub(super) struct Call {
    pub name: String,
    arguments: Arguments,
}

#[derive(Clone)]
enum Arguments {
    Xml(XmlArguments),
    Json(Mender),
    /// Read whole with the name.
    Given(String),
}

impl Call {
    /// The call that opens at the start of `text`, and the text after its opening.
    pub fn open<'a>(text: &'a str, flow: Flow, tools: &Arc<ToolTypes>) -> Result<(Self, &'a str), Miss> {
        // Models leave out the outer tag at times. Only a tool's name then tells a call from prose.
        let bare = Self::open_xml(text, flow, tools).and_then(|found| match tools.has(&found.0.name) {
            true => Ok(found),
            false => Err(Miss::Never),
        });
        let tagged = past(text, CALL_OPEN)
            .and_then(|body| either([Self::open_xml(body, flow, tools), Self::open_json(body, flow, tools)]));
        flow.settle(either([tagged, bare]))
    }

    /// A function's tag opens a call only if the next thing is part of one.
    fn open_xml<'a>(text: &'a str, flow: Flow, tools: &Arc<ToolTypes>) -> Result<(Self, &'a str), Miss> {
        let (name, rest) = named(text, FUNCTION_OPEN)?;
        let signature = Signature::new(tools, name);
        if past(rest, "{\"").is_ok() {
            return Ok((
                Self { name: name.into(), arguments: Arguments::Json(Mender::typed(signature)) },
                rest.trim_start(),
            ));
        }
        match either([PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE, "{\""].map(|next| past(rest, next))) {
            Err(Miss::NotYet) if flow == Flow::Cut => {}
            next => _ = next?,
        }
        Ok((Self { name: name.into(), arguments: Arguments::Xml(XmlArguments::new(signature)) }, rest))
    }

    fn open_json<'a>(body: &'a str, flow: Flow, tools: &Arc<ToolTypes>) -> Result<(Self, &'a str), Miss> {
        if let Some((name, rest)) = json::usual_opening(body) {
            let arguments = Arguments::Json(Mender::typed(Signature::new(tools, &name)));
            return Ok((Self { name, arguments }, rest));
        }
        let (name, untyped, rest) = json::whole_call(body, flow)?;
        let mut typed = String::new();
        match Mender::typed(Signature::new(tools, &name)).read(&untyped, Flow::Ended, &mut typed) {
            Step::Whole(_) => Ok((Self { name, arguments: Arguments::Given(typed) }, rest)),
            Step::Waiting(_) | Step::Broken(_) => Err(Miss::Never),
        }
    }

    /// Adds to `json` what is now certain of the arguments.
    pub fn read<'a>(&mut self, text: &'a str, flow: Flow, patience: Patience, json: &mut String) -> Step<'a> {
        match &mut self.arguments {
            Arguments::Xml(arguments) => arguments.read(text, flow, patience, json),
            Arguments::Json(mender) => mender.read(text, flow, json),
            Arguments::Given(given) => {
                *json += given;
                Step::Whole(text)
            }
        }
    }

    /// Finds where the call and its closing tags end.
    pub fn skip(mut self, text: &str, flow: Flow, patience: Patience) -> Step<'_> {
        match self.read(text, flow, patience, &mut String::new()) {
            Step::Whole(rest) => past_closing(rest, flow).map_or(Step::Waiting(rest), Step::Whole),
            unfinished => unfinished,
        }
    }

    /// What the model wrote inside the call that is no part of its arguments.
    pub fn into_stray_text(self) -> String {
        match self.arguments {
            Arguments::Xml(arguments) => arguments.stray_text,
            Arguments::Json(_) | Arguments::Given(_) => String::new(),
        }
    }
}
