//! Text and tables as HTML and XML.

use super::cells::TableCell;
use crate::wording::{escaped, figure};

/// Text that stays text in an element or a quoted attribute, of HTML or of XML.
pub(super) fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    entities.iter().fold(escaped(text), |text, (plain, entity)| text.replace(*plain, entity))
}

/// A table of this CSS class. Its first row and its first column are headings.
pub(super) fn html_table(class: &str, rows: &[Vec<TableCell>]) -> String {
    let mut html = format!("<div class=\"scrolls\"><table class=\"{class}\"><thead>");
    for (index, row) in rows.iter().enumerate() {
        html += if let TableCell::Name(_, Some(_)) = row[0] { "<tr class=\"wrong\">" } else { "<tr>" };
        for (column, cell) in row.iter().enumerate() {
            let tag = if index == 0 || column == 0 { "th" } else { "td" };
            let scope = if index > 0 && column == 0 { r#" scope="row""# } else { "" };
            html += &match cell {
                TableCell::Text(text) => format!("<{tag}{scope}>{}</{tag}>", markup(text)),
                TableCell::Name(name, mark) => {
                    let mark = mark.map(|mark| format!(" <b>{mark}</b>")).unwrap_or_default();
                    // A long name may break after its dots.
                    let name = markup(name).replace('.', ".<wbr>");
                    format!("<{tag}{scope}><code>{name}</code>{mark}</{tag}>")
                }
                TableCell::Error(error) => {
                    // A bar is empty at an error of 1e-8, and full at 1.
                    let bar = (100.0 + 12.5 * error.min(1.0).log10()).max(0.0);
                    format!(r#"<td class="bar" style="--bar:{bar:.0}%">{}</td>"#, figure(*error))
                }
            };
        }
        html += if index == 0 { "</tr></thead><tbody>\n" } else { "</tr>\n" };
    }
    html + "</tbody></table></div>\n"
}
