//! Solves for how many times each query counted each key, and how many keys of zeros it saw besides.
//!
//! With a count `m` for each key and the powers `e` of their scores, the result `y` of every head meets
//! `Σ m·e·(v − y) = 0`. A small head has fewer columns than there are keys. But all heads share the counts, and those are
//! 0, 1 or 2 in long runs, so they are found by changing one run of keys at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use layerdiff_core::Row;
use layerdiff_report::wording::{count, numbered};
use ndarray::{Array2, s};

use crate::arrays::flat;
use crate::ops::attention::measure::key_sets::{self, KeySet};
use crate::ops::attention::measure::terms::{Replayer, log_add, softmax};
use crate::ops::shared::by_head::{FindingKind, HeadReplay, MapWords, RowHead, first_few};
use crate::ops::shared::square;

const KEYS_SEEN: FindingKind = FindingKind {
    id: "attention-keys-seen",
    map: Some(MapWords {
        title: "The keys that each query saw",
        columns: "key",
        unit: "0 is missed, 1 is right, 2 is seen once too often",
        right: 1.0,
    }),
};
/// The most heads whose equations are pooled.
const MAX_HEADS: usize = 8;
/// The most runs of keys that are changed in one row.
const MAX_CHANGES: usize = 16;
/// With more keys than this, a run may start or end only at some of them.
const MAX_ENDS: usize = 72;
/// A change in `z²` that rounding does not bring about.
const MIN_GAIN: f64 = 16.0;
const MAX_ZERO_KEYS: f64 = 65536.0;

/// What one query saw.
struct Seen {
    row: Row,
    /// How many times it should count each key, and how many times it did.
    right: Vec<u8>,
    counts: Vec<u8>,
    /// For each key, whether the data allow a count of 0, of 1 and of 2.
    allowed: Vec<[bool; 3]>,
    zero_keys: usize,
    allowed_zero_keys: RangeInclusive<usize>,
}

/// The three ways in which a count can be wrong.
#[derive(Clone, Copy)]
enum Miscount {
    Missed,
    Extra,
    Twice,
}

impl Miscount {
    const ALL: [Self; 3] = [Self::Missed, Self::Extra, Self::Twice];

    /// The right count, and the wrong one.
    fn counts(self) -> [u8; 2] {
        [[1, 0], [0, 1], [1, 2]][self as usize]
    }
}

impl Seen {
    /// The keys that the data show to be miscounted in this way, or with `is_so` false, show not to be.
    fn certain(&self, kind: Miscount, is_so: bool) -> impl Iterator<Item = usize> {
        let [right, wrong] = kind.counts();
        (0..self.right.len()).filter(move |&key| {
            let allows = |count: u8| self.allowed[key][usize::from(count)];
            self.right[key] == right && if is_so { allows(wrong) && !allows(right) } else { !allows(wrong) }
        })
    }

    /// What is certainly wrong, in words.
    fn describe(&self) -> String {
        let mut parts = Vec::new();
        for (kind, [before, after]) in
            Miscount::ALL.into_iter().zip([["misses", ""], ["sees", " too"], ["counts", " twice"]])
        {
            let (keys, dropped): (BTreeSet<usize>, BTreeSet<usize>) =
                self.certain(kind, true).partition(|&key| key < self.row.step_end());
            parts.extend((!keys.is_empty()).then(|| format!("{before} {}{after}", numbered("key", keys))));
            parts.extend(
                (!dropped.is_empty()).then(|| format!("sees {}", count(dropped.len(), "rolled-back key"))),
            );
        }
        if *self.allowed_zero_keys.start() > 0 {
            let about = if self.allowed_zero_keys.clone().count() > 1 { "about " } else { "" };
            parts.push(format!("sees {about}{}", count(self.zero_keys, "zero key")));
        }
        parts.join(" and ")
    }
}

/// The equations of one query.
struct Equations<'a> {
    replayer: &'a Replayer<'a>,
    heads: Vec<RowHead>,
    /// For each key, and in it for each head, `e·v` and then `e`.
    terms: Array2<f64>,
    /// For each head, the `e` of a zero key and that of the sink.
    others: Vec<[f64; 2]>,
    right: Vec<u8>,
}

impl<'a> Equations<'a> {
    fn new(replayer: &'a Replayer<'a>, heads: Vec<RowHead>) -> Self {
        let (all, dim) = (Vec::from_iter(heads.iter().map(|&at| replayer.terms(at))), replayer.op.value_dim);
        let (mut terms, mut others) = (Array2::zeros((all[0].len(), heads.len() * (dim + 1))), Vec::new());
        for (head, own) in all.iter().enumerate() {
            let largest = (0..own.len()).map(|key| own.score(key)).fold(own.sink, f64::max);
            for (key, mut terms) in terms.outer_iter_mut().enumerate() {
                let power = (own.score(key) - largest).exp();
                let terms = terms.slice_mut(s![head * (dim + 1)..]).into_iter();
                terms.zip(own.value(key).iter().chain(&[1.0])).for_each(|(term, v)| *term = power * v);
            }
            others.push([0.0, own.sink].map(|score| (score - largest).min(300.0).exp()));
        }
        Self {
            replayer,
            heads,
            terms,
            others,
            right: all[0].is_seen.iter().map(|&is| u8::from(is)).collect(),
        }
    }

    fn sum(&self, keys: Range<usize>, count: impl Fn(usize) -> u8) -> Vec<f64> {
        let mut sums = vec![0.0; self.terms.ncols()];
        keys.for_each(|key| add(&mut sums, flat(self.terms.row(key)), count(key).into()));
        sums
    }

    /// The `z²` that these sums of terms leave, as a function of the number of zero keys, and the best such number.
    fn misfit_by_zero_keys(&self, sums: &[f64]) -> (impl Fn(f64) -> f64 + use<>, f64) {
        let (search, dim) = (self.replayer.search, self.replayer.op.value_dim);
        // With the residual r: Σr², Σr·y and Σy², all weighted, and a zero key's power over the total.
        let mut heads = [[0.0; 4]; MAX_HEADS];
        for (((&at, sums), [zero, sink]), own) in
            self.heads.iter().zip(sums.chunks(dim + 1)).zip(&self.others).zip(&mut heads)
        {
            let per_total = if sums[dim] + sink > 1e-290 { (sums[dim] + sink).recip() } else { 0.0 };
            *own = [0.0, 0.0, 0.0, (zero * per_total).min(1e30)];
            for ((sum, y), weight) in sums.iter().zip(search.got(at)).zip(search.weights(at)) {
                let residual = sum * per_total - y;
                own[0] += weight * residual * residual;
                own[1] += weight * residual * y;
                own[2] += weight * y * y;
            }
        }
        let best = heads.iter().map(|[_, ry, _, t]| t * ry).sum::<f64>()
            / heads.iter().map(|[_, _, yy, t]| t * t * yy).sum::<f64>();
        let misfit = move |zeros: f64| {
            let of_head = |[rr, ry, yy, t]: &[f64; 4]| {
                (rr - 2.0 * zeros * t * ry + square(zeros * t) * yy) / square(1.0 + zeros * t)
            };
            heads.iter().map(of_head).sum()
        };
        (misfit, if best > 0.0 { best.round().min(MAX_ZERO_KEYS) } else { 0.0 })
    }

    /// The least `z²` that these sums of terms leave, and the zero keys that it takes.
    fn misfit(&self, sums: &[f64]) -> (f64, usize) {
        let (misfit, zeros) = self.misfit_by_zero_keys(sums);
        let without = misfit(0.0);
        let with = if zeros > 0.0 { misfit(zeros) + MIN_GAIN } else { without };
        if with < without { (with, zeros as usize) } else { (without.min(f64::INFINITY), 0) }
    }

    fn misfit_of(&self, counts: &[u8]) -> (f64, usize) {
        self.misfit(&self.sum(0..counts.len(), |key| counts[key]))
    }

    /// The keys at which a run may start or end. Where they are many, those near the ends of today's runs are kept, so
    /// that an end is found by halving.
    fn ends(&self, counts: &[u8]) -> Vec<usize> {
        let keys = counts.len();
        if keys <= MAX_ENDS {
            return (0..=keys).collect();
        }
        let edges = (1..keys).filter(|&key| counts[key] != counts[key - 1]).take(4);
        let marks = edges.chain([0, keys, self.replayer.row(self.heads[0]).step_start]);
        let near = |mark: usize| {
            (0..keys.ilog2())
                .flat_map(move |power| [mark, mark + (1 << power), mark.saturating_sub(1 << power)])
        };
        let all = marks.flat_map(near).chain((0..keys).step_by((keys / 16).next_power_of_two()));
        BTreeSet::from_iter(all.filter(|&end| end <= keys)).into_iter().collect()
    }

    /// The best counts that differ from `counts` in one run of keys, after their `z²`.
    fn with_best_change(&self, counts: &[u8]) -> (f64, Vec<u8>) {
        let ends = self.ends(counts);
        let segments = Vec::from_iter(ends.windows(2).map(|ends| self.sum(ends[0]..ends[1], |_| 1)));
        // Nothing is ever taken off a sum, as the power of a masked key may dwarf all others.
        let after = Vec::from_iter(ends.iter().map(|&end| self.sum(end..counts.len(), |key| counts[key])));
        let (mut best, mut sums) = ((f64::INFINITY, 0..0, 0, false), vec![0.0; self.terms.ncols()]);
        for first in 0..segments.len() {
            let (before, mut run) = (self.sum(0..ends[first], |key| counts[key]), vec![0.0; sums.len()]);
            for last in first..segments.len() {
                add(&mut run, &segments[last], 1.0);
                let mut offer = |sums: &[f64], count: u8, is_alone: bool| {
                    // Counting all keys twice changes nothing, so a count of 2 must earn its place.
                    let misfit = self.misfit(sums).0 * if count == 2 { 1.05 } else { 1.0 };
                    if misfit < best.0 {
                        best = (misfit, ends[first]..ends[last + 1], count, is_alone);
                    }
                };
                sums.copy_from_slice(&before);
                add(&mut sums, &after[last + 1], 1.0);
                for count in 0..3 {
                    offer(&sums, count, false);
                    add(&mut sums, &run, 1.0);
                }
                offer(&run, 1, true);
            }
        }
        let (misfit, run, count, is_alone) = best;
        let mut changed = if is_alone { vec![0; counts.len()] } else { counts.to_vec() };
        changed[run].fill(count);
        (misfit, changed)
    }

    /// For each key, the `z²` with a count of 0, of 1 and of 2, if the others keep theirs.
    fn misfits_by_key(&self, counts: &[u8]) -> Vec<[f64; 3]> {
        let mut after = Array2::<f64>::zeros((counts.len() + 1, self.terms.ncols()));
        for key in (0..counts.len()).rev() {
            let sum = &after.row(key + 1) + &(&self.terms.row(key) * f64::from(counts[key]));
            after.row_mut(key).assign(&sum);
        }
        let mut before = vec![0.0; self.terms.ncols()];
        let of_key = |key: usize| {
            let (own, mut sums) = (flat(self.terms.row(key)), before.clone());
            add(&mut before, own, counts[key].into());
            add(&mut sums, flat(after.row(key + 1)), 1.0);
            [(); 3].map(|()| {
                let misfit = self.misfit(&sums).0;
                add(&mut sums, own, 1.0);
                misfit
            })
        };
        (0..counts.len()).map(of_key).collect()
    }

    fn fits(&self, counts: &[u8]) -> bool {
        let zeros = self.misfit_of(counts).1;
        self.heads.iter().all(|&at| {
            self.replayer.search.fits(at, &replay(self.replayer, at, &|key, _| counts[key], zeros))
        })
    }

    /// Counts that reproduce the result and are at most `changes` runs away from `counts`.
    fn solve_from(&self, mut counts: Vec<u8>, changes: usize) -> Option<Vec<u8>> {
        let mut misfit = self.misfit_of(&counts).0;
        for _ in 0..changes {
            let is_gain = |less: f64| less < misfit - MIN_GAIN.max(0.1 * misfit);
            if self.fits(&counts) && !self.misfits_by_key(&counts).iter().flatten().any(|&less| is_gain(less))
            {
                break;
            }
            let ends = self.ends(&counts).len();
            self.replayer
                .search
                .spend(self.heads.len() * (ends * ends / counts.len() + ends) / 4)
                .then_some(())?;
            let (less, changed) = self.with_best_change(&counts);
            if !is_gain(less) {
                break;
            }
            (misfit, counts) = (less, changed);
        }
        let halved = Vec::from_iter(counts.iter().map(|&count| count / 2));
        let is_same = !counts.contains(&1) && self.misfit_of(&halved).0 < misfit + MIN_GAIN;
        Some(if is_same { halved } else { counts }).filter(|counts| self.fits(counts))
    }

    /// What the query saw. The search starts from the right keys, and from those that the row `before` saw.
    fn solve(&self, before: Option<&Seen>, changes: usize) -> Option<Seen> {
        let row = *self.replayer.row(self.heads[0]);
        let mut starts = vec![self.right.clone()];
        if let Some(before) = before {
            for shift in [0, row.position - before.row.position] {
                let carried = |key: usize| {
                    let old =
                        key.checked_sub(shift).filter(|&old| before.right.get(old) == Some(&self.right[key]));
                    old.map_or(self.right[key], |old| before.counts[old])
                };
                starts.push((0..self.right.len()).map(carried).collect());
            }
        }
        starts.dedup();
        starts.sort_by(|a, b| self.misfit_of(a).0.total_cmp(&self.misfit_of(b).0));
        let counts = starts.into_iter().find_map(|start| self.solve_from(start, changes))?;

        let (misfit, zero_keys) = self.misfit_of(&counts);
        let most = misfit + MIN_GAIN.max(0.5 * misfit);
        let allowed =
            self.misfits_by_key(&counts).into_iter().map(|all| all.map(|misfit| misfit <= most)).collect();
        let (by_zero_keys, _) = self.misfit_by_zero_keys(&self.sum(0..counts.len(), |key| counts[key]));
        let is_allowed = |zeros: &usize| by_zero_keys(*zeros as f64) <= most;
        let fewest = (0..zero_keys).rev().take_while(is_allowed).last().unwrap_or(zero_keys);
        let most = (zero_keys..zero_keys + 4096).take_while(is_allowed).last().unwrap_or(zero_keys);
        Some(Seen {
            row,
            right: self.right.clone(),
            counts,
            allowed,
            zero_keys,
            allowed_zero_keys: fewest..=most,
        })
    }
}

fn add(sums: &mut [f64], terms: &[f64], times: f64) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += times * term);
}

/// A head that sees `zero_keys`, and counts each key as often as `count` says, given the key and its right count.
fn replay(replayer: &Replayer, at: RowHead, count: &dyn Fn(usize, u8) -> u8, zero_keys: usize) -> HeadReplay {
    let terms = replayer.terms(at);
    let counts = Vec::from_iter((0..terms.len()).map(|key| f64::from(count(key, terms.is_seen[key].into()))));
    let scores = (0..terms.len()).map(|key| terms.score(key) + counts[key].ln()).collect();
    let head = replayer.mix(&terms, &softmax(scores, log_add(terms.sink, (zero_keys as f64).ln())));
    let drawn = |(&count, &is_seen): (&f64, &bool)| match (count, is_seen) {
        (0.0, false) => f64::NAN,
        _ => count + f64::from(u8::from(!is_seen)),
    };
    HeadReplay {
        drawn: counts.iter().zip(&terms.is_seen).take(replayer.row(at).step_end()).map(drawn).collect(),
        ..head
    }
}

/// What each wrong row saw, if counts explain all of them.
fn solve(replayer: &Replayer, changes: usize) -> Option<BTreeMap<usize, Seen>> {
    let (search, mut all) = (replayer.search, BTreeMap::new());
    let heads = search.heads_at_fault();
    for row in search.rows_at_fault() {
        let mut own = Vec::from_iter(heads.iter().map(|&head| RowHead { row, head }));
        own.sort_by_key(|at| search.wrong_heads.binary_search(at).is_err());
        own.truncate(MAX_HEADS);
        let seen = Equations::new(replayer, own).solve(all.values().next_back(), changes)?;
        all.insert(row, seen);
    }
    Some(all)
}

/// Offers what each row saw as it was solved for. `text` is given what is certain of each.
fn offer_rows(
    replayer: &Replayer,
    all: &BTreeMap<usize, Seen>,
    text: impl FnOnce(&[(usize, String)]) -> String,
) {
    let mut each = Vec::from_iter(all.values().map(|seen| (seen.row.position, seen.describe())));
    each.retain(|(_, text)| !text.is_empty());
    let runs = |seen: &Seen| {
        let changes = Vec::from_iter(
            seen.counts.iter().zip(&seen.right).map(|(count, right)| count.wrapping_sub(*right)),
        );
        2 * changes.chunk_by(PartialEq::eq).filter(|run| run[0] != 0).count()
            + usize::from(seen.zero_keys > 0)
    };
    let model = |at: RowHead| match all.get(&at.row) {
        Some(seen) => replay(replayer, at, &|key, _| seen.counts[key], seen.zero_keys),
        None => replay(replayer, at, &|_, right| right, 0),
    };
    if !each.is_empty() {
        replayer.search.offer(KEYS_SEEN, 1 + all.values().map(runs).sum::<usize>(), &model, || text(&each));
    }
}

/// Offers what one query saw, as an example of a known mistake, with the map of all.
pub(super) fn offer_example(replayer: &Replayer) {
    if let Some(all) = solve(replayer, 2) {
        offer_rows(replayer, &all, |each| format!("position {}, for one, {}", each[0].0, each[0].1));
    }
}

/// Offers the keys that each query saw: by every rule that gives them, and as a list.
pub(super) fn offer(replayer: &Replayer) {
    let Some(all) = solve(replayer, MAX_CHANGES) else { return };
    let search = replayer.search;
    search.allow_replays(32 * search.wrong.got.len() / search.dim);
    let [missed, extra, twice] = Miscount::ALL.map(|kind| {
        let keys = |is_so| {
            Vec::from_iter(
                all.values().flat_map(|seen| seen.certain(kind, is_so).map(|key| (&seen.row, key))),
            )
        };
        let inside = keys(true);
        match inside.is_empty() {
            true => vec![None],
            false => key_sets::between(replayer.op, &inside, &keys(false)).into_iter().map(Some).collect(),
        }
    });
    for missed in &missed {
        for extra in &extra {
            for twice in &twice {
                offer_sets(replayer, &all, [missed, extra, twice].map(Option::as_ref));
            }
        }
    }
    search.allow_replays(4 * search.wrong.got.len() / search.dim);
    offer_rows(replayer, &all, |each| {
        let alike = each.chunk_by(|a, b| a.1 == b.1).map(|rows| {
            let positions = numbered("position", rows.iter().map(|(position, _)| *position).collect());
            format!("{}{positions} {}", if rows.len() > 1 { "each of " } else { "" }, rows[0].1)
        });
        first_few(&Vec::from_iter(alike), "; ")
    });
}

/// Offers a set of keys for each kind of [`Miscount`], with each rule that gives the number of zero keys.
fn offer_sets(replayer: &Replayer, all: &BTreeMap<usize, Seen>, sets: [Option<&KeySet>; 3]) {
    let parts = || Miscount::ALL.into_iter().zip(sets).filter_map(|(kind, set)| Some((kind, set?)));
    let count_of = |row: &Row, key: usize, right: u8| {
        let found = parts().find(|(kind, set)| kind.counts()[0] == right && (set.has)(row, key));
        found.map_or(right, |(kind, _)| kind.counts()[1])
    };
    let words = ["never seen", "seen too", "counted twice"];
    let clauses =
        Vec::from_iter(parts().map(|(kind, set)| format!("{} {}", set.subject, words[kind as usize])));
    let free = parts().map(|(_, set)| set.free).sum::<usize>();
    let offer = |more_free: usize, zero_keys: &dyn Fn(&Row) -> usize, of_zeros: Option<String>| {
        if all.values().all(|seen| seen.allowed_zero_keys.contains(&zero_keys(&seen.row))) {
            let model = |at| {
                let row = replayer.row(at);
                replay(replayer, at, &|key, right| count_of(row, key, right), zero_keys(row))
            };
            let text = || Vec::from_iter(clauses.iter().cloned().chain(of_zeros)).join(", and ");
            replayer.search.offer(KEYS_SEEN, free + more_free, &model, text);
        }
    };
    offer(0, &|_| 0, None);

    let with_zeros = all.values().filter(|seen| *seen.allowed_zero_keys.start() > 0);
    let Some(surest) = with_zeros.min_by_key(|seen| seen.allowed_zero_keys.clone().count()) else { return };
    let (zeros, total) = (surest.zero_keys, surest.zero_keys + surest.row.step_end());
    let text = match (zeros, clauses.is_empty()) {
        (1, true) => "one zero key is seen too, which adds 1 to the softmax's sum".to_owned(),
        (1, false) => "one zero key is seen".to_owned(),
        (_, is_alone) => format!("{zeros} zero keys are seen{}", if is_alone { " too" } else { "" }),
    };
    offer(1, &|_| zeros, Some(text));
    let missed = |row: &Row| replayer.op.visible_to(row).filter(|&key| count_of(row, key, 1) == 0).count();
    offer(1, &missed, Some("as many zero keys are, as if those slots held zeros".to_owned()));
    let text = format!("the cache's unused slots are seen too, as zero keys, up to a length of {total}");
    offer(1, &|row| total.saturating_sub(row.step_end()), Some(text));
    for block in (2..=32).chain([64, 128, 256, 512]) {
        let text = format!("zero keys that pad the cache to a multiple of {block} are seen too");
        offer(1, &|row| row.step_end().next_multiple_of(block) - row.step_end(), Some(text));
        let text = format!("zero keys that pad each query's keys to a multiple of {block} are seen too");
        offer(2, &|row| (row.position + 1).next_multiple_of(block) - row.position - 1, Some(text));
    }
}
