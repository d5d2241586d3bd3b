//! An OpenAI-compatible HTTP server that admits only what its memory plan holds.
