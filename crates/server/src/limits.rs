//! The fixed limits on what a client can ask for. `docs/serving.md` lists them.

use std::time::Duration;

/// Further connections wait in the system's backlog.
pub const CONNECTIONS: usize = 512;
/// A request's line and headers, and also the most that waits to be written to a connection.
pub const HEAD_BYTES: usize = 16 << 10;
/// For the headers to arrive, and so for a connection to stay idle.
pub const HEAD_TIME: Duration = Duration::from_secs(30);
pub const BODY_TIME: Duration = Duration::from_secs(60);
/// For a connection to take any byte of a response.
pub const WRITE_TIME: Duration = Duration::from_secs(60);
/// The longest that a stream is silent, as it would be while a request waits or its prompt is read.
pub const HEARTBEAT_TIME: Duration = Duration::from_secs(5);

/// Tokens that a reply may run ahead of its connection, before it pauses.
pub const UNSENT_TOKENS: usize = 64;
/// For a paused reply to keep its slot when another request wants it.
pub const PAUSE_TIME: Duration = Duration::from_secs(3);

/// A conversation's body, with the data of its images and files, which is dropped as it arrives unless it is wanted.
pub const BODY_WITH_MEDIA_BYTES: usize = 128 << 20;
/// Of that data, what is kept for a model that can be shown images, unless the limit on a body is higher.
pub const IMAGES_BYTES: usize = 32 << 20;
/// The tokens that `logit_bias` may name.
pub const BIASES: usize = 16_384;
/// Prompts times `n`.
pub const CHOICES: usize = 128;
/// Texts to embed, or documents to rank.
pub const TEXTS: usize = 2048;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 256;
pub const TOP_LOGPROBS: usize = 20;
pub const TOOLS: usize = 4096;
/// The grammar of all of a request's tools.
pub const ALL_CALLS_BYTES: usize = 1 << 20;
