//! Writes GGUF headers, sound or broken, over sparse data.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

pub const F32: u32 = 0;
pub const Q8_0: u32 = 8;
pub const Q4_K: u32 = 12;
pub const IQ4_NL: u32 = 20;

#[derive(Clone)]
pub struct Gguf {
    /// Each key with its type id and its encoded value.
    pairs: Vec<(String, u32, Vec<u8>)>,
    /// Name, shape with rows first, type id, offset.
    pub tensors: Vec<(String, Vec<u64>, u32, u64)>,
    data_bytes: u64,
    alignment: u64,
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Default for Gguf {
    fn default() -> Self {
        Self { pairs: Vec::new(), tensors: Vec::new(), data_bytes: 0, alignment: 32 }
    }
}

impl Gguf {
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

    /// The whole file, with zeros for data.
    pub fn bytes(&self) -> Vec<u8> {
        [self.header(), vec![0; self.data_bytes as usize]].concat()
    }

    pub fn write(&self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        let (path, header) = (folder.as_ref().join(name), self.header());
        let mut file = File::create(&path).unwrap();
        file.write_all(&header).unwrap();
        file.set_len(header.len() as u64 + self.data_bytes).unwrap();
        path
    }
}
