//! A model's tokenizer, with the template and the special tokens that come with it.

pub(crate) mod encoder;
pub(crate) mod merges;
pub(crate) mod snapshot_positions;
pub(crate) mod viewer;
pub(crate) mod vocabulary;
pub(crate) mod words;

use tare_formats::{SamplingDefaults, Spec, TextAssets};
use tare_images::USUAL_IMAGE_TOKENS;

use crate::conversation::chat::Chat;
use crate::error::{Error, Result};
use crate::harmony;
use crate::prompt::Prompt;
use crate::reply::{THINK_CLOSE, THINK_OPEN};
use crate::template::ChatTemplate;
use crate::template::rendered::Rendered;
use crate::tokenizer::encoder::{Controls, Encoder, Overflow};
use crate::tokenizer::viewer::Viewer;
use crate::tokenizer::words::byte_of;

/// Tokens that end a reply whether or not the model lists them. A Qwen3 GGUF names only one of its two.
const END_MARKERS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// A longer text is always encoded in pieces.
const WHOLE_TEXT_BYTES: usize = 1 << 20;

pub struct Tokenizer {
    encoder: Encoder,
    template: Option<ChatTemplate>,
    /// Opens every raw prompt. A chat template writes its own.
    start_token: Option<u32>,
    end_tokens: Vec<u32>,
    sampling: SamplingDefaults,
    stop: Vec<String>,
    speaks_harmony: bool,
    /// Or why the model cannot be shown images.
    viewer: std::result::Result<Viewer, String>,
}

impl Tokenizer {
    /// Reads the model's tokenizer, and none of its weights.
    pub fn load(spec: &Spec) -> Result<Self> {
        let viewer = Viewer::of(spec, USUAL_IMAGE_TOKENS);
        Ok(Self { viewer, ..Self::new(spec.text()?.ok_or(Error::NoTokenizer)?)? })
    }

    pub fn new(assets: TextAssets) -> Result<Self> {
        let (inner, words) = vocabulary::build(assets.tokenizer)?;
        // Building it takes half as much again as it keeps.
        tare_heap::give_back();
        let id = |text: &str| inner.token_to_id(text);
        let is_special = |text: &&str| inner.get_added_vocabulary().is_special_token(text);

        let mut end_tokens = assets.end_tokens;
        end_tokens.extend(END_MARKERS.into_iter().filter(is_special).chain(assets.eos_token.as_deref()).filter_map(id));
        // Ollama lists control tokens as stop strings. Only the token ends a reply, and not text that spells it.
        let (stop_tokens, stop): (Vec<String>, _) =
            assets.stop.into_iter().partition(|text| is_special(&text.as_str()));
        end_tokens.extend(stop_tokens.iter().filter_map(|text| id(text)));
        let has_harmony = harmony::MARKERS.iter().all(|marker| id(marker).is_some());
        if has_harmony {
            end_tokens.retain(|&end| Some(end) != id(harmony::END));
            end_tokens.extend(harmony::ENDS.into_iter().filter_map(id));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        // Llama 3 asks for its start token only through the post-processor.
        let wrapping = inner.encode_fast("", true).map_err(|cause| Error::Vocabulary(cause.to_string()))?;
        let start_token = assets.bos_token.as_deref().and_then(id);
        let start_token = start_token.filter(|start| assets.add_bos || wrapping.get_ids().first() == Some(start));

        // Most GGUFs carry no sampling settings, and Qwen warns that greedy thinking repeats itself without end.
        let mut sampling = assets.sampling;
        let has_filter = sampling.top_p.or(sampling.min_p).is_some() || sampling.top_k.is_some();
        let is_unsaid = sampling.temperature.is_none() && sampling.do_sample.is_none() && !has_filter;
        if is_unsaid && id(THINK_OPEN).is_some() {
            sampling.temperature = Some(0.6);
            sampling.top_k = Some(20);
            sampling.top_p = Some(0.95);
        } else if is_unsaid && has_harmony {
            sampling.temperature = Some(1.0);
        }

        let encoder = Encoder::new(inner, words)?;
        let template = assets.chat_template.map(|source| {
            ChatTemplate::new(source, assets.bos_token, assets.eos_token).with_control_tokens(&encoder.control_tokens())
        });
        let speaks_harmony = has_harmony && template.as_ref().is_some_and(ChatTemplate::writes_harmony);
        let viewer = Err("the model reads only text".into());
        Ok(Self { encoder, template, start_token, end_tokens, sampling, stop, speaks_harmony, viewer })
    }

    /// From now on an image is scaled down to at most so many tokens. Give it the plan's `image_tokens`.
    pub fn limit_images(&mut self, most_tokens: usize) {
        match &mut self.viewer {
            Ok(_) if most_tokens == 0 => self.viewer = Err("the model's image tower was left out of the plan".into()),
            Ok(viewer) => viewer.most_tokens = most_tokens,
            Err(_) => {}
        }
    }

    /// Fails with the reason if its prompts cannot have images.
    pub fn check_sees(&self) -> Result<()> {
        self.viewer().map(drop)
    }

    fn viewer(&self) -> Result<&Viewer> {
        self.viewer.as_ref().map_err(|cause| Error::Blind(cause.clone()))
    }

    /// Call it before the text is encoded. It changes only a text that has images, and only once.
    #[doc(hidden)]
    pub fn frame_images(&self, rendered: &mut Rendered) -> Result<()> {
        if rendered.image_keys.is_empty() || rendered.framed.is_some() {
            return Ok(());
        }
        let id_of = |text: &str| self.encoder.pipeline.token_to_id(text).filter(|&id| self.added_text(id).is_some());
        self.viewer()?.frame(rendered, id_of)
    }

    /// From now on a run with no word's end in it is cut after 4 KiB, so that encoding in pieces fits beside a full cache.
    #[doc(hidden)]
    pub fn cut_runs_short(&mut self) {
        self.encoder.run_bytes = 4 << 10;
    }

    /// `assets` as a GGUF would carry them, for a model with `vocab` rows in its embedding.
    pub fn export(assets: TextAssets, vocab: usize) -> Result<TextAssets> {
        let Self { start_token, mut end_tokens, .. } = Self::new(TextAssets { stop: Vec::new(), ..assets.clone() })?;
        end_tokens.retain(|&id| (id as usize) < vocab);
        let tokenizer = vocabulary::for_gguf(assets.tokenizer, vocab)?;
        Ok(TextAssets { tokenizer, add_bos: start_token.is_some(), end_tokens, ..assets })
    }

    /// The ids of `text`, with none added. A control token spelled in the text becomes its id, so for someone else's text
    /// use [`Self::encode_plain`].
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if text.len() > WHOLE_TEXT_BYTES {
            return self.encode_in_pieces(text);
        }
        self.encoder.encode_whole(text, Controls::Everywhere)
    }

    /// The ids of `text` as ordinary text, whatever it spells.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_all(text, Controls::Nowhere)
    }

    /// In bounded memory, where [`Self::encode`] takes some hundred times the text's size. The ids are the same, unless a run
    /// of [`crate::LONGEST_RUN_BYTES`] has no word's end in it and has to be cut elsewhere.
    pub fn encode_in_pieces(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_all(text, Controls::Everywhere)
    }

    fn encode_all(&self, text: &str, controls: Controls) -> Result<Vec<u32>> {
        Ok(self.encode_within(text, controls, usize::MAX)?.expect("no text has that many tokens"))
    }

    /// As [`Self::encode_in_pieces`], but it gives up soon after passing `most_tokens`.
    pub fn encode_within(
        &self,
        text: &str,
        controls: Controls,
        most_tokens: usize,
    ) -> Result<std::result::Result<Vec<u32>, Overflow>> {
        self.encoder.encode_within(text, controls, most_tokens)
    }

    /// The text of a token that was added to the vocabulary whole, such as `<|im_start|>` or `<think>`.
    pub fn added_text(&self, token: u32) -> Option<&str> {
        Some(&self.encoder.added(token)?.content)
    }

    /// The token that closes a think block, in a model that has one.
    pub fn think_end_token(&self) -> Option<u32> {
        self.encoder.pipeline.token_to_id(if self.speaks_harmony { harmony::END } else { THINK_CLOSE })
    }

    /// Whether the think block's tags are tokens of their own, so that ordinary tokens which spell them are text.
    pub fn has_think_tokens(&self) -> bool {
        [THINK_OPEN, THINK_CLOSE]
            .iter()
            .all(|tag| self.encoder.pipeline.token_to_id(tag).and_then(|id| self.added_text(id)).is_some())
    }

    /// Whether a chat's reply is in gpt-oss's Harmony.
    pub fn speaks_harmony(&self) -> bool {
        self.speaks_harmony
    }

    /// The token that would begin another message of thinking after `last`, in Harmony.
    pub fn rethinking_token(&self, last: u32) -> Option<u32> {
        let names_channel = self.speaks_harmony && self.added_text(last) == Some(harmony::CHANNEL);
        names_channel.then(|| self.encode(harmony::ANALYSIS).ok()?.first().copied()).flatten()
    }

    /// The token that opens a think block, in a model that has one.
    pub fn think_token(&self) -> Option<u32> {
        self.encoder.pipeline.token_to_id(THINK_OPEN)
    }

    /// The positions in a chat's prompt at which a later prompt is likely to differ from it, the most useful first: the
    /// start of the reply, the end of the system prompt, and the start of the first reply to the latest question. None for
    /// a prompt that is not in turns.
    pub fn forks(&self, prompt: &[u32]) -> Vec<usize> {
        let opener = if self.speaks_harmony { harmony::START } else { snapshot_positions::TURN_OPEN };
        let Some(opener) = self.encoder.pipeline.token_to_id(opener) else { return Vec::new() };
        snapshot_positions::find(prompt, opener, |tokens| self.decode(tokens))
    }

    /// The bytes of any token, special or not.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        self.spell(token, true)
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.spell(token, true)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// What `token` adds to a reply: maybe part of a character, and nothing for a special or unassigned id.
    pub fn reply_bytes(&self, token: u32) -> Vec<u8> {
        self.spell(token, false)
    }

    fn spell(&self, token: u32, special_too: bool) -> Vec<u8> {
        if let Some(added) = self.encoder.added(token) {
            let shown = special_too || !added.special || [THINK_OPEN, THINK_CLOSE].contains(&added.content.as_str());
            return if shown { added.content.clone().into_bytes() } else { Vec::new() };
        }
        let symbols = self.encoder.pipeline.id_to_token(token).unwrap_or_default();
        symbols.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| symbols.into_bytes())
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// How the model's publisher asks for it to be sampled. A thinking model that gives no more than penalties gets Qwen3's
    /// settings, and one with Harmony's tokens gpt-oss's.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.sampling
    }

    /// The publisher's stop strings, for a request that has none of its own.
    pub fn stop_strings(&self) -> &[String] {
        &self.stop
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or(Error::NoTemplate)
    }

    /// `text` as it stands, after the start token if the model wants one.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        Ok(self.with_start(self.encode(text)?))
    }

    /// `tokens`, after the start token if the model wants one.
    pub fn with_start(&self, mut tokens: Vec<u32>) -> Prompt {
        if let Some(start) = self.start_token.filter(|start| tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
        tokens.into()
    }

    /// `chat` through the model's template, ready for the reply.
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Prompt> {
        self.rendered_prompt(&self.template()?.render_request(chat.clone().into())?)
    }

    /// What this tokenizer's template has rendered. Only the template's own control tokens become tokens.
    pub fn rendered_prompt(&self, rendered: &Rendered) -> Result<Prompt> {
        let mut rendered = rendered.clone();
        self.frame_images(&mut rendered)?;
        Ok(rendered.prompt(self.encode_all(&rendered.text, rendered.controls())?))
    }
}
