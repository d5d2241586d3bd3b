//! A model's weights, left where they lie in memory-mapped files.

pub(crate) mod interleaved;
pub(crate) mod random;
pub(crate) mod table;

use std::collections::HashSet;

use tare_files::{Error, Map, Result, Role, Stored, Tensor};
use tare_models::{Change, Description, Weight, names};

use crate::spec::locate::{Packing, Share};
use crate::spec::{Format, Spec, no_weights};
use crate::weights::interleaved::InterleavedTensors;
use crate::weights::random::{Purpose, RandomFile};
use crate::weights::table::Table;

/// The alignment of a tensor in the process's own memory.
const ALIGNMENT_BYTES: u64 = 64;
/// The distinct rows of a random table.
const TABLE_ROWS: u64 = 251;

#[derive(Clone)]
pub struct Weights {
    spec: Spec,
    maps: Vec<Map>,
}

impl Spec {
    /// Whether some matrices are stored among each other's rows, so that the CPU cannot multiply them where they are.
    #[doc(hidden)]
    pub fn has_interleaved_weights(&self) -> bool {
        self.description().is_some_and(|model| all_interleaved(self, &model).next().is_some())
    }
}

impl Weights {
    /// Maps a local model's files, and reads none of their pages. A model from [`Spec::quantized`] is rounded as it is read.
    pub fn map(spec: &Spec) -> Result<Self> {
        if let Some(on_load) = &spec.on_load {
            return Ok(Self { spec: spec.clone(), maps: vec![on_load.clone().map()?] });
        } else if spec.format == Format::Config {
            return Err(no_weights(&spec.origin));
        }
        Ok(Self { spec: spec.clone(), maps: spec.files.iter().map(Map::of).collect::<Result<_>>()? })
    }

    /// Random weights in the shapes and types of a runnable `spec`, which may be a config or a remote header.
    /// No file backs them, and they take no memory until an engine reads them.
    pub fn random(spec: &Spec) -> Result<Self> {
        Self::random_for(spec, Purpose::Timing)
    }

    /// Random weights under which a fault in any step changes the logits.
    #[doc(hidden)]
    pub fn sensitive(spec: &Spec) -> Result<Self> {
        Self::random_for(spec, Purpose::Comparing)
    }

    fn random_for(spec: &Spec, purpose: Purpose) -> Result<Self> {
        let model = spec.runnable()?;
        let mut tensors = with_gathered(spec, |_| true)?;
        tensors.retain(|tensor| tensor.role.is_resident());
        for weight in model.weights.iter().filter(|weight| weight.role == Role::Lookup) {
            let first = spec.shards(weight)[0];
            let bytes = first.bytes / first.shape[0].max(1) * TABLE_ROWS;
            tensors.push(Tensor { shape: vec![TABLE_ROWS, weight.shape[1]], bytes, ..first.clone() });
        }
        let end = place(tensors.iter_mut(), 0);
        let file = RandomFile::new(&tensors, model.shape.hidden, purpose);
        let map = Map::generated(end as usize, move |offset, out| {
            file.read(offset, out);
            Ok(())
        });
        let map = map.map_err(|cause| Error::io(format!("{end} bytes of random weights for {}", spec.name), cause))?;
        let mut spec = spec.clone();
        spec.set_tensors(tensors)?;
        Ok(Self { spec, maps: vec![map] })
    }

    /// The same mapped weights, for experts to be streamed from.
    #[doc(hidden)]
    pub fn with_direct_reads(&self) -> Result<Self> {
        let maps = self.maps.iter().zip(&self.spec.files).map(|(map, file)| map.with_direct_reads(file));
        Ok(Self { spec: self.spec.clone(), maps: maps.collect::<Result<_>>()? })
    }

    /// The same weights, with the tensors that are `held` read into the process's own memory. The others stay in the files,
    /// to be read by [`Stored::read_into`] and its like. A mapped page would bring its neighbours in with it, and could be
    /// lost with its file.
    #[doc(hidden)]
    pub fn holding(&self, held: impl Fn(&Tensor) -> bool) -> Result<Self> {
        let mut source = self.clone();
        let own_file = source.maps.len();
        let mut tensors = with_gathered(&self.spec, &held)?;
        let is_held = |tensor: &&mut Tensor| self.spec.tensor(&tensor.name).is_none_or(&held);
        let end = place(tensors.iter_mut().filter(is_held), own_file);
        let mut read = Ok(());
        let copy = Map::filled(end as usize, |memory| {
            read = tensors.iter().filter(|tensor| tensor.file == own_file).try_for_each(|tensor| {
                source.read(&tensor.name, &mut memory[tensor.offset as usize..][..tensor.bytes as usize])
            });
        });
        let copy = copy.map_err(|cause| Error::io(format!("{end} bytes of weights for {}", self.spec.name), cause))?;
        source.maps.push(copy);
        read.and_then(|()| source.spec.set_tensors(tensors)).and(Ok(source))
    }

    /// A tensor's bytes, or by its name in a GGUF those of a interleaved weight.
    fn read(&self, name: &str, out: &mut [u8]) -> Result<()> {
        if let Some(tensor) = self.spec.tensor(name) {
            return self.maps[tensor.file].read(tensor.offset, out);
        }
        let model = self.spec.description().expect("only a described model has interleaved weights");
        let weight = model.weights.iter().find(|weight| weight.name == name).expect("the name is a weight's");
        let mut experts = out.chunks_mut(out.len() / weight.experts().unwrap_or(1)).enumerate();
        experts.try_for_each(|(expert, out)| self.stored(weight, expert)?.read_into(out).map(drop))
    }

    /// Whether they are the files' own bytes, and not random or quantised as they are read.
    #[doc(hidden)]
    pub fn is_mapped(&self) -> bool {
        self.maps.iter().all(Map::is_file)
    }

    /// The weights of [`Spec::predictor`], in the same maps. Random weights have none.
    #[doc(hidden)]
    pub fn predictor(&self) -> Result<Self> {
        Ok(Self { spec: self.spec.predictor()?, maps: self.maps.clone() })
    }

    /// A weight, or one expert of a stack. One that is interleaved has yet to be [`Stored::gathered`].
    #[doc(hidden)]
    pub fn stored(&self, weight: &Weight, expert: usize) -> Result<Stored> {
        let spec = &self.spec;
        if let Some(tensors) = spec.interleaved_tensors(weight) {
            return tensors.stored(&spec.origin, &self.maps, expert);
        }
        let absent = || Error::invalid(&spec.origin, format!("tensor `{}` is missing", spec.name_of(weight, expert)));
        let share = spec.share(weight, expert).ok_or_else(absent)?;
        if weight.shape.len() == 1 && matches!(share.packing, Packing::Merged(_)) {
            return self.merged_bias(&share, weight.values());
        }
        let scales = spec.scales(&share)?.map(|scales| self.part(scales)).transpose()?;
        Ok(self.part(share)?.with_scales(scales))
    }

    /// A bias that lies end to end with others. Its share counts values, where a matrix's counts rows.
    fn merged_bias(&self, share: &Share, values: u64) -> Result<Stored> {
        let all = share.tensor;
        let unaligned = || Error::unsupported(&self.spec.origin, format!("tensor `{}` is {}", all.name, all.kind));
        let skipped = all.kind.block().and_then(|kind| kind.checked_bytes(share.rows.start)).ok_or_else(unaligned)?;
        let own = Tensor { shape: vec![values], offset: all.offset + skipped, ..all.clone() };
        self.part(Share { tensor: &own, rows: 0..1, packing: Packing::Whole })
    }

    /// A weight of a model that runs, whose role is [`Role::Lookup`].
    #[doc(hidden)]
    pub fn table(&self, weight: &Weight) -> Result<Table> {
        let whole = |tensor| Share::part(tensor, 0, 1, Packing::Whole).map(|share| self.part(share));
        let mut scale = [1.0];
        if let Some(stored) = self.spec.table_scale(weight).and_then(whole) {
            stored?.read_row(0, &mut [0; 4], &mut scale)?;
        }
        Ok(Table::new(self.spec.shards(weight).into_iter().filter_map(whole).collect::<Result<_>>()?, scale[0]))
    }

    /// A reranker's row for "yes" less its row for "no", where it has a head of just those.
    #[doc(hidden)]
    pub fn rank_direction(&self) -> Result<Option<Vec<f32>>> {
        let head = self.spec.tensor(names::RANK_HEAD).and_then(|tensor| Share::part(tensor, 0, 1, Packing::Whole));
        let Some(head) = head.map(|share| self.part(share)?.copied()).transpose()? else { return Ok(None) };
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

    fn part(&self, Share { tensor, rows, packing }: Share) -> Result<Stored> {
        let origin = &self.spec.origin;
        let unusable = || Error::unsupported(origin, format!("tensor `{}` is {}", tensor.name, tensor.kind));
        let kind = tensor.kind.block().filter(|kind| kind.decoder().is_some()).ok_or_else(unusable)?;
        let columns = tensor.shape.last().copied().filter(|_| packing != Packing::Values).unwrap_or(1);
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

fn all_interleaved<'a>(spec: &'a Spec, model: &'a Description) -> impl Iterator<Item = InterleavedTensors<'a>> {
    model.weights.iter().filter_map(|weight| spec.interleaved_tensors(weight))
}

/// The model's tensors, with those that are interleaved and `chosen` replaced by what they are gathered into.
fn with_gathered(spec: &Spec, chosen: impl Fn(&Tensor) -> bool) -> Result<Vec<Tensor>> {
    let model = spec.description();
    let all_interleaved =
        Vec::from_iter(model.iter().flat_map(|model| all_interleaved(spec, model)).filter(|it| chosen(it.values)));
    let replaced: HashSet<&str> =
        all_interleaved.iter().flat_map(InterleavedTensors::tensors).map(|tensor| &*tensor.name).collect();
    let others = spec.tensors.iter().filter(|tensor| !replaced.contains(&*tensor.name)).cloned().map(Ok);
    others.chain(all_interleaved.iter().map(|tensors| tensors.gathered(&spec.origin))).collect()
}

/// Puts tensors one after another in a file, and returns its length.
pub(crate) fn place<'a>(tensors: impl Iterator<Item = &'a mut Tensor>, file: usize) -> u64 {
    tensors.fold(0, |end, tensor| {
        tensor.file = file;
        tensor.offset = end;
        (end + tensor.bytes).next_multiple_of(ALIGNMENT_BYTES)
    })
}
