//! A report as the JUnit XML that CI services show.

use super::markup::markup;
use crate::Verdict;
use crate::summary::{Section, Summary};

impl Summary {
    /// A test case for each run. What a run did not judge is a skipped case of its own.
    pub fn junit(&self) -> String {
        let count = |verdict| self.sections.iter().filter(|section| section.verdict == verdict).count();
        let partial = self.sections.iter().filter(|section| !section.left_out.is_empty()).count();
        let (tests, skipped) = (self.sections.len() + partial, count(Verdict::Skipped) + partial);
        let (failures, errors) = (count(Verdict::Fail), count(Verdict::Inconclusive));
        let counts =
            format!(r#"tests="{tests}" failures="{failures}" errors="{errors}" skipped="{skipped}""#);
        let output = Vec::from_iter(self.context().map(|line| markup(line))).join("\n");
        let cases: String = self.sections.iter().map(Section::test_cases).collect();
        format!(
            r#"<?xml version="1.0" encoding="UTF-8"?>
<testsuites {counts}>
<testsuite name="layerdiff" {counts}>
{cases}<system-out>{output}</system-out>
</testsuite>
</testsuites>
"#
        )
    }
}

impl Section {
    fn test_cases(&self) -> String {
        let mut message = self.headline.clone();
        if let (Verdict::Fail, Some(fault)) = (self.verdict, self.faults.first()) {
            let command = fault.reproduce.as_ref().map(|command| format!("reproduce: {command}"));
            let conclusion = fault.conclusions(&self.headline).into_iter().next().or(command);
            message = format!("{}: {}", fault.name(), conclusion.unwrap_or_else(|| fault.place()));
        }
        let mut cases = test_case(&self.name, self.verdict, &message, &self.to_string());
        if !self.left_out.is_empty() {
            let name = format!("{} (not judged)", self.name);
            cases += &test_case(&name, Verdict::Skipped, &self.left_out.join("; "), "");
        }
        cases
    }
}

/// `message` says why it did not pass.
fn test_case(name: &str, verdict: Verdict, message: &str, text: &str) -> String {
    let (message, text) = (markup(message), Vec::from_iter(text.lines().map(markup)).join("\n"));
    let body = match verdict {
        Verdict::Pass => format!("<system-out>{text}</system-out>"),
        Verdict::Fail => format!(r#"<failure message="{message}">{text}</failure>"#),
        Verdict::Inconclusive => format!(r#"<error message="{message}">{text}</error>"#),
        Verdict::Skipped => format!(r#"<skipped message="{message}">{text}</skipped>"#),
    };
    format!("<testcase classname=\"layerdiff\" name=\"{}\">{body}</testcase>\n", markup(name))
}
