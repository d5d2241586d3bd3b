//! Which file a hub name means.
//!
//! That depends on the repository's files, and not on which of them are cached. Otherwise `:Q4_K_M` would pass to
//! `M-UD-Q4_K_M.gguf` as soon as `M-Q4_K_M.gguf` was deleted.

use tare_hub::{Result, Snapshot};

use crate::source::choice::{self, DEFAULT_TAG};

/// The file that a tag, or the lack of one, means among all of a repository's.
pub(crate) fn in_repository<'a>(repository: &str, files: &'a [String], tag: Option<&str>) -> Result<&'a str> {
    let tag = spelt_out(tag);
    choice::entry_file(repository, files, tag).or_else(|error| match tag {
        None => choice::nearest_to_default(files).ok_or(error),
        Some(_) => Err(error),
    })
}

/// The same by what the cache knows, whether or not it holds that file. Another program, or an earlier tare, may have
/// left no list of the repository's files. A name then does not reach a variant, since the plain file is likely to exist.
pub(crate) fn in_cache(snapshot: &Snapshot, tag: Option<&str>) -> Option<String> {
    let entry = in_repository(&snapshot.repository, &snapshot.known_files(), tag).ok()?.to_owned();
    if !snapshot.knows_all_files() && is_unnamed_variant(snapshot, &entry, tag) {
        return None;
    }
    Some(entry)
}

/// Whether a file's name has a mark such as `UD` that the tag has not. The `XL` types have no plain file.
pub(crate) fn is_unnamed_variant(snapshot: &Snapshot, entry: &str, tag: Option<&str>) -> bool {
    let names_xl = tag.is_some_and(|tag| tag.to_ascii_lowercase().ends_with("_xl"));
    !names_xl && choice::is_variant(&unexplained_words(snapshot, entry, tag))
}

/// Whether the repository can hold nothing that the name would mean instead of the GGUF `entry`.
pub(crate) fn is_certain(snapshot: &Snapshot, entry: &str, tag: Option<&str>) -> bool {
    snapshot.knows_all_files()
        || choice::is_named_by(entry, spelt_out(tag).unwrap_or(DEFAULT_TAG))
            && unexplained_words(snapshot, entry, tag).is_empty()
}

/// A short tag that means the GGUF `file`, or else its whole name.
pub(crate) fn shortest_tag(snapshot: &Snapshot, file: &str) -> String {
    let means_it = |tag: &String| in_cache(snapshot, Some(tag)).is_some_and(|entry| entry == file);
    choice::type_tags(file).into_iter().find(means_it).unwrap_or_else(|| file.into())
}

/// Ollama calls the default `latest`.
pub(crate) fn spelt_out(tag: Option<&str>) -> Option<&str> {
    tag.filter(|tag| !tag.eq_ignore_ascii_case("latest"))
}

/// The words of a file's name that neither the repository's name nor the tag has.
fn unexplained_words(snapshot: &Snapshot, entry: &str, tag: Option<&str>) -> Vec<String> {
    let given = [choice::words(&snapshot.repository), choice::words(spelt_out(tag).unwrap_or(DEFAULT_TAG))].concat();
    choice::words(entry).into_iter().filter(|word| !given.contains(word)).collect()
}
