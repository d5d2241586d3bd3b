//! Whether a draft model spells its tokens as the model does.

use tare_formats::Spec;
use tare_text::Tokenizer;

use crate::error::Result;

/// Ids that are compared. Models of one line add different special tokens, so the last tenth is left out.
const SAMPLES: usize = 512;

/// Refuses a draft model whose tokenizer is another, since it would never guess right. It loads one tokenizer after the
/// other, so call it before loading anything else. A model with no tokenizer passes.
pub fn check_draft_tokens(model: &Spec, draft: &Spec) -> Result<()> {
    let ordinary = model.vocab().min(draft.vocab()) * 9 / 10;
    let ids = (0..ordinary as u32).step_by(ordinary.div_ceil(SAMPLES).max(1));
    let spellings = |spec| {
        let tokenizer = Tokenizer::load(spec).ok()?;
        Some(Vec::from_iter(ids.clone().map(|id| tokenizer.token_bytes(id))))
    };
    let Some((own, other)) = spellings(model).zip(spellings(draft)) else { return Ok(()) };
    let Some((id, _)) = ids.zip(own.iter().zip(other)).find(|(_, (own, other))| *own != other) else { return Ok(()) };
    let cause = format!("it cannot draft for {}, which has another tokenizer: token {id} differs", model.name);
    Err(tare_formats::Error::unsupported(&draft.origin, cause).into())
}
