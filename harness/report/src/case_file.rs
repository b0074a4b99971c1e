//! A saved case as a page carries it, so that the page alone reproduces its fault.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const DOCTYPE: &[u8] = b"<!doctype html>";
/// A page escapes every quote in users' text, so only the case's own link has this.
const LINK_START: &str = "href=\"data:application/x-layerdiff-case;base64,";

/// The file of a saved case that is small enough for a page.
#[derive(Clone, PartialEq, Eq)]
pub struct CaseFile {
    /// The file's name, without its folder.
    pub name: String,
    /// Its op, sizes and weights in words.
    pub description: String,
    /// Whether it holds the wrong output. If it does not, only a backend can show the fault.
    pub has_output: bool,
    /// The whole file.
    pub bytes: Vec<u8>,
}

impl CaseFile {
    /// The largest case in a page. The page then stays under 7 MB, which mail and bug trackers take.
    pub const MAX_BYTES: usize = 4 << 20;

    /// The attribute that makes a link hold this file.
    pub(crate) fn href(&self) -> String {
        format!("{LINK_START}{}\"", STANDARD.encode(&self.bytes))
    }

    /// Whether a file with these `contents` is an HTML page.
    pub fn is_page(contents: &[u8]) -> bool {
        contents.get(..DOCTYPE.len()).is_some_and(|start| start.eq_ignore_ascii_case(DOCTYPE))
    }

    /// The bytes of the case that `page` carries. It is `None` if there is none, and an error if they are damaged.
    pub fn bytes_in(page: &[u8]) -> Option<Result<Vec<u8>, &'static str>> {
        let link = page.windows(LINK_START.len()).position(|start| start == LINK_START.as_bytes())?;
        let rest = &page[link + LINK_START.len()..];
        let text = rest.iter().position(|&byte| byte == b'"').map(|end| &rest[..end]);
        let text = text.ok_or("the page ends in the middle of its case");
        Some(text.and_then(|text| STANDARD.decode(text).map_err(|_| "the case in the page is not base64")))
    }
}

impl fmt::Debug for CaseFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaseFile").field("name", &self.name).finish_non_exhaustive()
    }
}
