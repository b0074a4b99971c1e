//! Random recipes, and the search for the smallest one that fails, both through proptest.

use std::cell::RefCell;

use layerdiff_core::Precision;
use proptest::prelude::{Strategy, any, prop_oneof};
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use super::recipe::{History, Kind, Recipe};
use super::values::Values;

/// Every size up to this is tried, so that an edge of a tile is found exactly.
const EACH_SIZE_UP_TO: usize = 72;

fn runner(seed: u64) -> TestRunner {
    TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 4000,
        max_shrink_time: 30_000,
        ..Config::default()
    })
}

/// From 1 to `most`: mostly small, and often beside a multiple of 16.
fn size(most: usize) -> impl Strategy<Value = usize> {
    let near_edge = (1..=most.div_ceil(16), 0..3_usize).prop_map(|(tiles, shift)| 16 * tiles + shift - 1);
    prop_oneof![1..=most.min(9), 1..=most, near_edge].prop_map(move |size| size.min(most))
}

impl Kind {
    /// An endless run of settled recipes.
    pub fn random<'a>(
        &'a self,
        precisions: &[Precision],
        seed: u64,
    ) -> impl Iterator<Item = Recipe> + use<'a> {
        let most = match self {
            Self::Embed(_) | Self::Matmul(_) | Self::NormMatmul | Self::GatedMatmul => [600, 40, 1, 1],
            Self::ExpertMatmul(_) => [300, 12, 6, 3],
            Self::RmsNorm | Self::Rescale | Self::WeightedSum | Self::Conv => [600, 5, 1, 1],
            Self::Rope => [140, 4, 280, 1],
            Self::Attention => [130, 3, 3, 40],
            Self::TopK | Self::RouterWeights => [300, 12, 1, 1],
            Self::GatedDelta => [40, 20, 2, 3],
            _ => [600, 200, 1, 1],
        };
        let start = prop_oneof![2 => select(&[usize::MAX][..]), 1 => 0..40_usize, 1 => 0..140_000_usize];
        let steps = proptest::collection::vec((start, size(34)), 1..4);
        let parts = (
            most.map(size),
            steps,
            0..72_usize,
            select(self.values()),
            select(precisions.to_vec()),
            any::<u64>(),
        );
        let recipes = parts.prop_map(|(mut sizes, mut steps, variant, values, precision, seed)| {
            let mut end = 0;
            for (start, width) in &mut steps {
                *start = if *start == usize::MAX { end } else { *start };
                end = *start + *width;
            }
            let has_cache = self.history() == History::Cache;
            if has_cache && seed % 2 == 0 {
                sizes[3] = 0;
            }
            let cached = if has_cache && seed % 3 == 0 { (seed >> 8) as usize % 300 } else { 0 };
            self.settle(Recipe { sizes, steps, cached, variant, values, precision, seed })
        });
        let mut runner = runner(seed);
        std::iter::from_fn(move || Some(recipes.new_tree(&mut runner).ok()?.current()))
    }

    /// The smallest recipe that `fails`, starting from one that has failed.
    pub fn shrink(
        &self,
        recipe: Recipe,
        precisions: &[Precision],
        fails: impl FnMut(&Recipe) -> bool,
    ) -> Recipe {
        let tree = Shrinking {
            kind: self,
            plainest: precisions[0],
            best: recipe.clone(),
            tried: None,
            untried: Vec::new(),
            knob: 0,
            idle_knobs: 0,
        };
        let fails = RefCell::new(fails);
        // A race need not show again, so the first recipe is not run twice.
        let test = |tried: Recipe| {
            if tried == recipe || fails.borrow_mut()(&tried) { Err(TestCaseError::fail("")) } else { Ok(()) }
        };
        match runner(0).run_one(tree, test) {
            Err(TestError::Fail(_, smallest)) => smallest,
            _ => recipe,
        }
    }
}

/// Turns one knob of a recipe at a time, from its lowest setting up.
///
/// proptest's own trees bisect. That misses the smallest shape here, as sizes fail and pass in turn.
struct Shrinking<'a> {
    kind: &'a Kind,
    plainest: Precision,
    /// The smallest that is known to fail.
    best: Recipe,
    tried: Option<Recipe>,
    /// The other settings of the last knob, the lowest last.
    untried: Vec<Recipe>,
    knob: usize,
    /// Knobs that were turned since one last helped.
    idle_knobs: usize,
}

impl Shrinking<'_> {
    /// The steps as a whole, the cached rows, the sizes, three settings, and each step's width and start.
    fn knobs(&self) -> usize {
        9 + 2 * self.best.steps.len()
    }

    fn settings(&self, knob: usize) -> Vec<Recipe> {
        let best = &self.best;
        let changed = |change: &dyn Fn(&mut Recipe)| {
            let mut recipe = best.clone();
            change(&mut recipe);
            self.kind.settle(recipe)
        };
        let lowered = |number: &dyn Fn(&mut Recipe) -> &mut usize| {
            let now = *number(&mut best.clone());
            let recipes = ladder(now).map(|lower| changed(&|recipe| *number(recipe) = lower));
            Vec::from_iter(recipes.filter(|recipe| *number(&mut recipe.clone()) < now))
        };
        let steps = 0..best.steps.len();
        let mut settings = match (knob, knob.checked_sub(1).filter(|&index| index < 2 * steps.len())) {
            (0, _) if steps.len() > 1 => {
                let alone =
                    steps.clone().map(|step| changed(&|recipe| recipe.steps = vec![best.steps[step]]));
                alone
                    .chain(steps.rev().map(|step| changed(&|recipe| _ = recipe.steps.remove(step))))
                    .collect()
            }
            (0, _) => Vec::new(),
            (_, Some(index)) if index % 2 == 0 => lowered(&|recipe| &mut recipe.steps[index / 2].1),
            (_, Some(index)) => lowered(&|recipe| &mut recipe.steps[index / 2].0),
            _ => match knob - 1 - 2 * steps.len() {
                0 => lowered(&|recipe| &mut recipe.cached),
                size @ 1..=4 => lowered(&|recipe| &mut recipe.sizes[size - 1]),
                5 => lowered(&|recipe| &mut recipe.variant),
                6 => vec![changed(&|recipe| recipe.values = Values::Ordinary)],
                _ => vec![changed(&|recipe| recipe.precision = self.plainest)],
            },
        };
        settings.dedup();
        settings.retain(|recipe| recipe != best);
        settings.reverse();
        settings
    }

    fn advance(&mut self) -> bool {
        while self.untried.is_empty() && self.idle_knobs < self.knobs() {
            self.untried = self.settings(self.knob % self.knobs());
            (self.knob, self.idle_knobs) = (self.knob % self.knobs() + 1, self.idle_knobs + 1);
        }
        self.tried = self.untried.pop();
        self.tried.is_some()
    }
}

/// Numbers below `now`, in order: all small ones, those at powers of two, and then ever nearer to it.
fn ladder(now: usize) -> impl Iterator<Item = usize> {
    let edges = (7..32).flat_map(|power| [1 << power, (1 << power) + 1]);
    let nearer = (1..32).map(|halvings| now - (now >> halvings));
    let all = (0..=EACH_SIZE_UP_TO).chain(edges).chain(nearer).filter(|&number| number < now);
    std::collections::BTreeSet::from_iter(all).into_iter()
}

impl ValueTree for Shrinking<'_> {
    type Value = Recipe;

    fn current(&self) -> Recipe {
        self.tried.as_ref().unwrap_or(&self.best).clone()
    }

    fn simplify(&mut self) -> bool {
        if let Some(smaller) = self.tried.take() {
            // Fewer steps may allow fewer still, and those are the costly part.
            let has_fewer_steps = smaller.steps.len() < self.best.steps.len();
            (self.best, self.untried, self.idle_knobs) = (smaller, Vec::new(), 0);
            self.knob = if has_fewer_steps { 0 } else { self.knob };
        }
        self.advance()
    }

    fn complicate(&mut self) -> bool {
        self.advance()
    }
}
