//! Which of some models a shortened name means.

/// A dot is none, so that `qwen3` does not mean `qwen3.5`.
const WORD_ENDS: [char; 6] = ['/', ':', '@', '-', '_', ' '];

/// In lower case, without the parts that mean the same whether or not they are written.
fn plain(name: &str) -> String {
    let name = name.trim().to_lowercase();
    let mut name = name.as_str();
    for start in ["ollama:", "hf.co/", "huggingface.co/"] {
        name = name.strip_prefix(start).unwrap_or(name);
    }
    for end in [":latest", ".gguf"] {
        name = name.strip_suffix(end).unwrap_or(name);
    }
    name.into()
}

/// Whether `short` is the plain name `whole` without its owner, its tag, the `-gguf` that ends a repository's name, or several.
fn leaves_out_parts(short: &str, whole: &str) -> bool {
    let (repository, tag) = whole.split_at(whole.find(':').unwrap_or(whole.len()));
    let model = repository.rsplit('/').next().unwrap_or(repository);
    let mut stems = [repository, model].into_iter().flat_map(|stem| [stem, stem.trim_end_matches("-gguf")]);
    stems.any(|stem| short.strip_prefix(stem).is_some_and(|rest| rest.is_empty() || rest == tag))
}

/// A name with an owner is never taken for some words of a longer one: `Qwen/Qwen3-8B` is not `Qwen/Qwen3-8B-Base`.
fn is_some_words(short: &str, whole: &str) -> bool {
    let stands_apart = |(at, _)| {
        let (before, after) = (&whole[..at], &whole[at + short.len()..]);
        (before.is_empty() || before.ends_with(WORD_ENDS)) && (after.is_empty() || after.starts_with(WORD_ENDS))
    };
    !short.contains('/') && whole.match_indices(short).any(stands_apart)
}

/// The indices of the `names` that `short` fits best. It is unambiguous if that is just one.
#[doc(hidden)]
pub fn meant_by(short: &str, names: &[&str]) -> Vec<usize> {
    let short = plain(short);
    if short.is_empty() {
        return Vec::new();
    }
    let names = Vec::from_iter(names.iter().map(|name| plain(name)));
    let ways: [fn(&str, &str) -> bool; 3] = [|short, whole| short == whole, leaves_out_parts, is_some_words];
    let mut found = ways.iter().map(|fits| Vec::from_iter((0..names.len()).filter(|&at| fits(&short, &names[at]))));
    found.find(|indices| !indices.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::meant_by;

    #[test]
    fn the_closest_fit_wins_and_a_tie_is_left_to_the_caller() {
        let names = [
            "Qwen/Qwen3-8B",
            "Qwen/Qwen3-4B-Base",
            "unsloth/Qwen3.5-9B-GGUF:Q4_K_M",
            "unsloth/Qwen3.5-9B-GGUF:Q8_0",
            "ollama:coder:latest",
            "ollama:coder:7b",
            "Notes.gguf",
        ];
        for (short, meant) in [
            ("qwen3-8b", &[0][..]),
            ("qwen3-4b", &[1]),
            ("Qwen/Qwen3-4B", &[]),
            ("qwen3", &[0, 1]),
            ("qwen3.5-9b", &[2, 3]),
            ("QWEN3.5-9B:q8_0", &[3]),
            ("hf.co/unsloth/Qwen3.5-9B-GGUF:Q4_K_M", &[2]),
            ("coder", &[4]),
            ("coder:7b", &[5]),
            ("coder:14b", &[]),
            ("notes:latest", &[6]),
            ("wen3", &[]),
            (":latest", &[]),
        ] {
            assert_eq!(meant_by(short, &names), meant, "{short}");
        }
    }
}
