//! The encoded prompts and pictures that an engine keeps between renders.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use sha2::{Digest, Sha256};

use crate::ByteSize;
use crate::flux::models::Pixels;
use crate::flux::nn::encoder::{Text, Tokens};
use crate::flux::nn::vae::Encoder;
use crate::graph::adapters::Adapters;

/// Identifies a network. It keeps the address from being used again, and keeps nothing else alive.
pub type EncoderId = Weak<dyn Any + Send + Sync>;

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
        let pictures = text.redux.iter().flat_map(|redux| &redux.pictures);
        let pictures =
            pictures.flat_map(|(rgb, scale)| Sha256::digest(rgb).into_iter().map(u32::from).chain([scale.to_bits()]));
        Self {
            networks: networks.map(|network| Arc::downgrade(&network)).collect(),
            input: text.inputs().flat_map(|input| &input.prompts).flat_map(words).chain(pictures).collect(),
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

/// The size in bytes of an encoded prompt of FLUX.1 schnell.
const SMALLEST_REAL_PROMPT: u64 = 256 * 4096 * 2;

/// The cached encodings, with the most recently used last.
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
