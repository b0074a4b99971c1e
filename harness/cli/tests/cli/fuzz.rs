//! A seeded and quick run of the fuzz targets.

#[path = "../../../../fuzz/parsers.rs"]
mod parsers;

use std::fs;

use fastrand::Rng;

use crate::program::fixture;

const NUMBERS: [&str; 8] = ["0", "1", "2", "3", "-1", "65537", "4294967295", "18446744073709551615"];

fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..input.len());
    let span = at..input.len().min(at + rng.usize(1..40));
    match rng.u8(..10) {
        0..3 => input[at] ^= 1 << rng.u8(..8),
        3 => input[at] = [0, 1, 0x7F, 0xFF][rng.usize(..4)],
        4 if span.len() < input.len() => drop(input.drain(span)),
        5 => drop(input.splice(at..at, input[span].to_vec())),
        _ => {
            let digit = (at..input.len()).find(|&at| input[at].is_ascii_digit()).unwrap_or(at);
            input.splice(digit..=digit, NUMBERS[rng.usize(..NUMBERS.len())].bytes());
        }
    }
}

/// Each seed must be accepted, so that its mutants reach past the first check.
fn run(seeds: &str, mutants: usize, parser: impl Fn(&[u8]) -> bool) {
    let mut paths = Vec::from_iter(fs::read_dir(fixture(seeds)).unwrap().map(|file| file.unwrap().path()));
    paths.retain(|path| {
        !path.to_str().unwrap().ends_with(".safetensors") && !path.to_str().unwrap().contains("-of-0")
    });
    assert!(!paths.is_empty());
    for path in paths {
        let (mut seed, mut rng) = (fs::read(&path).unwrap(), Rng::with_seed(1));
        // Of a GGUF file, the header is enough. It ends with the last tensor's name, shape, type and offset.
        let last_name =
            seed.windows(7).rposition(|window| window == b".weight").filter(|_| seed.starts_with(b"GGUF"));
        seed.truncate(last_name.map_or(usize::MAX, |at| at + 160));
        assert!(parser(&seed), "{path:?} is refused");
        for index in 0..mutants {
            let mut input = seed.clone();
            (0..rng.usize(1..4)).for_each(|_| mutate(&mut input, &mut rng));
            let survived = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parser(&input)));
            assert!(survived.is_ok(), "mutant {index} of {path:?}: {}", input.escape_ascii());
        }
    }
}

#[test]
fn gguf() {
    let tokenize =
        |model: &layerdiff::Model| drop(model.tokenizer().and_then(|text| text.encode_chat("in Paris")));
    run("../gguf", 100, |input| parsers::gguf_and(input, tokenize));
    assert!(!parsers::gguf(b"GGUF"));
}

#[test]
fn trace() {
    run("../../fuzz/seeds/trace", 150, parsers::trace);
}

#[test]
fn dump() {
    run("../../fuzz/seeds/dump", 300, parsers::dump);
}

#[test]
fn protocol() {
    run("../../fuzz/seeds/protocol", 20_000, parsers::protocol);
}

#[test]
fn graph() {
    run("../../fuzz/seeds/graph", 1000, parsers::graph);
}

#[test]
fn page() {
    run("../../fuzz/seeds/page", 1000, parsers::page);
}
