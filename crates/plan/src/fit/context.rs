//! Choosing the context of a conversation that has its cache to itself.

use crate::config::settings::Settings;
use crate::error::Result;
use crate::fit::budget::Budget;

/// The most that a conversation gets unasked. A cache's pages cost nothing until tokens reach them.
const ROOMY_TOKENS: usize = 32 << 10;
/// A chosen context is a multiple of this, or where it is under the usual one, of the second.
const TOKEN_STEP: usize = 1024;
const SHORT_TOKEN_STEP: usize = 256;

impl Budget {
    /// The longest context that would be chosen.
    pub(crate) fn roomy_tokens(&self) -> usize {
        self.window_tokens().unwrap_or(Settings::default().context_tokens).min(ROOMY_TOKENS)
    }

    fn usual_tokens(&self) -> usize {
        Settings::default().context_tokens.min(self.roomy_tokens())
    }

    pub(crate) fn with_usual_context(&self) -> Result<Self> {
        if self.any(|settings| settings.auto.context) {
            self.at_context(self.usual_tokens())
        } else {
            self.clone().with_fitting_drafts()
        }
    }

    /// With the longest context that fits, but no less than the usual one. It leaves a tenth of the GPU's memory, and of main
    /// memory that is merely free.
    pub(crate) fn with_longest_context(&self) -> Result<Self> {
        let usual = self.with_usual_context()?;
        if !self.any(|settings| settings.auto.context) {
            return Ok(usual);
        }
        let host_bytes = if usual.streams() {
            usual.memory_beside_experts()
        } else if self.limits.is_bound {
            self.limits.host_bytes
        } else {
            self.limits.host_bytes / 10 * 9
        };
        let limits = self.limits.with_host(host_bytes).with_gpu(self.limits.gpu_bytes / 10 * 9);
        let most = self.roomy_tokens();
        let fitting = Self { limits, ..usual }.longest_context(most);
        self.at_context(if fitting == most { most } else { self.usual_tokens().max(fitting / TOKEN_STEP * TOKEN_STEP) })
    }

    /// The contexts under the usual one, longest first.
    pub(crate) fn short_contexts(&self) -> impl Iterator<Item = usize> {
        (SHORT_TOKEN_STEP..self.usual_tokens()).step_by(SHORT_TOKEN_STEP).rev()
    }
}
