//! The part of a page that shows one run in detail: what was judged, the maps, and the tables.

use super::{definitions, heat_map, items, value_map, values_chart};
use crate::render::markup::{html_table, markup};
use crate::summary::Section;

impl Section {
    /// Its map of layers has at most `cells` cells.
    pub(super) fn figures_html(&self, cells: usize) -> String {
        let mut html = String::new();
        if let Some(map) = heat_map::of_layers(&self.table, cells) {
            html += &format!("<h3>Layers against tokens</h3>\n<p>{}</p>\n{map}", self.table.map_caption);
        }
        html += &self.observations_html();
        html += &self.pictures_html();
        if !self.covered.is_empty() {
            let covered = self.covered.iter().map(|(title, text)| (*title, text.as_str()));
            html += &format!("<h3>What was judged</h3>\n{}", definitions("covered", covered));
        }
        if let Some(top) = &self.top {
            let (table, remark) = (html_table("top", &top.cells()), items(&top.remark));
            html += &format!("<h3>Top tokens after position {}</h3>\n", top.position);
            html += "<p>These are the likeliest next tokens. ≠ marks one that is not the first list's, and # a token's id.</p>\n";
            html += &format!("{table}{remark}");
        }
        if let Some(table) = self.table.cells().map(|cells| html_table("errors", &cells)) {
            let bars =
                if self.table.columns.is_empty() { "" } else { " The bars are on a logarithmic scale." };
            html += &format!("<h3>Results</h3>\n<p>{}{bars}</p>\n{table}", self.table.caption);
        }
        if html.is_empty() {
            return html;
        }
        format!("<section>\n<h2>Details for {}</h2>\n{html}</section>\n", markup(&self.name))
    }

    fn observations_html(&self) -> String {
        let observed =
            self.faults.iter().flat_map(|fault| fault.observed.iter().map(move |each| (fault, each)));
        folded(
            "Observed in",
            observed.filter_map(|(fault, observed)| {
                let map = value_map::html(observed.map.as_ref()?);
                Some((fault.name(), format!("<p>{}</p>\n{map}", markup(&observed.text))))
            }),
        )
    }

    fn pictures_html(&self) -> String {
        const CAPTION: &str = "<p>Each row is a token, and each column a place in that token's values. Of a long run, \
                               only the first wrong token and the worst of each stretch are shown.</p>\n";
        folded(
            "Inside",
            self.faults.iter().filter_map(|fault| {
                let picture = fault.picture.as_ref().filter(|picture| !picture.values.is_empty())?;
                let (map, chart) =
                    (heat_map::of_tensor(picture, fault.was_replayed()), values_chart::html(picture));
                Some((fault.name(), format!("{CAPTION}{map}{chart}")))
            }),
        )
    }
}

/// For each tap its figure, of which only the first is open.
fn folded(title: &str, figures: impl Iterator<Item = (String, String)>) -> String {
    let details = |(index, (tap, figure)): (usize, (String, String))| {
        let (open, tap) = (if index == 0 { " open" } else { "" }, markup(&tap));
        format!(
            "<details class=\"figure\"{open}><summary><h3>{title} <code>{tap}</code></h3></summary>\n{figure}</details>\n"
        )
    };
    figures.enumerate().map(details).collect()
}
