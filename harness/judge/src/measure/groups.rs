//! Solves a product for a number in each group of its terms, as quantized weights and inputs have one.
//!
//! A wrong scale or zero point of the weights is the same for all tokens, so each column is solved over the rows. A wrong
//! scale of the input is the same for all outputs, so each row is solved over the columns.

use std::collections::BTreeSet;

use layerdiff_core::Op;
use layerdiff_cpu::fast::dequantize;
use layerdiff_report::{MapAxis, Observed, ValueMap};
use ndarray::{Array1, Array2, Axis};

use crate::columns::some_of;
use crate::measure::layouts::stale_rules;
use crate::measure::subject::{Match, Subject};
use crate::replay::spread;
use crate::stats::{Cholesky, Fitted, roughly};

/// The most partial sums that are held, and the most multiply-adds that they may take.
const MAX_VALUES: usize = 1 << 24;
const MAX_WORK: usize = 1 << 32;
const SIZES: [usize; 5] = [256, 128, 64, 32, 16];
const TOKENS: Axis = Axis(0);
const OUTPUTS: Axis = Axis(1);

/// How much of each of some arrays each row, or each column, of the output has beyond the right result.
struct Solution {
    /// For each row or column, a number for each array. There are none for one that is right.
    excess: Vec<Vec<Fitted>>,
    found: Match,
}

/// A wrong product, with its weights decoded.
struct Product<'a> {
    subject: &'a Subject<'a>,
    x: &'a Array2<f64>,
    weights: Array2<f32>,
    /// The sizes of group to try, from a whole row down.
    sizes: Vec<usize>,
}

impl<'a> Product<'a> {
    /// `None` for any other op, and for one that is too large.
    fn of(subject: &'a Subject<'a>) -> Option<Self> {
        let (Op::Matmul(op), x) = (subject.op(), subject.wrong.piece.inputs.first()?) else { return None };
        let (length, values) = (op.weight.columns(), subject.wrong.got.len());
        let is_usable = |size: &usize| length.is_multiple_of(*size) && values * (length / size) <= MAX_VALUES;
        let sizes = [length].into_iter().chain(SIZES.into_iter().filter(|&size| size < length));
        let sizes = sizes.filter(is_usable).collect();
        (values * length <= MAX_WORK).then(|| Self { subject, x, weights: dequantize(&op.weight), sizes })
    }

    /// What each group of `x` adds to the output.
    fn partial_sums(&self, x: &Array2<f64>, size: usize) -> Vec<Array2<f64>> {
        let groups = x.axis_chunks_iter(OUTPUTS, size).zip(self.weights.axis_chunks_iter(OUTPUTS, size));
        groups.map(|(x, weights)| x.dot(&weights.mapv(f64::from).t())).collect()
    }

    /// What an offset of 1 on each group's weights adds to the output.
    fn sums_of_inputs(&self, size: usize) -> Vec<Array2<f64>> {
        let sums = self.x.axis_chunks_iter(OUTPUTS, size).map(|x| x.sum_axis(OUTPUTS).insert_axis(OUTPUTS));
        sums.map(|sums| Array2::<f64>::zeros(self.subject.wrong.got.dim()) + sums).collect()
    }

    fn inputs(&self, size: usize, groups: &BTreeSet<usize>) -> String {
        let terms = (0..self.x.ncols()).filter(|term| groups.contains(&(term / size)));
        some_of("input column", &terms.collect(), self.x.ncols(), None)
    }

    fn group(&self, size: usize) -> String {
        if size == self.x.ncols() { "row".to_owned() } else { format!("group of {size} values in a row") }
    }
}

/// Some groups of the input are still those of an earlier step.
pub(super) fn stale_part(subject: &Subject) -> Option<Observed> {
    let (product, whole) = (Product::of(subject)?, subject.wrong.piece.whole_input.as_ref()?);
    let (x, size) = (product.x, *product.sizes.last()?);
    stale_rules(subject.context.run).into_iter().find_map(|rule| {
        let sources = Vec::from_iter(subject.wrong.piece.rows.iter().map(|row| rule.source(row)));
        subject.area.rows.iter().all(|&row| sources[row].is_some()).then_some(())?;
        let change = Array2::from_shape_fn(x.dim(), |(row, term)| {
            sources[row].map_or(0.0, |source| f64::from(whole[[source, term]]) - x[[row, term]])
        });
        let solution = solve(subject, &product.partial_sums(&change, size), TOKENS)?;
        let groups = BTreeSet::from_iter(solution.changed().map(|(group, _)| group));
        (!groups.is_empty() && solution.changed().all(|(_, fit)| (fit.value - 1.0).abs() < 0.1))
            .then_some(())?;
        let text = format!("the op reads {} at {}", product.inputs(size, &groups), rule.words);
        Some(solution.found.proven("stale-input", text))
    })
}

/// Each group of the weights has a wrong scale or a wrong offset, or each group of the input has a wrong scale.
pub(super) fn scales(subject: &Subject) -> Option<Observed> {
    let product = Product::of(subject)?;
    product.sizes.iter().find_map(|&size| {
        let (scaled, shifted) = (product.partial_sums(product.x, size), product.sums_of_inputs(size));
        let kinds = [
            (OUTPUTS, &scaled, 1.0, "the weights are right apart from a factor", "scales"),
            (OUTPUTS, &shifted, 0.0, "the weights are right apart from an offset", "zero points"),
            (TOKENS, &scaled, 1.0, "the input is right apart from a factor", "scales of quantized activations"),
        ];
        kinds.into_iter().find_map(|(axis, arrays, neutral, start, meaning)| {
            let solution = solve(subject, arrays, axis)?;
            let values = Vec::from_iter(solution.changed().map(|(_, fit)| neutral + fit.value));
            let [least, most] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick));
            let groups = BTreeSet::from_iter(solution.changed().map(|(group, _)| group));
            let only = (groups.len() < arrays.len()).then(|| format!(", all in {}", product.inputs(size, &groups)));
            let lines = if axis == TOKENS { subject.area.rows.len() } else { subject.width() };
            let text = format!(
                "{start} for each {}, as with wrong {meaning}: it shows in {}% of them{}, and is from {} to {}",
                product.group(size),
                (100 * values.len()).div_ceil(lines * arrays.len()),
                only.unwrap_or_default(),
                roughly(least?),
                roughly(most?)
            );
            let map = solution.map(subject, axis, size, neutral);
            Some(solution.found.observed("group-scales", text).with_map(map))
        })
    })
}

/// Each group of the weights has both.
pub(super) fn scales_and_offsets(subject: &Subject) -> Option<Observed> {
    let product = Product::of(subject)?;
    product.sizes.iter().find_map(|&size| {
        let arrays = [product.partial_sums(product.x, size), product.sums_of_inputs(size)].concat();
        let text = format!(
            "the weights are right apart from a factor and an offset for each {}, as with wrong scales and zero points",
            product.group(size)
        );
        Some(solve(subject, &arrays, OUTPUTS)?.found.observed("group-scales", text))
    })
}

/// Fits the error of each wrong row or column, as `axis` says, to a sum of the `arrays`. `None` unless that explains it.
fn solve(subject: &Subject, arrays: &[Array2<f64>], axis: Axis) -> Option<Solution> {
    let (wrong, area) = (subject.wrong, &subject.area);
    let every = Vec::from_iter(0..subject.width());
    let (lines, along) = if axis == TOKENS { (&area.rows, &every) } else { (&every, &area.rows) };
    (along.len() >= 2 * arrays.len() + 4).then_some(())?;
    let (mut values, mut variance) = (wrong.right.clone(), wrong.variance.clone());
    let mut excess = vec![Vec::new(); wrong.got.len_of(axis)];
    for &line in lines {
        let elements =
            Vec::from_iter(along.iter().map(|&at| if axis == TOKENS { (line, at) } else { (at, line) }));
        let scales = Array1::from_iter(elements.iter().map(|&at| subject.weight(at).sqrt()));
        let table =
            Array2::from_shape_fn((arrays.len(), elements.len()), |(array, at)| arrays[array][elements[at]]);
        let errors = Array1::from_iter(elements.iter().map(|&at| wrong.got[at] - wrong.right[at])) * &scales;
        let weighted = &table * &scales;
        let fits = Cholesky::with_ridge(weighted.dot(&weighted.t()))?.fit(weighted.dot(&errors).view());
        let change = Array1::from_iter(fits.iter().map(|fit| fit.value)).dot(&table);
        ((errors - &change * &scales).pow2().sum() < 16.0 + 2.0 * elements.len() as f64).then_some(())?;
        for (&at, change) in elements.iter().zip(change) {
            (values[at], variance[at]) = (values[at] + change, subject.weight(at).recip());
        }
        excess[line] = fits;
    }
    let found = subject.explain(lines.len() * arrays.len(), |at| (values[at], variance[at]))?;
    Some(Solution { excess, found })
}

impl Solution {
    /// The numbers that are certainly not 0, each with the index of its array.
    fn changed(&self) -> impl Iterator<Item = (usize, Fitted)> {
        let all = self.excess.iter().flat_map(|fits| fits.iter().copied().enumerate());
        all.filter(|(_, fit)| fit.value.abs() > 1.5 * fit.margin())
    }

    fn map(&self, subject: &Subject, axis: Axis, size: usize, neutral: f64) -> ValueMap {
        let solved = Vec::from_iter(self.excess.iter().enumerate().filter(|(_, fits)| !fits.is_empty()));
        let shown = spread(&solved, ValueMap::MAX_ROWS);
        let label = |line: usize| if axis == TOKENS { subject.row(line).position } else { line };
        let unit = if neutral == 1.0 { "factor" } else { "offset" };
        let cells = |fits: &[Fitted]| fits.iter().map(|fit| (neutral + fit.rounded()) as f32).collect();
        ValueMap {
            title: format!("The {unit} of each group"),
            rows: MapAxis::new(
                if axis == TOKENS { "position" } else { "output" },
                shown.iter().map(|(line, _)| label(*line)),
            ),
            columns: MapAxis::new("input column", (0..shown[0].1.len()).map(|group| group * size)),
            unit: unit.to_owned(),
            values: shown.iter().map(|(_, fits)| cells(fits)).collect(),
            right: neutral as f32,
        }
    }
}
