//! Image files as the patches that a vision tower takes. Internal to tare.
//!
//! [`Image::new`] reads a file's header, [`Cutting::layout`] counts its tokens, and [`Cutting::cut`] decodes it.

mod cutting;
mod decode;
mod error;
mod file;
mod layout;
mod limits;
mod pixels;
mod resize;
mod size;
mod views;

pub use cutting::{Cutting, Sizing};
pub use error::{Error, Result};
pub use file::Image;
pub use layout::Layout;
pub use limits::{MAX_FILE_BYTES, MAX_PIXELS, USUAL_IMAGE_TOKENS};
pub use size::Size;
pub use views::Views;
