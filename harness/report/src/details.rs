//! Puts a run into words: its verdict, faults and gaps, and then what its command adds through [`Details`].

use std::fmt::{self, Debug, Formatter};

use serde::Serialize;

use crate::summary::{FaultText, Section};
use crate::wording::{COLUMNS, LISTED, count, figure, grouped, list, number, titled};
use crate::{Fault, Gap, Run, Symptom, Token, Verdict, WorstElement};

/// An element that is off by fewer of its scales than this is not why its op failed.
const MIN_RATIO: f64 = 6.0;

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
        let mut section = Section::new(&self.engine, self.verdict, headline);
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
            section
                .remarks
                .extend(titled("ops", self.coverage.named_ops()).filter(|_| self.coverage.has_many_ops()));
        }
        // A broken kernel is wrong in every layer and format, so only the first faults are spelled out.
        let has_shrunk = self.faults.iter().any(|fault| fault.shrunk_to.is_some());
        for (title, faults) in [("also wrong", &self.faults), ("also unclear", &self.doubts)] {
            let is_detailed = |&(index, fault): &(usize, &Fault)| {
                if has_shrunk { fault.shrunk_to.is_some() } else { index < LISTED }
            };
            let (detailed, more): (Vec<_>, Vec<_>) = faults.iter().enumerate().partition(is_detailed);
            section
                .faults
                .extend(detailed.into_iter().map(|(_, fault)| fault_text(fault, &section.headline)));
            section
                .remarks
                .extend(titled(title, list(&Vec::from_iter(more.iter().map(|(_, fault)| &fault.tap)))));
        }
        section.remarks.extend(titled("allowed", self.allow.join(", ")));
        section.left_out = left_out(self);
        section.notes = first_few(&self.warnings, "note", "more note");
        D::add_to(&mut section, self, subject);
        section
    }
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

/// A fault in words. What `headline` has said is not said again.
fn fault_text(fault: &Fault, headline: &str) -> FaultText {
    let op = match (&*fault.op, fault.missing_taps.is_empty()) {
        ("", _) => String::new(),
        (op, true) => format!("{op}, "),
        (op, false) => format!("{op} or an unrecorded op before it, "),
    };
    let place = format!("{op}step {}, from position {}", fault.step, fault.position);
    let worst = fault.worst.as_ref();
    // Only an op that was replayed has a scale, and can be tried under the known mistakes.
    let was_replayed = worst.is_some_and(|worst| !worst.ratio.is_nan());
    let evidence = [
        size(fault),
        worst.map(|worst| element(worst, fault)),
        (!fault.pattern.is_empty()).then(|| format!("pattern: {}", fault.pattern)),
        titled("fewest steps that break it", fault.set_up.join(", ")),
    ];
    let saved = fault.case.as_ref().filter(|_| fault.stage.is_none()).map(|path| format!("case: {path}"));
    let advice = [
        (was_replayed && fault.causes.is_empty() && fault.doubt.is_none())
            .then(|| "no known mistake fits".to_owned()),
        fault
            .doubt
            .as_ref()
            .filter(|doubt| !headline.ends_with(*doubt))
            .map(|doubt| format!("no proof: {doubt}")),
        titled("to narrow it, record", list(&fault.missing_taps)),
        fault.shrunk_to.as_ref().map(|case| format!("shrunk to: {case}")),
        saved.filter(|_| fault.reproduce.is_none()),
    ];
    let unit = if was_replayed { "times what rounding explains" } else { "error over the token's RMS" };
    let causes = fault.causes.iter().map(|cause| cause.text.clone());
    FaultText {
        tap: fault.tap.clone(),
        place: fault.found_in.clone().unwrap_or(place),
        evidence: evidence.into_iter().flatten().collect(),
        causes: causes.filter(|cause| Some(cause) != fault.doubt.as_ref()).collect(),
        advice: advice.into_iter().flatten().collect(),
        command: fault.reproduce.clone(),
        picture: fault.picture.as_deref().map(|picture| (picture.clone(), unit)),
    }
}

/// How far two runs are apart, and in which case of a bisection.
fn size(fault: &Fault) -> Option<String> {
    let what = match (fault.symptom, fault.error.zip(fault.limit)) {
        (Some(Symptom::Nan), _) => "NaN".to_owned(),
        (Some(Symptom::Inf), _) => "Inf".to_owned(),
        (Some(Symptom::Bits), _) => "the first bits that differ".to_owned(),
        (Some(Symptom::Collapse), _) => "the probe collapses to one repeated token".to_owned(),
        (_, Some((f64::INFINITY, _))) => "only one run has NaN or Inf here".to_owned(),
        (_, Some((error, _))) if error > f32::MAX.into() => "a token is all zeros in one run only".to_owned(),
        (_, Some((error, limit))) => format!("relative error {}, past {}", figure(error), figure(limit)),
        (symptom, None) => symptom.map(|_| "a mismatch".to_owned())?,
    };
    Some(match fault.stage.zip(fault.case.as_ref()) {
        Some((_, case)) if fault.doubt.is_some() => format!("case \"{case}\": {what}"),
        Some((stage, case)) => format!("stage {stage}, case \"{case}\": {what}"),
        None => what,
    })
}

fn element(worst: &WorstElement, fault: &Fault) -> String {
    let times = match worst.ratio {
        ratio @ MIN_RATIO..10.0 => Some(format!("{ratio:.1}")),
        ratio @ 10.0..1e9 => Some(grouped(ratio as usize)),
        _ => None,
    };
    let ratio = times.map(|times| format!(", {times} times what {} rounding explains", fault.precision));
    let (got, expected) = (number(worst.got.into()), number(worst.expected));
    let (position, column) = (worst.position, worst.column);
    format!(
        "worst element [{position}, {column}]: got {got}, expected {expected}{}",
        ratio.unwrap_or_default()
    )
}
