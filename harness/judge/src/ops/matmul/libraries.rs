//! Mistakes in decoding the formats of GPTQ, AWQ, compressed-tensors, ModelOpt and bitsandbytes.

use layerdiff_core::{Bnb4, Encoding, IntegerLayout, Integers, Nvfp4, Precision, Weight};
use ndarray::Array2;

use super::misreading::{decode_as, decoded_by};
use crate::ops::shared::{Mistake, Site, forms, values};

/// The rows that a word of AWQ holds, from its low end on.
const AWQ_ROWS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("dequant-zero-point-off-by-one", "each zero point is off by {}; GPTQ stores it as one less, unless its format is gptq_v2")
        .with_values(|_| values([-1.0, 1.0]))
        .gives(|site, offset| {
            with_zero_points(site, |_| true, |w, row, group| w.zero_point(row, group) + offset.value as i32)
        }),
    Mistake::new("dequant-zero-point-ignored", "the stored zero points are ignored, and the middle code stands for 0")
        .gives(|site, _| with_zero_points(site, |w| w.zero_points.is_some(), |w, _, _| w.midpoint())),
    Mistake::new("dequant-zero-point-missing", "no zero point is subtracted from the codes")
        .gives(|site, _| with_zero_points(site, |w| w.layout != IntegerLayout::Signed, |_, _, _| 0)),
    Mistake::new("dequant-zero-point-overflow", "1 is added to each of GPTQ's zero points on its own; GPTQModel adds it to whole words, which differs where one is 0")
        .with_forms(|_| forms(2))
        .gives(|site, wraps| {
            decoded_by(site, |weight| {
                let w = integers(weight).filter(|w| w.layout == IntegerLayout::Gptq)?;
                let stored = Integers { layout: IntegerLayout::GptqV2, ..w.clone() };
                let zero_point = |row, group| (stored.zero_point(row, group) + 1) % (2 << w.bits >> wraps.form);
                Some(of_parts(weight, w, |row, column| w.code(row, column), zero_point))
            })
        }),
    Mistake::new("dequant-twos-complement", "codes are read as two's complement; they count up from the most negative value")
        .gives(|site, _| {
            decoded_by(site, |weight| {
                let w = integers(weight).filter(|w| w.layout == IntegerLayout::Packed && w.zero_points.is_none())?;
                Some(of_parts(weight, w, |row, column| w.code(row, column) ^ w.midpoint(), |_, _| w.midpoint()))
            })
        }),
    Mistake::new("dequant-awq-order", "the nibbles of a word are given to the wrong outputs; AWQ stores them in the order 0, 2, 4, 6, 1, 3, 5, 7")
        .with_forms(|_| forms(4))
        .gives(|site, guess| decoded_by(site, |weight| in_other_order(weight, guess.form))),
    Mistake::new("dequant-group-index-ignored", "g_idx is ignored, and consecutive columns are taken for a group")
        .gives(|site, _| {
            decoded_by(site, |weight| {
                let w = integers(weight).filter(|w| w.group_indices.is_some())?;
                decode_as(weight, Encoding::Integers(Integers { group_indices: None, ..w.clone() }))
            })
        }),
    Mistake::new("dequant-global-scale-ignored", "the scale of the whole matrix is left out")
        .gives(|site, _| with_nvfp4(site, |w| w.global = 1.0)),
    Mistake::new("dequant-global-scale-inverted", "the scale of the whole matrix is inverted; weight_global_scale divides, and weight_scale_2 multiplies")
        .gives(|site, _| with_nvfp4(site, |w| w.divides = !w.divides)),
    Mistake::new("dequant-nested-offset-ignored", "the offset of the doubly quantized scales is left out")
        .gives(|site, _| with_bnb4(site, |w| w.nested.as_mut().map(|nested| nested.offset = 0.0))),
    Mistake::new("dequant-nf4-fp4-mixed-up", "NF4 codes are given the levels of FP4, or the reverse").gives(|site, _| {
        with_bnb4(site, |w| {
            let other = if Precision::F32.decode(&w.levels) == Bnb4::NF4 { Bnb4::FP4 } else { Bnb4::NF4 };
            w.levels = Precision::F32.encode(&other).into();
            Some(())
        })
    }),
];

pub(super) fn integers(weight: &Weight) -> Option<&Integers> {
    if let Encoding::Integers(integers) = weight.encoding() { Some(integers) } else { None }
}

/// The values of `weight`, which holds `w`, with this `code` at each row and column and this `zero_point` in each row
/// and group.
pub(super) fn of_parts(
    weight: &Weight,
    w: &Integers,
    code: impl Fn(usize, usize) -> i32,
    zero_point: impl Fn(usize, usize) -> i32,
) -> Array2<f64> {
    let factors = |(row, group)| (zero_point(row, group), f64::from(w.scale(row, group)));
    let factors = Array2::from_shape_fn((weight.rows(), w.groups()), factors);
    let groups = Vec::from_iter((0..w.columns).map(|column| w.group_of(column)));
    Array2::from_shape_fn((weight.rows(), w.columns), |(row, column)| {
        let (zero_point, scale) = factors[[row, groups[column]]];
        f64::from(code(row, column) - zero_point) * scale
    })
}

fn with_zero_points(
    site: &Site,
    applies: fn(&Integers) -> bool,
    zero_point: impl Fn(&Integers, usize, usize) -> i32,
) -> Option<Array2<f64>> {
    decoded_by(site, |weight| {
        let w = integers(weight).filter(|w| applies(w))?;
        Some(of_parts(weight, w, |row, column| w.code(row, column), |row, group| zero_point(w, row, group)))
    })
}

/// Each `form` reads nibble i for output i: in the codes and zero points, in the codes alone, or in the zero points alone.
/// The last applies AWQ's order to both where it should be undone.
fn in_other_order(weight: &Weight, form: usize) -> Option<Array2<f64>> {
    let w = integers(weight).filter(|w| w.layout == IntegerLayout::Awq)?;
    let whole = Integers { first_row: 0, ..w.clone() };
    let misplaced = |row: usize, times: usize| {
        (0..times).fold(w.first_row + row, |row, _| row / 8 * 8 + AWQ_ROWS[row % 8])
    };
    let (in_codes, in_zero_points) = [(1, 1), (1, 0), (0, 1), (2, 2)][form];
    let code = |row, column| whole.code(misplaced(row, in_codes), column);
    Some(of_parts(weight, w, code, |row, group| whole.zero_point(misplaced(row, in_zero_points), group)))
}

fn with_nvfp4(site: &Site, change: fn(&mut Nvfp4)) -> Option<Array2<f64>> {
    decoded_by(site, |weight| {
        let Encoding::Nvfp4(mut packed) = weight.encoding().clone() else { return None };
        change(&mut packed);
        decode_as(weight, Encoding::Nvfp4(packed))
    })
}

/// `change` gives `None` if it cannot be made.
fn with_bnb4(site: &Site, change: fn(&mut Bnb4) -> Option<()>) -> Option<Array2<f64>> {
    decoded_by(site, |weight| {
        let Encoding::Bnb4(mut packed) = weight.encoding().clone() else { return None };
        change(&mut packed)?;
        decode_as(weight, Encoding::Bnb4(packed))
    })
}
