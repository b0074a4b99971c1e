//! Where in a tensor the errors lie, small enough to keep and to draw.

use std::cmp::Ordering;
use std::collections::BTreeSet;

/// A wrong tensor at a coarse grain, and the values around its worst element.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Picture {
    /// Values in a row of the tensor.
    pub width: usize,
    /// Some of its tokens: each one's position, and the largest error in each run of [`Picture::run`] columns.
    /// That is infinite for a NaN, and NaN where no value is known.
    pub rows: Vec<(usize, Vec<f32>)>,
    /// The position and the column of the worst element, and the largest error of any.
    pub worst: (usize, usize, f32),
    /// That token's columns near it, each with the value that the engine gave and the one expected.
    pub values: Vec<(usize, f32, f32)>,
}

impl Picture {
    /// The stretches of a run of which a token is worth adding.
    pub const ROWS: usize = 32;
    const COLUMNS: usize = 512;
    const VALUES: usize = 48;

    /// The indices of the tokens to draw, in order, among `tokens` many. They are the first wrong one, and the worst
    /// of each stretch of the run by `compare`, so that a lone wrong one is among them.
    pub fn choose(
        tokens: usize,
        first_wrong: Option<usize>,
        compare: impl Fn(usize, usize) -> Ordering,
    ) -> Vec<usize> {
        let stretch = tokens.div_ceil(Self::ROWS).max(1);
        // Of equals, `max_by` takes the last.
        let worst = |start: usize| (start..tokens.min(start + stretch)).rev().max_by(|&a, &b| compare(a, b));
        Vec::from_iter(BTreeSet::from_iter((0..tokens).step_by(stretch).filter_map(worst).chain(first_wrong)))
    }

    /// The columns that share a cell.
    pub fn run(&self) -> usize {
        self.width.div_ceil(Self::COLUMNS).max(1)
    }

    /// Adds a token. An element is a column below `width`, what the engine gave, what was expected, and the unit
    /// of their difference.
    pub fn add(&mut self, position: usize, elements: &[(usize, f32, f32, f64)]) {
        let mut cells = vec![f32::NAN; self.width.div_ceil(self.run())];
        let mut worst = None;
        for (index, &(column, got, expected, unit)) in elements.iter().enumerate() {
            let is_same = got == expected || got.is_nan() && expected.is_nan();
            let error =
                if is_same { 0.0 } else { ((f64::from(got) - f64::from(expected)).abs() / unit) as f32 };
            let error = if error.is_nan() { f32::INFINITY } else { error };
            cells[column / self.run()] = error.max(cells[column / self.run()]);
            if error > self.worst.2 {
                (self.worst.2, worst) = (error, Some(index));
            }
        }
        if let Some(index) = worst {
            self.show_around(position, index, elements);
        }
        self.rows.push((position, cells));
    }

    /// Takes the element at `index` among those of a token for the worst, in place of the one with the largest error.
    pub fn show_around(&mut self, position: usize, index: usize, elements: &[(usize, f32, f32, f64)]) {
        (self.worst.0, self.worst.1) = (position, elements[index].0);
        let first = index.saturating_sub(Self::VALUES / 2).min(elements.len().saturating_sub(Self::VALUES));
        let near = elements.iter().skip(first).take(Self::VALUES);
        self.values = near.map(|&(column, got, expected, _)| (column, got, expected)).collect();
    }
}
