//! A model's weights, left where they lie in memory-mapped files.

use tare_files::{Error, Map, Result, Stored, Tensor};
use tare_models::{Change, Weight, names};

use crate::locate::{Packing, Share};
use crate::random::Filler;
use crate::released::Slot;
use crate::spec::{Format, Spec, no_weights};

/// Of a tensor in the process's own memory.
const ALIGNMENT_BYTES: u64 = 64;

pub struct Weights {
    spec: Spec,
    maps: Vec<Map>,
}

impl Weights {
    /// Maps a local model's files, and reads none of their pages.
    pub fn map(spec: &Spec) -> Result<Self> {
        if spec.format == Format::Config {
            return Err(no_weights(&spec.origin));
        }
        Ok(Self { spec: spec.clone(), maps: spec.files.iter().map(Map::of).collect::<Result<_>>()? })
    }

    /// Random weights in the shapes and types of a runnable `spec`, which may be a config or a remote header.
    /// They are held in memory, and no file backs them.
    pub fn random(spec: &Spec) -> Result<Self> {
        let mut filler = Filler::new(spec.runnable()?.shape.hidden);
        let (mut tensors, mut end) = (Vec::new(), 0);
        for tensor in spec.tensors.iter().filter(|tensor| tensor.role.is_resident()) {
            tensors.push(Tensor { file: 0, offset: end, ..tensor.clone() });
            end = (end + tensor.bytes).next_multiple_of(ALIGNMENT_BYTES);
        }
        let map = Map::filled(end as usize, |memory| {
            for tensor in &tensors {
                if let Some(kind) = tensor.kind.block() {
                    filler.fill(tensor, kind, &mut memory[tensor.offset as usize..][..tensor.bytes as usize]);
                }
            }
        });
        let map = map.map_err(|cause| Error::io(format!("{end} bytes of random weights for {}", spec.name), cause))?;
        let mut spec = spec.clone();
        spec.set_tensors(tensors)?;
        Ok(Self { spec, maps: vec![map] })
    }

    /// The same weights, with the tensors that are `held` read into the process's own memory. The others stay in the files,
    /// to be read by [`Stored::read_into`] and its like. A mapped page would bring its neighbours in with it, and could be
    /// lost with its file.
    #[doc(hidden)]
    pub fn holding(&self, held: impl Fn(&Tensor) -> bool) -> Result<Self> {
        let mut maps = self.spec.files.iter().map(Map::readable).collect::<Result<Vec<_>>>()?;
        let mut tensors = self.spec.tensors.to_vec();
        let mut end = 0;
        for tensor in tensors.iter_mut().filter(|tensor| held(tensor)) {
            tensor.file = maps.len();
            tensor.offset = end;
            end = (end + tensor.bytes).next_multiple_of(ALIGNMENT_BYTES);
        }
        let mut read = Ok(());
        let copy = Map::filled(end as usize, |memory| {
            let mut moved = self.spec.tensors.iter().zip(&tensors).filter(|(_, to)| to.file == maps.len());
            read = moved.try_for_each(|(from, to)| {
                maps[from.file].read(from.offset, &mut memory[to.offset as usize..][..to.bytes as usize])
            });
        });
        maps.push(copy.map_err(|cause| Error::io(format!("{end} bytes of weights for {}", self.spec.name), cause))?);
        let mut spec = self.spec.clone();
        read.and_then(|()| spec.set_tensors(tensors))?;
        Ok(Self { spec, maps })
    }

    /// Whether they are the files' own, and not random.
    #[doc(hidden)]
    pub fn is_mapped(&self) -> bool {
        self.maps.iter().all(Map::is_file)
    }

    /// Those of [`Spec::predictor`], in the same maps. Random weights have none.
    #[doc(hidden)]
    pub fn predictor(&self) -> Result<Self> {
        Ok(Self { spec: self.spec.predictor()?, maps: self.maps.clone() })
    }

    pub fn get(&self, slot: Slot) -> Result<Stored> {
        let (weight, expert) = slot.weight();
        self.stored(&weight, expert)
    }

    /// A weight, or one expert of a stack.
    #[doc(hidden)]
    pub fn stored(&self, weight: &Weight, expert: usize) -> Result<Stored> {
        let spec = &self.spec;
        let absent = || Error::invalid(&spec.origin, format!("tensor `{}` is missing", spec.name_of(weight, expert)));
        let share = spec.share(weight, expert).ok_or_else(absent)?;
        let scales = spec.scales(&share)?.map(|scales| self.part(scales)).transpose()?;
        Ok(self.part(share)?.with_scales(scales))
    }

    /// A reranker's row for "yes" less its row for "no", where it has a head of just those.
    #[doc(hidden)]
    pub fn rank_direction(&self) -> Result<Option<Vec<f32>>> {
        let head = self.spec.tensor(names::RANK_HEAD).and_then(|tensor| Share::part(tensor, 0, 1, Packing::Whole));
        let Some(head) = head.map(|share| self.part(share)).transpose()? else { return Ok(None) };
        let [yes, no] = [0, 1].map(|row| {
            let mut values = vec![0.0; head.columns];
            head.decode_row(row, &mut values);
            values
        });
        Ok(Some(yes.iter().zip(no).map(|(yes, no)| yes - no).collect()))
    }

    /// What makes a weight's stored values into those that the program uses.
    #[doc(hidden)]
    pub fn change(&self, weight: &Weight) -> Change {
        if self.spec.format == Format::Safetensors { weight.from_checkpoint } else { Change::Same }
    }

    fn part(&self, Share { tensor, rows, .. }: Share) -> Result<Stored> {
        let origin = &self.spec.origin;
        let unusable = || Error::unsupported(origin, format!("tensor `{}` is {}", tensor.name, tensor.kind));
        let kind = tensor.kind.block().filter(|kind| kind.decoder().is_some()).ok_or_else(unusable)?;
        let columns = tensor.shape.last().copied().unwrap_or(1);
        let start = tensor.offset + kind.checked_bytes(rows.start * columns).ok_or_else(unusable)?;
        let rows = rows.end - rows.start;
        let stored = self.maps.get(tensor.file).and_then(|map| map.stored(start, kind, rows, columns));
        stored.ok_or_else(|| Error::invalid(origin, format!("tensor `{}` lies outside its file", tensor.name)))
    }

    /// Makes the tensors that the decoder uses resident now, rather than at the first token that reads each page.
    ///
    /// What is not cached yet comes in huge pages, which scattered experts are read faster from. The advice is then
    /// withdrawn, since a model that has to page should not read two megabytes at every miss.
    pub fn populate(&self) {
        // The read-ahead that the header started would run on through the file in small pages, so its reach goes last.
        const READ_AHEAD_BYTES: usize = 64 << 20;
        self.maps.iter().for_each(|map| map.use_huge_pages(true));
        for part in [READ_AHEAD_BYTES..usize::MAX, 0..READ_AHEAD_BYTES] {
            for tensor in self.spec.tensors.iter().filter(|tensor| tensor.role.is_resident()) {
                let start = part.start.max(tensor.offset as usize);
                let end = part.end.min((tensor.offset + tensor.bytes) as usize);
                if let Some(map) = self.maps.get(tensor.file) {
                    map.populate(start..end);
                }
            }
        }
        self.maps.iter().for_each(|map| map.use_huge_pages(false));
    }
}
