//! What a report says, as words and figures that any of its forms can show.

use std::fmt;

use crate::{Picture, Token, Verdict};

/// A report, ready to be written as HTML, JUnit XML or Markdown.
#[derive(Clone, Debug)]
pub struct Summary {
    /// The worst verdict of any section.
    pub verdict: Verdict,
    /// What was run.
    pub subject: String,
    /// One for each run.
    pub sections: Vec<Section>,
    /// What bears on every section.
    pub notes: Vec<String>,
}

/// One engine's run. It prints as the answer that a terminal leads with.
#[derive(Clone, Debug)]
pub struct Section {
    /// Stays the same from run to run, for CI to follow.
    pub name: String,
    /// The run's verdict.
    pub verdict: Verdict,
    /// What follows the verdict's word.
    pub headline: String,
    /// The faults and doubts that are spelled out.
    pub faults: Vec<FaultText>,
    /// Lines that follow the faults.
    pub remarks: Vec<String>,
    /// What was not judged, and so has not passed.
    pub left_out: Vec<String>,
    /// The run's warnings.
    pub notes: Vec<String>,
    /// The errors of its layers or taps.
    pub table: ErrorTable,
    /// Each has the rows of `table`, and a column for each of the `places`.
    pub maps: Vec<ErrorMap>,
    /// The step and the position of each token.
    pub places: Vec<(usize, usize)>,
    /// What the run predicts, if it has logits.
    pub top: Option<TopTokens>,
}

/// A fault or a doubt, in words.
#[derive(Clone, Debug, Default)]
pub struct FaultText {
    /// The wrong tensor.
    pub tap: String,
    /// Its op, step and position.
    pub place: String,
    /// What shows that it is wrong.
    pub evidence: Vec<String>,
    /// The known mistakes that fit.
    pub causes: Vec<String>,
    /// What to do next.
    pub advice: Vec<String>,
    /// The command that reproduces it.
    pub command: Option<String>,
    /// With the unit of its errors.
    pub picture: Option<(Picture, &'static str)>,
}

/// Relative errors, with a row for each layer or tap.
#[derive(Clone, Debug, Default)]
pub struct ErrorTable {
    /// What the figures mean.
    pub caption: &'static str,
    /// The heading of each column.
    pub columns: Vec<&'static str>,
    /// In graph order.
    pub rows: Vec<ErrorRow>,
}

/// One line of an [`ErrorTable`].
#[derive(Clone, Debug)]
pub struct ErrorRow {
    /// The layer or tap.
    pub name: String,
    /// Whether it has a fault.
    pub is_wrong: bool,
    /// One for each column.
    pub errors: Vec<Option<f64>>,
}

/// An error is infinite for a NaN, and NaN or missing where it is not known.
#[derive(Clone, Debug)]
pub struct ErrorMap {
    /// Which error is drawn.
    pub title: &'static str,
    /// The error of each token, for each row of the table.
    pub rows: Vec<Vec<f32>>,
}

/// What each of some engines predicts after one position.
#[derive(Clone, Debug)]
pub struct TopTokens {
    /// The position whose logits these are.
    pub position: usize,
    /// Each engine's name and its best tokens.
    pub lists: Vec<(String, Vec<Token>)>,
    /// How well they agree.
    pub remark: Option<String>,
}

impl Summary {
    /// Says that there is no verdict, so that no earlier run's report is taken for this one's.
    pub fn of_error(error: &dyn fmt::Display) -> Self {
        // An engine's last lines of stderr may follow the first.
        let error = error.to_string();
        let mut lines = error.lines();
        let headline = format!("could not run: {}", lines.next().unwrap_or_default());
        let mut section = Section::new("run", Verdict::Inconclusive, headline);
        section.remarks.extend(lines.map(|line| line.trim().to_owned()));
        Self {
            verdict: section.verdict,
            subject: "no result".to_owned(),
            sections: vec![section],
            notes: Vec::new(),
        }
    }

    /// The answer.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// What was run, and what bears on all of it.
    pub(crate) fn context(&self) -> impl Iterator<Item = &String> {
        [&self.subject].into_iter().chain(&self.notes)
    }

    /// The worst first.
    pub(crate) fn by_verdict(&self) -> Vec<&Section> {
        let mut sections = Vec::from_iter(&self.sections);
        sections.sort_by_key(|section| std::cmp::Reverse(section.verdict));
        sections
    }
}

impl Section {
    /// A section with only its first line.
    pub(crate) fn new(name: &str, verdict: Verdict, headline: String) -> Self {
        Self {
            name: name.to_owned(),
            verdict,
            headline,
            faults: Vec::new(),
            remarks: Vec::new(),
            left_out: Vec::new(),
            notes: Vec::new(),
            table: ErrorTable::default(),
            maps: Vec::new(),
            places: Vec::new(),
            top: None,
        }
    }

    /// What follows the faults.
    pub(crate) fn footnotes(&self) -> impl Iterator<Item = &String> {
        self.remarks.iter().chain(&self.left_out).chain(&self.notes)
    }
}

impl FaultText {
    pub(crate) fn conclusions(&self) -> impl Iterator<Item = String> {
        self.causes.iter().map(|cause| format!("consistent with: {cause}")).chain(self.advice.iter().cloned())
    }
}

impl ErrorTable {
    /// The columns that have any figure.
    pub(crate) fn filled(&self) -> Vec<usize> {
        (0..self.columns.len())
            .filter(|&column| self.rows.iter().any(|row| row.errors[column].is_some()))
            .collect()
    }
}

impl TopTokens {
    pub(crate) fn ranks(&self) -> usize {
        self.lists.iter().map(|(_, top)| top.len()).max().unwrap_or(0)
    }
}
