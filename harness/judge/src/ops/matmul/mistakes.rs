//! Mistakes in a matmul's loops and sums.

use layerdiff_core::{Matmul, Op, Precision};
use layerdiff_cpu::fast::dequantize;
use layerdiff_cpu::reference;
use ndarray::{Array1, Array2, Axis, Zip, aview1, s};

use crate::ops::shared::{Guess, Mistake, MistakeKind, Site, tails, values};

/// The length of the runs of a row that share a scale in most quantized formats.
const GROUP: usize = 32;

/// How many terms a kernel may add up between two roundings of its sum.
const BLOCKS: [f64; 7] = [16.0, 1.0, 4.0, 8.0, 32.0, 64.0, 128.0];

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("matmul-tail-dropped", "the last {} term(s) of each sum are left out").with_values(|site| op(site).map_or_else(Vec::new, |op| tails(op.weight.columns()))).gives(|site, tail| {
            let kept = op(site)?.weight.columns().saturating_sub(tail.value as usize);
            Some(site.with_inputs(|inputs| inputs[0].slice_mut(s![.., kept..]).fill(0.0)))
        }),
    Mistake::new("matmul-f16-accumulator", "sums are kept in f16, rounded every {} term(s); if that is intended, pass --allow f16-accumulation").with_values(|_| values(BLOCKS)).of_kind(MistakeKind::Rounding).gives(|site, block| accumulated(site, Precision::F16, block.value as usize)),
    Mistake::new("matmul-bf16-accumulator", "sums are kept in bf16, rounded every {} term(s); if that is intended, pass --allow bf16-accumulation").with_values(|_| values(BLOCKS)).of_kind(MistakeKind::Rounding).gives(|site, block| accumulated(site, Precision::Bf16, block.value as usize)),
    Mistake::new("matmul-adjacent-swapped", "neighbouring weights of a row are swapped, as when two that share a word are unpacked in the wrong order").gives(|site, _| {
            let columns = op(site).map(|op| op.weight.columns()).filter(|columns| columns % 2 == 0)?;
            let swapped: Vec<usize> = (0..columns).map(|column| column ^ 1).collect();
            Some(site.with_inputs(|inputs| inputs[0] = inputs[0].select(Axis(1), &swapped)))
        }),
    Mistake::new("matmul-transposed", "the weight matrix is transposed").gives(|site, _| {
            /// Decoding more than this many weights at once would take too long and too much memory.
            const MAX_VALUES: usize = 1 << 26;
            let (Op::Matmul(Matmul { weight, .. }), op) = (site.whole, op(site)?) else { return None };
            let stored = (weight.rows() * weight.columns() <= MAX_VALUES).then(|| dequantize(weight))?;
            let misread = stored.into_shape_with_order((weight.columns(), weight.rows())).ok()?;
            let columns = s![.., site.first_column..site.first_column + op.weight.rows()];
            Some(with_bias(op, site.x().dot(&misread.slice(columns).mapv(f64::from)), 1.0))
        }),
    Mistake::new("matmul-group-scale", "one group of 32 weights in one row is multiplied by {}, as by a wrong scale").with_values(|site| {
            let groups = op(site).map_or(0, |op| op.weight.columns() / GROUP);
            (0..groups).flat_map(|form| [2.0, 1.1, 0.9, 0.1].map(|value| Guess { value, form })).collect()
        }).of_kind(MistakeKind::OneColumn).gives(|site, Guess { value: factor, form: group }| {
            let (weight, column, terms) =
                (&op(site)?.weight, site.spot().1, group * GROUP..(group + 1) * GROUP);
            let row = (terms.end <= weight.columns()).then(|| dequantize(&weight.row_range(column, 1)))?;
            let group: Array1<f64> = row.row(0).slice(s![terms.clone()]).mapv(f64::from);
            let share = (&site.x().slice(s![.., terms]) * &group).sum_axis(Axis(1));
            let mut y = site.right().clone();
            y.column_mut(column).scaled_add(factor - 1.0, &share);
            Some(y)
        }),
    Mistake::new("matmul-bias", "the bias is added {} times, not once").with_values(|_| values([0.0, 2.0])).gives(|site, times| {
            let op = op(site).filter(|op| op.bias.is_some())?;
            Some(with_bias(op, site.right().clone(), times.value - 1.0))
        }),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a Matmul> {
    if let Op::Matmul(op) = site.piece.op { Some(op) } else { None }
}

/// `y` with the bias added this many `times`.
pub(crate) fn with_bias(op: &Matmul, y: Array2<f64>, times: f64) -> Array2<f64> {
    op.bias.iter().fold(y, |y, bias| y + aview1(bias).mapv(|bias| times * f64::from(bias)))
}

/// The running sums are rounded after each `block` terms.
fn accumulated(site: &Site, precision: Precision, block: usize) -> Option<Array2<f64>> {
    let (op, x) = (op(site)?, site.x());
    let y = reference::by_weight_blocks(&op.weight, dequantize, x.nrows(), &|w| {
        let mut sums = Array2::zeros((x.nrows(), w.nrows()));
        for (x, w) in x.axis_chunks_iter(Axis(1), block).zip(w.axis_chunks_iter(Axis(1), block)) {
            Zip::from(&mut sums).and(&x.dot(&w.t())).for_each(|sum: &mut f64, terms| {
                *sum = precision.round((*sum + terms) as f32).into();
            });
        }
        sums
    });
    Some(with_bias(op, y, 1.0))
}
