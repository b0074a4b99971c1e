//! Fits changes to the scores and to the softmax that have one real value, for the whole op or for each head, step or row.

use std::collections::BTreeMap;

use layerdiff_core::Row;

use crate::ops::attention::measure::terms::{Replayer, Side, Slots, Terms, log_add, softmax, with_weights};
use crate::ops::shared::by_head::{FindingKind, RowHead, first_few};
use crate::ops::shared::square;

const SCORES: FindingKind = with_weights("attention-scores");
const MASK: FindingKind = with_weights("attention-mask-value");
const FACTOR: FindingKind = FindingKind { id: "attention-factor", map: None };

/// The values from which a fit starts.
const FACTORS: &[f64] = &[-1.0, 0.0, 0.06, 0.25, 0.5, 0.9, 1.4, 2.0, 4.0, 8.0, 20.0];
const OFFSETS: &[f64] = &[-10.0, -4.0, -1.0, 0.3, 1.0, 4.0, 10.0];
const LIMITS: &[f64] = &[0.3, 1.0, 3.0, 10.0, 30.0];

/// Changes the terms of a head, given the value and the query's row.
type Change<'a> = &'a dyn Fn(f64, &Row, &mut Terms);

fn changed(replayer: &Replayer, change: Change, value: f64, at: RowHead) -> Terms {
    let mut terms = replayer.terms(at);
    change(value, replayer.row(at), &mut terms);
    terms
}

pub(super) fn offer(replayer: &Replayer) {
    offer_masks(replayer);
    offer_factors(replayer);
    let search = replayer.search;
    let offer = |values: (f64, &[f64]), change: Change, text: &dyn Fn(&str) -> String| {
        search.offer_fitted_in_groups(
            SCORES,
            values,
            &|c, at| replayer.attend(&changed(replayer, change, c, at)),
            text,
        );
    };
    if replayer.op.sinks.is_some() {
        offer((0.0, OFFSETS), &|c, _, terms| terms.sink += c, &|c| {
            format!("{c} is added to the sink's score")
        });
        offer_other_sinks(replayer);
        let twice =
            |at| replayer.attend(&changed(replayer, &|_, _, terms| terms.sink += 2_f64.ln(), 0.0, at));
        search.offer(SCORES, 1, &twice, || "the sink is counted twice".to_owned());
        let without = |at| replayer.attend(&Terms { sink: f64::NEG_INFINITY, ..replayer.terms(at) });
        search.offer(SCORES, 0, &without, || "the sink is left out of the softmax".to_owned());
    } else {
        offer((f64::NEG_INFINITY, OFFSETS), &|c, _, terms| terms.sink = log_add(terms.sink, c), &|c| {
            format!("the softmax has a sink, a score of {c} with no value")
        });
    }
    offer((f64::MAX, LIMITS), &|c, _, terms| terms.cap = Some(c.abs()), &|c| {
        format!("the scores get a soft cap of {c}")
    });
    let clamp =
        |c: f64, _: &Row, terms: &mut Terms| terms.products.iter_mut().for_each(|x| *x = x.min(c).max(-c));
    offer((f64::MAX, LIMITS), &clamp, &|c| format!("the scores are clamped to ±{c}"));
    let slope = |c: f64, row: &Row, terms: &mut Terms| {
        terms
            .biases
            .iter_mut()
            .enumerate()
            .for_each(|(key, bias)| *bias -= c * (row.position as f64 - key as f64));
    };
    offer((0.0, &[-0.3, -0.03, 0.03, 0.3]), &slope, &|c| {
        format!("a score loses {c} more for each position that its key lies back")
    });

    let undivided = |at| {
        let terms = replayer.terms(at);
        let scores = terms.masked_scores();
        let largest = scores.iter().copied().fold(terms.sink, f64::max);
        replayer.mix(&terms, &Vec::from_iter(scores.iter().map(|score| (score - largest).exp())))
    };
    search.offer(SCORES, 1, &undivided, || "the weights are not divided by their sum".to_owned());
}

/// Solves for the head whose sink each wrong head of each row has used.
fn offer_other_sinks(replayer: &Replayer) {
    let (search, sinks) = (replayer.search, replayer.op.sinks.as_deref().unwrap_or_default());
    let with = |at, head: usize| replayer.attend(&Terms { sink: sinks[head].into(), ..replayer.terms(at) });
    let mut found = BTreeMap::new();
    for &at in &search.wrong_heads {
        let misfits = (0..sinks.len()).map(|head| (search.misfit(at, &with(at, head).values), head));
        match misfits.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, head)) if search.spend(sinks.len()) && search.fits(at, &with(at, head)) => {
                found.insert(at, head)
            }
            _ => return,
        };
    }
    search.offer(
        SCORES,
        1 + found.len() / 2,
        &|at| with(at, found.get(&at).copied().unwrap_or(at.head)),
        || {
            let each = found.iter().map(|(&at, head)| {
                format!("head {} at position {} has that of head {head}", at.head, replayer.row(at).position)
            });
            format!("heads use the sinks of other heads: {}", first_few(&Vec::from_iter(each), ", "))
        },
    );
}

/// Offers factors on the scores, on the values or on both, and offsets on the scores, of each group of slots.
fn offer_factors(replayer: &Replayer) {
    let search = replayer.search;
    let own_key = Slots { words: " at the query's own position", has: |query, key| query.index == key.index };
    for slots in Slots::GROUPS.into_iter().chain([own_key]) {
        let has =
            |at, key: usize| replayer.history.get(key).is_some_and(|key| (slots.has)(replayer.row(at), key));
        let words = slots.words;
        let of_keys = if slots.free() == 0 { String::new() } else { format!(" of the keys{words}") };
        for (sides, kind, subject) in [
            (&[Side::Keys][..], SCORES, format!("the scores{of_keys} are")),
            (&[Side::Values], FACTOR, format!("the values{words} are")),
            (&[Side::Keys, Side::Values], FACTOR, format!("the keys and values{words} are")),
        ] {
            let family = |c: f64, at| {
                let scale = |side, key, x: &mut [f64]| {
                    if sides.contains(&side) && has(at, key) {
                        x.iter_mut().for_each(|x| *x *= c);
                    }
                };
                replayer.attend(&replayer.terms_with(at, &scale))
            };
            match (slots.free(), sides) {
                (0, [Side::Keys]) => {
                    search.offer_fitted_in_groups(kind, (1.0, FACTORS), &family, &|c| {
                        format!("{subject} multiplied by {c}")
                    });
                }
                (0, [Side::Values]) => search.offer_fitted_in_groups(kind, (1.0, FACTORS), &family, &|c| {
                    format!("the result, or every value, is multiplied by {c}")
                }),
                _ => search.offer_fitted(kind, FACTORS, &family, &|c| format!("{subject} multiplied by {c}")),
            }
        }
        if slots.free() > 0 {
            let family = |c: f64, at| {
                let mut terms = replayer.terms(at);
                (0..terms.len()).filter(|&key| has(at, key)).for_each(|key| terms.biases[key] += c);
                replayer.attend(&terms)
            };
            search
                .offer_fitted(SCORES, OFFSETS, &family, &|c| format!("{c} is added to the scores{of_keys}"));
        }
    }
}

/// Offers masks that do not hide a key altogether.
fn offer_masks(replayer: &Replayer) {
    let search = replayer.search;
    type Group = (&'static str, fn(&Row, usize) -> bool);
    let groups: [Group; 3] = [
        ("later keys", |row, key| key > row.position),
        ("earlier keys that should be hidden", |row, key| key < row.position),
        ("all keys that should be hidden", |_, _| true),
    ];
    for (words, has) in groups {
        let hidden = |terms: &Terms| {
            let row = replayer.row(terms.at);
            Vec::from_iter((0..row.step_end()).filter(|&key| !terms.is_seen[key] && has(row, key)))
        };
        // `score` is given the score that a hidden key has of its own.
        let with_scores = |score: &dyn Fn(f64) -> f64, has_values: bool, at| {
            let terms = replayer.terms(at);
            let mut scores = terms.masked_scores();
            hidden(&terms).into_iter().for_each(|key| scores[key] = score(terms.score(key)));
            let mut weights = softmax(scores, terms.sink);
            let mut terms = terms;
            for key in hidden(&terms) {
                weights[key] *= f64::from(u8::from(has_values));
                terms.variances[key] += square(replayer.roundoff() * score(terms.score(key)));
            }
            replayer.mix(&terms, &weights)
        };
        search.offer(MASK, 1, &|at| with_scores(&|_| 0.0, true, at), || {
            format!("{words} are seen, with a score of 0")
        });
        search.offer(MASK, 1, &|at| with_scores(&|own| own, false, at), || {
            format!("{words} count in the softmax's sum, as if the mask came after the softmax")
        });
        search.offer_fitted(MASK, OFFSETS, &|c, at| with_scores(&|_| c, true, at), &|c| {
            format!("{words} are seen, with a score of {c}")
        });
        search.offer_fitted(MASK, OFFSETS, &|c, at| with_scores(&|own| own + c, true, at), &|c| {
            format!("{words} are seen: the mask adds only {c} to their scores")
        });
    }
}
