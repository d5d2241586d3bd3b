//! llama.cpp's importance matrices: for each column of a weight, the sum of the squares of the inputs that it has met.
//!
//! Only the ratios within one matrix count, so the numbers of tokens that the file also holds are not read.

use std::collections::HashMap;
use std::path::Path;

use tare_files::gguf::Gguf;
use tare_files::{Error, Location, Map, ModelFile, Opener, Result, Role, TensorType, limits};
use tare_quant::BlockType;

use crate::gguf::export::Target;

/// The file that `llama-imatrix` writes, as a GGUF or in its older form. Values are read as they are needed.
pub struct Importance {
    location: Location,
    map: Map,
    entries: HashMap<String, Entry>,
}

/// Little-endian f32s, expert after expert.
struct Entry {
    offset: u64,
    values: u64,
}

impl Importance {
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let location = Location::Path(path.as_ref().into());
        let opener = Opener::default();
        let stream = opener.open(&location)?;
        let bytes = stream.bytes.unwrap_or(0);
        let map =
            Map::of(&ModelFile { location: location.clone(), bytes: Some(bytes), header_bytes: 0, alignment: 1 })?;
        let mut magic = [0; 4];
        let is_gguf = bytes >= 4 && map.read(0, &mut magic).map(|()| &magic == b"GGUF")?;
        let entries = if is_gguf { of_gguf(Gguf::read(&opener, stream)?) } else { of_older_form(&map, bytes)? };
        if entries.is_empty() {
            return Err(Error::invalid(location, "this is not a whole importance matrix from llama-imatrix"));
        }
        Ok(Self { location, map, entries })
    }

    pub(crate) fn file_name(&self) -> String {
        self.location.file_name()
    }

    /// Fails for one that is of another model, and warns of matrices that it leaves out.
    pub(crate) fn check(&self, targets: &[Target]) -> Result<()> {
        let invalid = |cause: String| Err(Error::invalid(&self.location, format!("it is of another model: {cause}")));
        for Target { tensor, .. } in targets {
            let wanted = tensor.columns() * tensor.experts().unwrap_or(1);
            match self.entries.get(&tensor.name) {
                // An embedding's rows are looked up, and not multiplied.
                Some(Entry { values, .. }) if *values != wanted as u64 && tensor.role != Role::Embedding => {
                    return invalid(format!("it has {values} values for `{}`, which needs {wanted}", tensor.name));
                }
                _ => {}
            }
        }
        if !targets.iter().any(|target| self.entries.contains_key(&target.tensor.name)) {
            return invalid("it names none of this one's tensors".into());
        }
        let gains =
            |it: &&Target| it.kind.fitter().is_some() && it.tensor.layer.is_some() && it.tensor.role != Role::Lookup;
        let mut absent = targets.iter().filter(gains).filter(|it| !self.entries.contains_key(&it.tensor.name));
        if let Some(Target { tensor, .. }) = absent.next() {
            log::warn!(
                "{} lacks `{}` and {} more, which are rounded without it",
                self.location,
                tensor.name,
                absent.count()
            );
        }
        Ok(())
    }

    /// For each column of one of a target's matrices.
    pub(crate) fn of(&self, target: &Target, expert: usize) -> Result<Option<Vec<f32>>> {
        let Target { tensor, .. } = target;
        let columns = tensor.columns();
        let is_whole = |entry: &&Entry| entry.values == (columns * tensor.experts().unwrap_or(1)) as u64;
        let Some(entry) = self.entries.get(&tensor.name).filter(is_whole) else { return Ok(None) };
        let mut bytes = vec![0; 4 * columns];
        self.map.read(entry.offset + (4 * columns * expert) as u64, &mut bytes)?;
        let values = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        match values.iter().find(|value| !(0.0..=f32::MAX).contains(*value)) {
            Some(value) => {
                Err(Error::invalid(&self.location, format!("`{}` holds {value}, so it is damaged", tensor.name)))
            }
            None => Ok(Some(values)),
        }
    }
}

fn of_gguf(gguf: Gguf) -> HashMap<String, Entry> {
    let floats =
        gguf.tensors.iter().filter(|tensor| tensor.kind == TensorType::Block(BlockType::F32) && tensor.file == 0);
    let entries = floats.filter_map(|tensor| {
        Some((tensor.name.strip_suffix(".in_sum2")?.into(), Entry { offset: tensor.offset, values: tensor.values() }))
    });
    entries.collect()
}

/// A count of entries. Each has its name's length, its name, a count of calls, a count of values, and those. Counts are
/// 32 bits. A file that does not hold together gives no entries.
fn of_older_form(map: &Map, bytes: u64) -> Result<HashMap<String, Entry>> {
    let count_at = |offset: u64| {
        let mut count = [0; 4];
        if offset + 4 > bytes {
            Ok(None)
        } else {
            map.read(offset, &mut count).map(|()| Some(u64::from(u32::from_le_bytes(count))))
        }
    };
    let mut entries = HashMap::new();
    let mut offset = 4;
    for _ in 0..count_at(0)?.filter(|&count| count <= limits::TENSORS).unwrap_or(0) {
        let Some(name_bytes) = count_at(offset)?.filter(|&count| count <= limits::NAME_BYTES) else {
            return Ok(HashMap::new());
        };
        let first_value = offset + 4 + name_bytes + 8;
        let Some(values) = count_at(first_value - 4)?.filter(|values| first_value + 4 * values <= bytes) else {
            return Ok(HashMap::new());
        };
        let mut name = vec![0; name_bytes as usize];
        map.read(offset + 4, &mut name)?;
        entries.insert(String::from_utf8_lossy(&name).into(), Entry { offset: first_value, values });
        offset = first_value + 4 * values;
    }
    Ok(entries)
}
