//! Which of the files in a folder or a repository is the model, going by their names.

use std::path::Path;

use tare_files::gguf::Shard;
use tare_files::{Error, Result};

/// What a repository of several GGUFs means when no tag is given, as in llama.cpp and Ollama.
pub(crate) const DEFAULT_TAG: &str = "Q4_K_M";
const SEPARATORS: [char; 5] = ['-', '.', '_', '/', ' '];

/// Kinds of draft model that llama.cpp looks for beside a model. None of them runs alone.
const DRAFTERS: [&str; 3] = ["dflash", "dspark", "eagle3"];
/// Prediction layers, which may be a file of their own or part of a whole model's.
const PREDICTOR: &str = "mtp";
/// What publishers put before a type to set a file apart from the plain one of that type.
const VARIANTS: [&str; 2] = ["ud", PREDICTOR];

/// The types of an mmproj, the most wanted first.
const MMPROJ_TYPES: [&str; 3] = ["bf16", "f16", "q8_0"];

/// The names of GGUF types, nearest to [`DEFAULT_TAG`] first. Losing a bit counts as further than gaining one.
#[rustfmt::skip]
const TYPES_BY_NEARNESS: [&str; 48] = [
    "q4_k_m", "q4_k", "q4_k_xl", "q4_k_l", "q4_k_s", "q4_1", "iq4_nl", "q4_0", "iq4_xs", "mxfp4_moe", "mxfp4", "q4",
    "q5_k_s", "q5_0", "q5_k_m", "q5_k", "q5_k_xl", "q5_k_l", "q5_1", "q3_k_xl", "q3_k_l", "q3_k_m", "q3_k", "q6_k",
    "q6_k_l", "q6_k_xl", "iq3_m", "iq3_s", "q3_k_s", "iq3_xs", "iq3_xxs", "q8_0", "q8_k_xl", "q8", "q2_k_xl", "q2_k_l",
    "q2_k", "iq2_m", "bf16", "f16", "fp16", "f32", "fp32", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s",
];

pub(crate) fn is_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}

/// A name in lower case, without its extension or its shard's number.
fn stem(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    Shard::of(&name).map_or(name.trim_end_matches(".gguf"), |shard| shard.stem).to_owned()
}

/// The parts of a name, in lower case.
pub(crate) fn words(name: &str) -> Vec<String> {
    stem(name).split(SEPARATORS).map(String::from).collect()
}

pub(crate) fn is_variant(words: &[String]) -> bool {
    words.iter().any(|word| VARIANTS.contains(&word.as_str()))
}

/// Whether `word` stands apart somewhere in `stem`. `q4_k` is not a word of `q4_k_m`, nor `f16` of `bf16`.
fn has_word(stem: &str, word: &str) -> bool {
    stem.match_indices(word).any(|(at, _)| {
        let before = &stem[..at];
        let after = &stem[at + word.len()..];
        let next_part = after.strip_prefix('_').and_then(|rest| rest.split(SEPARATORS).next());
        let goes_on =
            matches!(next_part, Some("0" | "1" | "4" | "8" | "k" | "s" | "m" | "l" | "xl" | "xs" | "xxs" | "r4"));
        (before.is_empty() || before.ends_with(SEPARATORS))
            && (after.is_empty() || after.starts_with(SEPARATORS))
            && !goes_on
    })
}

/// Whether a name says which type its weights have, as `Q2_K`, `iq1_s` and `F16` do.
fn names_a_type(stem: &str) -> bool {
    stem.split(SEPARATORS).any(|word| {
        let bits = ["q", "iq", "tq", "f", "bf", "fp", "mxfp"].iter().filter_map(|kind| word.strip_prefix(kind));
        bits.into_iter().any(|bits| bits.parse::<u8>().is_ok())
    })
}

/// Image projectors, importance matrices, draft models and prediction layers are GGUFs too. `M-Q4_0-imatrix` is a model
/// made with an importance matrix, and `M-imatrix` is the matrix.
fn is_companion(name: &str) -> bool {
    let path = stem(name);
    let file = path.rsplit('/').next().unwrap_or(&path);
    path.contains("mmproj")
        || ["imatrix", "._"].iter().any(|start| file.starts_with(start))
        || file.split_once('-').is_some_and(|(first, _)| is_drafting(first))
        || file.contains("imatrix") && !names_a_type(file)
}

fn is_drafting(word: &str) -> bool {
    word == PREDICTOR || DRAFTERS.contains(&word)
}

/// A name such as `M-DFlash-Q4_0` or `MTP/M-Q8_0` is a companion's only where there is a model for it to accompany.
/// `M-MTP-Q8_0` is commonly a whole model.
fn may_be_companion(name: &str) -> bool {
    stem(name).split('/').rev().skip(1).any(is_drafting)
        || words(name).iter().any(|word| DRAFTERS.contains(&word.as_str()))
}

/// The first file of each GGUF model among `names`.
pub(crate) fn gguf_models(names: &[String]) -> Vec<&str> {
    let is_first = |name: &&str| is_gguf(name) && Shard::of(name).is_none_or(|shard| shard.number == 1);
    let mut models: Vec<&str> = names.iter().map(String::as_str).filter(is_first).collect();
    models.retain(|name| !is_companion(name));
    if !models.iter().all(|name| may_be_companion(name)) {
        models.retain(|name| !may_be_companion(name));
    }
    models.sort_unstable();
    models
}

/// A file's name without its folder, its type, and the words that an mmproj's name adds.
fn model_words(name: &str) -> Vec<String> {
    let all = words(name.rsplit('/').next().unwrap_or(name)).into_iter().take_while(|word| !names_a_type(word));
    all.filter(|word| !["mmproj", "model"].contains(&word.as_str()) && !VARIANTS.contains(&word.as_str())).collect()
}

/// The mmproj that goes with the GGUF `entry`. One whose name tells no model is taken only where all the GGUFs are of one
/// model, since another's would run, and be wrong.
pub(crate) fn mmproj_of<'a>(entry: &str, names: &'a [String]) -> Option<&'a str> {
    let wanted = model_words(entry);
    let is_alone = gguf_models(names).iter().all(|name| model_words(name) == wanted);
    let is_its_own = |name: &&str| model_words(name) == wanted || is_alone && model_words(name).is_empty();
    let is_mmproj =
        |name: &&str| is_gguf(name) && words(name).iter().any(|word| word == "mmproj") && !name.starts_with('.');
    let rank = |name: &&'a str| (MMPROJ_TYPES.iter().take_while(|kind| !is_named_by(name, kind)).count(), *name);
    names.iter().map(String::as_str).filter(is_mmproj).filter(is_its_own).min_by_key(rank)
}

/// Of the files in a folder or a repository, the one that leads to its model. `tag` picks among GGUFs.
pub(crate) fn entry_file<'a>(place: &str, names: &'a [String], tag: Option<&str>) -> Result<&'a str> {
    let named = |wanted: &str| names.iter().map(String::as_str).find(|name| *name == wanted);
    let models = gguf_models(names);
    let choices = |models: &[&str]| models.join(", ");
    if let Some(tag) = tag {
        // Any shard names the set.
        let first = Shard::of(tag).and_then(|shard| shard.names().next()).unwrap_or(tag.into());
        return match (named(&first).filter(|name| is_gguf(name)), &tagged(&models, tag)[..]) {
            (Some(one), _) | (_, &[one]) => Ok(one),
            _ if models.is_empty() => Err(Error::missing(place, format!("`{tag}` names a GGUF, and it has none"))),
            (_, []) => Err(Error::missing(place, format!("no GGUF matches `{tag}`; it has {}", choices(&models)))),
            (_, several) => Err(Error::invalid(place, format!("`{tag}` matches {}; name one", choices(several)))),
        };
    }
    let mut loose = names.iter().map(String::as_str).filter(|name| name.to_ascii_lowercase().ends_with(".safetensors"));
    // In transformers' order: an index beside a whole file is left over from an earlier upload.
    let checkpoint = named("model.safetensors").or(named("model.safetensors.index.json"));
    match (checkpoint, loose.next(), loose.next(), &models[..]) {
        (Some(entry), ..) | (None, Some(entry), None, []) | (None, _, _, &[entry]) => Ok(entry),
        (None, Some(_), _, []) => Err(Error::missing(place, "it has shards but no model.safetensors.index.json")),
        (None, _, _, []) => {
            named("config.json").ok_or_else(|| Error::missing(place, "no safetensors, GGUF or config.json here"))
        }
        _ => Err(Error::invalid(place, format!("it holds several GGUFs; name one of {}", choices(&models)))),
    }
}

/// The model that a repository of several GGUFs means without a tag. `None` where the names leave that open.
pub(crate) fn nearest_to_default(names: &[String]) -> Option<&str> {
    let models = gguf_models(names);
    let of_each_type = TYPES_BY_NEARNESS.iter().map(|kind| tagged(&models, kind));
    match of_each_type.into_iter().find(|found| !found.is_empty()).as_deref() {
        Some(&[one]) => Some(one),
        _ => None,
    }
}

/// The tags that a GGUF's name suggests, the most exact first: `UD-Q4_K_M` and then `Q4_K_M`.
pub(crate) fn type_tags(file: &str) -> Vec<String> {
    let variants = VARIANTS.iter().flat_map(|mark| TYPES_BY_NEARNESS.map(|kind| format!("{mark}-{kind}")));
    let all = variants.chain(TYPES_BY_NEARNESS.map(String::from));
    all.filter(|tag| is_named_by(file, tag)).map(|tag| tag.to_ascii_uppercase()).collect()
}

pub(crate) fn is_named_by(name: &str, tag: &str) -> bool {
    has_word(&stem(name), &stem(tag))
}

pub(crate) fn is_other_than_default(name: &str) -> bool {
    is_gguf(name) && names_a_type(&stem(name)) && !is_named_by(name, DEFAULT_TAG)
}

/// The models that a tag such as `q4_k_m` or a file name picks. Names that end in it come before those that have it
/// in a folder or before a version.
fn tagged<'a>(models: &[&'a str], tag: &str) -> Vec<&'a str> {
    let tag = stem(tag);
    let mut found: Vec<&str> = models.iter().copied().filter(|name| has_word(&stem(name), &tag)).collect();
    if found.iter().any(|name| stem(name).ends_with(&tag)) {
        found.retain(|name| stem(name).ends_with(&tag));
    }
    // `Q4_K_M` means the plain file where there is also a `UD-Q4_K_M`.
    let shortest = found.iter().map(|name| stem(name)).min_by_key(String::len).unwrap_or_default();
    let base = shortest.strip_suffix(&tag).unwrap_or(&shortest);
    if found.iter().all(|name| stem(name).starts_with(base)) {
        found.retain(|name| stem(name) == shortest);
    }
    found
}

pub(crate) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().map_err(|cause| Error::io(folder.display(), cause))?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
}
