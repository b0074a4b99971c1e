//! Accounts for the columns of a wide tap that no node takes.

use std::collections::{BTreeSet, HashSet};

use layerdiff_report::Gap;

use super::tap::Tap;
use crate::columns::describe;

/// The gap for the columns of `tap` besides the `used` ones, unless each is padding or a copy of a used one.
///
/// Padding has one value for every token, and copies are what the repeated heads of grouped attention hold.
pub(super) fn unjudged_columns(tap: &Tap, used: &BTreeSet<usize>) -> Option<Gap> {
    const AT_ONCE: usize = 64;
    let others = Vec::from_iter((0..tap.width).filter(|column| !used.contains(column)));
    let rows = Vec::from_iter(tap.recorded_rows());
    let first = tap.read(rows.get(..1)?);
    let (mut hashes, mut varies, mut non_finite) =
        (vec![0_u64; tap.width], vec![false; tap.width], Vec::new());
    for rows in rows.chunks(AT_ONCE) {
        for row in tap.read(rows).outer_iter() {
            for (column, value) in row.iter().enumerate() {
                hashes[column] = (hashes[column].rotate_left(29) ^ u64::from(value.to_bits()))
                    .wrapping_mul(0x9E37_79B9_7F4A_7C15);
                varies[column] |= *value != first[[0, column]];
            }
            // Padded logits hold −∞ so that they are never chosen.
            non_finite
                .extend(others.iter().map(|&column| row[column]).find(|x| x.is_nan() || *x == f32::INFINITY));
        }
    }
    let judged = HashSet::<u64>::from_iter(used.iter().map(|&column| hashes[column]));
    let is_padding = |column: usize| !varies[column] && (rows.len() > 1 || !first[[0, column]].is_normal());
    let open =
        Vec::from_iter(others.into_iter().filter(|&at| !is_padding(at) && !judged.contains(&hashes[at])));
    Gap::non_finite(tap.own_name, non_finite).or_else(|| {
        let reason =
            format!("its columns {} are no padding, and match no tensor of the model", describe(&open, None));
        (!open.is_empty()).then(|| Gap::at(tap.own_name, reason))
    })
}
