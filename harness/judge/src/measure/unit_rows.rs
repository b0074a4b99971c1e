//! Reads the weights that a live matmul kernel uses, and says how they differ from the stored ones.
//!
//! The product with a row that has a single 1 is one column of the weights, as the kernel decodes it.

use std::collections::BTreeSet;

use layerdiff_core::{Encoding, Matmul, Weight};
use layerdiff_cpu::fast::dequantize;
use layerdiff_report::wording::{number, numbered};
use layerdiff_report::{MapAxis, Observed, ValueMap};
use ndarray::{Array1, Array2, ArrayView1, Axis, Zip, s};

use crate::columns::{order, some_of};
use crate::ops::{Replay, WrongOp};
use crate::stats::{Fitted, roughly};

/// The stored weights and those that a kernel used, both as `[outputs, inputs]`.
struct Comparison {
    stored: Array2<f64>,
    used: Array2<f64>,
    /// For each row, the difference that rounding explains.
    limits: Array1<f64>,
    is_wrong: Array2<bool>,
}

/// What the kernel did to the weights, if the results of its unit rows, `[inputs, outputs]`, explain its output.
pub(super) fn used_weights(wrong: &WrongOp, op: &Matmul, results: &Array2<f32>) -> Option<Observed> {
    let (stored, x) = (dequantize(&op.weight).mapv(f64::from), &wrong.piece.inputs[0]);
    (results.t().dim() == stored.dim()).then_some(())?;
    let bias =
        Array1::from_shape_fn(stored.nrows(), |row| op.bias.as_ref().map_or(0.0, |bias| bias[row].into()));
    let used = (results.mapv(f64::from) - &bias).reversed_axes().as_standard_layout().into_owned();
    let roundoff = crate::ops::held_in(&wrong.piece).unit_roundoff().max(1e-6);
    let largest = |row: ArrayView1<f64>| row.fold(0.0, |most: f64, w| most.max(w.abs()));
    let limits = Zip::from(stored.rows())
        .and(used.rows())
        .and(&bias)
        .map_collect(|stored, used, bias| 3.0 * roundoff * (largest(stored).max(largest(used)) + bias.abs()));
    let is_wrong = Array2::from_shape_fn(stored.dim(), |at| (used[at] - stored[at]).abs() > limits[at.0]);

    // The op's real inputs had no part in reading the weights, so nothing in this replay is fitted.
    let noise = x.pow2().dot(&((used.pow2() + bias.pow2().insert_axis(Axis(1))) * roundoff.powi(2)).t());
    let replay =
        Replay { values: x.dot(&used.t()) + &bias, free: 0, variance: Some(noise + &wrong.variance) };
    wrong.explains(&replay)?;
    let comparison = Comparison { stored, used, limits, is_wrong };
    let text = format!(
        "fed unit rows, the kernel shows the weights that it uses: {}",
        comparison.describe(&op.weight)?
    );
    Some(Observed::new("used-weights", text).with_map(comparison.map()))
}

/// The values of a row that form one block of the format.
fn block_of(weight: &Weight) -> Option<usize> {
    match weight.format() {
        Encoding::Ggml(format, _) => Some(format.kind().block_values),
        Encoding::Affine(affine) => Some(affine.group),
        Encoding::Integers(integers) => Some(integers.group),
        Encoding::Microscaled(packed) => Some(packed.mode.group()),
        _ => None,
    }
}

impl Comparison {
    fn describe(&self, weight: &Weight) -> Option<String> {
        let (height, width) = self.stored.dim();
        let wrong_along = |axis| {
            BTreeSet::from_iter(
                self.is_wrong
                    .axis_iter(axis)
                    .enumerate()
                    .filter(|(_, line)| line.iter().any(|&it| it))
                    .map(|(at, _)| at),
            )
        };
        let (rows, columns) = (wrong_along(Axis(0)), wrong_along(Axis(1)));
        rows.first()?;
        let of_rows = if 10 * rows.len() < 9 * height {
            format!(", in {} of {height}", some_of("row", &rows, height, None))
        } else {
            String::new()
        };
        let which = if columns.len() == width {
            "all columns".to_owned()
        } else {
            some_of("column", &columns, width, None)
        };
        let pairs = || Zip::from(&self.used).and(&self.stored).and(&self.is_wrong);
        if pairs().all(|&used, _, &is_wrong| !is_wrong || used == 0.0) {
            return Some(format!("those of {which} are zero{of_rows}"));
        }
        if let Some(sources) = self.sources(&Vec::from_iter(rows.iter().copied().take(64))) {
            return Some(format!("its columns are {}{of_rows}", order(&sources, None)));
        }
        let block = block_of(weight).filter(|&block| block > 1);
        let sizes = [width]
            .into_iter()
            .chain(block)
            .chain([128, 64, 32, 16, 8])
            .filter(|&size| size >= 8 && width.is_multiple_of(size));
        let by_groups = sizes.into_iter().find_map(|size| self.by_groups(size, block));
        let wrong = self.is_wrong.iter().filter(|&&it| it).count();
        let share = roughly(100.0 * wrong as f64 / self.is_wrong.len() as f64);
        Some(
            by_groups.unwrap_or_else(|| {
                format!(
                    "{share}% of them are wrong, in {which}, and not by a scale, an offset or their order"
                )
            }) + &of_rows,
        )
    }

    /// The stored column that each used one is in these `rows`, if each is one.
    fn sources(&self, rows: &[usize]) -> Option<Vec<usize>> {
        let width = self.stored.ncols();
        let is_source = |column: usize, source: usize| {
            rows.iter()
                .all(|&row| (self.used[[row, column]] - self.stored[[row, source]]).abs() <= self.limits[row])
        };
        // With few rows, some column has the same codes by chance.
        (rows.len() >= 6).then_some(())?;
        (0..width)
            .map(|column| [column].into_iter().chain(0..width).find(|&source| is_source(column, source)))
            .collect()
    }

    /// What is wrong, if within each group of `size` values the used weights are the stored ones times a factor plus an offset.
    fn by_groups(&self, size: usize, block: Option<usize>) -> Option<String> {
        let (mut groups, mut factors, mut has_offsets) = (BTreeSet::new(), Vec::new(), false);
        for (row, group) in (0..self.stored.nrows())
            .flat_map(|row| (0..self.stored.ncols() / size).map(move |group| (row, group)))
        {
            let part = s![row, group * size..(group + 1) * size];
            if !self.is_wrong.slice(part).iter().any(|&it| it) {
                continue;
            }
            groups.insert(group);
            let (stored, used, limit) = (self.stored.slice(part), self.used.slice(part), self.limits[row]);
            let fits = |factor: f64, offset: f64| {
                Zip::from(stored)
                    .and(used)
                    .all(|w, used| (factor * w + offset - used).abs() <= limit * factor.abs().max(1.0))
            };
            let (mean, factor) = (stored.mean()?, stored.dot(&used) / stored.dot(&stored));
            let centred = &stored - mean;
            let slope = centred.dot(&used) / centred.dot(&centred);
            if fits(1.0, used.mean()? - mean) {
                has_offsets = true;
            } else if fits(factor, 0.0) {
                factors.push(Fitted { value: factor, error: limit / stored.dot(&stored).sqrt() });
            } else if fits(slope, used.mean()? - slope * mean) {
                has_offsets = true;
                factors.push(Fitted { value: slope, error: limit / centred.dot(&centred).sqrt() });
            } else if centred.dot(&centred).sqrt() > limit {
                // A group whose stored weights are all alike says nothing about its codes.
                return None;
            }
        }
        let count = self.stored.ncols() / size;
        let within = block
            .filter(|&block| block > size)
            .map(|block| (block, BTreeSet::from_iter(groups.iter().map(|group| group % (block / size)))));
        let which = match within {
            _ if count == 1 => "each row".to_owned(),
            _ if groups.len() == count => format!("the groups of {size} values"),
            Some((block, places)) if places.len() * count == groups.len() * (block / size) => {
                format!(
                    "{} of each block of {block}, which have {size} values each,",
                    numbered("sub-block", places)
                )
            }
            _ => format!("{} of {size} values", some_of("group", &groups, count, None)),
        };
        let best = factors.iter().min_by(|a, b| a.error.total_cmp(&b.error)).map(|factor| factor.rounded());
        let common = best.filter(|&best| factors.iter().all(|factor| factor.may_be(best)));
        let by = common.map_or(String::new(), |factor| format!(" by a factor of {}", number(factor)));
        Some(match (factors.is_empty(), has_offsets) {
            (true, false) => return None,
            (true, true) => {
                format!("the offsets or zero points of {which} are wrong, and the codes and scales are right")
            }
            (false, false) => format!("the scales of {which} are wrong{by}, and the codes are right"),
            (false, true) => format!(
                "the scales of {which} are wrong{by}, perhaps with their offsets, and the codes are right"
            ),
        })
    }

    /// The error of each weight, or of the worst in each patch, over the largest weight of its row.
    fn map(&self) -> ValueMap {
        let (height, width) = self.stored.dim();
        let (down, across) = (height.div_ceil(ValueMap::MAX_ROWS), width.div_ceil(ValueMap::MAX_COLUMNS));
        let mut values = vec![vec![0.0_f32; width.div_ceil(across)]; height.div_ceil(down)];
        for (row, stored) in self.stored.outer_iter().enumerate() {
            let largest = stored.fold(f64::MIN_POSITIVE, |most, w| most.max(w.abs()));
            for column in (0..width).filter(|&column| self.is_wrong[[row, column]]) {
                let (error, cell) = (
                    ((self.used[[row, column]] - stored[column]) / largest) as f32,
                    &mut values[row / down][column / across],
                );
                *cell = if error.abs() > cell.abs() { error } else { *cell };
            }
        }
        ValueMap {
            title: "How far the weights that the kernel used are from the stored ones".to_owned(),
            rows: MapAxis::new("output", (0..height).step_by(down)),
            columns: MapAxis::new("input", (0..width).step_by(across)),
            unit: "error over the row's largest weight".to_owned(),
            values,
            right: 0.0,
        }
    }
}
