//! What is known of a model from its headers, before it is loaded.

use std::time::SystemTime;

use tare_engine::Plan;
use tare_formats::Format;
use tare_plan::Parameters;
use tare_text::ChatTemplate;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Talent {
    Generates,
    Embeds,
    /// Its only head is a reranker's.
    Ranks,
}

pub struct Card {
    /// Its file's or its repository's name.
    pub(crate) name: String,
    pub(crate) talent: Talent,
    pub(crate) architecture: String,
    pub(crate) is_gguf: bool,
    pub(crate) quant: String,
    pub(crate) parameters: u64,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) file_bytes: u64,
    pub(crate) modified: SystemTime,
    /// As planned when the card was made.
    pub(crate) context_tokens: usize,
    pub(crate) slots: usize,
    pub(crate) sees: bool,
    /// Its chat template, and what that can do.
    pub(crate) jinja: Option<String>,
    pub(crate) calls_tools: bool,
    pub(crate) thinks: bool,
    pub(crate) switches_thinking: bool,
}

impl Card {
    /// `quant` names the type of its weights.
    pub fn new(plan: &Plan, quant: String, template: Option<&ChatTemplate>) -> Self {
        let spec = plan.spec();
        let shape = &plan.steps().model.shape;
        let paths = spec.files.iter().filter_map(|file| file.location.local().ok());
        let files = Vec::from_iter(paths.filter_map(|path| path.metadata().ok()));
        let talent = match (spec.ranks(), spec.embeds()) {
            (true, _) => Talent::Ranks,
            (false, true) => Talent::Embeds,
            (false, false) => Talent::Generates,
        };
        let template = if talent == Talent::Generates { template } else { None };
        Self {
            name: spec.name.clone(),
            talent,
            architecture: spec.architecture.clone(),
            is_gguf: spec.format == Format::Gguf,
            quant,
            parameters: Parameters::count(spec).total,
            layers: shape.layers.len(),
            hidden: shape.hidden,
            file_bytes: files.iter().map(|file| file.len()).sum(),
            modified: files.iter().filter_map(|file| file.modified().ok()).max().unwrap_or(SystemTime::UNIX_EPOCH),
            context_tokens: plan.settings.context_tokens,
            slots: plan.settings.slots,
            sees: plan.image_tokens() > 0,
            jinja: template.map(|template| template.jinja().into()),
            calls_tools: template
                .is_some_and(|it| it.asks_for_json_calls() || it.asks_for_xml_calls() || it.writes_harmony()),
            thinks: template.is_some_and(|it| it.jinja().contains("<think>") || it.writes_harmony()),
            switches_thinking: template.is_some_and(ChatTemplate::switches_thinking),
        }
    }
}
