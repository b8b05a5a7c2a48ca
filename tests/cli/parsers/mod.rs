//! Our parsers, on seeded changes to good inputs. `scripts/fuzz` goes on from the same inputs, with coverage to guide it.

mod absurd;
mod low_bit;
mod seeds;
mod subjects;

use std::fs;
use std::path::Path;

use fastrand::Rng;

/// Sizes at which something overflows, or stops dividing.
const NUMBERS: [u64; 12] = [0, 1, 2, 7, 8, 24, 136, 256, 65_536, u32::MAX as u64, 1 << 63, u64::MAX];

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let (at, number) = (rng.usize(..=bytes.len()), rng.choice(NUMBERS).unwrap());
    let run = |from: usize, is_in: fn(&u8) -> bool| {
        let start = from + bytes[from..].iter().take_while(|byte| !is_in(byte)).count();
        start..start + bytes[start..].iter().take_while(|byte| is_in(byte)).count()
    };
    let next = |length: usize| at..bytes.len().min(at + length);
    let (range, new): (_, Vec<u8>) = match rng.u8(..7) {
        0 => (next(1), vec![rng.u8(..)]),
        1 => (next(8), number.to_le_bytes().into()),
        2 => (next(rng.usize(..64)), vec![]),
        3 => (at..at, bytes[run(rng.usize(..=bytes.len()), |&byte| byte != b'\n')].into()),
        4 => (run(at, u8::is_ascii_digit), number.to_string().into()),
        5 => (run(at, u8::is_ascii_alphabetic), bytes[run(rng.usize(..=bytes.len()), u8::is_ascii_alphabetic)].into()),
        // In a listing, this changes a size throughout.
        _ => (0..0, [&bytes[run(at, u8::is_ascii_digit)], format!(" = {number}\n").as_bytes()].concat()),
    };
    bytes.splice(range, new);
}

/// Also leaves the seeds where the fuzzer looks for them.
fn check(name: &str, subject: fn(&[u8]) -> bool, seeds: Vec<Vec<u8>>, trials: u64) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("seeds").join(name);
    fs::create_dir_all(&folder).unwrap();
    for (index, seed) in seeds.iter().enumerate() {
        assert!(subject(seed), "{name} refuses its seed {index}");
        fs::write(folder.join(index.to_string()), seed).unwrap();
    }
    let accepted = (0..trials).filter(|&trial| {
        let mut rng = Rng::with_seed(trial);
        let mut bytes = rng.choice(&seeds).unwrap().clone();
        (0..rng.u8(1..=3)).for_each(|_| mutate(&mut bytes, &mut rng));
        let outcome = std::panic::catch_unwind(|| subject(&bytes));
        outcome.unwrap_or_else(|_| panic!("trial {trial}: {}", bytes.escape_ascii()))
    });
    let accepted = accepted.count() as u64;
    assert!((trials / 100..trials).contains(&accepted), "{accepted} of {trials} is too one-sided to test much");
}

#[test]
fn a_container_is_refused_or_can_be_read_whole() {
    check("container", subjects::container, seeds::containers(), 5000);
}

#[test]
fn a_network_is_refused_or_suits_the_kernels() {
    check("weights", subjects::weights, seeds::networks(), 1000);
}

#[test]
fn a_quantised_layer_is_refused_or_suits_the_kernels() {
    check("low_bit", low_bit::layer, seeds::low_bit_layers(), 5000);
}

#[test]
fn an_adapter_is_refused_or_suits_the_kernels() {
    check("adapter", subjects::adapter, seeds::adapters(), 500);
}

#[test]
fn a_job_file_is_refused_or_names_each_image_safely() {
    check("jobs", subjects::jobs, seeds::job_files(), 1000);
}

#[test]
fn no_request_makes_the_server_blame_itself() {
    check("request", subjects::request, seeds::requests(), 2000);
}
