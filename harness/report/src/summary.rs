//! What a report says, as words and figures that any of its forms can show.

use std::fmt;

use crate::{Fault, Token, Verdict};

/// A report, ready to be written as HTML, JUnit XML or Markdown.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The worst verdict of any section.
    pub verdict: Verdict,
    /// What was run.
    pub subject: String,
    /// One for each run.
    pub sections: Vec<Section>,
    /// What bears on every section.
    pub notes: Vec<String>,
    /// Says that a fault was planted on purpose, if one was.
    pub planted: Option<String>,
    /// How the program was started, if the program made this report.
    pub invocation: Option<Invocation>,
}

/// A command line, without what may be private in it.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// Quoted for a shell.
    pub command: String,
    /// What it lacks, such as `the value of --prompt`.
    pub left_out: Vec<String>,
    /// The name of the page's own file.
    pub page: Option<String>,
}

/// One engine's run. It prints as the answer that a terminal leads with.
#[derive(Clone, Debug, Default)]
pub struct Section {
    /// Stays the same from run to run, for CI to follow.
    pub name: String,
    /// The run's verdict.
    pub verdict: Verdict,
    /// What follows the verdict's word.
    pub headline: String,
    /// The same in more words, where a page has room for them.
    pub page_headline: Option<String>,
    /// The faults and doubts that are spelled out.
    pub faults: Vec<Fault>,
    /// Lines that follow the faults.
    pub remarks: Vec<String>,
    /// What was not judged, and so has not passed.
    pub left_out: Vec<String>,
    /// The run's warnings.
    pub notes: Vec<String>,
    /// What the verdict covers, each part under a title such as `layers`. A page lists it.
    pub covered: Vec<(&'static str, String)>,
    /// The errors of its layers or taps.
    pub table: ErrorTable,
    /// What the run predicts, if it has logits.
    pub top: Option<TopTokens>,
}

/// Relative errors, with a row for each layer or tap.
#[derive(Clone, Debug, Default)]
pub struct ErrorTable {
    /// What the figures mean.
    pub caption: &'static str,
    /// The heading of each column.
    pub columns: Vec<&'static str>,
    /// Columns of text that come before those: each one's heading, and its text in each row.
    pub text_columns: Vec<(&'static str, Vec<String>)>,
    /// How to read the heat maps.
    pub map_caption: &'static str,
    /// The title of each heat map, which draws an error of every row at every token.
    pub maps: Vec<&'static str>,
    /// The step and the position of each token in those.
    pub places: Vec<(usize, usize)>,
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
    /// For each heat map, the error of each token: infinite for a NaN, and NaN or missing where it is not known.
    pub by_token: Vec<Vec<f32>>,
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
    /// Says that the run is inconclusive, so that no earlier run's report is taken for this one's.
    pub fn of_error(error: &dyn fmt::Display) -> Self {
        // An engine's last lines of stderr may follow the first.
        let error = error.to_string();
        let mut lines = error.lines();
        let headline = format!("could not run: {}", lines.next().unwrap_or_default());
        let remarks = lines.map(|line| line.trim().to_owned()).collect();
        let section = Section { name: "run".to_owned(), headline, remarks, ..Section::default() };
        Self { subject: "no result".to_owned(), sections: vec![section], ..Self::default() }
    }

    /// What was run, and what bears on all of it.
    pub(crate) fn context(&self) -> impl Iterator<Item = &String> {
        [&self.subject].into_iter().chain(&self.planted).chain(&self.notes)
    }

    /// The worst first.
    pub(crate) fn by_verdict(&self) -> Vec<&Section> {
        let mut sections = Vec::from_iter(&self.sections);
        sections.sort_by_key(|section| std::cmp::Reverse(section.verdict));
        sections
    }
}

impl Section {
    /// What follows the faults.
    pub(crate) fn footnotes(&self) -> impl Iterator<Item = &String> {
        self.remarks.iter().chain(&self.left_out).chain(&self.notes)
    }
}
