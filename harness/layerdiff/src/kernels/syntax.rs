//! Splits the strings of a launch file into tokens, for the parsers of expressions, arguments and buffers.

/// Limits that keep parsing and evaluating within the stack.
const MAX_TOKENS: usize = 1000;
const MAX_DEPTH: usize = 24;

/// Those of two characters come first.
const SYMBOLS: [&str; 22] = [
    "||", "&&", "==", "!=", "<=", ">=", "<", ">", "+", "-", "*", "/", "%", "!", "?", ":", ",", "(", ")", "[",
    "]", "=",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Token<'a> {
    Number(f64),
    /// A name, which may have dots.
    Word(&'a str),
    /// What stood between single quotes.
    Text(&'a str),
    Symbol(&'static str),
}

/// The tokens that are still to be parsed, each with its text.
pub(super) struct Tokens<'a> {
    /// The next one is the last.
    rest: Vec<(Token<'a>, &'a str)>,
    depth: usize,
}

impl<'a> Tokens<'a> {
    /// Parses all of `text`.
    pub fn whole<T>(text: &'a str, parse: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        let (mut all, mut rest) = (Vec::new(), text.trim());
        while !rest.is_empty() {
            if all.len() == MAX_TOKENS {
                return Err(format!("it has over {MAX_TOKENS} parts; move some into `values`"));
            }
            let (token, length) = first_token(rest)?;
            all.push((token, &rest[..length]));
            rest = rest[length..].trim_start();
        }
        all.reverse();
        let mut tokens = Self { rest: all, depth: 0 };
        let parsed = parse(&mut tokens)?;
        tokens.rest.last().map_or(Ok(parsed), |(_, text)| Err(format!("`{text}` is not expected there")))
    }

    /// `wanted` says what should have come, if the text has ended.
    pub fn next(&mut self, wanted: &str) -> Result<Token<'a>, String> {
        self.rest.pop().map(|(token, _)| token).ok_or_else(|| format!("expected {wanted} at the end"))
    }

    /// Takes the next token if it is this symbol or word.
    pub fn take(&mut self, text: &str) -> bool {
        self.rest.pop_if(|(_, own)| *own == text).is_some()
    }

    pub fn expect(&mut self, text: &str) -> Result<(), String> {
        match (self.take(text), self.rest.last()) {
            (true, _) => Ok(()),
            (false, Some((_, found))) => Err(format!("expected `{text}`, and not `{found}`")),
            (false, None) => Err(format!("expected `{text}` at the end")),
        }
    }

    /// Takes a word and the colon after it, if those come next.
    pub fn label(&mut self) -> Option<&'a str> {
        let [.., (Token::Symbol(":"), _), (Token::Word(word), _)] = self.rest[..] else { return None };
        self.rest.truncate(self.rest.len() - 2);
        Some(word)
    }

    /// One or more items with commas between them, and then `end`.
    pub fn list<T>(
        &mut self,
        end: &str,
        item: impl Fn(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        self.expect(end).map(|()| items)
    }

    /// Parses something that may hold its own kind, such as brackets.
    pub fn nested<T>(&mut self, parse: fn(&mut Self) -> Result<T, String>) -> Result<T, String> {
        if self.depth == MAX_DEPTH {
            return Err(format!("it is nested over {MAX_DEPTH} deep; move a part into `values`"));
        }
        self.depth += 1;
        parse(self).inspect(|_| self.depth -= 1)
    }
}

/// The token that `text` starts with, and its length in bytes.
fn first_token(text: &str) -> Result<(Token<'_>, usize), String> {
    let word_end = |from: usize| {
        let is_inside = |each: char| each.is_ascii_alphanumeric() || matches!(each, '_' | '.');
        text[from..].find(|each| !is_inside(each)).map_or(text.len(), |length| from + length)
    };
    let mut end = word_end(0);
    if let Some(symbol) = SYMBOLS.iter().find(|symbol| text.starts_with(**symbol)) {
        Ok((Token::Symbol(symbol), symbol.len()))
    } else if let Some(quoted) = text.strip_prefix('\'') {
        let (inside, _) = quoted.split_once('\'').ok_or("a quote is not closed")?;
        Ok((Token::Text(inside), inside.len() + 2))
    } else if text.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
        if text[..end].ends_with(['e', 'E']) && text[end..].starts_with(['+', '-']) {
            end = word_end(end + 1);
        }
        let number = text[..end].parse().map_err(|_| format!("`{}` is not a number", &text[..end]))?;
        Ok((Token::Number(number), end))
    } else if end > 0 {
        Ok((Token::Word(&text[..end]), end))
    } else {
        Err(format!("`{}` is not expected there", String::from_iter(text.chars().next())))
    }
}
