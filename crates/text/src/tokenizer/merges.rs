//! Finds a list of merges that has lost lines. What is left still tokenizes, but to ids that the model never saw.

use std::collections::HashSet;

use tokenizers::models::bpe::Vocab;

/// Published vocabularies have a few tokens that no merge makes. More than one in this many is damage, unless that
/// is only a handful.
const RARE_ONE_IN: usize = 10;
const HANDFUL: usize = 16;

/// How far the list's own format would have shown a cut.
#[derive(Clone, Copy)]
pub(crate) enum Stored {
    /// A cut between lines leaves a sound file. The whole one leaves so many tokens unmade.
    AsLines {
        unmade: usize,
    },
    InJsonOrGguf,
}

/// `added` are the tokens that are matched whole, before any merging.
pub(crate) fn check<'a>(
    vocab: &Vocab,
    merges: impl ExactSizeIterator<Item = (&'a str, &'a str)>,
    added: &HashSet<&str>,
    stored: Stored,
) -> Result<(), String> {
    let needs_a_merge = |token: &&String| token.chars().nth(1).is_some() && !added.contains(token.as_str());
    let needed = vocab.keys().filter(needs_a_merge).count();
    let listed = merges.len();
    if listed >= needed {
        return Ok(());
    }
    let made: HashSet<u32> = merges.filter_map(|(left, right)| vocab.get(&format!("{left}{right}")).copied()).collect();
    // Padding and the like are not two tokens joined, so no merge can have been lost for them.
    let joins_two = |token: &&String| {
        token.char_indices().skip(1).any(|(at, _)| vocab.contains_key(&token[..at]) && vocab.contains_key(&token[at..]))
    };
    let unmade = vocab.iter().filter(|(_, id)| !made.contains(id)).map(|(token, _)| token);
    let lost = unmade.filter(needs_a_merge).filter(|token| token.len() <= 1024).filter(joins_two).count();
    let allowed = if let Stored::AsLines { unmade } = stored { unmade } else { HANDFUL.max(needed / RARE_ONE_IN) };
    if lost > allowed {
        return Err(format!(
            "the vocabulary has {lost} tokens that no merge makes, so its {listed} merges are not all"
        ));
    }
    Ok(())
}
