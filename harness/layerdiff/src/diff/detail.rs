//! Each token's error, kept for the heat map and the pictures.

use std::collections::BTreeMap;

use layerdiff_report::Picture;

use super::align::Pair;
use super::measure::{Measured, Sides, common, mean_square};

/// What only a drawing shows of a comparison.
#[derive(Clone, Debug, Default)]
pub(super) struct Detail {
    /// The step and the position of each shared token.
    pub places: Vec<(usize, usize)>,
    /// By tap, the tokens that it holds, each with its error.
    errors: BTreeMap<String, Vec<(usize, f32)>>,
}

impl Detail {
    pub fn add(&mut self, tap: &str, measured: &Measured, pairs: &[Pair]) {
        if self.places.is_empty() {
            self.places = pairs.iter().map(|pair| (pair.step, pair.position)).collect();
        }
        let index = |pair: Pair| pairs.partition_point(|other| other.rows[1] < pair.rows[1]);
        self.errors.insert(
            tap.to_owned(),
            measured.errors.iter().map(|&(pair, error)| (index(pair), error as f32)).collect(),
        );
    }

    pub fn by_token(&self, tap: &str) -> Vec<f32> {
        let mut all = vec![f32::NAN; self.places.len()];
        self.errors.get(tap).into_iter().flatten().for_each(|&(token, error)| all[token] = error);
        all
    }
}

/// Of the worst token in each stretch of the run.
pub(super) fn picture(sides: &Sides, measured: &Measured) -> Picture {
    let stretches = measured.errors.chunks(measured.errors.len().div_ceil(Picture::ROWS));
    let pairs = Vec::from_iter(
        stretches.filter_map(|tokens| Some(tokens.iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0)),
    );
    let width = pairs.iter().filter_map(|&pair| Some(sides.tensors(pair)?[0].width)).max();
    let mut picture = Picture { width: width.unwrap_or(0), ..Picture::default() };
    for (position, rows) in pairs.iter().filter_map(|&pair| Some((pair.position, sides.rows(pair)?))) {
        let size = mean_square(&rows[0]).sqrt();
        picture.add(
            position,
            &Vec::from_iter(common(&rows).map(|(column, expected, got)| (column, got, expected, size))),
        );
    }
    picture
}
