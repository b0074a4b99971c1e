//! A router's choice of experts. It has no scale: near a tie several choices are right, and any order is.

use std::borrow::Cow;

use layerdiff_core::{ChooseExperts, ExpertScore, Op, Unary, expert_index};
use layerdiff_cpu::reference::{choose_by_scores, expert_scores, group_scores, softmax};
use ndarray::{Array1, Array2, aview1};

use crate::arrays::in_order_of;
use crate::ops::shared::{
    E, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, WEIGHT_CASTS, expect_copy, held_in,
    loading_error, values,
};
use crate::stats::{Expectation, TIE_LIMIT, Z_LIMIT};

pub(super) fn rules(has_bias: bool) -> OpRules<'static> {
    let roundings = if has_bias { WEIGHT_CASTS } else { &[] };
    OpRules {
        other_convention: Some(masks_with_zero),
        ..OpRules::new(OutputKind::Choice { expect, infer }, roundings, UNBIASED, expect_copy)
    }
}

/// The settings of an op that chooses experts.
fn settings(op: &Op) -> Option<Cow<'_, ChooseExperts>> {
    match op {
        Op::TopK(count) => Some(Cow::Owned(ChooseExperts::plain(*count))),
        Op::ChooseExperts(op) => Some(Cow::Borrowed(op)),
        _ => None,
    }
}

/// The least and the most that an engine may have taken each of some scores to be.
struct Bounds {
    least: Array1<f64>,
    most: Array1<f64>,
}

impl Bounds {
    /// Those of each expert's score and bias in one `row` of `piece`.
    ///
    /// `noise` has the variance of each row's logits, if they were not recorded.
    fn of_experts(op: &ChooseExperts, piece: &Piece, row: usize, noise: Option<&Array2<f32>>) -> Self {
        let (logits, precision) = (piece.inputs[0].row(row), piece.precision);
        let u = precision.unit_roundoff();
        let noise = noise.map_or(0.0, |noise| f64::from(noise[[piece.rows[row].index, 0]]));
        // A fused router ranks the logits before the rounding that the trace shows.
        let moves = logits.mapv(|logit| precision.half_ulp(logit) + TIE_LIMIT * noise.sqrt());
        let Self { mut least, mut most } = match op.score {
            ExpertScore::Identity => Self { least: &logits - &moves, most: &logits + &moves },
            ExpertScore::Sigmoid => {
                // It may be made of a tanh, or of an exponential, a sum and a quotient that are each rounded.
                let moves = moves + (logits.abs() * 4.0 + 8.0) * E;
                let sigmoid = |logits: Array1<f64>| logits.mapv(|logit| Unary::Sigmoid.apply(logit));
                let least = sigmoid(&logits - &moves) * (1.0 - 2.0 * u) - 2.0 * E;
                Self { least, most: sigmoid(&logits + &moves) * (1.0 + 2.0 * u) + 2.0 * E }
            }
            ExpertScore::Softmax => {
                let (p, largest) = (softmax(logits), logits.fold(f64::NEG_INFINITY, |a, &b| a.max(b)));
                let moves = moves + ((largest - &logits) * 4.0 + 8.0) * E;
                // The error of the sum moves all probabilities alike, which changes their order only after a bias.
                let of_sum =
                    if op.bias.is_some() { p.dot(&moves) + u + E * p.len() as f64 / 2.0 } else { 0.0 };
                let factors = (moves + of_sum).exp();
                Self { least: &p / &factors, most: p * factors }
            }
        };
        if op.score != ExpertScore::Identity {
            // Some engines rank scores that they have rounded or flushed.
            least.mapv_inplace(|x| Some(x * (1.0 - u)).filter(|&x| x >= precision.tiny()).unwrap_or(0.0));
            most.mapv_inplace(|x| x + precision.half_ulp(x));
        }
        for ((least, most), &bias) in
            least.iter_mut().zip(&mut most).zip(op.bias.iter().flat_map(|all| &all[..]))
        {
            let lost = loading_error(held_in(piece), bias);
            (*least, *most) =
                (*least + f64::from(bias) + lost.min(0.0), *most + f64::from(bias) + lost.max(0.0));
            (*least, *most) = (*least - precision.half_ulp(*least), *most + precision.half_ulp(*most));
        }
        Self { least, most }
    }

    /// Those of each group's score, from these of its experts. Each partial sum may be rounded.
    fn of_groups(&self, op: &ChooseExperts, piece: &Piece) -> Self {
        let sizes = group_scores(op, self.most.abs().view());
        let slack = sizes.mapv(|size| piece.precision.half_ulp(size) * (op.group_top - 1) as f64);
        Self {
            least: group_scores(op, self.least.view()) - &slack,
            most: group_scores(op, self.most.view()) + slack,
        }
    }

    /// Whether the best `count` scores can be all of those that `must` be among them, and others that `may` be.
    fn can_be_best(&self, count: usize, must: impl Fn(usize) -> bool, may: impl Fn(usize) -> bool) -> bool {
        // The lowest of the best scores is taken to be each upper bound in turn.
        self.most.iter().any(|&cut| {
            let all = || 0..self.most.len();
            let (is_in, can_be_in) =
                (|at| must(at) || self.least[at] > cut, |at| may(at) && self.most[at] >= cut);
            all().all(|at| !is_in(at) || can_be_in(at))
                && all().filter(|&at| is_in(at)).count() <= count
                && all().filter(|&at| can_be_in(at)).count() >= count
        })
    }
}

/// The lowest of the `scores` that are `chosen`.
fn lowest(scores: &Array1<f64>, chosen: impl Fn(usize) -> bool) -> f64 {
    scores.indexed_iter().filter(|(at, _)| chosen(*at)).fold(f64::INFINITY, |low, (_, &score)| low.min(score))
}

/// Whether a healthy engine can have `chosen` these experts, given as a flag for each.
///
/// Many engines give the experts of dropped groups a score of 0, and so prefer them to any whose bias makes it negative.
/// That counts as healthy with `may_be_zero`.
fn is_possible(
    op: &ChooseExperts,
    piece: &Piece,
    experts: &Bounds,
    chosen: &[bool],
    may_be_zero: bool,
) -> bool {
    let (size, cut) = (chosen.len() / op.groups, lowest(&experts.most, |expert| chosen[expert]));
    let members = |group: usize| group * size..(group + 1) * size;
    let splits_at = |cut: f64, group| {
        members(group).all(|at| if chosen[at] { experts.most[at] >= cut } else { experts.least[at] <= cut })
    };
    if !op.drops_groups() {
        return (0..op.groups).all(|group| splits_at(cut, group));
    }
    let groups = experts.of_groups(op, piece);
    let is_used = |group| chosen[members(group)].contains(&true);
    groups.can_be_best(op.kept_groups, is_used, |group| splits_at(cut, group))
        || may_be_zero && groups.can_be_best(op.kept_groups, |_| false, |group| splits_at(0.0, group))
}

/// Whether every healthy engine has `chosen` these experts, which are the best ones.
fn is_certain(op: &ChooseExperts, piece: &Piece, experts: &Bounds, chosen: &[bool]) -> bool {
    let (size, cut) = (chosen.len() / op.groups, lowest(&experts.least, |expert| chosen[expert]));
    let groups = experts.of_groups(op, piece);
    let rivals = |group: usize, own: &Array1<f64>, others: &Array1<f64>| {
        others.indexed_iter().filter(|&(other, &score)| other != group && score > own[group]).count()
    };
    let is_settled = |group: usize| {
        let mut members = group * size..(group + 1) * size;
        if chosen[members.clone()].contains(&true)
            && rivals(group, &groups.least, &groups.most) >= op.kept_groups
        {
            return false;
        }
        members.all(|at| chosen[at] || experts.most[at] <= cut)
            || rivals(group, &groups.most, &groups.least) >= op.kept_groups
    };
    (0..op.groups).all(is_settled) && (cut > 0.0 || !op.drops_groups())
}

/// A flag for each expert, if `ids` are all different experts.
fn flags(ids: impl IntoIterator<Item = f64>, experts: usize) -> Option<Vec<bool>> {
    let mut chosen = vec![false; experts];
    for id in ids {
        (!std::mem::replace(&mut chosen[expert_index(id, experts)?], true)).then_some(())?;
    }
    Some(chosen)
}

/// What the engine should have chosen: `got` where that is right, else the best experts in the nearest order.
fn expect(piece: &Piece, got: &Array2<f64>, noise: Option<&Array2<f32>>) -> Expectation {
    let (op, mut value) = (settings(piece.op).expect("these are a choice's rules"), piece.replay());
    in_order_of(got, &mut value);
    for (row, (mut best, got)) in value.outer_iter_mut().zip(got.outer_iter()).enumerate() {
        let (bounds, chosen) =
            (Bounds::of_experts(&op, piece, row, noise), flags(got.iter().copied(), piece.inputs[0].ncols()));
        if chosen.is_some_and(|chosen| is_possible(&op, piece, &bounds, &chosen, true)) {
            best.assign(&got);
        }
    }
    // An index is exact, so the next one is past the limit.
    let variance = Array2::from_elem(value.dim(), (0.5 / Z_LIMIT).powi(2));
    Expectation { value, variance, bias: 0.0, shared: 0.0 }
}

/// Says so if some row of `got` has other experts than the reference's, because dropped groups count as 0.
fn masks_with_zero(piece: &Piece, got: &Array2<f64>, noise: Option<&Array2<f32>>) -> Option<&'static str> {
    let op = settings(piece.op).filter(|op| op.drops_groups())?;
    let needs_zero = |row: usize| {
        let bounds = Bounds::of_experts(&op, piece, row, noise);
        let chosen = flags(got.row(row).iter().copied(), piece.inputs[0].ncols());
        chosen.is_some_and(|chosen| {
            [false, true].map(|zero| is_possible(&op, piece, &bounds, &chosen, zero)) == [false, true]
        })
    };
    (0..got.nrows()).any(needs_zero).then_some(
        "some tokens get experts of dropped groups, which the engine gives a score of 0 and not −∞, so that they beat \
         negative scores; models differ in that, so mask with −∞, or pass --ignore if it is meant",
    )
}

/// The choice of an engine that did not record it. A row that rounding could have tipped is NaN.
fn infer(piece: &Piece, noise: Option<&Array2<f32>>) -> Array2<f64> {
    let (op, mut ids) = (settings(piece.op).expect("these are a choice's rules"), piece.replay());
    for (row, mut ids) in ids.outer_iter_mut().enumerate() {
        let (bounds, chosen) =
            (Bounds::of_experts(&op, piece, row, noise), flags(ids.iter().copied(), piece.inputs[0].ncols()));
        if !chosen.is_some_and(|chosen| is_certain(&op, piece, &bounds, &chosen)) {
            ids.fill(f64::NAN);
        }
    }
    ids
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("router-lowest", "the experts with the lowest logits are chosen")
        .gives(|site, _| chosen_by(site, |logit| -logit)),
    Mistake::new("router-by-magnitude", "experts are chosen by the size of their logits, not the value")
        .gives(|site, _| chosen_by(site, f64::abs)),
    Mistake::new("router-no-bias", "experts are chosen without their bias")
        .gives(|site, _| changed(site, |op| op.bias = None)),
    Mistake::new("router-bias-on-logits", "the experts' bias is added to their logits, not to their scores")
        .gives(|site, _| {
            let op = settings(site.piece.op)?;
            let logits = site.x() + &aview1(op.bias.as_ref()?).mapv(f64::from);
            Some(choose_by_scores(&op, expert_scores(op.score, logits.view())))
        }),
    Mistake::new(
        "router-ranks-other-score",
        "experts are ranked by a softmax where this model takes a sigmoid, or the reverse",
    )
    .gives(|site, _| {
        // Without a bias or groups, every score gives the same order.
        settings(site.piece.op).filter(|op| op.bias.is_some() || op.drops_groups())?;
        let other =
            |score| if score == ExpertScore::Sigmoid { ExpertScore::Softmax } else { ExpertScore::Sigmoid };
        changed(site, |op| op.score = other(op.score))
    }),
    Mistake::new("router-no-groups", "experts are chosen from all groups, not only from the topk_group best")
        .gives(|site, _| changed(site, |op| op.kept_groups = op.groups)),
    Mistake::new("router-group-score", "a group of experts is scored by its best {}")
        .with_values(|site| {
            let Some(op) = settings(site.piece.op).filter(|op| op.drops_groups()) else { return Vec::new() };
            let counts =
                [1, 2, site.x().ncols() / op.groups].into_iter().filter(|&count| count != op.group_top);
            values(counts.map(|count| count as f64))
        })
        .gives(|site, count| changed(site, |op| op.group_top = count.value as usize)),
];

fn chosen_by(site: &Site, key: fn(f64) -> f64) -> Option<Array2<f64>> {
    settings(site.piece.op).map(|_| site.with_inputs(|inputs| inputs[0].mapv_inplace(key)))
}

/// The choice with other settings, if `change` makes them differ and leaves them valid.
fn changed(site: &Site, change: impl FnOnce(&mut ChooseExperts)) -> Option<Array2<f64>> {
    let right = settings(site.piece.op)?;
    let mut wrong = right.clone().into_owned();
    change(&mut wrong);
    (wrong != *right && wrong.takes(site.x().ncols()))
        .then(|| site.piece.replay_as(&Op::ChooseExperts(wrong)))
}
