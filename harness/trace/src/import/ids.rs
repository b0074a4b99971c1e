//! Token ids, from the messages and side files that come with a dump.

use std::path::{Path, PathBuf};

use super::dump::Dump;
use super::files::{FileKind, read, stem};
use super::text::COUNT_OF_IDS;
use super::timestamps;
use crate::{TraceError, TraceProblem};

/// What follows a dump's name in the names of the files that may hold its ids.
const SUFFIXES: [&str; 6] = ["-tokens.bin", "-prompt.txt", ".txt", ".stderr.txt", ".stderr", ".err"];

/// The dump itself, and the files beside it that may hold its ids.
pub(super) fn neighbours(path: &Path) -> impl Iterator<Item = PathBuf> {
    let beside = SUFFIXES.map(|suffix| path.with_file_name(stem(path) + suffix));
    let beside = beside.into_iter().filter(move |file| file != path && file.is_file());
    [path.to_owned()].into_iter().chain(beside)
}

pub(super) fn read_from(path: &Path, dump: &mut Dump) -> Result<(), TraceError> {
    let bytes = read(path)?;
    let prompt = match FileKind::of(path, &bytes) {
        FileKind::TokenIds => match bytes.as_chunks() {
            (ids @ [_, ..], []) => Some(ids.iter().map(|&id| u32::from_le_bytes(id)).collect()),
            _ => {
                let (expected, found) = (bytes.len().max(1).next_multiple_of(4), bytes.len());
                let what = "a list of int32 ids".to_owned();
                return Err(TraceProblem::Size { what, expected, found }.at(path));
            }
        },
        FileKind::Text => {
            let text = timestamps::plain_text(&bytes);
            let generated = between(&text, "Generated tokens: [", "]").unwrap_or_default();
            dump.later_ids.extend((1..).zip(generated.into_iter().map(|id| vec![id])));
            prompt(&text).filter(|ids| !ids.is_empty())
        }
        _ => None,
    };
    prompt.map_or(Ok(()), |ids| dump.set_prompt(ids)).map_err(|problem| problem.at(path))
}

fn between(text: &str, start: &str, end: &str) -> Option<Vec<u32>> {
    let list = text.split_once(start)?.1.split(end).next()?;
    list.split(',').map(|id| id.trim().parse().ok()).collect()
}

fn prompt(text: &str) -> Option<Vec<u32>> {
    between(text, "Input tokens: tensor([[", "]]")
        .or_else(|| between(text, "token ids:", "\n"))
        .or_else(|| one_a_line(text))
        .or_else(|| after_pieces(text))
}

/// llama-eval-callback logs a count and then an id a line, perhaps after a time and a level.
fn one_a_line(text: &str) -> Option<Vec<u32>> {
    let mut lines = text.split_once(COUNT_OF_IDS)?.1.lines();
    let count = lines.next()?.trim().parse().ok()?;
    let id = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [id] | ["I", id] | [_, "I", id] => id.parse().ok(),
        _ => None,
    };
    Some(Vec::from_iter(lines.filter_map(id).take(count))).filter(|ids| ids.len() == count)
}

/// llama-debug prints `Token ids (2):` and then `The(504)  capital(3575)`.
fn after_pieces(text: &str) -> Option<Vec<u32>> {
    let (count, pieces) = text.split_once("Token ids (")?.1.split_once("):")?;
    let count = count.parse().ok()?;
    let id = |word: &str| word.strip_suffix(')')?.rsplit_once('(')?.1.parse().ok();
    Some(Vec::from_iter(pieces.split_whitespace().filter_map(id).take(count)))
        .filter(|ids| ids.len() == count)
}

#[cfg(test)]
mod tests {
    use super::prompt;

    #[test]
    fn every_tool_prints_ids_its_own_way() {
        for text in [
            "Input tokens: tensor([[ 504,\r\n    24, 7]], device='mps:0')",
            "n_tokens: 3\ntoken ids: 504, 24, 7\r\n",
            "0.1 I number of input tokens = 3\n0.2 I   504\n0.2 W slow by 5\n0.2 I   24\n0.3 I   7\n0.4 I   9",
            "Token ids (3):\nThe(504) ((24) \n(7) \n",
        ] {
            assert_eq!(prompt(text), Some(vec![504, 24, 7]), "{text}");
        }
        assert_eq!(prompt("number of input tokens = 3\n504\n24"), None);
    }
}
