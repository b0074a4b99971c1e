//! Looks for damage in one checkpoint's weights.

use std::collections::BTreeSet;

use layerdiff_core::Weight;
use layerdiff_cpu::fast::dequantize;
use layerdiff_cpu::parallel;
use layerdiff_model::{Stored, StoredWeight, layer_of};
use layerdiff_report::{Cause, Evidence, Fault, Gap};

use super::{UNDECODABLE, Weights, WeightsReport, WeightsRun, blocks, fault};
use crate::{Error, Progress};

/// The run of values that shares a scale in most formats.
const GROUP: usize = 32;

impl Weights {
    /// Lists the formats of a checkpoint of any family, and finds NaN, infinity and values that were never written.
    pub fn audit(&self, model: &str, progress: Progress) -> Result<WeightsReport, Error> {
        let Stored { weights, others, .. } = Stored::with_graph(model, self.graph.as_deref())?;
        let (mut evidence, mut figures) = (Evidence::default(), WeightsRun::default());
        evidence.judged = weights.len();
        evidence.gaps.extend(others.iter().map(|name| Gap::at(name, UNDECODABLE)));
        let mut empty = Vec::new();
        for (index, StoredWeight { weight, .. }) in weights.iter().enumerate() {
            let (tensors, values) = figures.formats.entry(format!("{:?}", weight.encoding())).or_default();
            (*tensors, *values) = (*tensors + 1, *values + weight.rows() * weight.columns());
            evidence.coverage.layers.extend(layer_of(weight.name()));
            let rows = Vec::from_iter(parallel::map(&blocks(weight), count_by_row).into_iter().flatten());
            let describe = |what: &str, count: fn(&RowCounts) -> usize| {
                let first = rows.iter().position(|row| count(row) > 0)?;
                Some(format!("{what}: {}, from row {first}", rows.iter().map(count).sum::<usize>()))
            };
            let non_finite = describe("values that are NaN or infinite", |row| row.non_finite);
            evidence.faults.extend(non_finite.map(|text| fault(model, weight.name(), text, Vec::new())));
            // A bias or a 1 + w norm may well be zero.
            let zeros = describe("blocks of 32 zeros", |row| row.zero_groups);
            if let Some(zeros) = zeros.filter(|_| weight.rows() > 1) {
                match longest_zeros(&rows, weight.columns()) {
                    Zeros::Padding => evidence.warnings.push(format!("{}: {zeros}", weight.name())),
                    kind => empty.push((kind, fault(model, weight.name(), zeros, Vec::new()))),
                }
            }
            progress(index + 1, weights.len());
        }
        // Matrices that start as zeros, as an adapter's do, have one name. A hole goes on into its neighbours.
        let modules = BTreeSet::from_iter(empty.iter().map(|(_, fault)| fault.tap.rsplit('.').nth(1)));
        let is_hole = modules.len() > 1 || empty.iter().any(|(kind, _)| *kind == Zeros::Hole);
        let causes =
            vec![Cause::new("unwritten", "a download or a copy that did not finish; fetch the file again")];
        let doubt =
            (!is_hole).then(|| "a matrix may be zero on purpose; compare it with another copy".to_owned());
        let with_cause = |(_, fault)| Fault { causes: causes.clone(), doubt: doubt.clone(), ..fault };
        evidence.faults.extend(empty.into_iter().map(with_cause));
        Ok(self.report(&[model], evidence, figures))
    }
}

/// What one row holds.
struct RowCounts {
    non_finite: usize,
    zero_groups: usize,
    /// The zeros at its start and at its end.
    edges: [usize; 2],
}

fn count_by_row(block: &Weight) -> Vec<RowCounts> {
    let count = |row: ndarray::ArrayView1<f32>| {
        let is_zero = |w: &&f32| **w == 0.0;
        let groups = row.exact_chunks(GROUP).into_iter();
        RowCounts {
            non_finite: row.iter().filter(|w| !w.is_finite()).count(),
            zero_groups: groups.filter(|group| group.iter().all(|&w| w == 0.0)).count(),
            edges: [row.iter().take_while(is_zero).count(), row.iter().rev().take_while(is_zero).count()],
        }
    };
    dequantize(block).outer_iter().map(count).collect()
}

/// What a run of zeros in a matrix looks like.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Zeros {
    /// A few whole rows or less, as of padding and unused tokens.
    Padding,
    /// Over a quarter of the rows.
    ManyRows,
    /// It spans a row, and starts or ends within another.
    Hole,
}

fn longest_zeros(rows: &[RowCounts], columns: usize) -> Zeros {
    let is_zero = |row: &RowCounts| row.edges[0] == columns;
    let runs = Vec::from_iter(rows.chunk_by(|a, b| is_zero(a) == is_zero(b)));
    // A matrix whose columns are padded has zeros at the end of every row.
    let usual = rows.iter().filter(|row| !is_zero(row)).map(|row| row.edges[1]).min().unwrap_or(0);
    let kinds = runs.iter().enumerate().filter(|(_, run)| is_zero(&run[0])).map(|(index, run)| {
        let before =
            index.checked_sub(1).and_then(|before| runs[before].last()).map_or(0, |row| row.edges[1]);
        let after = runs.get(index + 1).map_or(0, |next| next[0].edges[0]);
        match () {
            () if before >= usual + GROUP || after >= GROUP => Zeros::Hole,
            () if 4 * run.len() > rows.len() => Zeros::ManyRows,
            () => Zeros::Padding,
        }
    });
    kinds.max().unwrap_or(Zeros::Padding)
}
