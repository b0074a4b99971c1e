//! What a command gives back to be printed.

use layerdiff::report::Details;
use layerdiff::{Error, Model, Report, Summary, Verdict};
use serde_json::{Value, json};

/// What a command prints, in both forms.
pub struct Answer {
    pub verdict: Verdict,
    pub text: String,
    pub json: Value,
    /// What stopped an engine part of the way. The rest has the results until then.
    pub error: Option<String>,
    /// For the commands that write reports to files.
    pub summary: Option<Summary>,
}

impl Answer {
    pub fn done(text: String, json: Value) -> Self {
        Self { verdict: Verdict::Pass, text, json, error: None, summary: None }
    }
}

impl<D: Details> From<Report<D>> for Answer {
    fn from(report: Report<D>) -> Self {
        let (mut json, error) = (json!(report), report.error().map(str::to_owned));
        if let Some(error) = &error {
            json["error"] = error.as_str().into();
        }
        let summary = Some((&report).into());
        Self { verdict: report.verdict, text: report.to_string(), json, error, summary }
    }
}

/// Does `work` while the tokenizer loads. Tokens keep their ids if the model has none.
pub fn with_token_text(model: &Model, work: impl FnOnce() -> Result<Report, Error>) -> Result<Answer, Error> {
    std::thread::scope(|scope| {
        let tokenizer = scope.spawn(|| model.tokenizer());
        let mut report = work()?;
        if let Ok(Ok(tokenizer)) = tokenizer.join() {
            report.name_tokens(|id| tokenizer.token_text(id));
        }
        Ok(report.into())
    })
}
