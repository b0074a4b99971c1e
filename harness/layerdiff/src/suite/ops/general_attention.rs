//! The cases of general attention. Kernels tend to have only some of its options, so each has a trial of its own.

use std::sync::Arc;

use layerdiff_core::{Attention, GeneralAttention, Op, Timeline};
use strum::{Display, VariantArray};

use crate::Case;
use crate::suite::fill::ORDINARY;
use crate::suite::ops::attention::{HIGH_SCORES, across, fills, rollbacks};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, STEP_WIDTHS, Size, case};
use crate::suite::trial::Trial;

/// The option that a trial tests.
#[derive(Clone, Copy, Debug, PartialEq, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
enum Feature {
    ValueDim,
    Sinks,
    Chunks,
    Alibi,
    Distances,
    ChosenKeys,
    /// Every option at once, with a window and a soft cap.
    Combined,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    feature: Feature,
    head_dim: usize,
    /// Query heads that share one KV head.
    group: usize,
    kv_heads: usize,
    /// The option's own size, such as the length of a chunk. Sinks and ALiBi have none, so there it is a window, or 0.
    extent: usize,
}

pub(super) fn trials() -> impl Iterator<Item = Trial> {
    Feature::VARIANTS.iter().map(|&feature| {
        let shape = |head_dim, group, kv_heads, extent| Shape { feature, head_dim, group, kv_heads, extent };
        let (usual, small) = (shape(32, 3, 2, 16), shape(8, 2, 1, 5));
        let mut cases = vec![
            case(usual).widths(&[15, 1, 1, 33, 1]),
            case(shape(1, 1, 2, 1)).widths(&[3, 1]),
            case(small).widths(&STEP_WIDTHS),
            case(small).steps(&rollbacks()),
            case(shape(10, 1, 2, 65)).widths(&[131, 1]),
        ];
        cases.extend(
            match feature {
                // DeepSeek's heads, with the keys expanded and with the projection absorbed into the queries.
                Feature::ValueDim => [(192, 1, 2, 128), (576, 2, 1, 512)],
                // gpt-oss's heads, and a number of heads that is no power of two.
                Feature::Sinks | Feature::Alibi => [(64, 8, 1, 0), (16, 1, 12, 0)],
                // These are longer than the run.
                _ => [(64, 2, 1, 128), (16, 1, 3, 2048)],
            }
            .map(|(head_dim, group, kv_heads, extent)| {
                case(shape(head_dim, group, kv_heads, extent)).widths(&[17, 1])
            }),
        );
        // Positions that neither 16-bit type holds, in a step that crosses the edge of a chunk.
        let extent = if feature.has_own_size() { 64 } else { 0 };
        cases.push(case(Shape { extent, ..small }).cached(4093).widths(&[5, 1]));
        cases.push(case(small).cached(300).widths(&[9]).fill(&HIGH_SCORES));
        cases.extend(case(small).widths(&[17, 1]).each_fill(&fills()).filter(|spec| spec.fill != &ORDINARY));
        cases.extend([7, 8, 16].map(|group| case(shape(8, group, 2, 5)).widths(&[6, 1])));
        cases.push(case(shape(4, 1, 1, extent)).widths(&[513]));
        let adjust = if feature == Feature::Combined { choose_keys::<4> } else { choose_keys::<0> };
        Trial { adjust, model_steps, ..Trial::new(&fills(), cases) }
            .named(&format!("general_attention::{feature}"))
    })
}

impl Feature {
    fn has_own_size(self) -> bool {
        !matches!(self, Self::Sinks | Self::Alibi)
    }
}

impl CaseShape for Shape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { feature, head_dim, group, kv_heads, extent } = self;
        let least = usize::from(feature.has_own_size());
        vec![
            ("head_dim", head_dim, 1..=130),
            ("group", group, 1..=3),
            ("kv_heads", kv_heads, 1..=3),
            ("extent", extent, least..=40),
        ]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { feature, head_dim, group, kv_heads, extent } = *self;
        let (heads, scale) = (group * kv_heads, (head_dim as f64).powf(-0.5));
        let has = |option: Feature| feature == option || feature == Feature::Combined;
        let (window, soft_cap) = match feature {
            Feature::Combined => (Some(2 * extent), Some(50.0)),
            _ => ((!feature.has_own_size() && extent > 0).then_some(extent), None),
        };
        let op = GeneralAttention {
            value_dim: if has(Feature::ValueDim) { extent.min(512) } else { head_dim },
            chunk: has(Feature::Chunks).then_some(if feature == Feature::Combined {
                3 * extent
            } else {
                extent
            }),
            sinks: has(Feature::Sinks).then(|| draw.vector(0, heads, draw.pick(&[4.0, 100.0]))),
            slopes: has(Feature::Alibi).then(|| alibi_slopes(heads)),
            distances: has(Feature::Distances).then_some(extent),
            chosen_keys: has(Feature::ChosenKeys).then_some(extent),
            ..GeneralAttention::from(&Attention { heads, kv_heads, head_dim, scale, window, soft_cap })
        };
        let widths = op.input_widths();
        Computation::of(Op::GeneralAttention(op), &widths)
    }
}

/// A geometric series for the largest power of two of heads. The rest get slopes that lie between those.
fn alibi_slopes(heads: usize) -> Arc<[f32]> {
    let whole = 1 << heads.ilog2();
    let place = |head: usize| if head < whole { head as f32 + 1.0 } else { (head - whole) as f32 + 0.5 };
    (0..heads).map(|head| (-8.0 * place(head) / whole as f32).exp2()).collect()
}

/// Chooses each row's keys: different positions, in no order, with padding among them. They are visible, or else up to
/// `BEYOND` positions too early or too late, which the op must not see.
fn choose_keys<const BEYOND: usize>(case: &mut Case, spec: &CaseSpec) {
    let Some(op) = case.last_op().as_attention() else { return };
    let Some(input) = op.keys_input() else { return };
    let rows = Timeline::new(&case.schedule).rows;
    case.inputs[input].fill(-1.0);
    for (mut keys, row) in case.inputs[input].outer_iter_mut().zip(rows).skip(spec.cached) {
        let (seed, width) = (spec.input_seed(input).at(row.index), keys.len());
        let visible = op.visible(row.position);
        let mut positions =
            Vec::from_iter(visible.start.saturating_sub(BEYOND)..row.step_end().min(visible.end + BEYOND));
        positions.sort_by_cached_key(|&position| seed.at(position).0);
        let count = match row.index % 8 {
            // A server's padding gives queries that see no key.
            5 if row.has_neighbours => 0,
            3 | 7 => 1 + seed.below(width),
            _ => width,
        };
        let first = if row.index % 2 == 0 { 0 } else { seed.below(width) };
        for (slot, position) in (first..first + count).zip(positions) {
            keys[slot % width] = position as f32;
        }
    }
}

/// Single steps cross the first limit on the keys, or else follow a cache of some length.
fn model_steps(op: &Op, spec: CaseSpec) -> CaseSpec {
    let limits =
        op.as_attention().into_iter().flat_map(|op| [op.window, op.chunk, op.distances, op.chosen_keys]);
    across(limits.flatten().min(), spec)
}
