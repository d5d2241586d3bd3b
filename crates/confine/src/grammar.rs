//! A grammar, tried in the helper. Nothing else bounds what compiling one takes.

use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tare_engine::{GrammarError, Grammars};
use tare_plan::GRAMMAR_COMPILE_BYTES;

use crate::helper::{Helper, Overrun};
use crate::task::{Limits, Task};

const TIME: Duration = Duration::from_secs(2);

/// Compiles a grammar in Lark, to learn whether it is sound and what it costs.
#[derive(Serialize, Deserialize)]
pub struct TryGrammar<'a>(Cow<'a, str>);

impl Task for TryGrammar<'_> {
    const NAME: &'static str = "grammar";
    const STACK_BYTES: usize = 4 << 20;
    type Output = Result<(), GrammarError>;

    fn run(self) -> Self::Output {
        static BYTES: LazyLock<Result<Grammars, GrammarError>> = LazyLock::new(Grammars::of_bytes);
        BYTES.clone()?.lark(&self.0).check()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum GrammarFailure {
    #[error(transparent)]
    Refused(#[from] GrammarError),
    /// No fault of the grammar's.
    #[error("the schema {0}")]
    Helper(Overrun),
}

impl Helper {
    /// A grammar that passes compiles within what the plan counts.
    pub fn try_grammar(&self, lark: &str) -> Result<(), GrammarFailure> {
        match self.run(&TryGrammar(lark.into()), Limits { heap_bytes: GRAMMAR_COMPILE_BYTES, time: TIME }) {
            Ok(outcome) => Ok(outcome?),
            Err(fault @ Overrun::Process(_)) => Err(GrammarFailure::Helper(fault)),
            Err(overrun) => Err(GrammarError::Costly(format!("it {overrun}")).into()),
        }
    }
}
