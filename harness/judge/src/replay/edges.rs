//! Moves the perturbed copies of an op's inputs where its result jumps or has a pole.
//!
//! A few copies only sample the noise. They could all stay on one side of a comparison that a healthy engine decides the
//! other way, or leave the domain of a root that the engine stays in.

use layerdiff_core::Precision;
use ndarray::ArcArray2;

use crate::arrays::{flat, flat_mut};
use crate::ops::Edge;
use crate::stats::Z_LIMIT;

/// One input of an op, as flat arrays.
pub(super) struct Operand<'a> {
    pub values: &'a [f32],
    /// There are none if it is known exactly.
    pub copies: Vec<&'a [f32]>,
    /// How many scales each copy was moved by.
    pub gain: f32,
    /// Whether it holds only small whole numbers, as a mask does. Nothing rounds those.
    pub is_whole: bool,
}

impl<'a> Operand<'a> {
    pub fn new(values: &'a ArcArray2<f32>, copies: &'a [ArcArray2<f32>], gain: f32, is_whole: bool) -> Self {
        let copies = copies.iter().map(|copy| flat(copy.view())).collect();
        Self { values: flat(values.view()), copies, gain, is_whole }
    }

    fn in_copy(&self, copy: usize, at: usize) -> f32 {
        self.copies.get(copy).unwrap_or(&self.values)[at]
    }

    /// How far the engine's element may be from ours: by its noise, and by the rounding that a record hides.
    fn reach(&self, at: usize, engine: Precision) -> f64 {
        if self.is_whole {
            return 0.0;
        }
        let squares: f64 = self.copies.iter().map(|copy| f64::from(copy[at] - self.values[at]).powi(2)).sum();
        let scale = (squares / self.copies.len().max(1) as f64).sqrt() / f64::from(self.gain);
        Z_LIMIT * scale + engine.half_ulp(self.values[at].into())
    }
}

/// A new value for one element of one copy.
pub(super) struct Move {
    copy: usize,
    at: usize,
    to: f32,
}

impl Move {
    pub fn make(&self, copies: &mut [ArcArray2<f32>]) {
        flat_mut(copies[self.copy].view_mut())[self.at] = self.to;
    }
}

/// The input whose `copies` have to move for an op with this `edge`, and their moves.
pub(super) fn moves(edge: Edge, inputs: &[Operand], copies: usize, engine: Precision) -> (usize, Vec<Move>) {
    match edge {
        Edge::Zero => (0, across(&inputs[0], None, |_| 0.0, copies, engine)),
        Edge::Whole => (0, across(&inputs[0], None, f32::round, copies, engine)),
        Edge::Tie => (0, across(&inputs[0], Some(&inputs[1]), |b| b, copies, engine)),
        Edge::Pole { input, at } => (input, away(&inputs[input], |_| Some(at))),
        Edge::Power => {
            let is_product = |b: f32| b >= 0.0 && b.fract() == 0.0;
            (0, away(&inputs[0], |at| (!is_product(inputs[1].values[at])).then_some(0.0)))
        }
    }
}

/// Where `x` is within reach of a jump, puts a third of its copies below that, a third on it and a third above it.
///
/// `jump` gives the nearest one from the element of `other`, or from that of `x` if there is no other operand.
fn across(
    x: &Operand,
    other: Option<&Operand>,
    jump: fn(f32) -> f32,
    copies: usize,
    engine: Precision,
) -> Vec<Move> {
    let source = other.unwrap_or(x);
    if x.is_whole && source.is_whole {
        return Vec::new();
    }
    let is_open = |&at: &usize| {
        let distance = f64::from(x.values[at] - jump(source.values[at])).abs();
        // A value is the very one that it is compared with if that is its run's maximum, or if both are 0.
        let may_be_same = x.values[at] == 0.0 || other.is_some_and(|other| other.is_whole == x.is_whole);
        let always_meet = || (0..copies).all(|copy| x.in_copy(copy, at) == jump(source.in_copy(copy, at)));
        let reach = x.reach(at, engine) + other.map_or(0.0, |other| other.reach(at, engine));
        distance < reach && !(distance == 0.0 && may_be_same && always_meet())
    };
    let spread = |at: usize| {
        // Elements take their turns in different orders, so that their jumps do not cancel in a sum.
        let bits = ((at as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize;
        (0..copies).map(move |copy| {
            let (on, order) = (jump(source.in_copy(copy, at)), (bits >> (copy / 3 * 8)) % 6);
            Move { copy, at, to: [on.next_down(), on, on.next_up()][(order + copy * (1 + order / 3)) % 3] }
        })
    };
    (0..x.values.len()).filter(is_open).flat_map(spread).collect()
}

/// Where a copy of `x` has come most of the way to a pole or past it, moves it as far in the other direction.
fn away(x: &Operand, pole: impl Fn(usize) -> Option<f32>) -> Vec<Move> {
    let mut moves = Vec::new();
    for (copy, moved) in x.copies.iter().enumerate() {
        moves.extend(x.values.iter().zip(*moved).enumerate().filter_map(|(at, (&value, &moved))| {
            let (own, left) = pole(at).map(|pole| (value - pole, moved - pole))?;
            let is_near = if own < 0.0 { left > own / 2.0 } else { left < own / 2.0 };
            is_near.then_some(Move { copy, at, to: 2.0 * value - moved })
        }));
    }
    moves
}
