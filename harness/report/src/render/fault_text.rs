//! A fault in words, for every form of a report.

use crate::wording::{figure, grouped, list, number, titled};
use crate::{Fault, Symptom, WorstElement};

/// An element that is off by fewer of its scales than this is not why its op failed.
const MIN_RATIO: f64 = 6.0;

/// How much room a form of the report has for words.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    /// A line of a terminal.
    Line,
    /// A page, whose reader may not know the short forms.
    Page,
}

impl Fault {
    /// Its op, step and position, or else the case or checkpoint that it was found in.
    pub(super) fn place(&self) -> String {
        let op = match (&*self.op, self.missing_taps.is_empty()) {
            ("", _) => String::new(),
            (op, true) => format!("{op}, "),
            (op, false) => format!("{op} or an unrecorded op before it, "),
        };
        let sequence = self.sequence.map(|sequence| format!("sequence {sequence}, ")).unwrap_or_default();
        self.found_in
            .clone()
            .unwrap_or(format!("{op}step {}, {sequence}from position {}", self.step, self.position))
    }

    /// The lines that show that it is wrong.
    pub(super) fn signs(&self, room: Room) -> impl Iterator<Item = String> {
        let worst = self.worst.as_ref().map(|worst| element(worst, self, room));
        let set_up = titled("fewest steps that break it", self.set_up.join(", "));
        [size(self, room), worst, titled("pattern", self.pattern.clone()), set_up].into_iter().flatten()
    }

    /// The known mistakes that fit, what was measured, and what to do next. A doubt that `headline` has given is not given again.
    pub(super) fn conclusions(&self, headline: &str) -> Vec<String> {
        let causes = self.causes.iter().filter(|cause| Some(&cause.text) != self.doubt.as_ref());
        let mut lines = Vec::from_iter(causes.map(|cause| format!("consistent with: {}", cause.text)));
        lines.extend(self.observed.iter().map(|observed| format!("observed: {}", observed.text)));
        lines.extend(self.search.clone());
        match &self.doubt {
            Some(doubt) if !headline.ends_with(doubt) => lines.push(format!("no proof: {doubt}")),
            None if self.was_replayed() && lines.is_empty() => lines.push("no known mistake fits".to_owned()),
            _ => {}
        }
        lines.extend(titled("to narrow it, record", list(&self.missing_taps)));
        lines.extend(self.shrunk_to.iter().map(|case| format!("shrunk to: {case}")));
        let saved = self.case.as_ref().filter(|_| self.stage.is_none() && self.reproduce.is_none());
        lines.extend(saved.map(|path| format!("case: {path}")));
        lines
    }

    /// Only an op that was replayed has a scale, and can be tried under the known mistakes.
    pub(super) fn was_replayed(&self) -> bool {
        self.worst.as_ref().is_some_and(|worst| !worst.ratio.is_nan())
    }
}

/// How far the worst token is off, and in which case of a bisection.
fn size(fault: &Fault, room: Room) -> Option<String> {
    let what = match (fault.symptom, fault.error.zip(fault.limit)) {
        (Some(Symptom::Nan), _) => "NaN".to_owned(),
        (Some(Symptom::Inf), _) => "Inf".to_owned(),
        (Some(Symptom::Bits), _) => "the first bits that differ".to_owned(),
        (Some(Symptom::Collapse), _) => "the probe collapses to one repeated token".to_owned(),
        (_, Some((f64::INFINITY, _))) => "only one run has NaN or Inf here".to_owned(),
        (_, Some((error, _))) if error > f32::MAX.into() => "a token is all zeros in one run only".to_owned(),
        (symptom, Some((error, limit))) if room == Room::Page => {
            let token = if symptom.is_some() { "first wrong" } else { "worst" };
            let (error, limit) = (figure(error), figure(limit));
            format!("relative error {error} in the {token} token, where a single token's limit is {limit}")
        }
        (_, Some((error, limit))) => format!("relative error {}, past {}", figure(error), figure(limit)),
        // The pattern gives a NaN, and the error of a weight.
        (symptom, None) => match fault.error.filter(|error| error.is_finite()) {
            Some(error) if symptom.is_some() || fault.worst.is_some() => {
                format!("relative error {} in the worst token", figure(error))
            }
            _ => symptom.map(|_| "a mismatch".to_owned())?,
        },
    };
    Some(match fault.stage.zip(fault.case.as_ref()) {
        Some((_, case)) if fault.doubt.is_some() => format!("case \"{case}\": {what}"),
        Some((stage, case)) => format!("stage {stage}, case \"{case}\": {what}"),
        None => what,
    })
}

fn element(worst: &WorstElement, fault: &Fault, room: Room) -> String {
    let (got, expected) = (number(worst.got.into()), number(worst.expected));
    let place = match room {
        Room::Line => format!("[{}, {}]", worst.position, worst.column),
        Room::Page => format!("at position {}, column {}", worst.position, worst.column),
    };
    let text = format!("worst element {place}: got {got}, expected {expected}");
    let times = match worst.ratio {
        ratio @ MIN_RATIO..10.0 => format!("{ratio:.1}"),
        ratio @ 10.0..1e9 => grouped(ratio as usize),
        _ => return text,
    };
    format!("{text}, {times} times what {} rounding explains", fault.precision)
}
