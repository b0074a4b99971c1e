//! One tap, step by step.

use std::fmt::{self, Formatter};

use layerdiff_model::canonical_path;
use layerdiff_report::wording::{escaped, line, list};
use layerdiff_trace::{Trace, printed_indices};
use serde::Serialize;

use super::{Statistics, check_step, positions, tensors};
use crate::Error;

/// Entries that llama.cpp prints at each end of an axis.
const EDGE: usize = 3;
/// The first values of a token that are shown with statistics.
const FIRST_VALUES: usize = 8;

/// How a [`TapView`] prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TapLayout {
    /// Statistics, and the first values of the first and last tokens.
    Statistics,
    /// The corners and the sum, as `llama-eval-callback` prints them.
    Llama,
}

/// One tap. It prints as `layerdiff show` does, and serializes as its `--json`.
#[derive(Clone, Debug, Serialize)]
pub struct TapView {
    #[serde(skip)]
    layout: TapLayout,
    steps: Vec<TapStep>,
}

#[derive(Clone, Debug, Serialize)]
struct TapStep {
    step: usize,
    #[serde(flatten)]
    statistics: Statistics,
    /// The columns that each row shows.
    columns: Vec<usize>,
    rows: Vec<ShownRow>,
}

#[derive(Clone, Debug, Serialize)]
struct ShownRow {
    position: usize,
    /// Nothing where a text dump has no value.
    values: Vec<Option<f32>>,
}

impl TapView {
    /// `tap` is a name in the trace, or the end of just one. Without `step`, every step is shown.
    pub fn new(trace: &Trace, tap: &str, step: Option<usize>, layout: TapLayout) -> Result<Self, Error> {
        check_step(trace, step)?;
        let missing = |what, remedy| Error::NotInTrace { trace: trace.path().to_owned(), what, remedy };
        let (canonical, ending) = (canonical_path(tap), format!(".{tap}"));
        let endings = Vec::from_iter(trace.all_taps().filter(|(name, _)| name.ends_with(&ending)));
        let (name, own) = match (trace.all_taps().find(|(name, _)| *name == canonical), &endings[..]) {
            (Some(found), _) | (None, &[found]) => found,
            (None, []) => {
                return Err(missing(format!("tap {tap:?}"), "leave it out to list the taps".to_owned()));
            }
            (None, several) => {
                let names = Vec::from_iter(several.iter().map(|found| found.1));
                return Err(missing(format!("one tap {tap:?}"), format!("choose from {}", list(&names))));
            }
        };
        let (tensors, positions) = (tensors(trace, name, step), positions(trace));
        if tensors.is_empty() {
            return Err(missing(format!("values of {own:?} there"), "try another --step".to_owned()));
        }
        let steps = tensors.iter().map(|tensor| {
            let first = tensor.row(tensor.rows.start);
            let columns: Vec<usize> = match layout {
                TapLayout::Statistics => first.entries().map(|entry| entry.0).take(FIRST_VALUES).collect(),
                TapLayout::Llama => printed_indices(tensor.width, EDGE).collect(),
            };
            let rows = printed_indices(tensor.rows.len(), EDGE).map(|index| {
                let row = tensor.rows.start + index;
                let known = tensor.row(row);
                let values = columns.iter().map(|&at| known.get(at)).collect();
                ShownRow { position: positions[row], values }
            });
            let statistics = Statistics::new(own, std::slice::from_ref(tensor), &positions);
            TapStep { step: tensor.step, statistics, rows: rows.collect(), columns }
        });
        Ok(Self { layout, steps: steps.collect() })
    }
}

impl fmt::Display for TapView {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| match self.layout {
            TapLayout::Statistics => step.statistics(f),
            TapLayout::Llama => step.llama(f),
        })
    }
}

fn cell(value: &Option<f32>) -> String {
    value.map_or("?".to_owned(), |value| format!("{value:.4}").to_lowercase())
}

impl TapStep {
    fn skips_before(&self, row: usize) -> bool {
        row == EDGE && self.statistics.shape[0] > 2 * EDGE
    }

    fn statistics(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let all = &self.statistics;
        line(f, 0, &format!("{}   step {}, {:?}, {}", all.tap, self.step, all.shape, all.kind()))?;
        [all.to_string()].iter().chain(&all.non_finite()).try_for_each(|text| line(f, 2, text))?;
        let cells = |cells: Vec<String>| cells.iter().map(|cell| format!(" {cell:>10}")).collect::<String>();
        let columns = self.columns.iter().map(|column| format!("[{column}]"));
        writeln!(f, "  position{}", cells(columns.collect()))?;
        for (index, row) in self.rows.iter().enumerate() {
            if self.skips_before(index) {
                writeln!(f, "{:>10}", "...")?;
            }
            writeln!(f, "{:10}{}", row.position, cells(row.values.iter().map(cell).collect()))?;
        }
        Ok(())
    }

    fn llama(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (all, [tokens, width]) = (&self.statistics, self.statistics.shape);
        let (tap, kind) = (escaped(&all.tap), all.precision.unwrap_or_default());
        write!(f, "common_debug_cb_eval: {tap:>24} = ({kind}) {:>10}()", "NONE")?;
        writeln!(f, " = {{{width}, {tokens}, 1, 1}}")?;
        writeln!(f, "    [\n        [")?;
        for (index, row) in self.rows.iter().enumerate() {
            if self.skips_before(index) {
                writeln!(f, "            ..., ")?;
            }
            let mut cells: Vec<String> =
                row.values.iter().map(|value| format!("{:>12}", cell(value))).collect();
            if width > 2 * EDGE {
                cells.insert(EDGE, "   ...".to_owned());
            }
            writeln!(f, "            [{}  ],", cells.join(", "))?;
        }
        writeln!(f, "        ],\n    ]\n    sum = {}", format!("{:.6}", all.sum).to_lowercase())
    }
}
