//! Says in which rows and heads a model holds.

use std::collections::BTreeSet;

use layerdiff_core::Row;
use layerdiff_report::wording::numbered;

use crate::ops::shared::by_head::RowHead;

/// Some heads of some rows.
pub(super) struct Scope {
    /// The words that start a finding, such as `in steps of one token, `. There are none if it holds everywhere.
    pub prefix: String,
    /// How many values it takes to state.
    pub free: usize,
    rows: Vec<bool>,
    heads: Option<BTreeSet<usize>>,
}

impl Scope {
    pub fn holds(&self, at: RowHead) -> bool {
        self.rows[at.row] && self.heads.as_ref().is_none_or(|heads| heads.contains(&at.head))
    }
}

/// The simplest scope that has all of `inside`, which is in the order of the run, and nothing of `outside`.
pub(super) fn between(rows: &[Row], inside: &[RowHead], outside: &[RowHead]) -> Option<Scope> {
    let of_inside =
        |what: fn(&Row) -> usize| BTreeSet::from_iter(inside.iter().map(|at| what(&rows[at.row])));
    let (steps, positions) = (of_inside(|row| row.step), of_inside(|row| row.position));
    let first = *positions.first()?;
    let place = |row: &Row| row.step_end() - row.position;
    let has = |test: &dyn Fn(&Row) -> bool| Vec::from_iter(rows.iter().map(test));
    let by_rows = [
        (0, None, has(&|_| true)),
        (1, Some("in steps of one token".to_owned()), has(&|row| row.step_width == 1)),
        (1, Some("after the first step".to_owned()), has(&|row| row.step > 0)),
        (1, Some("in steps of several tokens".to_owned()), has(&|row| row.step_width > 1)),
        (2, Some(format!("in {}", numbered("step", steps.clone()))), has(&|row| steps.contains(&row.step))),
        (2, Some(format!("from position {first} on")), has(&|row| row.position >= first)),
        (2, Some("for a step's first token".to_owned()), has(&|row| row.position == row.step_start)),
        (2, Some("for a step's last token".to_owned()), has(&|row| place(row) == 1)),
        (
            3,
            Some(format!("at {}", numbered("position", positions.clone()))),
            has(&|row| positions.contains(&row.position)),
        ),
    ];
    let heads = BTreeSet::from_iter(inside.iter().map(|at| at.head));
    let scopes = by_rows.iter().flat_map(|(free, words, rows)| {
        [None, Some(heads.clone())].map(|heads| {
            let of_heads = heads.clone().map(|heads| format!("in {}", numbered("head", heads)));
            let prefix = words.iter().chain(&of_heads).map(|words| format!("{words}, ")).collect();
            Scope { prefix, free: free + usize::from(heads.is_some()), rows: rows.clone(), heads }
        })
    });
    let separates = |scope: &Scope| {
        inside.iter().all(|&at| scope.holds(at)) && !outside.iter().any(|&at| scope.holds(at))
    };
    scopes.filter(separates).min_by_key(|scope| scope.free)
}
