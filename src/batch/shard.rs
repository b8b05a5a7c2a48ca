//! One process's share of a batch.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: usize,
    count: usize,
}

/// Reads the variables that a scheduler sets.
type Scheduler<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    fn new(index: usize, count: usize) -> Result<Self> {
        match count.checked_sub(1) {
            Some(last) if index <= last && count <= u32::MAX as usize => Ok(Self { index, count }),
            Some(last) if index > last => {
                Err(Error::request(format_args!("shards count from 0, so the last of {count} is {last}")))
            }
            _ => Err(Error::request(format_args!("there cannot be {count} shards"))),
        }
    }

    /// That of a Slurm array's task or a Kubernetes indexed job's pod. `count` overrides the size of an array.
    pub fn scheduled(variable: Scheduler, count: Option<usize>) -> Result<Self> {
        let number = |name: &str| {
            let parse = |text: String| {
                let invalid = |_| Error::request(format_args!("{name} is {text:?}, not a number. Pass --shard I/N"));
                text.trim().parse::<usize>().map_err(invalid)
            };
            variable(name).map(parse).transpose()
        };
        let from =
            |name: &str, shard: Result<Self>| shard.map_err(|error| Error::request(format_args!("{name}: {error}")));
        if let Some(id) = number("SLURM_ARRAY_TASK_ID")? {
            if let Some(count) = count {
                return from("SLURM_ARRAY_TASK_ID", Self::new(id, count));
            }
            let [first, last, step, count] =
                ["MIN", "MAX", "STEP", "COUNT"].map(|end| number(&format!("SLURM_ARRAY_TASK_{end}")));
            let (first, last, step, count) = (first?.unwrap_or(0), last?, step?.unwrap_or(1).max(1), count?);
            let places = last.map(|last| last.saturating_sub(first) / step + 1);
            return match count.or(places) {
                Some(count) if places.is_none_or(|places| places == count) && id >= first => {
                    from("SLURM_ARRAY_TASK_ID", Self::new((id - first) / step, count))
                }
                _ => Err(Error::request(
                    "this Slurm array is not an even range. Give the number of shards with --shard-count",
                )),
            };
        }
        match (number("JOB_COMPLETION_INDEX")?, count) {
            (Some(index), Some(count)) => from("JOB_COMPLETION_INDEX", Self::new(index, count)),
            (Some(_), None) => Err(Error::request(
                "Kubernetes gives a pod its index, but not their number. Set --shard-count to the job's `completions`",
            )),
            (None, Some(2..)) => {
                Err(Error::request("--shard-count: no scheduler has given this process an index. Pass --shard I/N"))
            }
            (None, _) => Ok(Self::WHOLE),
        }
    }

    /// Each shard takes a run of each group, so that all have the same mix of models and few share a prompt. What does not
    /// divide evenly is dealt round.
    pub fn own<T>(self, sorted: &[T], is_alike: impl Fn(&T, &T) -> bool) -> Vec<&T> {
        let (mut own, mut dealt) = (Vec::new(), 0);
        for group in sorted.chunk_by(is_alike) {
            let place = (self.index + self.count - dealt % self.count) % self.count;
            let start = |place: usize| place * (group.len() / self.count) + place.min(group.len() % self.count);
            own.extend(&group[start(place)..start(place + 1)]);
            dealt += group.len();
        }
        own
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('/').map(|(index, count)| (index.trim().parse(), count.trim().parse())) {
            Some((Ok(index), Ok(count))) => Self::new(index, count),
            _ => Err(Error::request("expected I/N, such as 0/4 for the first of four")),
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_take_each_item_once_and_differ_by_one_at_most() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut items = Vec::from_iter((0..rng.usize(..60)).map(|item| (rng.u8(..6), item)));
            items.sort();
            let count = rng.usize(1..12);
            let shares = Vec::from_iter((0..count).map(|index| Shard { index, count }.own(&items, |a, b| a.0 == b.0)));
            assert!(shares.iter().all(|share| share.len().abs_diff(items.len() / count) <= 1));
            let mut all = Vec::from_iter(shares.into_iter().flatten().copied());
            all.sort();
            assert_eq!(all, items);
        }
    }

    #[test]
    fn a_schedulers_numbers_become_a_shard_or_an_error() {
        let slurm = |values: [u32; 5], count| {
            let names = ["ID", "MIN", "MAX", "STEP", "COUNT"].map(|end| format!("SLURM_ARRAY_TASK_{end}"));
            let variable = |name: &str| Some(values[names.iter().position(|known| known == name)?].to_string());
            Shard::scheduled(&variable, count).ok().map(|shard| shard.to_string())
        };
        assert_eq!(slurm([4, 1, 4, 1, 4], None).unwrap(), "3/4");
        assert_eq!(slurm([10, 0, 15, 5, 4], None).unwrap(), "2/4");
        // `--array=1,3,7`
        assert_eq!((slurm([3, 1, 7, 1, 3], None), slurm([3, 1, 7, 1, 3], Some(8)).unwrap()), (None, "3/8".into()));

        let pod = |count| Shard::scheduled(&|name| (name == "JOB_COMPLETION_INDEX").then(|| "2".into()), count).ok();
        assert_eq!([pod(Some(3)), pod(Some(2)), pod(None)], ["2/3".parse().ok(), None, None]);
    }
}
