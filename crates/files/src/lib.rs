//! GGUF, safetensors and JSON as tables of keys and tensors, and the memory map. It knows no family of models. Internal
//! to tare.

mod arena;
mod disk;
mod fields;
pub mod gguf;
pub mod limits;
mod location;
mod lost_file;
mod map;
mod role;
pub mod safetensors;
mod scatter;
mod sniff;
mod stored;
mod stream;
mod tensor;
mod text;
mod watch;

pub use arena::{Arena, Finished, Room};
pub use disk::room_bytes;
pub use fields::Fields;
pub use location::Location;
pub use lost_file::exit_on_lost_file;
pub use map::Map;
pub use role::{Role, classify};
pub use scatter::{CODE_BYTES, Strides};
pub use sniff::Content;
pub use stored::Stored;
pub use stream::{OpenFile, Opener};
pub use tare_hub::{Error, Result, optional, printable};
pub use tensor::{ModelFile, Tensor, TensorType};
pub use text::{decode_text, read_text};
pub use watch::WatchedFile;
