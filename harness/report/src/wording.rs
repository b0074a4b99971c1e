//! Numbers, lists, lines and tables as every report spells them.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use textwrap::WordSeparator;
use textwrap::core::Word;

use crate::Token;

/// The width at which lines wrap.
pub const COLUMNS: usize = 100;
/// Names or warnings that a list shows.
pub(crate) const LISTED: usize = 4;

/// `text` with escapes for the characters that command a terminal, break a line or reverse its direction, and for
/// those that XML forbids. Names and token text come from files that anyone may have written.
pub fn escaped(text: &str) -> String {
    let is_active = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}' | '\u{FFFE}' | '\u{FFFF}')
    };
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The start of a text that may have any length.
pub fn shortened(text: &str) -> String {
    const MAX_LENGTH: usize = 200;
    text.char_indices()
        .nth(MAX_LENGTH)
        .map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// Writes wrapped text.
pub fn line(f: &mut Formatter<'_>, indent: usize, text: &str) -> fmt::Result {
    let (first, rest) = (" ".repeat(indent), " ".repeat(indent + 2));
    let options = textwrap::Options::new(COLUMNS).initial_indent(&first).subsequent_indent(&rest);
    let options = options.word_splitter(textwrap::WordSplitter::NoHyphenation).break_words(false);
    let options = options.word_separator(WordSeparator::Custom(words));
    writeln!(f, "{}", textwrap::fill(&escaped(text), options))
}

/// Splits at spaces, but not at those with which a quoted token begins, as in `" the"`.
fn words(mut text: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
    Box::new(std::iter::from_fn(move || {
        let start =
            text.len() - text.strip_prefix('"').map_or(text, |rest| rest.trim_start_matches(' ')).len();
        let rest = text[start..].trim_start_matches(|c| c != ' ').trim_start_matches(' ');
        let word = &text[..text.len() - rest.len()];
        text = rest;
        (!word.is_empty()).then(|| Word::from(word))
    }))
}

/// The side of its column at which a cell of a table stands.
#[derive(Clone, Copy)]
pub enum Align {
    /// Two spaces follow each column.
    Left,
    /// One space comes before each column.
    Right,
}

/// A table as lines of equal length, with escaped cells. A column with no text is left out, and a very long cell
/// lengthens only its own line.
pub fn table(rows: &[Vec<String>], align: Align) -> Vec<String> {
    const MAX_WIDTH: usize = 60;
    let mut lines = vec![String::new(); rows.len()];
    for column in 0..rows.iter().map(Vec::len).max().unwrap_or(0) {
        let cell = |row: &Vec<String>| row.get(column).map(|cell| escaped(cell)).unwrap_or_default();
        let cells = Vec::from_iter(rows.iter().map(cell));
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0).min(MAX_WIDTH);
        for (line, cell) in lines.iter_mut().zip(cells).filter(|_| width > 0) {
            *line += &match align {
                Align::Left => format!("{cell:width$}  "),
                Align::Right => format!(" {cell:>width$}"),
            };
        }
    }
    lines
}

/// Writes a table whose cells stand at the left.
pub fn write_table(f: &mut Formatter<'_>, rows: &[Vec<String>]) -> fmt::Result {
    table(rows, Align::Left).iter().try_for_each(|line| writeln!(f, "{}", line.trim_end()))
}

/// `1 op` or `2,315 ops`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// A number with commas between its thousands.
pub fn grouped(number: usize) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// The first few of `names`, and how many more there are.
pub fn list<T: AsRef<str>>(names: &[T]) -> String {
    let shown = Vec::from_iter(names.iter().take(LISTED).map(AsRef::as_ref)).join(", ");
    if names.len() > LISTED { format!("{shown} and {} more", grouped(names.len() - LISTED)) } else { shown }
}

/// `positions 1-4, 7`, cut short if there are many runs.
pub fn numbered(noun: &str, numbers: BTreeSet<usize>) -> String {
    const SHOWN: usize = 4;
    let numbers = Vec::from_iter(numbers);
    let runs: Vec<&[usize]> = numbers.chunk_by(|a, b| a + 1 == *b).collect();
    let shown = runs.iter().take(SHOWN).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let more: usize = runs.iter().skip(SHOWN).map(|run| run.len()).sum();
    let more = if more == 0 { String::new() } else { format!(" and {more} more") };
    format!("{noun}{} {}{more}", if numbers.len() == 1 { "" } else { "s" }, Vec::from_iter(shown).join(", "))
}

/// `title: names`, if there are any.
pub fn titled(title: &str, names: String) -> Option<String> {
    (!names.is_empty()).then(|| format!("{title}: {names}"))
}

/// Five significant digits.
pub fn number(value: f64) -> String {
    let rounded = format!("{value:.4e}");
    let is_plain = value == 0.0 || (1e-3..1e6).contains(&value.abs());
    rounded.parse().ok().filter(|_| is_plain).map_or(rounded, |value: f64| value.to_string())
}

/// A token's quoted text, or else its id.
pub fn token(token: &Token) -> String {
    token.text.as_ref().map_or_else(|| format!("#{}", token.id), |text| format!("{text:?}"))
}

/// Tokens with their logits.
pub fn top_list(top: &[Token]) -> String {
    Vec::from_iter(top.iter().map(|each| format!("{} {:.2}", token(each), each.logit))).join(", ")
}

/// Such as `the same best token at 9 of 10 positions`.
pub fn same_best((agreed, all): (usize, usize)) -> String {
    format!("the same best token at {} of {}", grouped(agreed), count(all, "position"))
}

/// A relative error, to two digits.
pub fn figure(value: f64) -> String {
    if value == 0.0 { "0".to_owned() } else { format!("{value:.1e}") }
}

#[cfg(test)]
mod tests {
    use super::{Align, table, words};

    #[test]
    fn a_table_pads_by_characters_and_keeps_text_from_commanding_the_terminal() {
        let rows = [["Δ", "", "a"], ["b\n", "", "cd"]].map(|row| row.map(str::to_owned).to_vec());
        assert_eq!(table(&rows, Align::Left), ["Δ    a   ", "b\\n  cd  "]);
        assert_eq!(table(&rows, Align::Right), ["   Δ  a", " b\\n cd"]);
    }

    #[test]
    fn a_token_that_begins_with_a_space_is_one_word() {
        let found = Vec::from_iter(words(r#"top:  " the" 1.5, "  " 1.2, "a" é"#).map(|word| word.word));
        assert_eq!(found, ["top:", r#"" the""#, "1.5,", r#""  ""#, "1.2,", r#""a""#, "é"]);
    }
}
