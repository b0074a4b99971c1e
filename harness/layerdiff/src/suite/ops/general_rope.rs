//! The cases of general RoPE. Kernels tend to have only some of its options, so each has a trial of its own.

use std::sync::Arc;

use layerdiff_core::{GeneralRope, LongFactors, Op, Rope, RopeScaling};
use strum::{Display, VariantArray};

use crate::suite::fill::{LARGE, ORDINARY, OUTLIERS, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, FAR_STEPS, STEP_WIDTHS, Size, case};
use crate::suite::trial::Trial;

/// The position from which LongRoPE's long factors apply. One of the [`FAR_STEPS`] crosses it.
const LONG_FROM: usize = 4096;

/// The option that a trial tests.
#[derive(Clone, Copy, Debug, PartialEq, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
enum Feature {
    Adjacent,
    /// The end of each head is rotated, and not its start.
    HeadEnd,
    Offset,
    LongFactors,
    Combined,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    feature: Feature,
    heads: usize,
    pairs: usize,
    /// The values of a head that are not rotated.
    kept: usize,
}

pub(super) fn trials() -> impl Iterator<Item = Trial> {
    Feature::VARIANTS.iter().map(|&feature| {
        let shape = |heads, pairs, kept| Shape { feature, heads, pairs, kept };
        // The heads of DeepSeek, Phi-3 and GPT-J, and the smallest.
        let shapes = [shape(2, 32, 128), shape(3, 48, 0), shape(2, 32, 192), shape(1, 1, 0), shape(3, 3, 5)];
        let mut cases = Vec::from_iter(
            shapes.into_iter().flat_map(|shape| case(shape).steps(&FAR_STEPS).each_variant(2)),
        );
        cases.push(case(shape(2, 8, 16)).widths(&STEP_WIDTHS));
        // Steps that end just before the long factors, at their first position, and well past it.
        cases.push(case(shape(2, 8, 16)).steps(&[
            (LONG_FROM - 2, 2),
            (LONG_FROM, 1),
            (LONG_FROM - 300, 330),
        ]));
        cases.push(case(shape(128, 32, 0)).steps(&[(257, 2)]));
        cases.push(case(shape(1, 2, 4)).widths(&[513]));
        let trial = Trial::new(&[&ORDINARY, &LARGE, &SMALL, &OUTLIERS], cases);
        Trial { model_steps: |_, spec| spec.steps(&FAR_STEPS), ..trial }
            .named(&format!("general_rope::{feature}"))
    })
}

impl CaseShape for Shape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![
            ("heads", &mut self.heads, 1..=4),
            ("pairs", &mut self.pairs, 1..=70),
            ("kept", &mut self.kept, 0..=70),
        ]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { feature, heads, pairs, kept } = *self;
        let has = |option: Feature| feature == option || feature == Feature::Combined;
        let factors = |slot: usize, most: f32| -> Arc<[f32]> {
            (0..pairs).map(|pair| 1.0 + most * draw.spec.seed.at(slot).at(pair).signed().abs()).collect()
        };
        let by_row = feature == Feature::Combined && draw.pick(&[false, true]);
        let long = has(Feature::LongFactors).then(|| LongFactors {
            factors: factors(0, 60.0),
            from: LONG_FROM,
            by_row,
        });
        let scaling =
            if long.is_some() { RopeScaling::Divided(factors(1, 2.0)) } else { RopeScaling::Default };
        let head_dim = 2 * pairs + kept;
        let op = GeneralRope {
            rope: Rope { head_dim, rotary_dim: 2 * pairs, theta: draw.pick(&[1e4, 1e6]), scaling },
            adjacent: has(Feature::Adjacent),
            first: if has(Feature::HeadEnd) { kept } else { 0 },
            offset: if has(Feature::Offset) { draw.pick(&[-3.0, 2.0]) } else { 0.0 },
            amplitude: if long.is_some() { 1.190_238 } else { 1.0 },
            long,
            axes: Default::default(),
        };
        Computation::of(Op::GeneralRope(op), &[heads * head_dim])
    }
}
