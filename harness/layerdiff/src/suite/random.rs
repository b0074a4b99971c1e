//! Random cases.

use layerdiff_core::Precision;
use proptest::prelude::{Strategy, any, prop_oneof};
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::seed::Seed;
use super::spec::{CaseSpec, Origin};
use super::trial::Trial;

/// The most sizes that a shape has. So many are always drawn, which keeps each seed's cases as they are.
pub(super) const MAX_SIZES: usize = 4;
/// Stands for the start of a step that follows the last one.
const FOLLOWS: usize = usize::MAX;

/// From 1 to `max`: mostly small, and often beside a multiple of 16.
fn size(max: usize) -> impl Strategy<Value = usize> {
    let near_edge = (1..=max.div_ceil(16), 0..3_usize).prop_map(|(tiles, shift)| 16 * tiles + shift - 1);
    prop_oneof![1..=max.min(9), 1..=max, near_edge].prop_map(move |size| size.min(max))
}

/// An endless series of valid cases of `trial`.
pub(super) fn specs(trial: &Trial, precisions: &[Precision], seed: Seed) -> impl Iterator<Item = CaseSpec> {
    let maxima = Vec::from_iter(trial.shape().sizes().iter().map(|(_, _, range)| *range.end()));
    let sizes: [_; MAX_SIZES] = std::array::from_fn(|index| size(maxima.get(index).copied().unwrap_or(1)));
    let start = prop_oneof![2 => select(&[FOLLOWS][..]), 1 => 0..40_usize, 1 => 0..140_000_usize];
    let steps = proptest::collection::vec((start, size(34)), if trial.has_sequences { 3..10 } else { 1..4 });
    let (variant, fill) = (0..72_usize, select(trial.fills.clone()));
    let strategy = (sizes, steps, variant, fill, select(precisions.to_vec()), any::<u64>());

    let config = Config { rng_seed: RngSeed::Fixed(seed.0), failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new(config);
    std::iter::from_fn(move || {
        let (sizes, mut steps, variant, fill, precision, seed) =
            strategy.new_tree(&mut runner).ok()?.current();
        let mut shape = trial.shape();
        for ((_, size, range), drawn) in shape.sizes().into_iter().zip(sizes) {
            *size = if range.contains(&0) && seed % 2 == 0 { 0 } else { drawn };
        }
        let mut end = 0;
        for (start, width) in &mut steps {
            *start = if *start == FOLLOWS { end } else { *start };
            end = *start + *width;
        }
        let slots = if trial.has_sequences { 2 + (seed >> 4) as usize % 2 } else { 1 };
        let cached = if trial.has_cache() && seed % 3 == 0 { (seed >> 8) as usize % 300 } else { 0 };
        let (seed, origin) = (Seed(seed), Origin::Random);
        Some(trial.fit(CaseSpec { shape, steps, slots, cached, variant, fill, precision, seed, origin }))
    })
}
