//! Image towers, one file each. A tower is a model of its own, whose tensors are given one set of names in every format.

mod blocks;
mod qwen;
mod smolvlm;

use tare_files::{Error, Fields, Result, Tensor, printable};
use tare_images::Layout;

use crate::description::Description;
use crate::families::unknown;
use crate::family::Family;
use crate::shape::Shape;
use crate::tower_shape::{Design, Tower};
use crate::writer::Writer;

pub use self::blocks::{PATCHES, POSITIONS};

static FAMILY: Family =
    Family { model_types: &["image tower"], write, export: Some(|_| Err("an image tower alone")), ..unknown::FAMILY };

fn write(p: &Writer) {
    let tower = p.shape.tower.as_ref().expect("only a tower's shape has this family");
    match tower.design {
        Design::Qwen => qwen::write(p, tower),
        Design::SmolVlm => smolvlm::write(p, tower),
    }
}

fn described(shape: Shape) -> Description {
    Description::new(&FAMILY, shape)
}

/// The design of the tower in a checkpoint of this `model_type`.
pub fn of_model_type(name: &str) -> Option<Design> {
    match name {
        "idefics3" | "smolvlm" => Some(Design::SmolVlm),
        _ if ["qwen3_5", "qwen3_vl", "qwen4"].iter().any(|start| name.starts_with(start)) => Some(Design::Qwen),
        _ => None,
    }
}

/// `processor` has the keys of the checkpoint's image processor.
pub fn from_config(design: Design, config: Fields, processor: Fields, out_width: usize) -> Result<Description> {
    let keys = config.section("vision_config")?.ok_or_else(|| config.absent("vision_config"))?;
    match design {
        Design::Qwen => qwen::from_config(keys, processor, out_width),
        Design::SmolVlm => smolvlm::from_config(config, keys, processor, out_width),
    }
    .map(described)
}

/// `keys` are an mmproj's.
pub fn from_mmproj(keys: Fields, tensors: &[Tensor], out_width: usize) -> Result<Description> {
    let vision = Fields { prefix: "clip.vision.", ..keys };
    let projector = keys.text("clip.projector_type")?.or(vision.text("projector_type")?);
    match projector.ok_or_else(|| keys.absent("clip.projector_type"))? {
        qwen::PROJECTOR_TYPE => qwen::from_gguf(vision, tensors, out_width),
        smolvlm::PROJECTOR_TYPE => smolvlm::from_gguf(vision, out_width),
        other => {
            let cause = format!("its tower is `{}`; those that run are qwen3vl_merger and idefics3", printable(other));
            Err(Error::unsupported(keys.file, cause))
        }
    }
    .map(described)
}

/// For one of Ollama's files, which has Qwen's tower beside the decoder. `keys` are those under `ARCHITECTURE.vision.`.
pub fn from_own_gguf(keys: Fields, tensors: &[Tensor], out_width: usize) -> Result<Description> {
    qwen::from_gguf(keys, tensors, out_width).map(described)
}

impl Tower {
    /// What its program calls a tensor of any file.
    pub fn own_name(&self, name: &str) -> String {
        let (prefixes, respellings) = match self.design {
            Design::Qwen => (qwen::PREFIXES, qwen::respellings(self)),
            Design::SmolVlm => (smolvlm::PREFIXES, smolvlm::respellings()),
        };
        let bare = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        respellings.iter().fold(bare.into(), |name: String, (theirs, own)| name.replacen(theirs, own, 1))
    }

    /// What an mmproj calls a tensor of its program.
    pub fn mmproj_name(&self, own: &str) -> String {
        let name = match self.design {
            Design::Qwen => qwen::mmproj_name(own),
            Design::SmolVlm => smolvlm::mmproj_name(own),
        };
        if name.starts_with("mm.") { name } else { format!("v.{name}") }
    }

    /// An mmproj's `clip.projector_type`.
    pub fn projector(&self) -> &'static str {
        match self.design {
            Design::Qwen => qwen::PROJECTOR_TYPE,
            Design::SmolVlm => smolvlm::PROJECTOR_TYPE,
        }
    }

    /// The control token that a chat template writes for an image.
    pub fn marker(&self) -> &'static str {
        match self.design {
            Design::Qwen => qwen::MARKER,
            Design::SmolVlm => smolvlm::MARKER,
        }
    }

    /// The control tokens and line ends that take a marker's place. The marker is among them once for each view.
    pub fn frame(&self, layout: Layout) -> Vec<String> {
        match self.design {
            Design::Qwen => vec![qwen::MARKER.into()],
            Design::SmolVlm => smolvlm::frame(layout),
        }
    }
}
