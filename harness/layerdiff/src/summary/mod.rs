//! What any report says, in words and figures, and its forms for a browser and for CI.

mod heat_map;
mod html;
mod junit;
mod markdown;
mod values_chart;

use std::fmt::{self, Formatter};

use layerdiff_judge::Picture;

use crate::wording::{LISTED, count, escaped, line};
use crate::{Token, Verdict};

/// Starts a piece of advice that is a command. It is never wrapped, so that it can be copied.
pub(crate) const REPRODUCE: &str = "reproduce: ";

/// A report, ready to be written as HTML, JUnit XML or Markdown.
///
/// ```
/// use layerdiff::{Check, Cpu, Model, Summary};
///
/// let report = Check::new(&Model::builtin()).inject("rope-adjacent-pairs@2".parse()?).run(Cpu)?;
/// assert!(Summary::from(&report).html().contains("model.layers.2.self_attn.q_rope"));
/// # Ok::<(), layerdiff::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Summary {
    pub(crate) verdict: Verdict,
    /// What was run.
    pub(crate) subject: String,
    pub(crate) sections: Vec<Section>,
    /// What bears on every section.
    pub(crate) notes: Vec<String>,
}

/// One engine's run. It prints as the answer that a terminal leads with.
#[derive(Clone, Debug)]
pub struct Section {
    /// Stays the same from run to run, for CI to follow.
    pub(crate) name: String,
    pub(crate) verdict: Verdict,
    /// What follows the verdict's word.
    pub(crate) headline: String,
    pub(crate) findings: Vec<Finding>,
    pub(crate) remarks: Vec<String>,
    /// What was not judged, and so has not passed.
    pub(crate) left_out: Vec<String>,
    pub(crate) notes: Vec<String>,
    pub(crate) table: Table,
    /// Each has the rows of `table`, and a column for each of the `places`.
    pub(crate) maps: Vec<ErrorMap>,
    /// The step and the position of each token.
    pub(crate) places: Vec<(usize, usize)>,
    pub(crate) top: Option<TopTokens>,
}

/// A fault, or something that looks like one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Finding {
    pub tap: String,
    pub place: String,
    pub evidence: Vec<String>,
    pub causes: Vec<String>,
    pub advice: Vec<String>,
    /// With the unit of its errors.
    pub picture: Option<(Picture, &'static str)>,
}

/// Relative errors, with a row for each layer or tap.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    pub caption: &'static str,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug)]
pub(crate) struct Row {
    pub name: String,
    pub is_wrong: bool,
    /// One for each column.
    pub errors: Vec<Option<f64>>,
}

/// An error is infinite for a NaN, and NaN or missing where it is not known.
#[derive(Clone, Debug)]
pub(crate) struct ErrorMap {
    pub title: &'static str,
    pub rows: Vec<Vec<f32>>,
}

/// What each of some engines predicts after one position.
#[derive(Clone, Debug)]
pub(crate) struct TopTokens {
    pub position: usize,
    pub lists: Vec<(String, Vec<Token>)>,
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
    fn context(&self) -> impl Iterator<Item = &String> {
        [&self.subject].into_iter().chain(&self.notes)
    }

    /// The worst first.
    fn by_verdict(&self) -> Vec<&Section> {
        let mut sections = Vec::from_iter(&self.sections);
        sections.sort_by_key(|section| std::cmp::Reverse(section.verdict));
        sections
    }
}

impl Section {
    pub(crate) fn new(name: &str, verdict: Verdict, headline: String) -> Self {
        Self {
            name: name.to_owned(),
            verdict,
            headline,
            findings: Vec::new(),
            remarks: Vec::new(),
            left_out: Vec::new(),
            notes: Vec::new(),
            table: Table::default(),
            maps: Vec::new(),
            places: Vec::new(),
            top: None,
        }
    }

    /// Adds the first few of `warnings`.
    pub(crate) fn note(&mut self, warnings: &[String]) {
        self.notes.extend(warnings.iter().take(LISTED).map(|warning| format!("note: {warning}")));
        if warnings.len() > LISTED {
            self.notes.push(format!("--json has {}", count(warnings.len() - LISTED, "more note")));
        }
    }

    /// What follows the findings.
    fn footnotes(&self) -> impl Iterator<Item = &String> {
        self.remarks.iter().chain(&self.left_out).chain(&self.notes)
    }
}

impl Finding {
    fn conclusions(&self) -> impl Iterator<Item = String> {
        self.causes.iter().map(|cause| format!("consistent with: {cause}")).chain(self.advice.iter().cloned())
    }
}

impl Table {
    /// The columns that have any figure.
    fn filled(&self) -> Vec<usize> {
        (0..self.columns.len())
            .filter(|&column| self.rows.iter().any(|row| row.errors[column].is_some()))
            .collect()
    }
}

impl TopTokens {
    fn ranks(&self) -> usize {
        self.lists.iter().map(|(_, top)| top.len()).max().unwrap_or(0)
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        line(f, 0, &format!("{}  {}", self.verdict.word(), self.headline))?;
        for finding in &self.findings {
            line(f, 2, &format!("{}   {}", finding.tap, finding.place))?;
            finding.evidence.iter().cloned().chain(finding.conclusions()).try_for_each(|text| {
                if text.starts_with(REPRODUCE) {
                    writeln!(f, "    {}", escaped(&text))
                } else {
                    line(f, 4, &text)
                }
            })?;
        }
        self.footnotes().try_for_each(|text| line(f, 2, text))
    }
}

/// Text that stays text in an element or a quoted attribute, of HTML or of XML.
fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    entities.iter().fold(escaped(text), |text, (plain, entity)| text.replace(*plain, entity))
}
