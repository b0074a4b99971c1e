//! Finds a factor or an offset for each step, row, head or column, and what it equals.

use std::collections::BTreeSet;

use layerdiff_core::{Op, Precision};
use layerdiff_report::wording::{number, numbered};
use layerdiff_report::{MapAxis, Observed, ValueMap};
use ndarray::ArrayView1;

use crate::columns::{order, some_of};
use crate::measure::area::Element;
use crate::measure::context::{bias_of, weights_of};
use crate::measure::layouts::column_orders;
use crate::measure::subject::{Subject, Value};
use crate::replay::spread;
use crate::stats::{Fitted, roughly};

/// The right value times `gain`.
fn scaled(subject: &Subject, at: Element, gain: f64) -> Value {
    let (y, variance) = subject.computed(gain * subject.wrong.right[at]);
    (y, variance + gain * gain * subject.wrong.variance[at])
}

/// The right value plus `offset`.
fn shifted(subject: &Subject, at: Element, offset: f64) -> Value {
    (subject.wrong.right[at] + offset, subject.wrong.variance[at] + subject.computed(offset).1)
}

/// What the bits of `value` in the type `stored` mean in the type `read`.
fn misread(value: f64, stored: Precision, read: Precision) -> f64 {
    read.decode(&stored.encode(&[value as f32]))[0].into()
}

/// The result is changed by a vector of the model's, or the op's own vectors are in another order.
pub(super) fn known_vector(subject: &Subject) -> Option<Observed> {
    type Form = (&'static str, fn(&Subject, Element, f64) -> Value);
    let forms: [Form; 7] = [
        ("the right result is multiplied by {}", scaled),
        ("the right result is divided by {}", |subject, at, v| scaled(subject, at, v.recip())),
        ("the right result is multiplied by 1 plus {}", |subject, at, v| scaled(subject, at, 1.0 + v)),
        ("the right result is divided by 1 plus {}", |subject, at, v| scaled(subject, at, (1.0 + v).recip())),
        ("the right result has {} added to it", shifted),
        ("the right result has {} taken from it", |subject, at, v| shifted(subject, at, -v)),
        ("the op adds {} in place of its own bias", |subject, at, v| {
            shifted(subject, at, v - subject.bias(at.1))
        }),
    ];
    for (name, vector) in
        subject.context.vectors().iter().filter(|(_, vector)| subject.width().is_multiple_of(vector.len()))
    {
        for (text, form) in forms {
            if let Some(found) =
                subject.explain(1, |at| form(subject, at, vector[at.1 % vector.len()].into()))
            {
                return Some(found.proven("known-vector", text.replace("{}", name)));
            }
        }
    }
    let reordered = |noun: &str, vector: &[f32], change: &dyn Fn(Element, f64, f64) -> Value| {
        let head = subject.context.head.filter(|&head| head < vector.len());
        column_orders(vector.len(), head).into_iter().find_map(|sources| {
            let found = subject.explain(1, |at| {
                change(at, vector[at.1 % vector.len()].into(), vector[sources[at.1 % vector.len()]].into())
            })?;
            Some(found.proven("known-vector", format!("the {noun} are {}", order(&sources, head))))
        })
    };
    let with_weight = |at: Element, own: f64, used: f64| {
        shifted(subject, at, (subject.wrong.right[at] - subject.bias(at.1)) * (used / own - 1.0))
    };
    type OfWeight = (&'static str, fn(f64) -> f64);
    let changes: [OfWeight; 5] = [
        ("1 more than the model's", |weight| weight + 1.0),
        ("1 less than the model's", |weight| weight - 1.0),
        ("inverted", f64::recip),
        ("stored in bf16 and read as f16", |weight| misread(weight, Precision::Bf16, Precision::F16)),
        ("stored in f16 and read as bf16", |weight| misread(weight, Precision::F16, Precision::Bf16)),
    ];
    let of_weights = weights_of(subject.op()).and_then(|weights| {
        let changed = changes.into_iter().find_map(|(words, change)| {
            let own = |column: usize| f64::from(weights[column % weights.len()]);
            let found = subject.explain(1, |at| with_weight(at, own(at.1), change(own(at.1))))?;
            Some(found.proven("known-vector", format!("the op's weights are {words}")))
        });
        changed.or_else(|| reordered("op's weights", weights, &with_weight))
    });
    of_weights.or_else(|| {
        reordered("values of the op's bias", bias_of(subject.op())?, &|at, own, used| {
            shifted(subject, at, used - own)
        })
    })
}

/// Each row is multiplied or shifted by a statistic of its own values, or of its input's.
pub(super) fn row_statistic(subject: &Subject) -> Option<Observed> {
    type Statistic = (&'static str, fn(ArrayView1<f64>) -> f64);
    let largest = |x: ArrayView1<f64>| x.fold(f64::NEG_INFINITY, |most, &x| most.max(x));
    let statistics: [Statistic; 7] = [
        ("RMS", |x| (x.dot(&x) / x.len() as f64).sqrt()),
        ("length", |x| x.dot(&x).sqrt()),
        ("sum", |x| x.sum()),
        ("mean", |x| x.sum() / x.len() as f64),
        ("largest value", largest),
        ("largest size", |x| x.fold(0.0, |most, &x| x.abs().max(most))),
        ("log-sum-exp", |x| {
            let most = x.fold(f64::NEG_INFINITY, |most, &x| most.max(x));
            most + x.fold(0.0, |sum, x| sum + (x - most).exp()).ln()
        }),
    ];
    let (wrong, mut known) = (subject.wrong, Vec::<(String, Vec<f64>)>::new());
    let input = wrong
        .piece
        .inputs
        .first()
        .filter(|x| x.nrows() == wrong.got.nrows() && !subject.op().looks_back_at(0));
    for (noun, values) in [("right result", &wrong.right)].into_iter().chain(input.map(|x| ("input", x))) {
        known.extend(
            statistics.map(|(name, of)| {
                (format!("the {name} of its {noun}"), values.outer_iter().map(of).collect())
            }),
        );
    }
    let rows = &wrong.piece.rows;
    known.push((
        "the number of tokens up to it".to_owned(),
        rows.iter().map(|row| row.position as f64 + 1.0).collect(),
    ));
    known.push((
        "the number of tokens in its step".to_owned(),
        rows.iter().map(|row| row.step_width as f64).collect(),
    ));
    known.iter().find_map(|(name, values)| {
        let forms: [(&str, &dyn Fn(Element) -> Value); 3] = [
            ("divided by", &|at| scaled(subject, at, values[at.0].recip())),
            ("multiplied by", &|at| scaled(subject, at, values[at.0])),
            ("lowered by", &|at| shifted(subject, at, -values[at.0])),
        ];
        forms.into_iter().find_map(|(verb, form)| {
            Some(subject.explain(2, form)?.proven("row-statistic", format!("each row is {verb} {name}")))
        })
    })
}

/// What shares one factor or offset.
#[derive(Clone, Copy, PartialEq)]
enum Group {
    Step,
    Head(usize),
    InHead(usize),
    Row,
    Column,
    /// One head of one row, or the result of one of a token's experts.
    Block(usize),
}

impl Group {
    fn of(self, subject: &Subject, (row, column): Element) -> usize {
        match self {
            Self::Step => {
                subject.wrong.piece.rows.partition_point(|other| other.step < subject.row(row).step)
            }
            Self::Head(head) => column / head,
            Self::InHead(head) => column % head,
            Self::Row => row,
            Self::Column => column,
            Self::Block(size) => (row * subject.width() + column) / size,
        }
    }

    fn noun(self, subject: &Subject) -> String {
        match self {
            Self::Step => "step".to_owned(),
            Self::Head(_) => "head".to_owned(),
            Self::InHead(_) => "column of a head".to_owned(),
            Self::Row => "row".to_owned(),
            Self::Column => "column".to_owned(),
            Self::Block(size) if subject.context.head == Some(size) => "head of each row".to_owned(),
            Self::Block(size) => format!("block of {size} columns of each row"),
        }
    }

    /// Some groups in words, if they have names.
    fn members(self, subject: &Subject, set: &BTreeSet<usize>) -> Option<String> {
        Some(match self {
            Self::Step => numbered("step", set.iter().map(|&row| subject.row(row).step).collect()),
            Self::Head(_) => numbered("head", set.clone()),
            Self::InHead(_) => format!("{} of each head", numbered("column", set.clone())),
            Self::Row => numbered("position", set.iter().map(|&row| subject.row(row).position).collect()),
            Self::Column => some_of("column", set, subject.width(), subject.context.head),
            Self::Block(_) => return None,
        })
    }
}

/// Each group of elements has a factor or an offset of its own. The groups that need the fewest values are tried first.
pub(super) fn by_group(subject: &Subject) -> Option<Observed> {
    let (head, width) = (subject.context.head, subject.width());
    let of_expert = subject
        .op()
        .matrices()
        .first()
        .map(|weight| weight.rows())
        .filter(|_| matches!(subject.op(), Op::ExpertMatmul(_)));
    let blocks = head
        .into_iter()
        .chain(of_expert)
        .chain([128, 64, 32, 16])
        .filter(|&size| size < width && width.is_multiple_of(size));
    let mut groups = vec![Group::Step];
    groups.extend(head.into_iter().flat_map(|head| [Group::Head(head), Group::InHead(head)]));
    groups.extend([Group::Row, Group::Column].into_iter().chain(blocks.map(Group::Block)));
    let right = &subject.wrong.right;
    let (whole, unbiased, one) =
        (|at: Element| right[at], |at: Element| right[at] - subject.bias(at.1), |_: Element| 1.0);
    let mut changes = vec![Change { basis: &whole, neutral: 1.0, verb: "multiplied by", noun: "factor" }];
    if bias_of(subject.op()).is_some() {
        changes.push(Change {
            basis: &unbiased,
            neutral: 1.0,
            verb: "multiplied, before the bias is added, by",
            noun: "factor",
        });
    }
    changes.push(Change { basis: &one, neutral: 0.0, verb: "shifted by", noun: "offset" });
    groups.into_iter().find_map(|group| changes.iter().find_map(|change| fit_groups(subject, group, change)))
}

/// The result is the right one plus `basis` times what a group's value exceeds `neutral` by.
struct Change<'a> {
    basis: &'a dyn Fn(Element) -> f64,
    neutral: f64,
    verb: &'static str,
    noun: &'static str,
}

fn fit_groups(subject: &Subject, group: Group, change: &Change) -> Option<Observed> {
    let (wrong, area) = (subject.wrong, &subject.area);
    let (height, width) = wrong.got.dim();
    // Each group is fitted where the other axis is wrong, so that the fault may keep to a part of that axis.
    let (rows, columns) = match group {
        Group::Step | Group::Row => (Vec::from_iter(0..height), area.columns.clone()),
        _ => (area.rows.clone(), Vec::from_iter(0..width)),
    };
    let mut sums = vec![(0.0, 0.0); 1 + group.of(subject, (height - 1, width - 1))];
    for at in rows.iter().flat_map(|&row| columns.iter().map(move |&column| (row, column))) {
        let (weight, basis, sum) = (subject.weight(at), (change.basis)(at), &mut sums[group.of(subject, at)]);
        if weight > 0.0 {
            *sum =
                (sum.0 + weight * basis * (wrong.got[at] - wrong.right[at]), sum.1 + weight * basis * basis);
        }
    }
    let fitted = |&(product, square): &(f64, f64)| Fitted {
        value: change.neutral + if square > 0.0 { product / square } else { 0.0 },
        error: square.sqrt().recip(),
    };
    let fits = Vec::from_iter(sums.iter().map(fitted));
    let explain = |free: usize, values: &[f64]| {
        subject.explain(free, |at| {
            let (value, basis) = (values[group.of(subject, at)], (change.basis)(at));
            let (y, variance) = subject.computed(wrong.right[at] + (value - change.neutral) * basis);
            (y, variance + (change.neutral * value).powi(2).max(1.0) * wrong.variance[at])
        })
    };
    let id = if change.neutral == 1.0 { "gain" } else { "offset" };
    let values = Vec::from_iter(
        fits.iter().map(|fit| if fit.may_be(change.neutral) { change.neutral } else { fit.value }),
    );
    let changed = Vec::from_iter(values.iter().copied().filter(|&value| value != change.neutral));
    let columns = spread(&Vec::from_iter(0..width), ValueMap::MAX_COLUMNS);
    let map = || ValueMap {
        title: format!("The {} of each {}", change.noun, group.noun(subject)),
        rows: MapAxis::new(
            "position",
            area.rows.iter().take(ValueMap::MAX_ROWS).map(|&row| subject.row(row).position),
        ),
        columns: MapAxis::new("column", &columns),
        unit: change.noun.to_owned(),
        values: Vec::from_iter(area.rows.iter().take(ValueMap::MAX_ROWS).map(|&row| {
            columns.iter().map(|&column| values[group.of(subject, (row, column))] as f32).collect()
        })),
        right: change.neutral as f32,
    };
    let in_levels = Levels::of(&fits, change.neutral).and_then(|levels| {
        let found = explain(levels.free(), &levels.values)?;
        let part = |(value, set): &(f64, BTreeSet<usize>)| {
            Some(format!("{} in {}", number(*value), group.members(subject, set)?))
        };
        let parts: Vec<String> = levels.sets.iter().map(part).collect::<Option<_>>()?;
        Some(found.observed(id, format!("the right result is {} {}", change.verb, parts.join(", and by "))))
    });
    let observed = in_levels.or_else(|| {
        let found = explain(changed.len(), &Vec::from_iter(fits.iter().map(|fit| fit.value)))?;
        let (least, most) =
            (changed.iter().copied().reduce(f64::min)?, changed.iter().copied().reduce(f64::max)?);
        let article = if change.neutral == 1.0 { "a" } else { "an" };
        let (noun, meaning) = (group.noun(subject), meaning(subject, group, change.neutral == 1.0));
        let text = match [least, most].map(roughly) {
            [least, most] if least == most => format!("the right result is {} about {most}", change.verb),
            [least, most] => format!(
                "each {noun} is the right one {} {article} {} of its own, from {least} to {most}{meaning}",
                change.verb, change.noun
            ),
        };
        Some(found.observed(id, text))
    })?;
    Some(observed.with_map(map()))
}

/// The part of the op that gives each of these groups one factor or one offset.
fn meaning(subject: &Subject, group: Group, is_gain: bool) -> &'static str {
    let is_of_columns = matches!(group, Group::Column | Group::InHead(_));
    match (subject.op(), is_of_columns, is_gain) {
        (Op::RmsNorm(_) | Op::LayerNorm(_), true, true) => ", as with other weights than the checkpoint's",
        (Op::RmsNorm(_) | Op::LayerNorm(_), false, true) => ", as with a wrong sum of squares",
        (Op::Matmul(_), true, true) => ", as with a wrong scale for each row of the weights",
        (Op::Matmul(_) | Op::LayerNorm(_), true, false) => ", as with a wrong bias",
        _ => "",
    }
}

/// Fitted values that take only a few different values.
pub(super) struct Levels {
    /// The level of each fitted value.
    pub values: Vec<f64>,
    /// Each level but the neutral one, with the indices that have it.
    pub sets: Vec<(f64, BTreeSet<usize>)>,
}

impl Levels {
    /// `None` if there are many levels, or none but `neutral`.
    pub fn of(fits: &[Fitted], neutral: f64) -> Option<Self> {
        const MAX_LEVELS: usize = 4;
        let may_be = |fit: &Fitted, level: f64| Fitted { error: 1.5 * fit.error, ..*fit }.may_be(level);
        let mut by_error = Vec::from_iter(0..fits.len());
        by_error.sort_by(|&a, &b| fits[a].error.total_cmp(&fits[b].error));
        let mut centres = vec![neutral];
        for fit in by_error.into_iter().map(|index| &fits[index]) {
            centres.extend((!centres.iter().any(|&centre| may_be(fit, centre))).then_some(fit.value));
            (centres.len() <= 1 + MAX_LEVELS).then_some(())?;
        }
        // A value that could be at several levels keeps that of the one before it.
        let mut levels: Vec<usize> = Vec::new();
        for fit in fits {
            let nearest = (0..centres.len())
                .min_by(|&a, &b| (centres[a] - fit.value).abs().total_cmp(&(centres[b] - fit.value).abs()));
            levels.push(
                levels
                    .last()
                    .copied()
                    .filter(|&last| fit.error.is_finite() && fit.may_be(centres[last]))
                    .or(nearest)?,
            );
        }
        let (mut values, mut sets) = (vec![neutral; fits.len()], Vec::new());
        for level in 1..centres.len() {
            let set = BTreeSet::from_iter((0..fits.len()).filter(|&index| levels[index] == level));
            let total: f64 = set.iter().map(|&index| fits[index].error.powi(-2)).sum();
            let mean =
                set.iter().map(|&index| fits[index].value * fits[index].error.powi(-2)).sum::<f64>() / total;
            let value =
                Fitted { value: mean, error: fits[*set.first()?].error.min(2.0 / total.sqrt()) }.rounded();
            set.iter().for_each(|&index| values[index] = value);
            sets.push((value, set));
        }
        // Levels that lie close together are only a coarse view of values that vary freely.
        let are_apart = |(value, set): &(f64, BTreeSet<usize>)| {
            let error = set.iter().map(|&index| fits[index].error).fold(f64::INFINITY, f64::min);
            sets.iter()
                .map(|other| other.0)
                .chain([neutral])
                .all(|other| other == *value || (other - value).abs() > 10.0 * error)
        };
        (sets.len() == 1 || sets.len() > 1 && sets.iter().all(are_apart)).then_some(Self { values, sets })
    }

    /// The levels, and the places at which one gives way to another.
    pub fn free(&self) -> usize {
        self.sets.len() + self.values.windows(2).filter(|pair| pair[0] != pair[1]).count() / 2
    }
}
