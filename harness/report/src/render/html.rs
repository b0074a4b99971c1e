//! A report as one page that needs no other file.

use super::markup::{html_table, markup};
use super::{heat_map, value_map, values_chart};
use crate::Fault;
use crate::summary::{Section, Summary};

/// The page can fetch nothing, whatever a name in it says.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

impl Summary {
    /// A page that leads with the verdict and its cause, and then draws the errors.
    pub fn html(&self) -> String {
        let sections = self.by_verdict();
        let answers: String = sections.iter().map(|section| section.answer_html()).collect();
        let cells = heat_map::CELLS / sections.len().max(1);
        let figures: String = sections.iter().map(|section| section.figures_html(cells)).collect();
        let (word, subject, notes) = (self.verdict, markup(&self.subject), items(&self.notes));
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
        let (word, headline) = (self.verdict, markup(&self.headline));
        let faults: String = self.faults.iter().map(|fault| fault.html(&self.headline)).collect();
        let footnotes = items(self.footnotes());
        format!(
            "<section class=\"answer {word}\">\n<h2><b>{word}</b> {headline}</h2>\n{faults}{footnotes}</section>\n"
        )
    }

    fn figures_html(&self, cells: usize) -> String {
        let layers = heat_map::of_layers(&self.table, cells);
        let mut html = layers.map(|map| format!("<h3>Layers against tokens</h3>\n{map}")).unwrap_or_default();
        let observed =
            self.faults.iter().flat_map(|fault| fault.observed.iter().map(move |each| (fault, each)));
        let maps = observed.filter_map(|(fault, observed)| Some((fault, observed, observed.map.as_ref()?)));
        for (index, (fault, observed, map)) in maps.enumerate() {
            let (open, tap) = (if index == 0 { " open" } else { "" }, markup(&fault.name()));
            html += &format!("<details{open}><summary><h3>Observed in <code>{tap}</code></h3></summary>\n");
            html += &format!("<p>{}</p>\n{}</details>\n", markup(&observed.text), value_map::html(map));
        }
        let drawn = self.faults.iter().filter_map(|fault| Some((fault, fault.picture.as_ref()?)));
        for (index, (fault, picture)) in drawn.filter(|(_, picture)| !picture.values.is_empty()).enumerate() {
            let (map, chart) =
                (heat_map::of_tensor(picture, fault.was_replayed()), values_chart::html(picture));
            let (open, tap) = (if index == 0 { " open" } else { "" }, markup(&fault.name()));
            html += &format!("<details{open}><summary><h3>Inside <code>{tap}</code></h3></summary>\n");
            html += &format!("{map}{chart}</details>\n");
        }
        if let Some(top) = &self.top {
            let (table, remark) = (html_table("top", &top.cells()), items(&top.remark));
            html += &format!("<h3>Top tokens after position {}</h3>\n{table}{remark}", top.position);
        }
        if let Some(table) = self.table.cells().map(|cells| html_table("errors", &cells)) {
            html += &format!("<h3>Errors</h3>\n<p>{} Bars are logarithmic.</p>\n{table}", self.table.caption);
        }
        if html.is_empty() {
            return html;
        }
        format!("<section>\n<h2>Figures for {}</h2>\n{html}</section>\n", markup(&self.name))
    }
}

impl Fault {
    fn html(&self, headline: &str) -> String {
        let (tap, place) = (markup(&self.name()), markup(&self.place()));
        let mut html = format!("<div class=\"finding\"><h3><code>{tap}</code> {place}</h3>");
        for text in self.conclusions(headline) {
            html += &format!("<p class=\"cause\">{}</p>", markup(&text));
        }
        if let Some(command) = &self.reproduce {
            html += &format!("<p class=\"command\">reproduce: <kbd>{}</kbd></p>", markup(command));
        }
        html + &items(self.signs()) + "</div>\n"
    }
}
