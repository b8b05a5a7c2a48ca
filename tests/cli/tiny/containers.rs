//! Serialises checkpoints as safetensors and as GGUF.

use serde_json::{Value, json};

use super::tensor::{Checkpoint, Format};

const GGUF_ALIGNMENT: usize = 32;

/// Keys are sorted, so that the bytes do not depend on serde_json's features.
pub fn json_bytes(mut value: Value) -> Vec<u8> {
    value.sort_all_objects();
    value.to_string().into_bytes()
}

pub fn safetensors(checkpoint: &Checkpoint) -> Vec<u8> {
    safetensors_with(checkpoint, json!({"format": "pt"}))
}

pub fn safetensors_with(checkpoint: &Checkpoint, metadata: Value) -> Vec<u8> {
    // As in published files, the widest type comes first, which keeps every tensor aligned.
    let mut tensors: Vec<_> = checkpoint.iter().collect();
    tensors.sort_by_key(|(_, tensor)| {
        [Format::F64, Format::I64, Format::F32, Format::I32, Format::BF16, Format::F16]
            .map(|wide| tensor.format != wide)
    });

    let (mut header, mut data) = (json!({"__metadata__": metadata}), Vec::new());
    for (name, tensor) in tensors {
        let offsets = [data.len(), data.len() + tensor.bytes.len()];
        header[name] = json!({"dtype": format!("{:?}", tensor.format), "shape": tensor.shape, "data_offsets": offsets});
        data.extend(&tensor.bytes);
    }
    let mut header = json_bytes(header);
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

/// Cuts a network into `count` parts. The cuts fall inside blocks.
pub fn in_parts(checkpoint: &Checkpoint, count: usize) -> Vec<Checkpoint> {
    let mut parts = vec![Checkpoint::new(); count];
    for (index, (name, tensor)) in checkpoint.iter().enumerate() {
        parts[index * count / checkpoint.len()].insert(name.clone(), tensor.clone());
    }
    parts
}

/// The name and contents of a shard for each part, and last of their index.
pub fn shards(parts: &[Checkpoint], stem: &str) -> Vec<(String, Vec<u8>)> {
    let total: usize = parts.iter().flat_map(Checkpoint::values).map(|tensor| tensor.bytes.len()).sum();
    let (mut files, mut index) = (Vec::new(), json!({"metadata": {"total_size": total}}));
    for (number, part) in (1..).zip(parts) {
        let file = format!("{stem}-{number:05}-of-{:05}.safetensors", parts.len());
        for name in part.keys() {
            index["weight_map"][name] = json!(file);
        }
        files.push((file, safetensors(part)));
    }
    files.push((format!("{stem}.safetensors.index.json"), json_bytes(index)));
    files
}

/// A GGUF metadata value.
pub enum Field {
    Count(usize),
    Float(f32),
    Text(&'static str),
    Texts(Vec<String>),
    Shape(Vec<usize>),
    Floats(Vec<f32>),
    Bytes(Vec<u8>),
}

pub fn gguf(checkpoint: &Checkpoint, metadata: &[(&str, Field)]) -> Vec<u8> {
    let mut file = Gguf(b"GGUF".to_vec());
    file.u32(3).u64(checkpoint.len()).u64(metadata.len());
    for (key, field) in metadata {
        file.text(key);
        match field {
            Field::Count(count) => file.u32(4).u32(*count as u32),
            Field::Float(value) => file.u32(6).u32(value.to_bits()),
            Field::Text(text) => file.u32(8).text(text),
            Field::Texts(texts) => texts.iter().fold(file.u32(9).u32(8).u64(texts.len()), |file, text| file.text(text)),
            Field::Floats(all) => all.iter().fold(file.u32(9).u32(6).u64(all.len()), |file, x| file.u32(x.to_bits())),
            Field::Bytes(bytes) => {
                file.u32(9).u32(0).u64(bytes.len()).0.extend(bytes);
                &mut file
            }
            Field::Shape(sizes) => {
                sizes.iter().fold(file.u32(9).u32(5).u64(sizes.len()), |file, &size| file.u32(size as u32))
            }
        };
    }
    let mut offset = 0;
    for (name, tensor) in checkpoint {
        file.text(name).u32(tensor.shape.len() as u32);
        for &size in tensor.shape.iter().rev() {
            file.u64(size);
        }
        file.u32(gguf_type(tensor.format)).u64(offset);
        offset += tensor.bytes.len().next_multiple_of(GGUF_ALIGNMENT);
    }
    for tensor in checkpoint.values() {
        file.0.resize(file.0.len().next_multiple_of(GGUF_ALIGNMENT), 0);
        file.0.extend(&tensor.bytes);
    }
    file.0
}

fn gguf_type(format: Format) -> u32 {
    match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q4_1 => 3,
        Format::Q5_0 => 6,
        Format::Q5_1 => 7,
        Format::Q8_0 => 8,
        Format::Q2_K => 10,
        Format::Q3_K => 11,
        Format::Q4_K => 12,
        Format::Q5_K => 13,
        Format::Q6_K => 14,
        Format::IQ4_NL => 20,
        Format::IQ4_XS => 23,
        Format::I8 => 24,
        Format::I32 => 26,
        Format::I64 => 27,
        Format::F64 => 28,
        Format::BF16 => 30,
        Format::F8_E4M3 | Format::F8_E5M2 | Format::U8 => panic!("GGUF has no {format:?}"),
    }
}

struct Gguf(Vec<u8>);

impl Gguf {
    fn u32(&mut self, value: u32) -> &mut Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    fn u64(&mut self, value: usize) -> &mut Self {
        self.0.extend((value as u64).to_le_bytes());
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.u64(text.len()).0.extend(text.as_bytes());
        self
    }
}
