//! The box at the top of a page for each run: its verdict, its faults and their causes.

use super::items;
use super::reproduce::Reproduction;
use crate::Fault;
use crate::render::fault_text::Room;
use crate::render::markup::markup;
use crate::summary::Section;

impl Section {
    pub(super) fn answer_html(&self, reproduction: &Reproduction) -> String {
        let (word, headline) = (self.verdict, markup(self.page_headline.as_ref().unwrap_or(&self.headline)));
        let faults: String =
            self.faults.iter().map(|fault| fault.html(&self.headline, reproduction)).collect();
        // The list of what was judged has these in full.
        let is_listed =
            |line: &str| self.covered.iter().any(|(title, _)| line.starts_with(&format!("{title}: ")));
        let footnotes = items(self.footnotes().filter(|line| !is_listed(line)));
        format!(
            "<section class=\"answer {word}\">\n<h2><b>{word}</b> {headline}</h2>\n{faults}{footnotes}</section>\n"
        )
    }
}

impl Fault {
    fn html(&self, headline: &str, reproduction: &Reproduction) -> String {
        let (tap, place) = (markup(&self.name()), markup(&self.place()));
        let mut html = format!("<div class=\"finding\"><h3><code>{tap}</code> {place}</h3>");
        for text in self.conclusions(headline) {
            html += &format!("<p class=\"cause\">{}</p>", markup(&text));
        }
        html + &items(self.signs(Room::Page)) + &reproduction.line_for(self) + "</div>\n"
    }
}
