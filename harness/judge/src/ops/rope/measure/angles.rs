//! Measures the angle by which each pair was turned, and from the angles of a token the position that it was given.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_report::wording::numbered;

use crate::ops::rope::measure::pairing::{POSITIONS, Pairing, wrapped};
use crate::ops::shared::by_head::{RowHead, first_few, position_rules};
use crate::ops::shared::square;

/// An angle is wrong if it is off by this many of its scales, squared.
const WRONG_Z2: f64 = 16.0;

/// The angle of one pair, between −π and π.
#[derive(Clone, Copy)]
pub(super) struct Angle {
    pub value: f64,
    /// One over its squared scale.
    pub weight: f64,
}

impl Angle {
    pub fn z2(self, expected: f64) -> f64 {
        self.weight * square(wrapped(self.value - expected))
    }
}

/// The angle of each pair in some heads of one row, of which `at` is the first.
pub(super) struct Angles {
    pub at: RowHead,
    pub by_pair: Vec<Angle>,
}

impl Angles {
    /// Those of each wrong row, pooled over its wrong heads.
    pub fn of_rows(pairing: &Pairing) -> Vec<Self> {
        pairing
            .search
            .wrong_heads
            .chunk_by(|a, b| a.row == b.row)
            .map(|heads| Self::of(pairing, heads))
            .collect()
    }

    fn of(pairing: &Pairing, heads: &[RowHead]) -> Self {
        let of_pair = |pair: usize| {
            let ([a, b], mut sums) = (pairing.op.pair(pair), [0.0; 2]);
            for &at in heads {
                let (x, y, weights) = (pairing.x(at), pairing.search.got(at), pairing.search.weights(at));
                let weight = weights[a].min(weights[b]);
                sums[0] += weight * (x[a] * y[a] + x[b] * y[b]);
                sums[1] += weight * (x[a] * y[b] - x[b] * y[a]);
            }
            // All heads share the rounding of the table, which moves a small angle by little.
            let value = sums[1].atan2(sums[0]);
            let of_table = pairing.roundoff() / 2.0 * value.sin().abs().max(0.1);
            Angle { value, weight: sums[0].hypot(sums[1]).min(square(of_table).recip()) }
        };
        Self { at: heads[0], by_pair: (0..pairing.pairs()).map(of_pair).collect() }
    }

    /// The position that gives these angles to `pairs`, without the op's offset. It is whole if that fits as well, and
    /// `None` if no position fits or if several do.
    fn position(&self, pairing: &Pairing, pairs: &BTreeSet<usize>) -> Option<f64> {
        let frequency = |pair: usize| pairing.frequency(self.at, pair);
        let mut slowest_first = Vec::from_iter(pairs.iter().copied());
        slowest_first.sort_by(|&a, &b| frequency(a).total_cmp(&frequency(b)));
        // Each pair tells how many whole turns the next faster one has made.
        let (mut position, mut weight) = (pairing.position(self.at), 1e-12);
        for &pair in &slowest_first {
            let (angle, f) = (self.by_pair[pair], frequency(pair));
            weight += angle.weight * f * f;
            position += angle.weight * f * wrapped(angle.value - f * position) / weight;
        }
        let misfit = |position: f64| {
            pairs
                .iter()
                .map(|&pair| self.by_pair[pair].z2((position + pairing.op.offset) * frequency(pair)))
                .sum::<f64>()
        };
        let (position, most) = (position - pairing.op.offset, WRONG_Z2 + 4.0 * pairs.len() as f64);
        // Fast pairs alone leave the number of turns open, so the positions of the run are tried too.
        let known =
            if pairs.len() < pairing.pairs() { pairing.search.row(self.at).step_end().min(256) } else { 0 };
        let whole = (0..known).map(|whole| whole as f64).chain([position.round() + 0.0]);
        let whole = whole.min_by(|a, b| misfit(*a).total_cmp(&misfit(*b)))?;
        let best = if misfit(whole) <= misfit(position) + WRONG_Z2 { whole } else { position };
        (misfit(best) <= most && weight > 1.0).then_some(best)
    }
}

/// The pairs whose angle is plainly wrong in any of `rows`.
pub(super) fn wrong_pairs(pairing: &Pairing, rows: &[Angles]) -> BTreeSet<usize> {
    let z2 =
        |pair: usize| rows.iter().map(move |row| row.by_pair[pair].z2(pairing.right_angle(row.at, pair)));
    (0..pairing.pairs()).filter(|&pair| z2(pair).sum::<f64>() > WRONG_Z2 + rows.len() as f64).collect()
}

/// `pairs 2-4`, with a caveat if later pairs turn so little in `rows` that they may be wrong too.
pub(super) fn name_pairs(pairing: &Pairing, rows: &[Angles], pairs: &BTreeSet<usize>) -> String {
    let next = pairs.last().map_or(0, |last| last + 1);
    let turn = || rows.iter().map(|row| row.by_pair[next].weight * square(pairing.right_angle(row.at, next)));
    let is_open = next < pairing.pairs() && turn().sum::<f64>() < 4.0 * (WRONG_Z2 + rows.len() as f64);
    let caveat = if is_open { " (and perhaps the slower ones, which turn too little to tell)" } else { "" };
    format!("{}{caveat}", numbered("pair", pairs.clone()))
}

/// Offers other positions: for all pairs, for the wrong pairs alone, and for each head.
pub(super) fn offer_positions(pairing: &Pairing) {
    let (search, rows) = (pairing.search, Angles::of_rows(pairing));
    let (all, wrong) = (BTreeSet::from_iter(0..pairing.pairs()), wrong_pairs(pairing, &rows));
    let turned = |at: RowHead, pairs: &BTreeSet<usize>, position: f64| {
        let position =
            |pair| if pairs.contains(&pair) { position + pairing.op.offset } else { pairing.position(at) };
        pairing.turned(at, |pair| position(pair) * pairing.frequency(at, pair))
    };
    for pairs in BTreeSet::from([&all, &wrong]).into_iter().filter(|pairs| !pairs.is_empty()) {
        let found = rows.iter().map(|row| Some((*search.row(row.at), row.position(pairing, pairs)?)));
        let Some(mut found) = found.collect::<Option<Vec<_>>>() else { continue };
        found.retain(|(row, position)| *position != row.position as f64);
        let (free, only) = match pairs == &all {
            true => (pairing.free, String::new()),
            false => (pairing.free + 2, format!("in {}, ", name_pairs(pairing, &rows, pairs))),
        };
        for rule in position_rules(&found) {
            let model = |at| turned(at, pairs, (rule.position)(search.row(at)));
            search.offer(POSITIONS, free + rule.free, &model, || {
                pairing.sentence(&format!("{only}{}", rule.text))
            });
        }
    }
    if search.has_finding() {
        return;
    }

    let found =
        search.wrong_heads.iter().map(|&at| Some((at, Angles::of(pairing, &[at]).position(pairing, &all)?)));
    let Some(found) = found.collect::<Option<BTreeMap<RowHead, f64>>>() else { return };
    let heads = search.wrong.got.ncols() / search.dim;
    let mixed = "the token and head axes are mixed up where positions are given out";
    // Each rule is given a token's index in its step, its head, and the width of the step.
    type Rule<'a> = (&'static str, &'a dyn Fn(usize, usize, usize) -> usize);
    let rules: [Rule; 3] = [
        ("each head is rotated by its own number, as if the heads were the tokens", &|_, head, _| head),
        (mixed, &|token, head, width| (token * heads + head) % width),
        (mixed, &|token, head, width| (head * width + token) / heads),
    ];
    for ((text, rule), is_from_step) in rules.into_iter().flat_map(|rule| [(rule, true), (rule, false)]) {
        let model = |at: RowHead| {
            let row = search.row(at);
            let start = if is_from_step { row.step_start } else { 0 };
            turned(at, &all, (start + rule(row.position - row.step_start, at.head, row.own_width)) as f64)
        };
        search.offer(POSITIONS, pairing.free + 2, &model, || pairing.sentence(text));
    }
    let model = |at| turned(at, &all, found.get(&at).copied().unwrap_or(search.row(at).position as f64));
    search.offer(POSITIONS, pairing.free + 2 + found.len(), &model, || {
        let each = |(&at, to): (&RowHead, &f64)| {
            format!(
                "head {} of position {} as {}",
                at.head,
                search.row(at).position,
                (to * 10.0).round() / 10.0
            )
        };
        let list = first_few(&Vec::from_iter(found.iter().map(each)), ", ");
        pairing.sentence(&format!("the heads of a token are rotated at different positions: {list}"))
    });
}
