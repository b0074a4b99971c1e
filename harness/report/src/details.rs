//! Puts a run into words: its verdict, faults and gaps, and then what its command adds through [`Details`].

use std::fmt::{self, Debug, Formatter};

use serde::Serialize;

use crate::summary::Section;
use crate::wording::{COLUMNS, LISTED, count, list, titled};
use crate::{Gap, Run, Token, Verdict};

/// The figures that one kind of command adds to each run of its report, and their words.
pub trait Details: Clone + Debug + Default + Serialize {
    /// What the command was given. It prints as the report's title.
    type Subject: Clone + Debug + Serialize + fmt::Display;

    /// What a run that passed or failed says in its first line.
    fn outcome(run: &Run<Self>) -> String;

    /// Adds remarks and figures to the answer for one run.
    fn add_to(_section: &mut Section, _run: &Run<Self>, _subject: &Self::Subject) {}

    /// The tokens that these figures mention, so that they can be given their text.
    fn tokens_mut(&mut self) -> Vec<&mut Token> {
        Vec::new()
    }

    /// Prints the figures that follow the answers in a terminal.
    fn print(_runs: &[Run<Self>], _subject: &Self::Subject, _f: &mut Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl<D: Details> Run<D> {
    /// The answer for this run, in words.
    pub fn section(&self, subject: &D::Subject) -> Section {
        let has_passed = self.verdict == Verdict::Pass;
        let (outcome, covered) = (D::outcome(self), self.coverage.phrase());
        let headline = match &self.reason {
            None if has_passed => format!("{}: {outcome}", self.engine),
            reason => format!("{}: {}", self.full_name(), reason.as_ref().unwrap_or(&outcome)),
        };
        let name = self.engine.clone();
        let mut section = Section { name, verdict: self.verdict, headline, ..Section::default() };
        if has_passed && !covered.is_empty() {
            // The first line of a pass always says what it covers. The outcome moves down if there is no room.
            let whole = format!("{}; {covered}", section.headline);
            if whole.chars().count() + "PASS  ".len() <= COLUMNS {
                section.headline = whole;
            } else {
                section.remarks.push(std::mem::replace(&mut section.headline, covered));
            }
        }
        if has_passed {
            section.remarks.extend(self.device.iter().map(|device| format!("device: {device}")));
            let ops = titled("ops", self.coverage.named_ops());
            section.remarks.extend(ops.filter(|_| self.coverage.has_many_ops()));
        }
        // A broken kernel is wrong in every layer and format, so only the first faults are spelled out.
        let has_shrunk = self.faults.iter().any(|fault| fault.shrunk_to.is_some());
        for (title, faults) in [("also wrong", &self.faults), ("also unclear", &self.doubts)] {
            let mut more = Vec::new();
            for (index, fault) in faults.iter().enumerate() {
                let is_detailed = if has_shrunk { fault.shrunk_to.is_some() } else { index < LISTED };
                if is_detailed { section.faults.push(fault.clone()) } else { more.push(&fault.tap) }
            }
            section.remarks.extend(titled(title, list(&more)));
        }
        section.remarks.extend(titled("allowed", self.allow.join(", ")));
        section.covered = covered_in_full(self);
        section.left_out = left_out(self);
        section.notes = first_few(&self.warnings, "note", "more note");
        D::add_to(&mut section, self, subject);
        section
    }
}

/// What a run's verdict covers, and on what it ran.
fn covered_in_full<D>(run: &Run<D>) -> Vec<(&'static str, String)> {
    let device = run.device.as_ref().map(|device| match run.coverage.gpu {
        Some(true) => format!("{device}, which is a GPU"),
        Some(false) => format!("{device}, which is no GPU: everything ran on the processor"),
        None => device.clone(),
    });
    let parts = device.map(|device| ("device", device)).into_iter().chain(run.coverage.in_full());
    parts.filter(|_| run.judged > 0).collect()
}

/// The first few of `lines`, each after `title`, and a line that counts the rest as `noun`.
fn first_few(lines: &[String], title: &str, noun: &str) -> Vec<String> {
    let rest = (lines.len() > LISTED).then(|| format!("--json has {}", count(lines.len() - LISTED, noun)));
    lines.iter().take(LISTED).map(|line| format!("{title}: {line}")).chain(rest).collect()
}

/// What was not judged, apart from the gap that the headline gives.
fn left_out<D>(run: &Run<D>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut taps = &run.unjudged[..];
    if run.verdict != Verdict::Fail {
        let gaps = run.gaps.iter().map(Gap::sentence).filter(|gap| Some(gap) != run.reason.as_ref());
        lines = first_few(&Vec::from_iter(gaps), "also", "more gap");
        taps = &taps[run.gaps.iter().map(|gap| gap.taps.len()).sum()..];
    }
    lines.extend(titled("not judged", list(taps)));
    lines.extend(titled("ignored", list(&run.ignored)));
    lines
}
