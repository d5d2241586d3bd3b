//! The constants of an n-gram hash, as a checkpoint stores them. Like transformers, tare trusts these over the config's.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use safetensors::Dtype;
use tare_files::{Error, Result, TensorType};
use tare_models::names::{HASH_MULTIPLIERS, HASH_OFFSETS, HASH_SIZES, Name};
use tare_models::{Description, Hashing, Ngrams};

use crate::spec::Spec;

/// They change no size, so a checkpoint that is not on this machine is left as it is.
pub(super) fn take_stored(spec: &mut Spec) -> Result<()> {
    let Some(model) = spec.description().filter(|model| !model.shape.ngrams.is_empty()) else { return Ok(()) };
    let mut shape = model.shape.clone();
    for Ngrams { layer, hashing, .. } in &mut shape.ngrams {
        let stored = |name: Name, derived: Vec<u64>| read(spec, &name.in_checkpoint(Some(*layer)), derived);
        let offsets = stored(HASH_OFFSETS, hashing.heads.iter().map(|rows| rows.start).collect())?;
        let sizes = stored(HASH_SIZES, hashing.heads.iter().map(|rows| rows.end - rows.start).collect())?;
        hashing.multipliers = stored(HASH_MULTIPLIERS, hashing.multipliers.clone())?;
        hashing.heads = Hashing::ranges(&offsets, &sizes);
    }
    spec.describe(Description::new(model.family, shape));
    Ok(())
}

/// A tensor's numbers, which must be as many as those `derived` from the config.
fn read(spec: &Spec, name: &str, mut derived: Vec<u64>) -> Result<Vec<u64>> {
    let Some(tensor) = spec.named(name) else { return Ok(derived) };
    let location = &spec.files[tensor.file].location;
    if tensor.kind != TensorType::Plain(Dtype::I64) || tensor.shape != [derived.len() as u64] {
        let cause = format!("tensor `{name}` is {:?} {}, not {} of I64", tensor.shape, tensor.kind, derived.len());
        return Err(Error::invalid(location, cause));
    }
    let Ok(path) = location.local() else { return Ok(derived) };
    let mut bytes = vec![0; 8 * derived.len()];
    let read = File::open(path)
        .and_then(|mut file| file.seek(SeekFrom::Start(tensor.offset)).and(file.read_exact(&mut bytes)));
    read.map_err(|cause| Error::io(location, cause))?;
    derived.iter_mut().zip(bytes.as_chunks().0).for_each(|(number, &bytes)| *number = u64::from_le_bytes(bytes));
    Ok(derived)
}
