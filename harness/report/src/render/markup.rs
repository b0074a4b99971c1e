//! Escapes for HTML and XML.

use crate::wording::escaped;

/// Text that stays text in an element or a quoted attribute, of HTML or of XML.
pub(super) fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    entities.iter().fold(escaped(text), |text, (plain, entity)| text.replace(*plain, entity))
}
