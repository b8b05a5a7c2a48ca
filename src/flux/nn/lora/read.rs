//! From an adapter's tensors to a change for each layer that it names.

use std::collections::BTreeMap;

use super::change::{Change, Delta, Factor};
use super::keys::{self, Role};
use super::peft::Settings;
use crate::io::{Checkpoint, is_companion};
use crate::tensor::HostTensor;
use crate::{Error, Result};

pub struct Layer {
    /// The layer's name, as the file spells it.
    pub name: String,
    pub change: Change,
    /// The tensors that make up the change, and those of them that are for a bias.
    pub keys: Vec<String>,
    pub bias_keys: Vec<String>,
    /// What each of `keys` holds.
    pub values: Vec<HostTensor>,
}

/// Returns the layers that a file changes, and the tensors that play no part that we know.
pub fn layers(file: &Checkpoint, settings: &Settings) -> Result<(Vec<Layer>, Vec<String>)> {
    let (mut grouped, mut unknown) = (BTreeMap::<_, BTreeMap<_, _>>::new(), Vec::new());
    for (key, shape, _) in file.listing() {
        let is_scale =
            key.rsplit_once('.').is_some_and(|(stem, end)| is_companion(end) && file.has(&format!("{stem}.weight")));
        if is_scale {
            continue;
        }
        let Some((layer, role)) = keys::split(key) else {
            unknown.push(key.to_owned());
            continue;
        };
        if let Some((other, _)) = grouped.entry(layer).or_default().insert(role, (key, shape)) {
            let cause = format!("has both {other} and {key}, so it holds two adapters. Save one alone");
            return Err(file.error(cause));
        }
    }
    let mut layers = Vec::new();
    for (name, tensors) in grouped {
        let mut group = Group { file, name, tensors, taken: vec![], values: vec![] };
        let change = group.change(settings)?;
        unknown.extend(group.tensors.values().map(|(key, _)| key.to_string()));
        let keys = Vec::from_iter(group.taken.iter().map(|(_, key)| key.to_string()));
        let biases = group.taken.iter().filter(|(role, _)| matches!(role, Role::UpBias | Role::BiasDifference));
        let (bias_keys, values) = (biases.map(|(_, key)| key.to_string()).collect(), group.values);
        layers.extend((!keys.is_empty()).then(|| Layer { name: name.into(), change, keys, bias_keys, values }));
    }
    Ok((layers, unknown))
}

/// One layer's tensors.
struct Group<'a> {
    file: &'a Checkpoint,
    name: &'a str,
    tensors: BTreeMap<Role, (&'a str, &'a [usize])>,
    taken: Vec<(Role, &'a str)>,
    values: Vec<HostTensor>,
}

impl Group<'_> {
    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        self.file.error(format_args!("{} {cause}. Use another file of the adapter", self.name))
    }

    fn take(&mut self, role: Role) -> Result<Option<HostTensor>> {
        let Some((key, shape)) = self.tensors.remove(&role) else { return Ok(None) };
        self.taken.push((role, key));
        if shape.contains(&0) {
            return Err(self.damaged("has an empty tensor"));
        }
        let tensor = match key.strip_suffix(".weight") {
            Some(factor) => self.file.scaled_weight(factor, shape),
            None => self.file.tensor(key, shape),
        }?;
        self.values.push(tensor.clone());
        Ok(Some(tensor))
    }

    fn low_rank(&mut self, roles: [Role; 2]) -> Result<Option<[HostTensor; 2]>> {
        match [self.take(roles[0])?, self.take(roles[1])?] {
            [None, None] => Ok(None),
            [Some(left), Some(right)] if left.cols == right.rows => Ok(Some([left, right])),
            [Some(a), Some(b)] => Err(self.damaged(format_args!("has factors of rank {} and {}", a.cols, b.rows))),
            _ => Err(self.damaged("has only one of its two factors")),
        }
    }

    fn kron_factor(&mut self, index: usize) -> Result<Option<Factor>> {
        Ok(match self.take(Role::Kron(index))? {
            Some(whole) => Some(Factor::Whole(whole)),
            None => self.low_rank([0, 1].map(|half| Role::KronHalf(index, half)))?.map(Factor::LowRank),
        })
    }

    /// Returns the outer factor, if there is one, and the inner.
    fn factors(&mut self) -> Result<Option<(Option<Factor>, Factor)>> {
        if let Some(product) = self.low_rank([Role::Up, Role::Down])? {
            return Ok(Some((None, Factor::LowRank(product))));
        }
        match [self.kron_factor(0)?, self.kron_factor(1)?] {
            [Some(outer), Some(inner)] => return Ok(Some((Some(outer), inner))),
            [None, None] => {}
            _ => return Err(self.damaged("has only one of LoKr's two factors")),
        }
        let mut hadamard = |index| self.low_rank([0, 1].map(|half| Role::Hadamard(index, half)));
        match [hadamard(0)?, hadamard(1)?] {
            [Some(a), Some(b)] if (a[0].rows, a[1].cols) == (b[0].rows, b[1].cols) => {
                Ok(Some((None, Factor::Hadamard([a, b]))))
            }
            [None, None] => Ok(None),
            _ => Err(self.damaged("does not have two products of one shape, as LoHa needs")),
        }
    }

    /// Returns alpha over the rank. A LoKr whose factors are both whole has no rank of its own, and its tensor of alpha
    /// means nothing.
    fn scale(&mut self, factors: [Option<&Factor>; 2], settings: &Settings) -> Result<f32> {
        let rank = factors.into_iter().flatten().find_map(|factor| match factor {
            Factor::Whole(_) => None,
            Factor::LowRank([left, _]) | Factor::Hadamard([[left, _], _]) => Some(left.cols as f32),
        });
        let stored = self.take(Role::Alpha)?.map(|alpha| alpha.values());
        let scale = match (rank, stored.as_deref()) {
            (None, Some(_)) => 1.0,
            (Some(rank), Some([alpha])) => alpha / rank,
            (rank, None) => settings.scale(self.name, rank).map_err(|cause| self.file.error(cause))?,
            (_, Some(_)) => f32::NAN,
        };
        if scale.is_finite() { Ok(scale) } else { Err(self.damaged("has an alpha that is not one finite number")) }
    }

    fn change(&mut self, settings: &Settings) -> Result<Change> {
        let mut change = Change::default();
        if let Some((outer, inner)) = self.factors()? {
            let scale = self.scale([Some(&inner), outer.as_ref()], settings)?;
            let delta = Delta { outer, inner, scale };
            change.biases.extend(self.take(Role::UpBias)?.map(|bias| (bias, scale)));
            (change.magnitudes, change.weight) = (self.magnitudes(delta.shape())?, Some(delta));
        } else if let Some(difference) = self.take(Role::Difference)? {
            match difference.rows {
                1 => change.gain = Some(difference),
                _ => change.weight = Some(Delta { outer: None, inner: Factor::Whole(difference), scale: 1.0 }),
            }
        }
        change.whole_gain = self.take(Role::Gain)?;
        change.biases.extend(self.take(Role::BiasDifference)?.map(|bias| (bias, 1.0)));
        if change.biases.iter().map(|(bias, _)| bias).chain(&change.whole_gain).any(|vector| vector.rows > 1) {
            return Err(self.damaged("has a bias or a gain that is not a vector"));
        }
        Ok(change)
    }

    /// Takes DoRA's magnitudes. PEFT's and ai-toolkit's are a plain vector, with a value for each row.
    fn magnitudes(&mut self, [rows, cols]: [usize; 2]) -> Result<Option<HostTensor>> {
        let is_vector = self.tensors.get(&Role::Magnitude).is_some_and(|(_, shape)| shape.len() == 1);
        let stored = self.take(Role::Magnitude)?;
        match stored.map(|stored| if is_vector { stored.transposed() } else { stored }) {
            Some(found) if ![[rows, 1], [1, cols]].contains(&[found.rows, found.cols]) => Err(self
                .damaged(format_args!("has {}x{} magnitudes for a weight of {rows}x{cols}", found.rows, found.cols))),
            magnitudes => Ok(magnitudes),
        }
    }
}
