//! Measures kernels that take the keys in parts, weigh each part rightly within itself, and merge the parts wrongly.

use std::collections::BTreeSet;

use layerdiff_core::Row;
use layerdiff_report::wording::numbered;
use ndarray::{Array1, Array2};

use crate::ops::attention::measure::terms::{Replayer, Terms, softmax, with_weights};
use crate::ops::shared::by_head::{FindingKind, HeadReplay, RowHead};
use crate::stats::Cholesky;

const MERGE: FindingKind = with_weights("attention-merge");
/// Cuts at single keys are tried only among this many of the first.
const MAX_CUTS: usize = 64;

/// Gives the part of a query's key.
type PartOf = Box<dyn Fn(&Row, usize) -> usize>;

/// A way to cut the keys of a query into parts.
struct Partition {
    /// The parts in words, as a plural.
    words: String,
    /// How many values it takes to state.
    free: usize,
    /// The part of a key. Parts are taken in the order of their numbers.
    part: PartOf,
}

/// What a kernel knows of one part. Scores are counted from the largest of all.
#[derive(Clone, Default)]
struct Part {
    keys: Vec<usize>,
    max: f64,
    /// The largest score of this part and of those before it.
    running_max: f64,
    /// The sum of the powers of its scores.
    mass: f64,
}

fn partitions(replayer: &Replayer) -> Vec<Partition> {
    let mut all = Vec::new();
    let mut add = |free, words, part: PartOf| all.push(Partition { words, free, part });
    add(
        0,
        "the keys of earlier steps and those of this step".to_owned(),
        Box::new(|row, key| (key >= row.step_start).into()),
    );
    add(
        0,
        "the query's own key and those before it".to_owned(),
        Box::new(|row, key| (key >= row.position).into()),
    );
    for size in (1..=32).chain([64, 128, 256, 512, 1024]).rev().filter(|&size| size < replayer.longest()) {
        let words = if size == 1 { "keys".to_owned() } else { format!("blocks of {size} keys") };
        add(if size.is_power_of_two() { 1 } else { 2 }, words, Box::new(move |_, key| key / size));
    }
    for parts in 2..=8 {
        let words = format!("the {parts} equal parts of the cache");
        add(1, words.clone(), Box::new(move |row, key| key / row.step_end().div_ceil(parts)));
        add(2, words, Box::new(move |row, key| (key / (row.step_end() / parts).max(1)).min(parts - 1)));
        let words = format!("the {parts} equal parts of each query's keys");
        add(2, words, Box::new(move |row, key| key / (row.position + 1).div_ceil(parts)));
    }
    for (shards, run) in [2, 3, 4, 8].into_iter().flat_map(|shards| [1, 4, 8, 16].map(|run| (shards, run))) {
        let words = format!(
            "the {shards} shards that take turns at {}",
            if run == 1 { "the keys".to_owned() } else { format!("blocks of {run} keys") }
        );
        add(if run == 1 { 1 } else { 2 }, words, Box::new(move |_, key| key / run % shards));
    }
    for cut in 1..replayer.longest().min(MAX_CUTS) {
        add(
            2,
            format!("the keys before {cut} and those from {cut} on"),
            Box::new(move |_, key| (key >= cut).into()),
        );
    }
    all
}

impl Partition {
    /// The parts that have a key which is seen, and the scores and the sink, counted from the largest score.
    fn cut(&self, row: &Row, terms: &Terms) -> (Vec<Part>, Vec<f64>, f64) {
        let mut scores = terms.masked_scores();
        let largest = scores.iter().copied().fold(f64::MIN, f64::max);
        scores.iter_mut().for_each(|score| *score -= largest);
        let mut keys = Vec::from_iter(
            (0..terms.len()).filter(|&key| terms.is_seen[key]).map(|key| ((self.part)(row, key), key)),
        );
        keys.sort_unstable();
        let mut running_max = f64::NEG_INFINITY;
        let of_keys = |keys: &[(usize, usize)]| {
            let keys = Vec::from_iter(keys.iter().map(|&(_, key)| key));
            let max = keys.iter().map(|&key| scores[key]).fold(f64::NEG_INFINITY, f64::max);
            running_max = running_max.max(max);
            Part { mass: keys.iter().map(|&key| scores[key].exp()).sum(), keys, max, running_max }
        };
        let parts = keys.chunk_by(|a, b| a.0 == b.0).map(of_keys).collect();
        (parts, scores, terms.sink - largest)
    }

    /// A head in which `merge` gives the factors on each part's share of the result and of the softmax's sum, given the
    /// part and the number of parts. The sink is counted once, or for each part.
    fn merged(
        &self,
        replayer: &Replayer,
        at: RowHead,
        merge: &dyn Fn(&Part, f64) -> [f64; 2],
        sinks: Sinks,
    ) -> HeadReplay {
        let terms = replayer.terms(at);
        let (parts, scores, sink) = self.cut(replayer.row(at), &terms);
        let factors = Vec::from_iter(parts.iter().map(|part| merge(part, parts.len() as f64)));
        let sinks = if sinks == Sinks::Once { 1.0 } else { parts.len() as f64 };
        let total = parts.iter().zip(&factors).map(|(part, [_, by])| by * part.mass).sum::<f64>()
            + sinks * sink.exp();
        let mut weights = vec![0.0; terms.len()];
        for (part, [by, _]) in parts.iter().zip(factors) {
            part.keys.iter().for_each(|&key| weights[key] = by * scores[key].exp() / total);
        }
        replayer.mix(&terms, &weights)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sinks {
    Once,
    InEachPart,
}

/// A wrong merge in words, with `{}` for the parts, and as [`Partition::merged`] takes it.
type Merge = (&'static str, fn(&Part, f64) -> [f64; 2]);

const MERGES: [Merge; 10] = [
    (
        "earlier {} weigh too much: the running result is not rescaled when the largest score rises",
        |part, _| [(-part.running_max).exp(), 1.0],
    ),
    (
        "the running sum over {} is not rescaled when the largest score rises, so the result is too small",
        |part, _| [1.0, (-part.running_max).exp()],
    ),
    (
        "earlier {} weigh too much: neither the running result nor its sum is rescaled when the largest score rises",
        |part, _| [(-part.running_max).exp(); 2],
    ),
    ("{} are each taken from their own largest score, and are merged with no rescaling", |part, _| {
        [(-part.max).exp(); 2]
    }),
    (
        "{} are each taken from their own largest score, and only their sums are rescaled to merge them",
        |part, _| [(-part.max).exp(), 1.0],
    ),
    ("{} each get a softmax of their own, and the results are averaged with equal weights", |part, _| {
        [part.mass.recip(); 2]
    }),
    ("{} each get a softmax of their own, and the results are added", |part, parts| {
        [part.mass.recip(), (part.mass * parts).recip()]
    }),
    (
        "{} each get a softmax of their own, and the results are weighed by their numbers of keys",
        |part, _| [part.keys.len() as f64 / part.mass; 2],
    ),
    (
        "{} each get a softmax of their own, and the results are weighed by their largest scores, without their sums",
        |part, _| [part.max.exp() / part.mass; 2],
    ),
    ("{} are each divided by their own sum, and then again by the sum of all", |part, _| {
        [part.max.exp() / part.mass, 1.0]
    }),
];

/// Offers each wrong merge of each partition.
pub(super) fn offer_rules(replayer: &Replayer) {
    let (search, all) = (replayer.search, partitions(replayer));
    for partition in &all {
        let (words, free) = (&partition.words, partition.free + 1);
        for (text, merge) in MERGES {
            let model = |at| partition.merged(replayer, at, &merge, Sinks::Once);
            search.offer(MERGE, free, &model, || {
                text.replace("earlier {}", &earlier(words)).replace("{}", words)
            });
        }
        if replayer.op.sinks.is_some() {
            let model = |at| partition.merged(replayer, at, &|_, _| [1.0; 2], Sinks::InEachPart);
            search.offer(MERGE, free, &model, || {
                format!("the sink is counted once for each of the {}", words.trim_start_matches("the "))
            });
        }
    }
    type Exponent = (&'static str, fn(&Part, f64) -> f64);
    let exponents: [Exponent; 3] = [
        ("their log-sum-exps", |part, c| part.mass.powf(c - 1.0)),
        ("the exponents that rescale the running result", |part, c| (part.running_max * (c - 1.0)).exp()),
        ("the exponents that rescale them to the largest score", |part, c| (part.max * (c - 1.0)).exp()),
    ];
    for partition in all.iter().filter(|partition| partition.free < 2) {
        for (what, factor) in exponents {
            let family = |c, at| partition.merged(replayer, at, &|part, _| [factor(part, c); 2], Sinks::Once);
            search.offer_fitted(MERGE, &[-1.0, 0.7, 1.4], &family, &|c| {
                format!("{} are merged with wrong weights: {what} are multiplied by {c}", partition.words)
            });
        }
    }
}

/// The parts that come first, in words.
fn earlier(parts: &str) -> String {
    parts
        .strip_prefix("the ")
        .map_or_else(|| format!("earlier {parts}"), |rest| format!("of the {rest}, the earlier"))
}

/// Offers partitions whose parts have whatever weights fit, in each head of each row.
pub(super) fn offer_free_weights(replayer: &Replayer) {
    let whole = Partition { words: String::new(), free: 0, part: Box::new(|_, _| 0) };
    let text = "the keys are weighed rightly among themselves, but the result has a wrong factor, which differs by \
                head and row, as a wrong sum in the softmax gives";
    offer_solved(replayer, &whole, text);
    for partition in partitions(replayer) {
        let text = format!(
            "{} are each weighed rightly among themselves, but these parts are merged with wrong weights, which differ by \
             head and row",
            partition.words
        );
        offer_solved(replayer, &partition, &text);
    }
    for (first, length) in
        (1..=4).flat_map(|length| (0..replayer.longest().min(MAX_CUTS)).map(move |first| (first, length)))
    {
        let keys = first..first + length;
        let (name, verb) =
            (numbered("key", BTreeSet::from_iter(keys.clone())), if length == 1 { "gets" } else { "get" });
        let part = Box::new(move |_: &Row, key: usize| if keys.contains(&key) { key + 1 } else { 0 });
        let text = format!("only {name} {verb} wrong scores; the other keys, and all values, are right");
        offer_solved(replayer, &Partition { words: String::new(), free: 1, part }, &text);
    }
}

fn offer_solved(replayer: &Replayer, partition: &Partition, text: &str) {
    /// With fewer wrong heads, a partition may fit by chance.
    const MIN_HEADS: usize = 3;
    let (search, rows) = (replayer.search, replayer.search.rows_at_fault());
    let parts_of = |at: RowHead| {
        let row = replayer.row(at);
        BTreeSet::from_iter(replayer.op.visible_to(row).map(|key| (partition.part)(row, key))).len()
    };
    let (Some(&last), true) = (search.wrong_heads.last(), search.wrong_heads.len() >= MIN_HEADS) else {
        return;
    };
    // Weights within a part are only shown to be right if it has several keys, and the head has columns to spare.
    if 2 * parts_of(last) > replayer.op.visible_to(replayer.row(last)).len().min(search.dim) {
        return;
    }
    let model = |at: RowHead| {
        let terms = replayer.terms(at);
        match rows.binary_search(&at.row) {
            Ok(_) => replayer.mix(&terms, &solved_weights(replayer, &terms, partition)),
            Err(_) => replayer.attend(&terms),
        }
    };
    if search.spend(1) && search.fits(last, &model(last)) {
        let free = search.wrong_heads.iter().map(|&at| parts_of(at)).sum::<usize>();
        search.offer(MERGE, partition.free + free, &model, || text.to_owned());
    }
}

/// The weights of the keys if each part has the total that fits best, which is not negative.
fn solved_weights(replayer: &Replayer, terms: &Terms, partition: &Partition) -> Vec<f64> {
    let (search, at) = (replayer.search, terms.at);
    let (parts, scores, _) = partition.cut(replayer.row(at), terms);
    let within = |part: &Part| softmax(part.keys.iter().map(|&key| scores[key]).collect(), f64::NEG_INFINITY);
    let within = Vec::from_iter(parts.iter().map(within));
    let result = |(part, within): (&Part, &Vec<f64>)| {
        let of_column =
            |i: usize| part.keys.iter().zip(within).map(|(&key, p)| p * terms.value(key)[i]).sum::<f64>();
        Vec::from_iter((0..search.dim).map(of_column))
    };
    let results = Vec::from_iter(parts.iter().zip(&within).map(result));
    let dot = |a: &[f64], b: &[f64]| {
        a.iter().zip(b).zip(search.weights(at)).map(|((a, b), w)| a * b * w).sum::<f64>()
    };
    let gram = Array2::from_shape_fn((parts.len(), parts.len()), |(a, b)| dot(&results[a], &results[b]));
    let products = Array1::from_iter(results.iter().map(|result| dot(result, search.got(at))));
    let totals = Cholesky::with_ridge(gram).map(|matrix| matrix.solve(products.view())).unwrap_or_default();
    let mut weights = vec![0.0; terms.len()];
    for ((part, within), total) in parts.iter().zip(within).zip(totals) {
        part.keys.iter().zip(within).for_each(|(&key, p)| weights[key] = p * total.max(0.0));
    }
    weights
}
