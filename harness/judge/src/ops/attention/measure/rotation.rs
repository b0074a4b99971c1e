//! Measures keys that were turned further by the layer's RoPE, or less far, than their queries.
//!
//! A score depends only on the difference of the two rotations, so a turn of the query is one of all its keys the other way.

use std::collections::BTreeMap;

use layerdiff_core::{Frequencies, GeneralRope, Row};

use crate::ops::attention::measure::terms::{Replayer, Side, Slots, with_weights};
use crate::ops::shared::by_head::{FindingKind, HeadReplay, RowHead, position_rules};
use crate::ops::shared::{E, square};

const ROTATED: FindingKind = with_weights("attention-keys-rotated");
const POSITIONS: FindingKind = with_weights("attention-positions");
/// The largest turn, in positions, that is tried one by one.
const MAX_TURN: usize = 96;

/// How many positions further a key is turned, given the query's row and its own.
type Turn<'a> = &'a dyn Fn(&Row, &Row) -> f64;

struct Rotator<'a> {
    replayer: &'a Replayer<'a>,
    rope: &'a GeneralRope,
    frequencies: Frequencies,
}

impl Rotator<'_> {
    /// A head whose keys are turned. `passes` says how many more times a key went through the RoPE, each of which rounds it
    /// and multiplies it by the amplitude.
    fn replay(&self, at: RowHead, turn: Turn, passes: Turn) -> HeadReplay {
        let (replayer, query) = (self.replayer, self.replayer.row(at));
        let read = |side: Side, slot: usize, x: &mut [f64]| {
            let key = &replayer.history[slot];
            let (turn, passes) = (turn(query, key), passes(query, key));
            if side == Side::Keys && (turn != 0.0 || passes != 0.0) {
                let length = self.rope.amplitude.powf(passes);
                for (pair, frequency) in self.frequencies.at(key.position, key.step_end()).iter().enumerate()
                {
                    let ([a, b], (sin, cos)) = (self.rope.pair(pair), (turn * frequency).sin_cos());
                    (x[a], x[b]) = (length * (x[a] * cos - x[b] * sin), length * (x[b] * cos + x[a] * sin));
                }
            }
        };
        let mut terms = replayer.terms_with(at, &read);
        for (variance, key) in terms.variances.iter_mut().zip(replayer.history) {
            let of_angle = square(4.0 * E * turn(query, key) / replayer.roundoff());
            *variance *= 2.0 + 2.0 * passes(query, key).abs() + of_angle;
        }
        // Sines take far longer than the products that a replay is counted by.
        replayer.search.spend(2);
        replayer.attend(&terms)
    }

    fn offer(&self, free: usize, turn: Turn, passes: Turn, text: impl FnOnce() -> String) {
        self.replayer.search.offer(ROTATED, free, &|at| self.replay(at, turn, passes), text);
    }
}

pub(super) fn offer(replayer: &Replayer) {
    let rope = replayer.search.wrong.rope.as_ref();
    let Some((rope, is_own)) = rope.filter(|(rope, _)| rope.rope.head_dim == replayer.op.head_dim) else {
        return;
    };
    let rotator = Rotator { replayer, rope, frequencies: rope.frequencies() };
    let angle = |row: &Row| row.position as f64 + rope.offset;
    let text = if *is_own { "twice" } else { "by the RoPE of other layers, where this one has none" };
    rotator.offer(1, &|query, key| angle(key) - angle(query), &|_, _| 2.0, || {
        format!("the queries and the keys are rotated {text}")
    });
    if !is_own {
        return;
    }
    let steps_since = |query: &Row, key: &Row| query.step.saturating_sub(key.step) as f64;
    rotator.offer(1, &|query, key| steps_since(query, key) * angle(key), &steps_since, || {
        "cached keys are rotated again by their positions, once more in every step".to_owned()
    });
    for (times, words) in [(1.0, "rotated twice"), (-1.0, "not rotated")] {
        for slots in Slots::GROUPS {
            let passes = |query: &Row, key: &Row| if (slots.has)(query, key) { times } else { 0.0 };
            let turn = |query: &Row, key: &Row| passes(query, key) * angle(key);
            rotator
                .offer(1 + slots.free(), &turn, &passes, || format!("the keys{} are {words}", slots.words));
        }
        rotator.offer(1, &|query, _| -times * angle(query), &|_, _| times, || {
            format!("the queries are {words}")
        });
    }
    // With recorded inputs, the RoPE itself has been judged.
    if replayer.search.wrong.is_in_span {
        offer_positions(&rotator);
    }
    for slots in [Slots::EARLIER, Slots::ALL] {
        let amounts: [(&str, Turn); 3] = [
            ("the length of the cache before the step", &|query, _| query.step_start as f64),
            ("the position at which their own step started", &|_, key| key.step_start as f64),
            ("the step's width", &|query, _| query.own_width as f64),
        ];
        let offer = |amount: Turn, words: &str| {
            for (sign, way) in [(1.0, "forward"), (-1.0, "back")] {
                let turn = |query: &Row, key: &Row| {
                    if (slots.has)(query, key) { sign * amount(query, key) } else { 0.0 }
                };
                rotator.offer(2 + slots.free(), &turn, &|_, _| 0.0, || {
                    format!("against the query, the keys{} are rotated {way} by {words}", slots.words)
                });
            }
        };
        amounts.into_iter().for_each(|(words, amount)| offer(amount, words));
        for by in 1..=replayer.longest().min(MAX_TURN) {
            offer(&|_, _| by as f64, &layerdiff_report::wording::count(by, "position"));
        }
    }
}

/// Solves for the position at which an unrecorded RoPE turned each token's query and key, one row after the other.
fn offer_positions(rotator: &Rotator) {
    let (replayer, search) = (rotator.replayer, rotator.replayer.search);
    let (first, heads) = (search.wrong_heads[0].row, search.heads_at_fault());
    let (mut offsets, mut found) = (BTreeMap::<usize, f64>::new(), Vec::new());
    for (row, own) in search.wrong.piece.rows.iter().enumerate().skip(first) {
        let heads = Vec::from_iter(heads.iter().take(4).map(|&head| RowHead { row, head }));
        let replay = |at: RowHead, offset: f64| {
            let turn = |_: &Row, key: &Row| match key.index == own.index {
                true => 0.0,
                false => offsets.get(&key.index).unwrap_or(&0.0) - offset,
            };
            rotator.replay(at, &turn, &|_, _| 0.0)
        };
        let fits = |offset: &f64| {
            search.can_spend() && heads.iter().all(|&at| search.fits(at, &replay(at, *offset)))
        };
        let misfit =
            |offset: f64| heads.iter().map(|&at| search.misfit(at, &replay(at, offset).values)).sum::<f64>();
        let reach = (replayer.longest().min(MAX_TURN) + 8) as i32;
        let fitting = (-reach..=reach).map(f64::from).filter(fits).map(|offset| (misfit(offset), offset));
        let Some((_, offset)) = fitting.min_by(|a, b| a.0.total_cmp(&b.0)) else { return };
        offsets.insert(own.index, offset);
        found.extend((offset != 0.0).then_some((*own, own.position as f64 + offset)));
    }
    let first_wrong = found.first().map_or(0, |(row, _)| row.index);
    // The keys of a rule that holds in some steps only keep their turn in later steps, which a scope of queries cannot say.
    type Group<'a> = (&'static str, &'a dyn Fn(&Row) -> bool);
    let groups: [Group; 4] = [
        ("", &|_| true),
        ("in steps of one token, ", &|row| row.step_width == 1),
        ("after the first step, ", &|row| row.step > 0),
        ("from the first wrong position on, ", &|row| row.index >= first_wrong),
    ];
    for rule in position_rules(&found) {
        for (free, (prefix, has)) in [0, 1, 1, 2].into_iter().zip(groups) {
            let offset = |row: &Row| if has(row) { (rule.position)(row) - row.position as f64 } else { 0.0 };
            let model = |at| rotator.replay(at, &|query, key| offset(key) - offset(query), &|_, _| 0.0);
            search.offer(POSITIONS, free + rule.free, &model, || {
                format!("in the RoPE of the queries and keys, {prefix}{} (only differences of positions show here)", rule.text)
            });
        }
    }
}
