//! Finds the rules that single out some keys of some queries, and puts them in words.
//!
//! A rule is a range of one coordinate of a key, such as its position or its distance from the query, or of two.

use std::rc::Rc;

use layerdiff_core::{GeneralAttention, Row};

/// The most rules that are given for one set of keys.
const MAX_RULES: usize = 6;
const MIN: i64 = i64::MIN;
const MAX: i64 = i64::MAX;

/// A key of the query in a row.
pub(super) type Key<'a> = (&'a Row, usize);
type OfKey<T> = Rc<dyn Fn(&Row, i64) -> T>;
type Test = Rc<dyn Fn(&Row, usize) -> bool>;

/// The keys that a rule gives for any query.
pub(super) struct KeySet {
    /// They in words, with their verb: `keys 8-11 are`.
    pub subject: String,
    /// How many values it takes to state the rule.
    pub free: usize,
    pub has: Test,
}

/// How many values it takes to state a range of a coordinate, and the keys in it in words.
type Words = Option<(usize, String)>;

/// A number for each key of each query.
struct Coordinate {
    of: OfKey<i64>,
    /// Is given the first and the last number of a range, which are [`MIN`] and [`MAX`] if it is open.
    words: Box<dyn Fn(i64, i64) -> Words>,
    /// Whether each number stands for one key.
    is_single: bool,
}

/// A range of one [`Coordinate`].
struct Bounded {
    free: usize,
    words: String,
    is_one_key: bool,
    has: Test,
}

impl Coordinate {
    fn new(of: impl Fn(&Row, i64) -> i64 + 'static, words: impl Fn(i64, i64) -> Words + 'static) -> Self {
        Self { of: Rc::new(of), words: Box::new(words), is_single: false }
    }

    /// The ranges that have all of `inside`: the shortest, and those that are open at one end.
    fn ranges(&self, inside: &[Key]) -> Vec<Bounded> {
        let numbers = inside.iter().map(|&(row, key)| (self.of)(row, key as i64));
        let (least, most) =
            numbers.fold((MAX, MIN), |(least, most), number| (least.min(number), most.max(number)));
        let range = |(first, last): (i64, i64)| {
            let ((free, words), of) = ((self.words)(first, last)?, self.of.clone());
            let has = move |row: &Row, key: usize| {
                key < row.step_end() && (first..=last).contains(&of(row, key as i64))
            };
            Some(Bounded { free, words, is_one_key: self.is_single && first == last, has: Rc::new(has) })
        };
        [(least, MAX), (MIN, most), (least, most)].into_iter().filter_map(range).collect()
    }
}

fn said(free: usize, words: impl Into<String>) -> Words {
    Some((free, words.into()))
}

/// The key's position, counted from 0, from the query, from the start of the query's step, and from that step's end.
fn places() -> [Coordinate; 4] {
    let position = Coordinate::new(
        |_, key| key,
        |first, last| match (first, last) {
            (0, MAX) | (MIN, 0) => None,
            (MIN, _) => said(1, format!("keys 0-{last}")),
            (_, MAX) => said(1, format!("keys from {first} on")),
            _ if first == last => said(1, format!("key {first}")),
            _ => said(1 + usize::from(first > 0), format!("keys {first}-{last}")),
        },
    );
    let distance = Coordinate::new(
        |row, key| row.position as i64 - key,
        |first, last| match (first, last) {
            (MIN, -1) => said(0, "later keys of the step"),
            (MIN, _) => None,
            (1, MAX) => said(0, "keys before the query's own"),
            (2.., MAX) => said(1, format!("keys {first} or more positions back")),
            (_, MAX) => None,
            (0, 0) => said(0, "the query's own key"),
            (0, _) => said(1, format!("the last {} keys", last + 1)),
            (-1, -1) => said(1, "the next key"),
            (_, -1) => said(1, format!("the next {} keys", -first)),
            (1, 1) => said(1, "the key just before the query's own"),
            (1.., _) if first == last => said(1, format!("the key {first} positions back")),
            (1.., _) => said(2, format!("keys {first} to {last} positions back")),
            _ => None,
        },
    );
    let in_step = Coordinate::new(
        |row, key| key - row.step_start as i64,
        |first, last| match (first, last) {
            (MIN, -1) => said(0, "keys of earlier steps"),
            (MIN, ..-1) => said(1, format!("keys more than {} positions before the step's first", -last - 1)),
            (0, MAX) => said(0, "keys of the query's own step"),
            (1.., MAX) => said(1, format!("keys of the query's step after its first {first}")),
            (..0, MAX) => said(1, format!("keys from {} positions before the step's first on", -first)),
            (MIN, _) => None,
            (-1, -1) => said(1, "the last key of the step before"),
            (_, -1) => said(1, format!("the last {} keys of earlier steps", -first)),
            (0, 0) => said(1, "the step's first key"),
            (0, _) => said(1, format!("the step's first {} keys", last + 1)),
            _ => None,
        },
    );
    let from_end = Coordinate::new(
        |row, key| row.step_end() as i64 - 1 - key,
        |first, last| match (first, last) {
            (1.., MAX) => said(1, format!("keys before the last {first} of the cache")),
            (0, 0) => said(1, "the cache's last key"),
            (_, MAX) => None,
            (0, _) => said(1, format!("the cache's last {} keys", last + 1)),
            _ => None,
        },
    );
    [position, distance, in_step, from_end].map(|each| Coordinate { is_single: true, ..each })
}

/// Coordinates for a kernel that takes keys in blocks of `size`.
fn in_blocks(op: &GeneralAttention, size: i64) -> Vec<Coordinate> {
    let free = if size.count_ones() == 1 { 1 } else { 2 };
    let is_so = |test: OfKey<bool>, words: String| {
        Coordinate::new(
            move |row, key| test(row, key).into(),
            move |first, last| ((first, last) == (1, 1)).then(|| (free, words.clone())),
        )
    };
    let (end, own) = (|row: &Row| row.step_end() as i64, |row: &Row| row.position as i64 + 1);
    let (op, block) = (op.clone(), format!("block of {size}"));
    let start = move |row: &Row| op.visible_to(row).start as i64;
    vec![
        is_so(
            Rc::new(move |row, key| key >= end(row) / size * size),
            format!("keys after the cache's last whole {block}"),
        ),
        is_so(
            Rc::new(move |row, key| key >= own(row) / size * size),
            format!("keys after the query's last whole {block}"),
        ),
        is_so(
            Rc::new(move |row, key| key / size == (end(row) - 1) / size),
            format!("keys in the cache's last {block}"),
        ),
        is_so(
            Rc::new(move |row, key| key / size == start(row) / size),
            format!("keys in the {block} where the window starts"),
        ),
        Coordinate::new(
            move |row, key| row.position as i64 / size - key / size,
            move |first, last| match (first, last) {
                (0, 0) => said(free, format!("keys in the query's own block of {size}")),
                (1, MAX) => said(free, format!("keys before the query's own block of {size}")),
                (2.., MAX) => {
                    said(free + 1, format!("keys {first} or more blocks of {size} before the query's"))
                }
                _ => None,
            },
        ),
        Coordinate::new(
            move |_, key| key % size,
            move |first, last| match (first, last) {
                (MIN, _) | (_, MAX) => None,
                _ if first == last => said(free + 1, format!("keys at positions {first} modulo {size}")),
                _ => said(free + 2, format!("keys at positions {first}-{last} modulo {size}")),
            },
        ),
    ]
}

/// Coordinates that have no blocks, and are no plain places.
fn others() -> Vec<Coordinate> {
    let index_in_step = Coordinate::new(
        |row, key| key - (row.position - row.step_start) as i64,
        |first, last| match (first, last) {
            (1, MAX) => said(1, "keys past the query's index in its step"),
            _ => None,
        },
    );
    let split = |parts: i64| {
        Coordinate::new(
            move |row, key| key / (row.step_end() as u64).div_ceil(parts as u64) as i64,
            move |first, last| match (first, last) {
                (1, MAX) => said(2, format!("keys after the first of the cache's {parts} equal parts")),
                _ if first == last => {
                    said(2, format!("keys in part {} of the cache's {parts} equal parts", first + 1))
                }
                _ => None,
            },
        )
    };
    [index_in_step].into_iter().chain((2..=8).map(split)).collect()
}

/// The simplest rules that give every key `inside`, of which there is at least one, and none `outside`.
pub(super) fn between(op: &GeneralAttention, inside: &[Key], outside: &[Key]) -> Vec<KeySet> {
    let mut sets = Vec::new();
    let mut add = |free: usize, subject: String, has: Test| {
        if inside.iter().all(|&(row, key)| has(row, key)) && !outside.iter().any(|&(row, key)| has(row, key))
        {
            sets.push(KeySet { subject, free, has });
        }
    };
    add(
        0,
        "the keys of rows that were rolled back are".to_owned(),
        Rc::new(|row, key| key >= row.step_end()),
    );
    let places = Vec::from_iter(places().iter().flat_map(|each| each.ranges(inside)));
    let blocks = (2..=32).chain([64, 128, 256, 512]).flat_map(|size| in_blocks(op, size));
    let others = Vec::from_iter(blocks.chain(others()).flat_map(|each| each.ranges(inside)));
    for range in places.iter().chain(&others) {
        add(
            range.free,
            format!("{} {}", range.words, if range.is_one_key { "is" } else { "are" }),
            range.has.clone(),
        );
    }
    add(1, "all keys that the mask should hide are".to_owned(), {
        let op = op.clone();
        Rc::new(move |row, key| key < row.step_end() && !op.visible_to(row).contains(&key))
    });
    for (index, a) in places.iter().enumerate() {
        for b in &places[..index] {
            let (in_a, in_b) = (a.has.clone(), b.has.clone());
            let subject = format!("{} that are also {} are", a.words, b.words);
            if !a.is_one_key && !b.is_one_key {
                add(1 + a.free + b.free, subject, Rc::new(move |row, key| in_a(row, key) && in_b(row, key)));
            }
        }
    }
    sets.sort_by_key(|set| set.free);
    sets.truncate(MAX_RULES);
    sets
}
