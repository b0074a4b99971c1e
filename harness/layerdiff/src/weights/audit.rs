//! Looks for damage in one checkpoint's weights.

use layerdiff_core::Weight;
use layerdiff_cpu::dequantize;
use layerdiff_judge::{Cause, Gap};
use layerdiff_model::{Stored, StoredWeight};
use layerdiff_trace::split_layer;
use rayon::prelude::*;

use super::{Weights, WeightsReport, WeightsRun, blocks, fault};
use crate::report::Evidence;
use crate::{Error, Progress};

/// The run of values that shares a scale in most formats.
const GROUP: usize = 32;

impl Weights {
    /// Lists the formats of a checkpoint of any family, and finds NaN, infinity and values that were never written.
    pub fn audit(&self, model: &str, progress: Progress) -> Result<WeightsReport, Error> {
        let Stored { weights, others } = Stored::open(model)?;
        let (mut evidence, mut figures) =
            (Evidence { judged: weights.len(), ..Evidence::default() }, WeightsRun::default());
        let unread =
            "it holds integers, or is in a format that cannot be decoded; check it with its own tools";
        evidence.gaps.extend(others.iter().map(|name| Gap::at(name, unread)));
        for (index, StoredWeight { weight, .. }) in weights.iter().enumerate() {
            let (tensors, values) = figures.formats.entry(format!("{:?}", weight.encoding())).or_default();
            (*tensors, *values) = (*tensors + 1, *values + weight.rows() * weight.columns());
            evidence.coverage.layers.extend(split_layer(weight.name()).map(|(_, layer, _)| layer));
            let rows: Vec<Counts> = blocks(weight).par_iter().flat_map_iter(count_by_row).collect();
            let describe = |what: &str, count: fn(&Counts) -> usize| {
                let first = rows.iter().position(|row| count(row) > 0)?;
                Some(format!("{what}: {}, from row {first}", rows.iter().map(count).sum::<usize>()))
            };
            let non_finite = describe("values that are NaN or infinite", |row| row.non_finite);
            evidence.faults.extend(non_finite.map(|text| fault(model, weight.name(), text, Vec::new())));
            // A bias or a 1 + w norm may well be zero.
            let Some(zeros) =
                describe("blocks of 32 zeros", |row| row.zero_groups).filter(|_| weight.rows() > 1)
            else {
                progress(index + 1, weights.len());
                continue;
            };
            if is_unwritten(&rows, weight.columns()) {
                let cause =
                    Cause::new("unwritten", "a download or a copy that did not finish; fetch the file again");
                evidence.faults.push(fault(model, weight.name(), zeros, vec![cause]));
            } else {
                evidence.warnings.push(format!("{}: {zeros}", weight.name()));
            }
            progress(index + 1, weights.len());
        }
        Ok(self.report(&[model], evidence, figures))
    }
}

/// What one row holds.
struct Counts {
    non_finite: usize,
    zero_groups: usize,
    /// The zeros at its start and at its end.
    edges: [usize; 2],
}

fn count_by_row(block: &Weight) -> Vec<Counts> {
    let count = |row: ndarray::ArrayView1<f32>| {
        let is_zero = |w: &&f32| **w == 0.0;
        Counts {
            non_finite: row.iter().filter(|w| !w.is_finite()).count(),
            zero_groups: row
                .exact_chunks(GROUP)
                .into_iter()
                .filter(|group| group.iter().all(|&w| w == 0.0))
                .count(),
            edges: [row.iter().take_while(is_zero).count(), row.iter().rev().take_while(is_zero).count()],
        }
    };
    dequantize(block).outer_iter().map(count).collect()
}

/// Whether a run of zeros is a hole in the file. Padding and unused tokens are a few whole rows, whereas a hole is a
/// large part of its tensor, or starts or ends within a row.
fn is_unwritten(rows: &[Counts], columns: usize) -> bool {
    let is_zero = |row: &Counts| row.edges[0] == columns;
    let runs = Vec::from_iter(rows.chunk_by(|a, b| is_zero(a) == is_zero(b)));
    runs.iter().enumerate().filter(|(_, run)| is_zero(&run[0])).any(|(index, run)| {
        let before =
            index.checked_sub(1).and_then(|before| runs[before].last()).map_or(0, |row| row.edges[1]);
        let after = runs.get(index + 1).map_or(0, |next| next[0].edges[0]);
        // A matrix whose columns are padded has zeros at the end of every row.
        let usual = rows.iter().filter(|row| !is_zero(row)).map(|row| row.edges[1]).min().unwrap_or(0);
        4 * run.len() > rows.len() || before >= usual + GROUP || after >= GROUP
    })
}
