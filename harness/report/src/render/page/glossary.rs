//! Explains the terms that a page uses, and no others.

use super::definitions;

/// Each line is `TERM, TERM: TEXT`, and terms after a `|` are left out of its heading. An entry is shown if the page, or
/// another entry that is shown, has one of its terms.
const ENTRIES: &str = include_str!("glossary.txt");

/// The glossary for a page with this `html`.
pub(super) fn html(html: &str) -> String {
    let outside_tags = html.split('<').filter_map(|part| Some(part.split_once('>')?.1));
    let mut unread = Vec::from_iter(outside_tags).join(" ");
    let mut unused = Vec::from_iter(ENTRIES.lines().filter_map(|line| line.split_once(": ")));
    let mut used = Vec::new();
    while !unread.is_empty() {
        let text = unread.to_lowercase();
        let is_used =
            |(terms, _): &mut (&str, &str)| terms.split([',', '|']).any(|term| has_term(&text, term.trim()));
        let found = Vec::from_iter(unused.extract_if(.., is_used));
        unread = Vec::from_iter(found.iter().map(|(_, definition)| *definition)).join(" ");
        used.extend(found);
    }
    used.sort_by_key(|(terms, _)| terms.to_lowercase());
    let used =
        used.into_iter().map(|(terms, text)| (terms.split_once('|').map_or(terms, |(shown, _)| shown), text));
    format!("<section id=\"terms\">\n<h2>Terms on this page</h2>\n{}</section>\n", definitions("terms", used))
}

/// Whether the lowercase `text` has `term` or its plural, other than within a longer word.
fn has_term(text: &str, term: &str) -> bool {
    text.match_indices(&term.to_lowercase()).any(|(start, term)| {
        let (before, after) = (&text[..start], &text[start + term.len()..]);
        let goes_on = after.strip_prefix('s').unwrap_or(after).starts_with(char::is_alphabetic);
        !(goes_on || term.starts_with(char::is_alphabetic) && before.ends_with(char::is_alphabetic))
    })
}
