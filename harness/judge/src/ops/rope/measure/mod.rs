//! Solves for what a wrong RoPE did: each token's position, each pair's frequency, and the length of the results, under
//! each way of pairing the columns.

mod angles;
mod axes;
mod frequencies;
mod pairing;

use layerdiff_core::{GeneralRope, Precision};
use layerdiff_report::Observed;

use crate::ops::rope::measure::pairing::{ANGLES, Pairing, TABLE};
use crate::ops::shared::by_head::Search;
use crate::ops::shared::{WrongOp, square};

/// The most multiply-adds, roughly, that the models of one op may take.
const WORK: usize = 100_000_000;

/// What `op` did, if that can be found and no known mistake says it.
pub(super) fn measure(op: &GeneralRope, wrong: &WrongOp) -> Option<Observed> {
    if let Some(found) = axes::measure(op, wrong) {
        return Some(found);
    }
    let search = Search::new(wrong, op.rope.head_dim).filter(|_| !wrong.has_cause)?;
    search.allow_replays(WORK / (8 * op.rope.head_dim));
    for pairing in Pairing::all(op, &search) {
        offer_formulas(&pairing);
        if pairing.keeps_lengths() {
            angles::offer_positions(&pairing);
            frequencies::offer(&pairing, op);
        }
    }
    search.finish()
}

/// Offers the right angles with the cosines and sines put to other uses.
fn offer_formulas(pairing: &Pairing) {
    let (search, op) = (pairing.search, &pairing.op);
    if pairing.free == 0 {
        search.offer(ANGLES, 0, &|at| pairing.unrotated(at), || "nothing is rotated".to_owned());
        for precision in [Precision::Bf16, Precision::F16] {
            let round = |x: f64| f64::from(precision.round(x as f32));
            let model = |at| {
                pairing.replay(at, |pair, side| {
                    let angle = pairing.right_angle(at, pair);
                    let waves = pairing.waves(angle, side);
                    // An entry that lies near a tie may have been rounded the other way.
                    let doubt = 1e-6 * (1.0 + angle.abs());
                    let ties =
                        waves.iter().map(|wave| square(round(wave + doubt) - round(wave - doubt))).sum();
                    (waves.map(round), ties)
                })
            };
            search.offer(TABLE, 1, &model, || {
                format!("the table of cosines and sines is rounded to {precision}")
            });
        }
    }
    let half = op.rope.rotary_dim / 2;
    let other_table = if op.adjacent {
        "the table of cosines and sines is laid out for pairs (i, i + half), and used for pairs (2i, 2i+1)"
    } else {
        "the table of cosines and sines is laid out for pairs (2i, 2i+1), and used for pairs (i, i + half)"
    };
    let signs = [
        ([1.0, 1.0], None),
        ([-1.0, -1.0], Some("the sine has the wrong sign")),
        ([-1.0, 1.0], Some("the first of each pair adds its partner's part, which it should subtract")),
        ([1.0, -1.0], Some("the second of each pair subtracts its partner's part, which it should add")),
        ([0.0, 0.0], Some("the part with the sine is left out")),
    ];
    for (sign, of_sign) in signs {
        for (is_other_table, is_swapped) in [(false, false), (true, false), (false, true), (true, true)] {
            let model = |at| {
                pairing.replay(at, |pair, side| {
                    let column = op.pair(pair)[side] - op.first;
                    let other = if op.adjacent { column % half } else { column / 2 };
                    let angle = pairing.right_angle(at, if is_other_table { other } else { pair });
                    let angle = if is_swapped { std::f64::consts::FRAC_PI_2 - angle } else { angle };
                    let [own, partner] = pairing.waves(angle, side);
                    ([own, sign[side] * partner], pairing.angle_noise(angle))
                })
            };
            let swapped = is_swapped.then_some("the cosine and the sine have changed places");
            let parts = Vec::from_iter(
                [is_other_table.then_some(other_table), swapped, of_sign].into_iter().flatten(),
            );
            search
                .offer(TABLE, pairing.free + parts.len(), &model, || pairing.sentence(&parts.join(", and ")));
        }
    }
}
