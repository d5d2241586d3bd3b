//! Copies of the fixtures with a fault planted in them, to show that a check would catch it.

use std::fs;
use std::path::PathBuf;

use tare_formats::{Role, Spec, Tensor};
use tempfile::TempDir;

pub struct Planted {
    pub path: PathBuf,
    /// The tensor that was changed.
    pub tensor: String,
    _folder: TempDir,
}

impl Planted {
    /// A copy of `model` in which nothing has been changed yet.
    pub fn copy(model: &str) -> Self {
        let (fixture, file) = model.split_once('/').unwrap_or((model, ""));
        let folder = crate::copy_of(fixture);
        Self { path: folder.path().join(file), tensor: String::new(), _folder: folder }
    }

    /// A copy of `model` in which `change` has been at the bytes of `tensor`.
    pub fn new(model: &str, tensor: &str, change: impl FnOnce(&mut [u8], &Tensor)) -> Self {
        let copy = Self::copy(model);
        copy.change(tensor, change);
        Self { tensor: tensor.into(), ..copy }
    }

    fn change(&self, tensor: &str, change: impl FnOnce(&mut [u8], &Tensor)) {
        let spec = Spec::open(&self.path).unwrap();
        let found = spec.tensor(tensor).unwrap();
        let holder = spec.files[found.file].location.local().unwrap();
        let mut bytes = fs::read(holder).unwrap();
        change(&mut bytes[found.offset as usize..][..found.bytes as usize], found);
        fs::write(holder, bytes).unwrap();
    }

    /// Sets each value of `tensor` to what `map` makes of its index and of that value.
    pub fn map(&self, tensor: &str, map: impl Fn(usize, f32) -> f32) {
        self.change(tensor, |bytes, tensor| map_values(bytes, tensor, map));
    }

    /// A copy of the checkpoint `model` in which every logit that follows `token` is NaN. Its head must be untied.
    pub fn with_poisoned_token(model: &str, token: usize) -> Self {
        Self::new(model, "model.embed_tokens.weight", |bytes, tensor| {
            bytes.chunks_mut(bytes.len() / tensor.shape[0] as usize).nth(token).unwrap().fill(0xFF);
        })
    }
}

fn map_values(bytes: &mut [u8], tensor: &Tensor, map: impl Fn(usize, f32) -> f32) {
    let kind = tensor.kind.block().unwrap();
    let mut values = vec![0.0; tensor.values() as usize];
    kind.decoder().unwrap()(bytes, &mut values);
    for (index, value) in values.iter_mut().enumerate() {
        *value = map(index, *value);
    }
    kind.encoder().unwrap()(&values, bytes);
}

/// For each tensor of each layer, a copy of `model` in which that tensor is read one row too far on. A checkpoint's
/// single experts are left out, since a short text need not reach each.
pub fn slipped_tensors(model: &str) -> impl Iterator<Item = Planted> {
    let spec = Spec::open(crate::fixtures().join(model)).unwrap();
    let of_layers = spec.tensors.iter().filter(|tensor| tensor.layer.is_some() && !tensor.name.contains(".experts."));
    let names: Vec<_> =
        of_layers.map(|tensor| tensor.name.clone()).filter(|name| !name.contains("scale_inv")).collect();
    names.into_iter().map(move |name| {
        Planted::new(model, &name, |bytes, tensor| {
            let columns = if tensor.shape.len() > 1 { *tensor.shape.last().unwrap() } else { 1 };
            bytes.rotate_left(bytes.len() / (tensor.values() / columns) as usize);
        })
    })
}

/// For each attention and each feed-forward block, a copy of `model` in which its input is `factor` times too large.
pub fn strengthened_blocks(model: &str, factor: f32) -> impl Iterator<Item = Planted> {
    let spec = Spec::open(crate::fixtures().join(model)).unwrap();
    let norms = spec.tensors.iter().filter(|tensor| tensor.layer.is_some() && tensor.role == Role::Norms);
    let names: Vec<_> = norms.map(|tensor| tensor.name.clone()).collect();
    names.into_iter().map(move |name| {
        Planted::new(model, &name, |bytes, tensor| map_values(bytes, tensor, |_, value| value * factor))
    })
}
