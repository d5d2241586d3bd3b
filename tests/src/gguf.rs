//! Writes GGUF headers, sound or broken, over sparse data, and rewrites whole files as other converters write them.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use tare_files::gguf::header;
use tare_files::{Location, Opener};
use tare_formats::Spec;

pub const F32: u32 = 0;
pub const Q8_0: u32 = 8;
pub const Q4_K: u32 = 12;
pub const IQ4_NL: u32 = 20;
pub const BF16: u32 = 30;

#[derive(Clone)]
pub struct Gguf {
    /// Each key with its type id and its encoded value.
    pairs: Vec<(String, u32, Vec<u8>)>,
    /// Name, shape with rows first, type id, offset.
    pub tensors: Vec<(String, Vec<u64>, u32, u64)>,
    /// The start of the data. The rest is zeros.
    data: Vec<u8>,
    data_bytes: u64,
    alignment: u64,
}

/// A tensor that has been taken out of a file.
pub struct Taken {
    pub shape: Vec<u64>,
    pub kind: u32,
    pub bytes: Vec<u8>,
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Default for Gguf {
    fn default() -> Self {
        Self { pairs: Vec::new(), tensors: Vec::new(), data: Vec::new(), data_bytes: 0, alignment: 32 }
    }
}

impl Gguf {
    /// All of a sound file.
    pub fn read(path: &Path) -> Self {
        let file = fs::read(path).unwrap();
        let mut stream = Opener::default().open(&Location::Path(path.into())).unwrap();
        let header = header::parse(&mut stream, None).unwrap();
        let pairs = header.metadata.keys().zip(header.spans).map(|(key, span)| {
            let (kind, value) = file[span][string(key).len()..].split_first_chunk().unwrap();
            (key.clone(), u32::from_le_bytes(*kind), value.to_vec())
        });
        let tensors = header.entries.into_iter().map(|entry| (entry.name, entry.shape, entry.type_id, entry.offset));
        let data = file[Spec::open(path).unwrap().files[0].header_bytes as usize..].to_vec();
        let data_bytes = (data.len() as u64).next_multiple_of(32);
        Self { pairs: pairs.collect(), tensors: tensors.collect(), data, data_bytes, alignment: 32 }
    }

    /// Its keys alone.
    pub fn without_tensors(&self) -> Self {
        Self { pairs: self.pairs.clone(), ..Self::default() }
    }

    /// Changes a part of each tensor's name.
    pub fn renamed(mut self, old: &str, new: &str) -> Self {
        assert!(self.tensors.iter().any(|(name, ..)| name.contains(old)), "no tensor has {old}");
        self.tensors.iter_mut().for_each(|(name, ..)| *name = name.replace(old, new));
        self
    }

    /// With the keys under the new name too.
    pub fn of_architecture(mut self, old: &str, new: &str) -> Self {
        for (key, ..) in &mut self.pairs {
            if let Some(rest) = key.strip_prefix(&format!("{old}.")) {
                *key = format!("{new}.{rest}");
            }
        }
        self.text("general.architecture", new)
    }

    /// Takes out a tensor of floats.
    pub fn take(&mut self, name: &str) -> Option<Taken> {
        let index = self.tensors.iter().position(|(known, ..)| known == name)?;
        let (_, shape, kind, offset) = self.tensors.remove(index);
        let length = shape.iter().product::<u64>() * if kind == F32 { 4 } else { 2 };
        Some(Taken { shape, kind, bytes: self.data[offset as usize..][..length as usize].to_vec() })
    }

    pub fn put(mut self, name: &str, Taken { shape, kind, bytes }: Taken) -> Self {
        self.data.resize(self.data_bytes as usize, 0);
        self.data.extend(&bytes);
        self.tensor(name, &shape, kind, bytes.len() as u64)
    }

    /// The metadata of a model with hidden size 64, four heads of 32, two KV heads and a feed-forward of 96.
    pub fn model(architecture: &str, layers: u32) -> Self {
        let numbers = [
            ("block_count", layers),
            ("context_length", 8192),
            ("embedding_length", 64),
            ("feed_forward_length", 96),
            ("attention.head_count", 4),
            ("attention.head_count_kv", 2),
            ("attention.key_length", 32),
        ];
        let named = Self::default().text("general.architecture", architecture);
        (numbers.iter().fold(named, |gguf, (key, value)| gguf.number(&format!("{architecture}.{key}"), *value)))
            .float(&format!("{architecture}.rope.freq_base"), 1e6)
            .float(&format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-6)
    }

    /// Adds the F32 tensors of a tied Qwen3 of that size, with a vocabulary of 100.
    pub fn with_qwen3_tensors(mut self, layers: u32) -> Self {
        let block: [(&str, &[u64]); 11] = [
            ("attn_norm", &[64]),
            ("attn_q", &[128, 64]),
            ("attn_k", &[64, 64]),
            ("attn_v", &[64, 64]),
            ("attn_output", &[64, 128]),
            ("attn_q_norm", &[32]),
            ("attn_k_norm", &[32]),
            ("ffn_norm", &[64]),
            ("ffn_gate", &[96, 64]),
            ("ffn_up", &[96, 64]),
            ("ffn_down", &[64, 96]),
        ];
        for (layer, (name, shape)) in (0..layers).flat_map(|layer| block.map(|tensor| (layer, tensor))) {
            self = self.floats(&format!("blk.{layer}.{name}.weight"), shape);
        }
        self.floats("token_embd.weight", &[100, 64]).floats("output_norm.weight", &[64])
    }

    pub fn qwen3(layers: u32) -> Self {
        Self::model("qwen3", layers).with_qwen3_tensors(layers)
    }

    pub fn without(mut self, key: &str) -> Self {
        self.pairs.retain(|(known, ..)| known != key);
        self
    }

    pub fn raw(self, key: &str, kind: u32, value: Vec<u8>) -> Self {
        let mut gguf = self.without(key);
        gguf.pairs.push((key.into(), kind, value));
        gguf
    }

    pub fn number(self, key: &str, value: u32) -> Self {
        self.raw(key, 4, value.to_le_bytes().into())
    }

    pub fn float(self, key: &str, value: f32) -> Self {
        self.raw(key, 6, value.to_le_bytes().into())
    }

    pub fn text(self, key: &str, value: &str) -> Self {
        self.raw(key, 8, string(value))
    }

    pub fn texts(self, key: &str, values: &[String]) -> Self {
        let head = [&8u32.to_le_bytes()[..], &(values.len() as u64).to_le_bytes()].concat();
        self.raw(key, 9, head.into_iter().chain(values.iter().flat_map(|value| string(value))).collect())
    }

    pub fn flag(self, key: &str, value: bool) -> Self {
        self.raw(key, 7, vec![value.into()])
    }

    pub fn numbers(self, key: &str, values: &[u32]) -> Self {
        let head = [&4u32.to_le_bytes()[..], &(values.len() as u64).to_le_bytes()].concat();
        self.raw(key, 9, head.into_iter().chain(values.iter().flat_map(|value| value.to_le_bytes())).collect())
    }

    /// Call this before adding tensors.
    pub fn aligned(self, alignment: u32) -> Self {
        Self { alignment: alignment.into(), ..self }.number("general.alignment", alignment)
    }

    /// `place` counts from 0.
    pub fn shard(self, place: u16, count: u16) -> Self {
        self.raw("split.no", 2, place.to_le_bytes().into()).raw("split.count", 2, count.to_le_bytes().into())
    }

    pub fn tensor(mut self, name: &str, shape: &[u64], kind: u32, bytes: u64) -> Self {
        self.tensors.push((name.into(), shape.into(), kind, self.data_bytes));
        self.data_bytes = (self.data_bytes + bytes).next_multiple_of(self.alignment);
        self
    }

    pub fn floats(self, name: &str, shape: &[u64]) -> Self {
        self.tensor(name, shape, F32, 4 * shape.iter().product::<u64>())
    }

    /// With its padding.
    pub fn header(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend([self.tensors.len(), self.pairs.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        for (key, kind, value) in &self.pairs {
            bytes.extend([&string(key)[..], &kind.to_le_bytes(), value].concat());
        }
        for (name, shape, kind, offset) in &self.tensors {
            bytes.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            bytes.extend(shape.iter().rev().flat_map(|dimension| dimension.to_le_bytes()));
            bytes.extend(kind.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
        }
        bytes.resize(bytes.len().next_multiple_of(self.alignment as usize), 0);
        bytes
    }

    /// The whole file.
    pub fn bytes(&self) -> Vec<u8> {
        [self.header(), self.data.clone(), vec![0; self.data_bytes as usize - self.data.len()]].concat()
    }

    pub fn write(&self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        let (path, header) = (folder.as_ref().join(name), self.header());
        let mut file = File::create(&path).unwrap();
        file.write_all(&header).unwrap();
        file.write_all(&self.data).unwrap();
        file.set_len(header.len() as u64 + self.data_bytes).unwrap();
        path
    }
}
