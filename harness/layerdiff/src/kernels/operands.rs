//! The tensors of one call, from which the steps that a kernel gets are cut.

use std::ops::Range;

use layerdiff_core::Layout;
use ndarray::{Array2, ArrayView2, s};

use super::scope::Step;
use super::settings::Settings;
use super::signatures::OpSignature;

/// The tensors of a call, with no gaps, under the names that the launch file has for them.
pub(super) struct Operands<'a> {
    pub start: usize,
    pub token_ids: &'a [u32],
    pub inputs: Vec<Array2<f32>>,
    /// The keys and the values of every position so far.
    pub caches: Vec<ArrayView2<'a, f32>>,
    pub outputs: Vec<Array2<f32>>,
    pub is_strided: bool,
    pub padding: u8,
}

impl Operands<'_> {
    /// These rows as a step of their own.
    pub fn step<'a>(&'a self, signature: OpSignature, settings: &Settings, rows: &Range<usize>) -> Step<'a> {
        // A norm's rows may be heads, of which a token has several.
        let rows_per_token = self.outputs[0].nrows() / self.token_ids.len();
        let tokens = rows.start / rows_per_token..rows.end.div_ceil(rows_per_token);
        let end = self.start + tokens.end;
        let input = |(index, values): (usize, &'a Array2<f32>)| match index
            .checked_sub(1)
            .and_then(|cache| self.caches.get(cache))
        {
            Some(cache) => cache.slice(s![..end, ..]),
            None => values.slice(s![rows.clone(), ..]),
        };
        let has_bias = settings.number("distances").is_some();
        let names = signature.inputs.iter().copied().filter(|&name| name != "position_bias" || has_bias);
        let outputs = self.outputs.iter().map(|values| values.slice(s![rows.clone(), ..]));
        let outputs = signature.outputs.iter().copied().zip(outputs);
        let operands = names.zip(self.inputs.iter().enumerate().map(input)).chain(outputs).collect();
        Step {
            start: self.start + tokens.start,
            token_ids: &self.token_ids[tokens],
            operands,
            is_strided: self.is_strided,
        }
    }
}

/// A copy of some of each row's columns, cut into rows of `width` values if that is given.
pub(super) fn dense(
    buffer: &[f32],
    layout: Layout,
    columns: Range<usize>,
    width: Option<usize>,
) -> Array2<f32> {
    let values =
        Vec::from_iter((0..layout.rows).map(|row| &buffer[layout.row(row)][columns.clone()])).concat();
    let width = width.unwrap_or(columns.len());
    Array2::from_shape_vec((values.len() / width, width), values).expect("a row is a whole number of heads")
}
