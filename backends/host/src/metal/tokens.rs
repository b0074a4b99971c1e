//! Reads preprocessed source into a tree of tokens, and prints it again with the user's files and lines.

use std::borrow::Cow;
use std::fmt::{self, Write};

/// As in clang, which bounds the recursion over the tree.
const MAX_DEPTH: usize = 256;

/// Where a token is in the user's source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place<'a> {
    /// As a line marker has it, with its escapes.
    pub file: &'a str,
    pub line: u32,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A word, a literal, one character of punctuation, `::`, `->`, or a pair of brackets with all that is between them.
#[derive(Clone, Debug, Default)]
pub(super) struct Token<'a> {
    /// For a pair of brackets, this is the opening one.
    pub text: Cow<'a, str>,
    pub inner: Vec<Token<'a>>,
    pub place: Place<'a>,
    /// Whether it touches the token before it, as the second half of `<<` does.
    pub is_joined: bool,
}

impl<'a> Token<'a> {
    /// New source in this token's place. It is printed as it is, and never read again.
    pub fn with_text(&self, text: impl Into<Cow<'a, str>>) -> Self {
        Self { text: text.into(), place: self.place, ..Self::default() }
    }

    pub fn is(&self, text: &str) -> bool {
        self.text == text
    }

    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.contains(&&*self.text)
    }

    pub fn is_word(&self) -> bool {
        self.text.starts_with(|c: char| is_word_part(c) && !c.is_ascii_digit())
    }

    /// What is between the brackets of `[[…]]`.
    pub fn attributes(&self) -> Option<&[Token<'a>]> {
        match &self.inner[..] {
            [list] if self.is("[") && list.is("[") => Some(&list.inner),
            _ => None,
        }
    }

    fn closer(&self) -> Option<&'static str> {
        [("(", ")"), ("[", "]"), ("{", "}")].into_iter().find(|pair| self.is(pair.0)).map(|pair| pair.1)
    }
}

fn is_word_part(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii()
}

/// Reads the output of clang's preprocessor. Pragmas are hints to Apple's optimiser and are dropped, apart from `pack`.
pub(super) fn read(source: &str) -> Result<Vec<Token<'_>>, String> {
    let (mut open, mut current) = (Vec::<Token>::new(), Token::default());
    let mut place = Place::default();
    for line in source.lines() {
        place.line = place.line.saturating_add(1);
        let mut rest = line;
        if let Some(directive) = line.trim_start().strip_prefix('#') {
            if let Some(marked) = line_marker(directive) {
                place = marked;
            } else if directive.starts_with("pragma pack") {
                current.inner.push(Token { text: format!("\n{line}\n").into(), place, ..Token::default() });
            }
            continue;
        }
        while let start = rest.trim_start()
            && !start.is_empty()
        {
            let is_joined = start.len() == rest.len() && rest.len() < line.len();
            let text;
            (text, rest) = start.split_at(token_length(start));
            let token = Token { text: text.into(), inner: Vec::new(), place, is_joined };
            if token.closer().is_some() {
                if open.len() == MAX_DEPTH {
                    return Err(format!("{place}: brackets are nested more than {MAX_DEPTH} deep"));
                }
                open.push(std::mem::replace(&mut current, token));
            } else if token.is_any(&[")", "]", "}"]) {
                let outer = open.pop().filter(|_| current.closer() == Some(text));
                let outer =
                    outer.ok_or_else(|| format!("{place}: this `{text}` closes no bracket of its kind"))?;
                let closed = std::mem::replace(&mut current, outer);
                current.inner.push(closed);
            } else {
                current.inner.push(token);
            }
        }
    }
    if open.is_empty() {
        Ok(current.inner)
    } else {
        Err(format!("{}: this `{}` is never closed", current.place, current.text))
    }
}

/// The place of the line before the one that ` 12 "file" 1` announces.
fn line_marker(directive: &str) -> Option<Place<'_>> {
    let (line, rest) = directive.trim_start().split_once(" \"")?;
    Some(Place { file: rest.rsplit_once('"')?.0, line: line.parse::<u32>().ok()?.saturating_sub(1) })
}

fn token_length(text: &str) -> usize {
    let first = text.chars().next().unwrap_or(' ');
    let is_number =
        text.trim_start_matches('.').starts_with(|c: char| c.is_ascii_digit()) && !text.starts_with("..");
    let (mut before, mut is_escaped) = (first, false);
    let end = text.char_indices().skip(1).find(|&(at, c)| {
        let goes_on = match first {
            '"' | '\'' => {
                let has_ended = at > 1 && before == first && !is_escaped;
                is_escaped = before == '\\' && !is_escaped;
                !has_ended
            }
            _ if is_number => {
                is_word_part(c) || ".'".contains(c) || "+-".contains(c) && "eEpP".contains(before)
            }
            _ if is_word_part(first) => is_word_part(c),
            _ => ["::", "->", "..."].iter().any(|long| text.starts_with(long) && at < long.len()),
        };
        before = c;
        !goes_on
    });
    end.map_or(text.len(), |(at, _)| at)
}

/// The tokens on one line, with a space between any two that do not touch.
pub(super) fn spell(tokens: &[Token]) -> String {
    let mut text = String::new();
    write(tokens, &mut text, &mut None);
    text.trim().to_owned()
}

/// The tokens with line markers, so that the compiler's errors name the user's lines.
pub(super) fn print(tokens: &[Token]) -> String {
    let mut text = String::new();
    write(tokens, &mut text, &mut Some(Place::default()));
    text
}

fn write<'a>(tokens: &[Token<'a>], text: &mut String, last: &mut Option<Place<'a>>) {
    for token in tokens {
        if last.is_some_and(|last| last != token.place) {
            let _ = write!(text, "\n#line {} \"{}\"\n", token.place.line, token.place.file);
            *last = Some(token.place);
        } else if !token.is_joined {
            text.push(' ');
        }
        text.push_str(&token.text);
        if let Some(closer) = token.closer() {
            write(&token.inner, text, last);
            text.push_str(closer);
        }
    }
}

/// Every token, with those between brackets, in order.
pub(super) fn flatten<'t, 'a>(tokens: &'t [Token<'a>]) -> Vec<&'t Token<'a>> {
    let (mut all, mut pending) = (Vec::new(), Vec::from_iter(tokens.iter().rev()));
    while let Some(token) = pending.pop() {
        all.push(token);
        pending.extend(token.inner.iter().rev());
    }
    all
}

/// The index after the token at `at`, and after its template arguments if it has any.
///
/// Without types, `a < b` cannot be told from the start of such arguments. It counts as one if a `>` closes it.
pub(super) fn step(tokens: &[Token], at: usize) -> usize {
    let opens = |at: usize| {
        tokens[at - 1].is_word()
            && tokens[at].is("<")
            && !tokens.get(at + 1).is_some_and(|next| next.is_joined && next.is_any(&["<", "="]))
    };
    if at + 1 >= tokens.len() || !opens(at + 1) {
        return at + 1;
    }
    let mut depth = 0;
    for (index, token) in tokens.iter().enumerate().skip(at + 1).take_while(|(_, token)| !token.is(";")) {
        let is_comparison = tokens.get(index + 1).is_some_and(|next| next.is_joined && next.is("="));
        depth += i32::from(opens(index)) - i32::from(token.is(">") && !is_comparison);
        if depth == 0 {
            return index + 1;
        }
    }
    at + 1
}

/// The indices of the tokens that are outside all template arguments.
pub(super) fn outer(tokens: &[Token]) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(0), |&at| Some(step(tokens, at))).take_while(|&at| at < tokens.len())
}

/// The items of a list with commas.
pub(super) fn items<'t, 'a>(tokens: &'t [Token<'a>]) -> Vec<&'t [Token<'a>]> {
    let mut start = 0;
    let ends = outer(tokens).filter(|&at| tokens[at].is(",")).chain([tokens.len()]);
    ends.map(|end| &tokens[std::mem::replace(&mut start, end + 1)..end])
        .filter(|item| !item.is_empty())
        .collect()
}

/// Each attribute of every `[[…]]` among the tokens, as its name and its arguments.
pub(super) fn attributes<'t, 'a>(
    tokens: &'t [Token<'a>],
) -> impl Iterator<Item = (&'t str, &'t [Token<'a>])> {
    let all = tokens.iter().filter_map(Token::attributes).flat_map(items);
    all.map(|item| (&*item[0].text, item.get(1).map_or(&[][..], |arguments| &arguments.inner)))
}

/// The arguments of one attribute, if it is there.
pub(super) fn attribute<'t, 'a>(tokens: &'t [Token<'a>], name: &str) -> Option<&'t [Token<'a>]> {
    attributes(tokens).find(|found| found.0 == name).map(|found| found.1)
}
