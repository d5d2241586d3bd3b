//! GGUF, safetensors and JSON as tables of keys and tensors, and the memory map. It knows no family of models. Internal
//! to tare.

mod fields;
pub mod gguf;
pub mod limits;
mod location;
mod role;
pub mod safetensors;
mod sniff;
mod stream;
mod tensor;
mod text;
mod weights;

pub use fields::Fields;
pub use location::Location;
pub use role::{Role, classify};
pub use sniff::Content;
pub use stream::{OpenFile, Opener};
pub use tare_hub::{Error, Result, optional, printable};
pub use tensor::{ModelFile, Tensor, TensorType};
pub use text::{decode_text, read_text};
pub use weights::arena::{Arena, Finished, Room};
pub use weights::disk::room_bytes;
pub use weights::lost_file::exit_on_lost_file;
pub use weights::map::Map;
pub use weights::scatter::{CODE_BYTES, Strides};
pub use weights::stored::Stored;
pub use weights::watch::WatchedFile;
