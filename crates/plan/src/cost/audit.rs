//! What a model's files hold, by type and by role, set beside what they claim.

use std::collections::BTreeMap;

use tare_formats::{Format, Role, Spec, Tensor, TensorType};

use crate::cost::basis::Basis;
use crate::cost::parameters::Parameters;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Tally {
    pub tensors: u64,
    pub values: u64,
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, tensor: &Tensor) {
        self.tensors += 1;
        self.values += tensor.values();
        self.bytes += tensor.bytes;
    }

    pub fn bits_per_value(&self) -> Option<f64> {
        (self.values > 0).then(|| 8.0 * self.bytes as f64 / self.values as f64)
    }
}

/// One file's size, term by term.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct FileSum {
    pub name: String,
    pub bytes: Option<u64>,
    pub header_bytes: u64,
    pub tensor_bytes: u64,
    /// What the file's alignment calls for, and no more.
    pub padding_bytes: u64,
    /// `None` where the file's size is not known.
    pub adds_up: Option<bool>,
}

/// A type that a file's name or its metadata announces.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Claim {
    pub by: &'static str,
    pub mix: String,
    pub bits: Option<u32>,
    /// Whether the type that holds the most values has that many bits.
    pub agrees: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    pub all: Tally,
    /// How the bytes are known.
    pub basis: Basis,
    pub by_type: BTreeMap<TensorType, Tally>,
    pub by_role: BTreeMap<Role, Tally>,
    /// Without lookup tables, prediction layers, an image encoder and a second copy of the head.
    pub resident_bytes: u64,
    pub bits_per_weight: Option<f64>,
    pub expert_bits_per_weight: Option<f64>,
    pub claims: Vec<Claim>,
    pub files: Vec<FileSum>,
}

impl Audit {
    pub fn of(spec: &Spec) -> Self {
        let mut all = Tally::default();
        let mut by_type = BTreeMap::<_, Tally>::new();
        let mut by_role = BTreeMap::<_, Tally>::new();
        for tensor in spec.tensors.iter() {
            all.add(tensor);
            by_type.entry(tensor.kind).or_default().add(tensor);
            by_role.entry(tensor.role).or_default().add(tensor);
        }
        let mut weights = all;
        let mut experts = by_role.get(&Role::Experts).copied().unwrap_or_default();
        // Packed tensors and their scales hold another number of values than the model has weights.
        if spec.quantization.is_some() {
            let parameters = Parameters::count(spec);
            let uncounted = by_role.iter().filter(|(role, _)| !parameters.by_part.contains_key(role));
            weights.bytes -= uncounted.map(|(_, tally)| tally.bytes).sum::<u64>();
            weights.values = parameters.total;
            experts.values = parameters.by_part.get(&Role::Experts).copied().unwrap_or(0);
        }
        let main_type = by_type.iter().max_by_key(|(_, tally)| tally.values).map(|(kind, _)| kind.to_string());
        let claim = |by, mix: String| {
            let bits = nominal_bits(&mix);
            Claim { by, agrees: bits.is_some() && bits == main_type.as_deref().and_then(nominal_bits), bits, mix }
        };
        let file_name = spec.files.first().map(|file| file.location.file_name()).unwrap_or_default();
        let named = mix_in_name(&file_name).or_else(|| mix_in_name(&spec.name)).map(|mix| claim("name", mix));
        let declared = spec.declared_mix.clone().map(|mix| claim("general.file_type", mix));
        Self {
            all,
            basis: weights_basis(spec),
            resident_bytes: by_role.iter().filter(|(role, _)| role.is_resident()).map(|(_, tally)| tally.bytes).sum(),
            bits_per_weight: weights.bits_per_value(),
            expert_bits_per_weight: experts.bits_per_value(),
            claims: if spec.format == Format::Gguf { named.into_iter().chain(declared).collect() } else { Vec::new() },
            files: file_sums(spec),
            by_type,
            by_role,
        }
    }

    /// False if any file has bytes that its header does not account for.
    pub fn adds_up(&self) -> bool {
        self.files.iter().all(|file| file.adds_up != Some(false))
    }
}

pub(crate) fn weights_basis(spec: &Spec) -> Basis {
    match spec.format {
        Format::Config if spec.quantization.is_some() => Basis::Estimated,
        Format::Config => Basis::Computed,
        _ if spec.tensors.iter().any(|tensor| matches!(tensor.kind, TensorType::Unknown(_))) => Basis::Estimated,
        _ => Basis::Read,
    }
}

fn file_sums(spec: &Spec) -> Vec<FileSum> {
    // For each file: its tensors' bytes, the padding between them, and the padding after the last.
    let mut sums = vec![(0, 0, 0); spec.files.len()];
    for tensor in spec.tensors.iter() {
        if let (Some(file), Some((bytes, between, last))) = (spec.files.get(tensor.file), sums.get_mut(tensor.file)) {
            *bytes += tensor.bytes;
            *between += std::mem::replace(last, tensor.bytes.next_multiple_of(file.alignment) - tensor.bytes);
        }
    }
    let sum = |(file, (tensor_bytes, between, last)): (&tare_formats::ModelFile, (u64, u64, u64))| {
        // Some writers pad after the last tensor and some do not.
        let unpadded = file.header_bytes + tensor_bytes + between;
        let padding_bytes = between + if file.bytes == Some(unpadded) { 0 } else { last };
        FileSum {
            name: file.location.file_name(),
            bytes: file.bytes,
            header_bytes: file.header_bytes,
            tensor_bytes,
            padding_bytes,
            adds_up: file.bytes.map(|bytes| bytes == file.header_bytes + tensor_bytes + padding_bytes),
        }
    };
    spec.files.iter().zip(sums).map(sum).collect()
}

/// The last word of a name that reads as a type, such as `Q4_K_M` in `qwen2.5:7b-instruct-q4_K_M`.
fn mix_in_name(name: &str) -> Option<String> {
    let name = name.to_ascii_uppercase();
    let word = name.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').find(|word| nominal_bits(word).is_some());
    word.map(String::from)
}

/// The figure in a type's name: 4 for `Q4_K_M`, 16 for `BF16`.
fn nominal_bits(name: &str) -> Option<u32> {
    let (head, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let (digits, tail) = rest.split_once('_').map_or((rest, None), |(digits, tail)| (digits, Some(tail)));
    match (head, digits.parse().ok()?, tail) {
        ("Q" | "IQ" | "TQ" | "PQ", bits @ 1..=8, Some(_))
        | ("F" | "FP" | "BF" | "MXFP" | "NVFP", bits @ (4 | 8 | 16 | 32), _) => Some(bits),
        _ => None,
    }
}
