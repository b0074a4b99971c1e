//! A way in which an engine may pair the columns of a head, and replays under it.

use layerdiff_core::{Frequencies, GeneralRope, Rope};

use crate::ops::shared::by_head::{FindingKind, HeadReplay, MIN_ROUNDOFF, MapWords, RowHead, Search, part};
use crate::ops::shared::{E, square};
use crate::stats::Fitted;

const ANGLE_MAP: Option<MapWords> = Some(MapWords {
    title: "How far each pair's angle is off",
    columns: "pair",
    unit: "radians",
    right: 0.0,
});
pub(super) const ANGLES: FindingKind = FindingKind { id: "rope-angles", map: ANGLE_MAP };
pub(super) const POSITIONS: FindingKind = FindingKind { id: "rope-positions", map: ANGLE_MAP };
pub(super) const FREQUENCIES: FindingKind = FindingKind { id: "rope-frequencies", map: ANGLE_MAP };
pub(super) const TABLE: FindingKind = FindingKind { id: "rope-formula", map: None };

/// A RoPE that may differ from the right one in where its pairs lie, and in the length of its results.
pub(super) struct Pairing<'a> {
    pub search: &'a Search<'a>,
    pub op: GeneralRope,
    /// In how many ways it differs from the right op.
    pub free: usize,
    differences: Vec<String>,
    frequencies: Frequencies,
}

impl<'a> Pairing<'a> {
    /// The right one first.
    pub fn all(right: &GeneralRope, search: &'a Search<'a>) -> Vec<Self> {
        let Rope { head_dim, rotary_dim, .. } = right.rope;
        let mut parts = vec![(right.first, rotary_dim)];
        for width in [rotary_dim, head_dim, head_dim / 2, head_dim / 4, rotary_dim / 2, 2 * rotary_dim] {
            for first in [0, head_dim.saturating_sub(width)] {
                if (2..=head_dim).contains(&width) && width % 2 == 0 && !parts.contains(&(first, width)) {
                    parts.push((first, width));
                }
            }
        }
        // The columns that are not copied show the rotated part, unless its last pairs turn too little.
        let is_turned = |&column: &usize| {
            let x = |at| part(&search.wrong.piece.inputs[0], at, head_dim)[column];
            search.wrong_heads.iter().any(|&at| search.got(at)[column] != x(at))
        };
        let turned = (0..head_dim).find(is_turned).zip((0..head_dim).rfind(is_turned));
        parts.extend(
            turned
                .map(|(first, last)| (first, last + 1 - first))
                .filter(|it| it.1 % 2 == 0 && !parts.contains(it)),
        );
        let mut all = Vec::new();
        for (first, width) in parts {
            for adjacent in [right.adjacent, !right.adjacent] {
                let rope = Rope { rotary_dim: width, ..right.rope.clone() };
                let op = GeneralRope { rope, first, adjacent, ..right.clone() };
                let mut differences = Vec::new();
                if (first, width) != (right.first, rotary_dim) {
                    let last = first + width - 1;
                    differences
                        .push(format!("columns {first}-{last} of each head are taken for the rotated part"));
                }
                if adjacent != right.adjacent {
                    let pairs = if adjacent { "(2i, 2i+1)" } else { "(i, i + half)" };
                    differences.push(format!("columns are paired as {pairs}"));
                }
                let plain = Self::new(search, op, differences);
                let scaled = plain.with_measured_length();
                all.extend([plain].into_iter().chain(scaled));
            }
        }
        all
    }

    fn new(search: &'a Search<'a>, op: GeneralRope, differences: Vec<String>) -> Self {
        Self { search, frequencies: op.frequencies(), op, free: 2 * differences.len(), differences }
    }

    /// This with the length that the wrong heads have, if that is another. No angle changes a length.
    fn with_measured_length(&self) -> Option<Self> {
        let rotated = self.op.first..self.op.first + self.op.rope.rotary_dim;
        let size = |head: &[f64]| head[rotated.clone()].iter().map(|x| x * x).sum::<f64>();
        let heads = &self.search.wrong_heads;
        let (got, input): (f64, f64) = (
            heads.iter().map(|&at| size(self.search.got(at))).sum(),
            heads.iter().map(|&at| size(self.x(at))).sum(),
        );
        let amplitude = (got / input).sqrt();
        // The cosines of slow pairs all round alike, so the error does not average out.
        let factor = Fitted::within(amplitude / self.op.amplitude, self.roundoff() * amplitude);
        (factor.value.is_normal() && !factor.may_be(1.0)).then(|| {
            let text = format!("the length of each pair is multiplied by {factor}");
            Self::new(
                self.search,
                GeneralRope { amplitude, ..self.op.clone() },
                [&self.differences[..], &[text]].concat(),
            )
        })
    }

    /// Whether each pair of the last wrong head has about the length that a rotation gives it.
    pub fn keeps_lengths(&self) -> bool {
        self.search.wrong_heads.last().is_some_and(|&at| {
            let (x, y) = (self.x(at), self.search.got(at));
            let lengths = (0..self.pairs()).map(|pair| self.op.pair(pair));
            let lengths = lengths.map(|[a, b]| (self.op.amplitude * x[a].hypot(x[b]), y[a].hypot(y[b])));
            let (error, size) =
                lengths.fold((0.0, 0.0), |(error, size), (x, y)| (error + square(x - y), size + x * x));
            error <= square(0.05) * size
        })
    }

    /// How it differs from the right op, followed by `more`, which may be empty.
    pub fn sentence(&self, more: &str) -> String {
        let all = self.differences.iter().map(String::as_str).chain([more]);
        Vec::from_iter(all.filter(|text| !text.is_empty())).join(", and ")
    }

    pub fn pairs(&self) -> usize {
        self.op.rope.rotary_dim / 2
    }

    pub fn roundoff(&self) -> f64 {
        self.search.wrong.piece.precision.unit_roundoff().max(MIN_ROUNDOFF)
    }

    pub fn x(&self, at: RowHead) -> &[f64] {
        part(&self.search.wrong.piece.inputs[0], at, self.search.dim)
    }

    /// The right position of a row, with the op's offset.
    pub fn position(&self, at: RowHead) -> f64 {
        self.op.position(self.search.row(at), 0)
    }

    pub fn frequency(&self, at: RowHead, pair: usize) -> f64 {
        let row = self.search.row(at);
        self.frequencies.at(row.position, row.step_end())[pair]
    }

    pub fn right_angle(&self, at: RowHead, pair: usize) -> f64 {
        self.op.position(self.search.row(at), pair) * self.frequency(at, pair)
    }

    /// The factors on one `side` of a pair and on its partner.
    pub fn waves(&self, angle: f64, side: usize) -> [f64; 2] {
        let (sin, cos) = angle.sin_cos();
        [cos, if side == 0 { -sin } else { sin }].map(|wave| wave * self.op.amplitude)
    }

    /// The variance of those from working the angle out in f32.
    pub fn angle_noise(&self, angle: f64) -> f64 {
        square(8.0 * E * angle * self.op.amplitude)
    }

    /// A head whose columns are copied.
    pub fn unrotated(&self, at: RowHead) -> HeadReplay {
        let drawn = (0..self.pairs()).map(|pair| wrapped(-self.right_angle(at, pair))).collect();
        HeadReplay { values: self.x(at).to_vec(), variance: vec![0.0; self.search.dim], drawn }
    }

    /// A head in which `factors` gives the [`waves`](Self::waves) for each side of each pair, and their variance.
    pub fn replay(&self, at: RowHead, factors: impl Fn(usize, usize) -> ([f64; 2], f64)) -> HeadReplay {
        let (x, mut head) = (self.x(at), self.unrotated(at));
        for pair in 0..self.pairs() {
            let columns = self.op.pair(pair);
            for side in 0..2 {
                let (own, partner) = (x[columns[side]], x[columns[1 - side]]);
                let ([a, b], noise) = factors(pair, side);
                head.values[columns[side]] = a * own + b * partner;
                head.variance[columns[side]] =
                    2.0 * square(self.roundoff()) * (square(a * own) + square(b * partner))
                        + noise * (square(own) + square(partner));
            }
        }
        head
    }

    /// A head in which each pair is turned by `angle`.
    pub fn turned(&self, at: RowHead, angle: impl Fn(usize) -> f64) -> HeadReplay {
        let head =
            self.replay(at, |pair, side| (self.waves(angle(pair), side), self.angle_noise(angle(pair))));
        let drawn = (0..self.pairs()).map(|pair| wrapped(angle(pair) - self.right_angle(at, pair))).collect();
        HeadReplay { drawn, ..head }
    }
}

/// The same angle, between −π and π.
pub(super) fn wrapped(angle: f64) -> f64 {
    angle - std::f64::consts::TAU * (angle / std::f64::consts::TAU).round()
}
