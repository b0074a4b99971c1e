//! A report as one page that needs no other file, for a reader who may never have seen layerdiff.

mod answer;
mod figures;
mod glossary;
mod heat_map;
mod reproduce;
mod value_map;
mod values_chart;

use self::reproduce::Reproduction;
use super::markup::markup;
use crate::{Summary, Verdict};

/// The page can fetch nothing, whatever a name in it says.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

impl Summary {
    /// A page that leads with the verdict and its cause, says how to reproduce that, and then draws the errors.
    ///
    /// If a fault's case was saved and is small, the page holds it, and so some weights and activations.
    pub fn html(&self) -> String {
        let (sections, reproduction) = (self.by_verdict(), Reproduction::of(self));
        let answers: String = sections.iter().map(|section| section.answer_html(&reproduction)).collect();
        let cells = heat_map::CELLS / sections.len().max(1);
        let figures: String = sections.iter().map(|section| section.figures_html(cells)).collect();
        let (word, subject, notes) = (self.verdict, markup(&self.subject), items(&self.notes));
        let planted = self.planted.iter().map(|text| format!("<p class=\"planted\">{}</p>\n", markup(text)));
        let (planted, meaning, reproduction) =
            (String::from_iter(planted), meaning(word), reproduction.html());
        let main = format!(
            r##"<h1><span class="verdict {word}">{word}</span> {subject}</h1>
{planted}{answers}{notes}<p class="about">layerdiff tests the arithmetic of programs that run language models. {word} means
that {meaning}. <a href="#terms">The terms on this page</a> are explained at its end.</p>
{reproduction}{figures}"##
        );
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        let (terms, version) = (glossary::html(&main), env!("CARGO_PKG_VERSION"));
        format!(
            r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{word} · layerdiff · {subject}</title>
<style>{style}</style>
</head>
<body>
<main>
{main}{terms}</main>
<footer>Written by layerdiff {version}.</footer>
<script>{script}</script>
</body>
</html>
"#
        )
    }
}

fn meaning(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Fail => "it found a fault",
        Verdict::Pass => "all that it judged is right, and says nothing about the rest",
        Verdict::Inconclusive | Verdict::Skipped => "it proved nothing wrong, but could not judge everything",
    }
}

/// A list, or nothing if there are no `lines`.
fn items<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) -> String {
    let items: String = lines.into_iter().map(|line| format!("<li>{}</li>", markup(line.as_ref()))).collect();
    if items.is_empty() { items } else { format!("<ul>{items}</ul>\n") }
}

/// Terms with what each stands for.
fn definitions<'a>(class: &str, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pair = |(term, text)| format!("<div><dt>{}</dt><dd>{}</dd></div>\n", markup(term), markup(text));
    format!("<dl class=\"{class}\">\n{}</dl>\n", String::from_iter(pairs.into_iter().map(pair)))
}
