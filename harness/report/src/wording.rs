//! Numbers, lists and lines as every report spells them.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use textwrap::WordSeparator;
use textwrap::core::Word;

use crate::Token;

/// The width at which lines wrap.
pub const COLUMNS: usize = 100;
/// Names or warnings that a list shows.
pub const LISTED: usize = 4;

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
    const LONGEST: usize = 200;
    text.char_indices().nth(LONGEST).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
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

/// A relative error, to two digits.
pub fn figure(value: f64) -> String {
    if value == 0.0 { "0".to_owned() } else { format!("{value:.1e}") }
}

#[cfg(test)]
mod tests {
    use super::words;

    #[test]
    fn a_token_that_begins_with_a_space_is_one_word() {
        let found = Vec::from_iter(words(r#"top:  " the" 1.5, "  " 1.2, "a" é"#).map(|word| word.word));
        assert_eq!(found, ["top:", r#"" the""#, "1.5,", r#""  ""#, "1.2,", r#""a""#, "é"]);
    }
}
