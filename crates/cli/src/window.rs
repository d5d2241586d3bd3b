//! A context that is longer than its model was made for.

use tare_formats::Spec;

use crate::table::count;

/// The smallest whole factor of YaRN that reaches `context`, where the window does not.
pub fn yarn_factor(spec: &Spec, context: usize) -> Option<usize> {
    let is_past = spec.window_tokens()? < context && !spec.embeds();
    Some(context.div_ceil(spec.yarn_original_tokens()?)).filter(|_| is_past)
}

/// The end of a sentence that says that `context` is past the window. `number` counts among several models.
pub fn offer(spec: &Spec, context: usize, number: Option<usize>) -> String {
    let Some((factor, original)) = yarn_factor(spec, context).zip(spec.yarn_original_tokens()) else {
        return String::new();
    };
    let flag = number.map_or(format!("--yarn {factor}"), |number| format!("--for {number}:yarn={factor}"));
    format!("; {flag} stretches it to {}, at some cost in quality", count((factor * original) as u64))
}
