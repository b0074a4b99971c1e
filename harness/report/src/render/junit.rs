//! A report as the JUnit XML that CI services show.

use super::markup::markup;
use crate::Verdict;
use crate::summary::{Section, Summary};

struct TestCase {
    name: String,
    /// The element that says why it did not pass, with its message.
    outcome: Option<(&'static str, String)>,
    text: String,
}

impl Summary {
    /// A test case for each run. What a run did not judge is a skipped case of its own.
    pub fn junit(&self) -> String {
        let cases = Vec::from_iter(self.sections.iter().flat_map(Section::cases));
        let count = |kind| {
            cases.iter().filter(|case| case.outcome.as_ref().is_some_and(|outcome| outcome.0 == kind)).count()
        };
        let counts = format!(
            r#"tests="{}" failures="{}" errors="{}" skipped="{}""#,
            cases.len(),
            count("failure"),
            count("error"),
            count("skipped")
        );
        let output = Vec::from_iter(self.context().map(|line| markup(line))).join("\n");
        let cases: String = cases.iter().map(TestCase::element).collect();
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
    fn cases(&self) -> impl Iterator<Item = TestCase> {
        let first = self.faults.first().map(|fault| {
            let conclusion = fault
                .conclusions()
                .chain(fault.command.iter().map(|command| format!("reproduce: {command}")))
                .next();
            format!("{}: {}", fault.tap, conclusion.as_ref().unwrap_or(&fault.place))
        });
        let outcome = match self.verdict {
            Verdict::Pass => None,
            Verdict::Fail => Some(("failure", first.unwrap_or_else(|| self.headline.clone()))),
            Verdict::Inconclusive => Some(("error", self.headline.clone())),
            Verdict::Skipped => Some(("skipped", self.headline.clone())),
        };
        let left_out = (!self.left_out.is_empty()).then(|| TestCase {
            name: format!("{} (not judged)", self.name),
            outcome: Some(("skipped", self.left_out.join("; "))),
            text: String::new(),
        });
        [TestCase { name: self.name.clone(), outcome, text: self.to_string() }].into_iter().chain(left_out)
    }
}

impl TestCase {
    fn element(&self) -> String {
        let (name, text) = (markup(&self.name), lines(&self.text));
        let body = match &self.outcome {
            Some((kind, message)) => format!(r#"<{kind} message="{}">{text}</{kind}>"#, markup(message)),
            None => format!("<system-out>{text}</system-out>"),
        };
        format!("<testcase classname=\"layerdiff\" name=\"{name}\">{body}</testcase>\n")
    }
}

fn lines(text: &str) -> String {
    Vec::from_iter(text.lines().map(markup)).join("\n")
}
