//! Where an op's output is wrong, which is where a measurement solves, and the regions that its finding may hold in.

use std::collections::BTreeSet;

use layerdiff_report::wording::{count, numbered};
use ndarray::{Array2, Zip};

use crate::columns::some_of;
use crate::ops::{WrongOp, z2};
use crate::stats::{Z_LIMIT, rms_limit};

/// A row of a [`WrongOp`] and a column.
pub(super) type Element = (usize, usize);

/// A part of the output to which a fault may be confined.
pub(super) struct Region {
    /// Such as `in step 2, in columns 16-23`. It is empty for the whole output.
    pub words: String,
    rows: Vec<bool>,
    columns: Vec<bool>,
    /// The elements, if they are not all that those rows and columns have in common.
    ragged: Option<Array2<bool>>,
}

impl Region {
    pub fn contains(&self, (row, column): Element) -> bool {
        self.rows[row] && self.columns[column] && self.ragged.as_ref().is_none_or(|mask| mask[[row, column]])
    }
}

/// The wrong part of an output.
pub(super) struct Area {
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    /// The elements to fit to, in order. They are the outliers if those hold most of the error, and else all elements of
    /// the wrong rows and columns.
    pub support: Vec<Element>,
    /// From the widest to the narrowest.
    pub regions: Vec<Region>,
}

impl Area {
    /// `block` is the width of a head, or of one expert's result. `None` if no row is wrong.
    pub fn of(wrong: &WrongOp, head: Option<usize>, block: Option<usize>) -> Option<Self> {
        let (height, width) = wrong.got.dim();
        let rows = Vec::from_iter((0..height).filter(|&row| wrong.is_wrong[row]));
        rows.first()?;
        let errors = Zip::from(&wrong.got)
            .and(&wrong.right)
            .and(&wrong.variance)
            .map_collect(|&got, &y, &variance| z2(got, y, variance).min(1e12));
        let is_outlier = |&at: &Element| errors[at] > Z_LIMIT * Z_LIMIT;
        let is_wrong = |&column: &usize| {
            let total: f64 = rows.iter().map(|&row| errors[[row, column]]).sum();
            total > rms_limit(rows.len()).powi(2) * rows.len() as f64
                || rows.iter().any(|&row| is_outlier(&(row, column)))
        };
        let mut columns = Vec::from_iter((0..width).filter(is_wrong));
        if columns.is_empty() {
            columns.extend(0..width);
        }
        let all =
            Vec::from_iter(rows.iter().flat_map(|&row| columns.iter().map(move |&column| (row, column))));
        let outliers = Vec::from_iter(all.iter().copied().filter(is_outlier));
        let total = |elements: &[Element]| elements.iter().map(|&at| errors[at]).sum::<f64>();
        let is_gross = total(&outliers) > 0.95 * total(&all);

        let mut regions = rectangles(wrong, &columns, head);
        let ragged = |words: String, mask| Region {
            words,
            rows: vec![true; height],
            columns: vec![true; width],
            ragged: Some(mask),
        };
        if let Some(block) = block.filter(|_| is_gross) {
            let blocks = BTreeSet::from_iter(outliers.iter().map(|&(row, column)| (row, column / block)));
            let mask = Array2::from_shape_fn((height, width), |(row, column)| {
                blocks.contains(&(row, column / block))
            });
            let noun = if head.is_some() { "heads" } else { "experts' results" };
            regions.push(ragged(format!("in the {noun} that are wrong"), mask));
        }
        if is_gross && 4 * outliers.len() < 3 * all.len() {
            let mask = errors.mapv(|z2| z2 > Z_LIMIT * Z_LIMIT);
            regions.push(ragged(format!("in the {} that show it", count(outliers.len(), "element")), mask));
        }
        Some(Self { rows, columns, support: if is_gross { outliers } else { all }, regions })
    }

    /// At most `count` elements of the support, from all over it.
    pub fn sample(&self, count: usize) -> Vec<Element> {
        let all = self.support.len();
        if all <= count {
            return self.support.clone();
        }
        // The offsets within equal parts follow the golden ratio, so that they fall in no fixed column.
        let pick =
            |part: usize| (part as f64 + (part as f64 * 0.618_034).fract()) * all as f64 / count as f64;
        (0..count).map(|part| self.support[(pick(part) as usize).min(all - 1)]).collect()
    }

    /// The columns of the support in one row.
    pub fn in_row(&self, row: usize) -> &[Element] {
        let [start, end] = [row, row + 1].map(|row| self.support.partition_point(|at| at.0 < row));
        &self.support[start..end]
    }
}

/// All rows, the wrong steps and the wrong rows, each with all columns and with ever tighter covers of the wrong ones.
fn rectangles(wrong: &WrongOp, columns: &[usize], head: Option<usize>) -> Vec<Region> {
    let (all, width) = (&wrong.piece.rows, wrong.got.ncols());
    let wrong_rows =
        || all.iter().zip(&wrong.is_wrong).filter(|(_, is_wrong)| **is_wrong).map(|(row, _)| row);
    let steps = BTreeSet::from_iter(wrong_rows().map(|row| row.step));
    let mut by_rows = vec![
        (String::new(), vec![true; all.len()]),
        (
            format!("in {}", numbered("step", steps.clone())),
            all.iter().map(|row| steps.contains(&row.step)).collect(),
        ),
        (
            format!("at {}", numbered("position", wrong_rows().map(|row| row.position).collect())),
            wrong.is_wrong.clone(),
        ),
    ];
    by_rows.dedup_by(|a, b| a.1 == b.1);

    let exact = BTreeSet::from_iter(columns.iter().copied());
    let heads = |head: usize| {
        BTreeSet::from_iter(columns.iter().map(|at| at / head))
            .into_iter()
            .flat_map(move |at| at * head..(at + 1) * head)
    };
    let mut sets =
        vec![BTreeSet::from_iter(0..width), (columns[0]..=columns[columns.len() - 1]).collect(), exact];
    sets.extend(head.map(|head| heads(head).collect()));
    sets.sort_by_key(|set| std::cmp::Reverse(set.len()));
    sets.dedup();

    let mut regions = Vec::new();
    for set in sets {
        let of_columns = (set.len() < width).then(|| format!("in {}", some_of("column", &set, width, head)));
        let columns = Vec::from_iter((0..width).map(|column| set.contains(&column)));
        for (of_rows, rows) in &by_rows {
            let words = Vec::from_iter(
                [of_rows].into_iter().filter(|words| !words.is_empty()).chain(&of_columns).cloned(),
            );
            regions.push(Region {
                words: words.join(", "),
                rows: rows.clone(),
                columns: columns.clone(),
                ragged: None,
            });
        }
    }
    regions
}
