//! What a client says, in one form whichever API it came by.

pub(crate) mod chat;
pub(crate) mod images;
pub(crate) mod message;
pub(crate) mod pairing;
pub(crate) mod request;
