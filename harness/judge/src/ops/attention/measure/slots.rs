//! Solves for single slots and pages of the cache that hold another position's key or value, or zeros.

use layerdiff_report::wording::numbered;

use crate::ops::attention::measure::terms::{Replayer, SIDES, Side, Terms};
use crate::ops::shared::by_head::{FindingKind, first_few};
use crate::replay::spread;

const SLOTS: FindingKind = FindingKind { id: "attention-cache-slots", map: None };
/// The most heads on which changes are compared.
const MAX_HEADS: usize = 24;
const MAX_CHANGES: usize = 12;
/// The most pages of one size that are searched. Smaller pages are left out of a long cache.
const MAX_PAGES: usize = 72;
/// A change must lower the logarithms of the heads' `z²` by this much in all.
const MIN_GAIN: f64 = 3.0;

/// For the keys and for the values, the position that each slot holds. `None` stands for zeros.
type Sources = [Vec<Option<usize>>; 2];

/// One head under the sources that were found so far.
struct Head {
    right: Terms,
    largest: f64,
    /// The power of each slot's score, their sum with the sink's, and their products with the values, summed.
    powers: Vec<f64>,
    total: f64,
    sums: Vec<f64>,
    /// For each position, the power of its score without a bias, and for each slot that of the bias.
    unbiased: Vec<f64>,
    of_bias: Vec<f64>,
    misfit: f64,
}

impl Head {
    fn new(replayer: &Replayer, right: Terms, sources: &Sources) -> Self {
        let end = replayer.row(right.at).step_end();
        let plain = Vec::from_iter((0..end).map(|key| right.score(key) - right.biases[key]));
        let largest = plain.iter().copied().fold(0.0, f64::max);
        let of_bias =
            (0..end).map(|slot| if right.is_seen[slot] { right.biases[slot].exp() } else { 0.0 }).collect();
        let mut head = Self {
            unbiased: plain.iter().map(|score| (score - largest).exp()).collect(),
            total: (right.sink - largest).exp(),
            sums: vec![0.0; replayer.op.value_dim],
            powers: Vec::new(),
            misfit: 0.0,
            of_bias,
            largest,
            right,
        };
        head.powers = (0..end).map(|slot| head.power(slot, sources[0][slot])).collect();
        let mut sums = head.sums.clone();
        (0..end).for_each(|slot| head.add(&mut sums, head.powers[slot], sources[1][slot]));
        head.total += head.powers.iter().sum::<f64>();
        head.sums.clone_from(&sums);
        head.misfit = head.log_misfit(replayer, &mut sums, head.total);
        head
    }

    /// A position that has not been written yet holds zeros.
    fn power(&self, slot: usize, source: Option<usize>) -> f64 {
        let own = source.and_then(|source| self.unbiased.get(source).copied());
        self.of_bias[slot] * own.unwrap_or_else(|| (-self.largest).exp())
    }

    fn add(&self, sums: &mut [f64], power: f64, source: Option<usize>) {
        if let Some(source) = source.filter(|&source| source < self.unbiased.len()) {
            sums.iter_mut().zip(self.right.value(source)).for_each(|(sum, v)| *sum += power * v);
        }
    }

    /// The logarithm makes a change worth most where it completes a head, as in the first rows that see a slot.
    fn log_misfit(&self, replayer: &Replayer, sums: &mut [f64], total: f64) -> f64 {
        let per_total = total.recip();
        sums.iter_mut().for_each(|sum| *sum *= per_total);
        (replayer.search.misfit(self.right.at, sums) + sums.len() as f64).ln()
    }

    /// How much `page` lowers the misfit. `sums` is scratch space.
    fn gain(&self, replayer: &Replayer, sources: &Sources, page: &Page, sums: &mut [f64]) -> f64 {
        let mut seen = page
            .slots()
            .filter(|&(slot, _)| self.of_bias.get(slot).is_some_and(|&power| power > 0.0))
            .peekable();
        if seen.peek().is_none() {
            return 0.0;
        }
        let mut total = self.total;
        sums.copy_from_slice(&self.sums);
        for (slot, source) in seen {
            let power =
                if page.sides.contains(&Side::Keys) { self.power(slot, source) } else { self.powers[slot] };
            self.add(sums, -self.powers[slot], sources[1][slot]);
            self.add(sums, power, if page.sides.contains(&Side::Values) { source } else { sources[1][slot] });
            total += power - self.powers[slot];
        }
        self.misfit - self.log_misfit(replayer, sums, total)
    }
}

/// Slots that hold consecutive positions, or zeros.
#[derive(Clone, Copy)]
struct Page {
    sides: &'static [Side],
    first: usize,
    size: usize,
    source: Option<usize>,
}

impl Page {
    fn slots(self) -> impl Iterator<Item = (usize, Option<usize>)> {
        (0..self.size).map(move |at| (self.first + at, self.source.map(|source| source + at)))
    }
}

/// Every aligned page of a cache of `length` slots, with every source.
fn pages(length: usize) -> impl Iterator<Item = Page> {
    let sizes =
        (0..9).map(|power| 1 << power).filter(move |&size| size < length && length <= size * MAX_PAGES);
    sizes.flat_map(move |size| {
        let starts = move || (0..length).step_by(size);
        let moves = starts()
            .flat_map(move |first| starts().map(Some).chain([None]).map(move |source| (first, source)));
        moves.flat_map(move |(first, source)| SIDES.map(|(sides, _)| Page { sides, first, size, source }))
    })
}

/// Offers the sources that changing one page at a time leads to.
pub(super) fn offer(replayer: &Replayer) {
    let (search, length) = (replayer.search, replayer.longest());
    let sample = spread(&search.wrong_heads, MAX_HEADS);
    let right = Vec::from_iter(sample.iter().map(|&at| replayer.terms(at)));
    let mut sources: Sources = [(); 2].map(|()| (0..replayer.history.len()).map(Some).collect());
    let mut sums = vec![0.0; search.dim];
    let work = right.len() * pages(length).map(|page| page.size).sum::<usize>() / length / 4;
    for _ in 0..MAX_CHANGES {
        let heads = Vec::from_iter(right.iter().map(|terms| Head::new(replayer, terms.clone(), &sources)));
        let left = heads.iter().map(|head| head.misfit - (search.dim as f64).ln()).sum::<f64>();
        if left < MIN_GAIN || !search.spend(work) || !search.can_spend() {
            break;
        }
        let mut best = (MIN_GAIN.max(left / 64.0), None);
        for page in pages(length) {
            let gain = heads.iter().map(|head| head.gain(replayer, &sources, &page, &mut sums)).sum::<f64>();
            // Of changes that do as well, the smaller is taken.
            if gain > best.0 + 0.1 {
                best = (gain, Some(page));
            }
        }
        let (_, Some(page)) = best else { break };
        for (slot, source) in page.slots().filter(|&(slot, _)| slot < length) {
            page.sides.iter().for_each(|&side| sources[side as usize][slot] = source);
        }
    }

    let runs = describe(&sources);
    let model = |at| {
        let read = |side: Side, slot: usize, x: &mut [f64]| match sources[side as usize][slot]
            .filter(|&source| source < replayer.row(at).step_end())
        {
            Some(source) => x.copy_from_slice(replayer.slot(side, source, replayer.kv_head(at))),
            None => x.fill(0.0),
        };
        replayer.attend(&replayer.terms_with(at, &read))
    };
    search.allow_replays(2 * search.wrong.got.len() / search.dim);
    search.offer(SLOTS, 2 * runs.len(), &model, || first_few(&runs, "; "));
}

/// Each run of slots that hold something else, in words.
fn describe([keys, values]: &Sources) -> Vec<String> {
    let mut changes = Vec::new();
    for (slot, (&key, &value)) in keys.iter().zip(values).enumerate() {
        let each = if key == value { vec![(0, key)] } else { vec![(1, key), (2, value)] };
        changes.extend(
            each.into_iter()
                .filter(|(_, source)| *source != Some(slot))
                .map(|(sides, source)| (sides, slot, source)),
        );
    }
    changes.sort_unstable();
    let runs = changes.chunk_by(|a, b| (a.0, a.1 + 1, a.2.map(|source| source + 1)) == *b);
    let of_run = |run: &[(usize, usize, Option<usize>)]| {
        let slots = numbered("slot", run.iter().map(|change| change.1).collect());
        let (verb, what) = match run {
            [(sides, ..)] => ("holds", ["key and value", "key", "value"][*sides]),
            _ => ("hold", SIDES[run[0].0].1),
        };
        match run[0].2 {
            Some(_) => format!(
                "{slots} {verb} the {what} of {}",
                numbered("position", run.iter().filter_map(|change| change.2).collect())
            ),
            None => format!("{slots} {verb} zeros for the {what}"),
        }
    };
    runs.map(of_run).collect()
}
