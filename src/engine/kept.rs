//! What an engine keeps between renders: weights, and encoded prompts and pictures.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::edit::Pixels;
use super::plan::RenderPlan;
use super::{Engine, lock};
use crate::Switch;
use crate::flux::encoder::Text;
use crate::flux::prompt::Tokens;
use crate::flux::vae::Encoder;
use crate::graph::Depot;
use crate::graph::adapters::Adapters;
use crate::io::reader::Method;
use crate::tensor::ByteSize;

/// It keeps the address from being used again, and nothing else alive.
type EncoderId = Weak<dyn Any + Send + Sync>;

#[derive(Default)]
pub struct Kept {
    pub text: Depot,
    /// The VAE's encoder.
    pub pictures: Depot,
    /// The transformer, its adapters and the VAE's decoder.
    pub image: Depot,
    /// The text encoders that ran last.
    encoders: Vec<EncoderId>,
}

/// One render's sole use of the weights. They go back to the engine when it is dropped.
pub struct Lease<'a> {
    pub engine: &'a Engine,
    pub kept: Kept,
}

impl<'a> Lease<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, kept: std::mem::take(&mut lock(&engine.kept)) }
    }
}

impl Kept {
    /// The VRAM and the RAM that the weights hold, which a plan may count as free.
    pub fn held(&self) -> (usize, usize) {
        let all = [&self.text, &self.pictures, &self.image];
        (all.map(Depot::charge).iter().sum(), all.map(Depot::parked_bytes).iter().sum())
    }

    pub fn has_run(&self, text: &Text) -> bool {
        text.encoders().iter().all(|encoder| self.encoders.iter().any(|id| id.ptr_eq(&Arc::downgrade(encoder))))
    }

    /// Frees whatever the plan has no place for while the prompt and the pictures are encoded.
    pub fn make_room(&mut self, plan: &RenderPlan, text: &Text, io_uring: bool) {
        [self.text.method, self.image.method] = plan.direct.map(|direct| Method { io_uring, direct });
        self.pictures.method.io_uring = io_uring;
        self.text.trim(&plan.text_plan, &plan.lasting_text());
        self.image.trim(&plan.image_plan, &plan.early);
        match plan.pictures.first() {
            Some((_, plan)) => self.pictures.trim(plan, &Vec::from_iter(plan.resident())),
            None => self.pictures.clear(),
        }
        self.encoders = text.encoders().iter().map(Arc::downgrade).collect();
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if self.engine.options.memory.keep_transformer == Switch::Off {
            self.kept.image.clear();
            self.kept.pictures.clear();
        }
        std::mem::swap(&mut *lock(&self.engine.kept), &mut self.kept);
    }
}

/// The bytes of each view of a conditioning, or of a picture's tokens.
pub type Encoded = Arc<[Vec<u8>]>;

/// All that an encoding depends on.
pub struct Key {
    networks: Vec<EncoderId>,
    input: Vec<u32>,
}

impl Key {
    pub fn of_text(text: &Text, adapters: &Arc<Adapters>) -> Self {
        let networks = text.encoders().into_iter().chain((!adapters.is_empty()).then(|| adapters.clone() as _));
        let words = |tokens: &Tokens| [&tokens.ids[..], &[tokens.real.start as u32, tokens.real.end as u32]].concat();
        Self {
            networks: networks.map(|network| Arc::downgrade(&network)).collect(),
            input: text.tokens().into_iter().flat_map(words).collect(),
        }
    }

    pub fn of_picture(encoder: &Arc<Encoder>, pixels: &Pixels) -> Self {
        Self { networks: vec![Arc::downgrade(encoder) as _], input: pixels.digest.map(u32::from).into() }
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        let addresses = |key: &Self| Vec::from_iter(key.networks.iter().map(|network| network.as_ptr().addr()));
        self.input == other.input && addresses(self) == addresses(other)
    }
}

/// In bytes: that of FLUX.1 schnell.
const SMALLEST_REAL_PROMPT: u64 = 256 * 4096 * 2;

/// The most recently used last.
#[derive(Default)]
pub struct Encodings(VecDeque<(Key, Encoded)>);

impl Encodings {
    pub fn get(&mut self, key: &Key) -> Option<Encoded> {
        let entry = self.0.remove(self.0.iter().position(|(other, _)| other == key)?)?;
        self.0.push_back(entry);
        self.0.back().map(|(_, encoded)| encoded.clone())
    }

    pub fn insert(&mut self, key: Key, encoded: Encoded, limit: ByteSize) {
        self.0.retain(|(other, _)| *other != key && other.networks.iter().all(|network| network.strong_count() > 0));
        self.0.push_back((key, encoded));
        // Each use searches them all, so a tiny model keeps no more of them than a real one can.
        let most = (limit.0 / SMALLEST_REAL_PROMPT).max(64) as usize;
        let size = |all: &Self| all.0.iter().flat_map(|(_, encoded)| encoded.iter()).map(Vec::len).sum::<usize>();
        while self.0.len() > most || ByteSize::from(size(self)) > limit {
            self.0.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiny_encodings_do_not_pile_up() {
        let (mut encodings, key) = (Encodings::default(), |input| Key { networks: vec![], input: vec![input] });
        (0..1000).for_each(|input| encodings.insert(key(input), [vec![0]].into(), ByteSize(100 << 21)));
        assert_eq!([899, 900, 999].map(|input| encodings.get(&key(input)).is_some()), [false, true, true]);
    }
}
