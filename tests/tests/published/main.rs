//! Tests on published configs, templates and a tokenizer, which are read from `../shared/data`.
//!
//! The standard harness can skip a test only at compile time, so this one reports them as ignored where that folder is
//! absent. A test that is missing from the list is dead code, which the lints refuse.

mod configs;
mod harmony;
mod templates;
mod tokenizer;

use std::path::PathBuf;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use tare_tests::published;

macro_rules! named {
    ($($module:ident::$test:ident,)*) => {
        [$((concat!(stringify!($module), "::", stringify!($test)), $module::$test as fn())),*]
    };
}

fn data(name: &str) -> PathBuf {
    published(name).unwrap_or_else(|| panic!("../shared/data has no {name}"))
}

fn main() -> ExitCode {
    let tests = named![
        configs::totals_equal_transformers,
        configs::qwen3_counts_by_part_and_under_both_conventions,
        configs::cache_bytes_a_token,
        configs::windows_and_states_stop_growing,
        configs::a_config_predicts_the_published_ggufs,
        configs::the_small_checkpoint_stores_its_tied_head_twice,
        configs::the_hybrids_run_and_have_the_state_that_their_sizes_give,
        configs::two_models_in_eight_gigabytes,
        configs::a_packing_is_sized_or_called_unknown,
        harmony::the_built_in_template_writes_what_the_published_one_does,
        templates::published_templates_render_as_in_transformers,
        templates::an_ordinary_chat_keeps_its_ids_and_no_text_writes_a_control_token,
        templates::no_published_template_raises_on_what_agents_replay,
        templates::a_history_of_1500_calls_is_rendered_as_calls,
        templates::no_history_fails_or_loses_a_part_in_any_published_template,
        templates::a_call_that_a_template_writes_in_xml_is_read_back_the_same,
        templates::the_next_turn_parts_from_a_prompt_just_after_one_of_its_forks,
        templates::an_effort_reaches_a_template_in_a_value_that_it_takes,
        templates::gpt_oss_takes_tools_that_its_template_would_fail_on,
        tokenizer::all_46_vectors_pass_from_tokenizer_json_from_a_gguf_and_from_vocab_and_merges,
        tokenizer::the_qwen35_rule_splits_as_in_llama_cpp,
        tokenizer::merges_that_were_cut_short_are_refused,
    ];
    let is_absent = published("").is_none();
    let trial = |(name, test): (&str, fn())| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(is_absent)
    };
    libtest_mimic::run(&Arguments::from_args(), tests.map(trial).into()).exit_code()
}
