//! The report on weights as a terminal shows it.

use std::fmt::{self, Formatter};

use super::{WeightFinding, WeightsReport};
use crate::Verdict;
use crate::wording::{count, figure, line, list};

/// Findings that are spelled out. A wrong conversion is wrong in every layer, so the rest are only named.
const DETAILED: usize = 6;

impl fmt::Display for WeightsReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let summary = match self.verdict {
            Verdict::Fail => count(self.faults.len(), "fault"),
            Verdict::Pass => "no fault".to_owned(),
            _ => "most tensors could not be checked; no fault".to_owned(),
        };
        let word = self.verdict.word();
        line(
            f,
            0,
            &format!("{word}  {}: {summary} in {}", self.models.join(" and "), count(self.checked, "tensor")),
        )?;
        findings(f, "", &self.faults)?;
        findings(f, "note: ", &self.warnings)?;
        if !self.unchecked.is_empty() {
            line(f, 2, &format!("not checked: {}", list(&self.unchecked)))?;
        }
        if let Some((noise, tensor)) = &self.largest_noise {
            line(
                f,
                2,
                &format!(
                    "the largest difference that is only rounding or quantization is {}, in {tensor}",
                    figure(*noise)
                ),
            )?;
        }
        self.formats.iter().try_for_each(|(format, &(tensors, values))| {
            line(f, 2, &format!("{format}: {}, {}", count(tensors, "tensor"), count(values, "value")))
        })
    }
}

fn findings(f: &mut Formatter<'_>, prefix: &str, findings: &[WeightFinding]) -> fmt::Result {
    for finding in findings.iter().take(DETAILED) {
        line(f, 2, &format!("{prefix}{}: {}", finding.tensor, finding.text))?;
        finding
            .causes
            .iter()
            .try_for_each(|cause| line(f, 4, &format!("consistent with: {}", cause.text)))?;
    }
    let more: Vec<&str> = findings.iter().skip(DETAILED).map(|finding| finding.tensor.as_str()).collect();
    if more.is_empty() { Ok(()) } else { line(f, 2, &format!("{prefix}also {}", list(&more))) }
}
