//! A model's image tower, as a model of its own: in the same files, or in an mmproj.

use std::path::Path;
use std::sync::Arc;

use tare_files::gguf::Gguf;
use tare_files::{Error, Fields, Location, ModelFile, Opener, Result, Role, Tensor, classify};
use tare_models::families::llama;
use tare_models::towers::{self, PATCHES};
use tare_models::{Axes, Description, Design};

use crate::spec::{Format, Spec};

impl Spec {
    /// The model's image tower. The error says why it cannot be shown images.
    #[doc(hidden)]
    pub fn tower(&self) -> Result<&Self> {
        let cause = match self.tower.as_deref() {
            Some(Ok(tower)) => return Ok(tower),
            Some(Err(cause)) => format!("it cannot be shown images: {cause}"),
            None if self.format == Format::Gguf && self.takes(Design::Qwen) => {
                "it cannot be shown images without its mmproj file, which is not beside it; for a hub name, `tare pull` fetches that".into()
            }
            None => "it has no image tower, and reads only text".into(),
        };
        Err(Error::unsupported(&self.name, cause))
    }

    /// Whether it has an image tower that runs.
    pub fn sees(&self) -> bool {
        self.tower().is_ok()
    }

    /// This model with the image tower in the GGUF at `path`, in place of any other.
    pub fn with_mmproj(&self, path: impl AsRef<Path>) -> Result<Self> {
        let mut spec = self.clone();
        spec.set_tower(Ok(self.read_mmproj(&Opener::default(), &Location::Path(path.as_ref().into()))?));
        Ok(spec)
    }

    /// A tower that does not run leaves the model to read text.
    pub(crate) fn set_tower(&mut self, tower: Result<Self>) {
        self.tower = Some(Arc::new(tower.map_err(|cause| cause.to_string())));
    }

    /// Whether its decoder is of the sort that is trained with such a tower.
    pub(crate) fn takes(&self, design: Design) -> bool {
        self.description().is_some_and(|model| match design {
            _ if model.shape.embeds => false,
            Design::Qwen => model.shape.axes != Axes::Index,
            Design::SmolVlm => model.family.is(&llama::FAMILY),
        })
    }

    pub(crate) fn hidden(&self) -> usize {
        self.description().map_or(0, |model| model.shape.hidden)
    }

    /// Whether it is a GGUF that an mmproj would give a tower.
    pub(crate) fn wants_mmproj(&self) -> bool {
        self.format == Format::Gguf && self.tower.is_none() && (self.takes(Design::Qwen) || self.takes(Design::SmolVlm))
    }

    pub(crate) fn attach_mmproj(&mut self, opener: &Opener, location: &Location) {
        self.set_tower(self.read_mmproj(opener, location));
    }

    pub(crate) fn read_mmproj(&self, opener: &Opener, location: &Location) -> Result<Self> {
        let Gguf { files, metadata, tensors } = Gguf::read(opener, opener.open(location)?)?;
        let origin = location.to_string();
        let keys = Fields::new(&origin, &metadata);
        let tower = towers::from_mmproj(keys, &tensors, self.hidden())?;
        let width = keys.count("clip.vision.projection_dim", usize::MAX)?;
        if width.is_some_and(|width| width != self.hidden()) {
            return Err(Error::invalid(origin, "it is another model's mmproj: its rows are not as wide as this one's"));
        }
        self.tower_in(origin, files, &tensors, tower)
    }

    /// The tower among this model's own tensors.
    pub(crate) fn own_tower(&self, tower: Description) -> Result<Self> {
        self.tower_in(format!("{}'s image tower", self.origin), self.files.clone(), &self.tensors, tower)
    }

    fn tower_in(&self, origin: String, files: Vec<ModelFile>, tensors: &[Tensor], model: Description) -> Result<Self> {
        let tower = model.shape.tower.as_ref().expect("it is a tower's description");
        let inlets = self.description().and_then(|own| Some(own.program.as_ref()?.inlets.len())).unwrap_or(0);
        if !self.takes(tower.design) || inlets <= tower.deepstack.len() {
            return Err(Error::invalid(origin, format!("it is not a tower for architecture `{}`", self.architecture)));
        }
        let hidden = model.shape.hidden as u64;
        let renamed = tensors.iter().filter(|tensor| tensor.role == Role::Vision).map(|tensor| {
            let name = tower.own_name(&tensor.name);
            let is_convolution = name.starts_with(PATCHES.0) && tensor.values().is_multiple_of(hidden);
            let shape = if is_convolution { vec![hidden, tensor.values() / hidden] } else { tensor.shape.clone() };
            let (role, layer) = classify(&name);
            Tensor { name, shape, role, layer, ..tensor.clone() }
        });
        // Its tensors now have a GGUF's names, and hold what a GGUF's would.
        let mut spec = Self::new(origin, Format::Gguf, files, renamed.collect())?;
        spec.describe(model);
        spec.check_runs()?;
        Ok(spec)
    }
}
