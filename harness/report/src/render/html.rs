//! A report as one page that needs no other file.

use super::markup::markup;
use super::{heat_map, values_chart};
use crate::summary::{ErrorTable, FaultText, Section, Summary, TopTokens};
use crate::wording::{figure, token};

/// The page can fetch nothing, whatever a name in it says.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

impl Summary {
    /// A page that leads with the verdict and its cause, and then draws the errors.
    pub fn html(&self) -> String {
        let sections = self.by_verdict();
        let answers: String = sections.iter().map(|section| section.answer_html()).collect();
        let cells = heat_map::CELLS / sections.len().max(1);
        let figures: String = sections.iter().map(|section| section.figures_html(cells)).collect();
        let (word, subject, notes) = (self.verdict.word(), markup(&self.subject), items(&self.notes));
        let (style, script, version) =
            (include_str!("page.css"), include_str!("page.js"), env!("CARGO_PKG_VERSION"));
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
<h1><span class="verdict {word}">{word}</span> {subject}</h1>
{answers}{notes}{figures}</main>
<footer>layerdiff {version}</footer>
<script>{script}</script>
</body>
</html>
"#
        )
    }
}

fn items<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) -> String {
    let items: String = lines.into_iter().map(|line| format!("<li>{}</li>", markup(line.as_ref()))).collect();
    if items.is_empty() { items } else { format!("<ul>{items}</ul>\n") }
}

impl Section {
    fn answer_html(&self) -> String {
        let (word, headline) = (self.verdict.word(), markup(&self.headline));
        let faults: String = self.faults.iter().map(FaultText::html).collect();
        let footnotes = items(self.footnotes());
        format!(
            "<section class=\"answer {word}\">\n<h2><b>{word}</b> {headline}</h2>\n{faults}{footnotes}</section>\n"
        )
    }

    fn figures_html(&self, cells: usize) -> String {
        let mut parts = Vec::new();
        parts.extend(
            heat_map::of_layers(self, cells).map(|map| format!("<h3>Layers against tokens</h3>\n{map}")),
        );
        let drawn =
            self.faults.iter().filter_map(|fault| Some((markup(&fault.tap), fault.picture.as_ref()?)));
        for (index, (tap, (picture, unit))) in
            drawn.filter(|(_, (picture, _))| !picture.values.is_empty()).enumerate()
        {
            let (map, chart) = (heat_map::of_tensor(picture, unit), values_chart::html(picture));
            let open = if index == 0 { " open" } else { "" };
            parts.push(format!("<details{open}><summary><h3>Inside <code>{tap}</code></h3></summary>\n{map}{chart}</details>\n"));
        }
        parts.extend(self.top.as_ref().map(TopTokens::html));
        parts.extend(self.table.html());
        if parts.is_empty() {
            return String::new();
        }
        format!("<section>\n<h2>Figures for {}</h2>\n{}</section>\n", markup(&self.name), parts.concat())
    }
}

impl FaultText {
    fn html(&self) -> String {
        let (tap, place) = (markup(&self.tap), markup(&self.place));
        let command = self
            .command
            .iter()
            .map(|command| format!("<p class=\"command\">reproduce: <kbd>{}</kbd></p>", markup(command)));
        let conclusions = self.conclusions().map(|text| format!("<p class=\"cause\">{}</p>", markup(&text)));
        let conclusions: String = conclusions.chain(command).collect();
        format!(
            "<div class=\"finding\"><h3><code>{tap}</code> {place}</h3>{conclusions}{}</div>\n",
            items(&self.evidence)
        )
    }
}

impl ErrorTable {
    fn html(&self) -> Option<String> {
        // A bar is empty at an error of 1e-8, and full at 1.
        let cell = |error: Option<f64>| match error {
            Some(error) => format!(
                r#"<td style="--bar:{:.0}%">{}</td>"#,
                (100.0 + 12.5 * error.min(1.0).log10()).max(0.0),
                figure(error)
            ),
            None => "<td></td>".to_owned(),
        };
        let columns = self.filled();
        let head: String =
            columns.iter().map(|&column| format!("<th>{}</th>", self.columns[column])).collect();
        let rows = self.rows.iter().map(|row| {
            let (class, mark) = if row.is_wrong { (r#" class="wrong""#, " <b>wrong</b>") } else { ("", "") };
            let cells: String = columns.iter().map(|&column| cell(row.errors[column])).collect();
            format!(
                "<tr{class}><th scope=\"row\"><code>{}</code>{mark}</th>{cells}</tr>\n",
                markup(&row.name)
            )
        });
        (!columns.is_empty()).then(|| {
            format!(
                "<h3>Errors</h3>\n<p>{} Bars are logarithmic.</p>\n\
                 <table class=\"errors\"><thead><tr><td></td>{head}</tr></thead><tbody>\n{}</tbody></table>\n",
                self.caption,
                rows.collect::<String>()
            )
        })
    }
}

impl TopTokens {
    fn html(&self) -> String {
        let head: String = self
            .lists
            .iter()
            .map(|(engine, _)| format!("<th>{}</th><th>logit</th>", markup(engine)))
            .collect();
        let row = |rank: usize| {
            let first = self.lists.first().and_then(|(_, top)| top.get(rank));
            let cells = self.lists.iter().map(|(_, top)| {
                let Some(each) = top.get(rank) else { return "<td></td><td></td>".to_owned() };
                let mark = if first.is_some_and(|first| first.id != each.id) { " <b>≠</b>" } else { "" };
                format!("<td><code>{}</code>{mark}</td><td>{:.2}</td>", markup(&token(each)), each.logit)
            });
            format!("<tr><th scope=\"row\">{}</th>{}</tr>\n", rank + 1, cells.collect::<String>())
        };
        format!(
            "<h3>Top tokens after position {}</h3>\n<table class=\"top\"><thead><tr><th>rank</th>{head}</tr></thead><tbody>\n{}</tbody></table>\n{}",
            self.position,
            (0..self.ranks()).map(row).collect::<String>(),
            items(&self.remark)
        )
    }
}
