//! Rewrites the parts of CUDA that no macro can turn into C++. Every line keeps its number.

use std::ops::Range;

/// A word, a literal or one sign.
#[derive(Clone, Copy)]
struct Token<'a> {
    text: &'a str,
    start: usize,
    /// Whether a line marker says that it comes from a system header.
    is_system: bool,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

/// The tokens outside comments and directives.
fn tokens(source: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut start, mut is_system) = (Vec::new(), 0, false);
    while start < source.len() {
        let rest = &source[start..];
        let up_to = |end: &str| rest.find(end).map_or(rest.len(), |at| at + end.len());
        let (length, is_token) = match rest.as_bytes() {
            [b'/', b'/', ..] => (up_to("\n"), false),
            [b'/', b'*', ..] => (up_to("*/"), false),
            [b'#', ..] => {
                let line = &rest[..up_to("\n")];
                if let Some((_, flags)) = line.rsplit_once('"').filter(|_| line.starts_with("# ")) {
                    is_system = flags.contains('3');
                }
                (line.len(), false)
            }
            [b'R', b'"', ..] => {
                (up_to(&format!("){}\"", rest[2..].split('(').next().unwrap_or_default())), true)
            }
            [quote @ (b'"' | b'\''), inside @ ..] => {
                let mut is_escaped = false;
                let end = inside.iter().position(|byte| {
                    let is_end = !is_escaped && (byte == quote || *byte == b'\n');
                    is_escaped = !is_escaped && *byte == b'\\';
                    is_end
                });
                (end.map_or(rest.len(), |at| at + 2), true)
            }
            bytes @ [first, ..] if is_word(*first) => {
                let continues = |byte: &&u8| is_word(**byte) || (**byte == b'\'' && first.is_ascii_digit());
                (bytes.iter().take_while(continues).count(), true)
            }
            bytes => (1, !bytes[0].is_ascii_whitespace()),
        };
        if is_token {
            tokens.push(Token { text: &rest[..length], start, is_system });
        }
        start += length;
    }
    tokens
}

/// New text for a range of tokens.
type Edit = (Range<usize>, String);

pub(super) fn rewrite(source: &str) -> String {
    // The preprocessor leaves macros in these unexpanded, and clang would then object to their names.
    let lines = source.lines().map(|line| if line.starts_with("#pragma unroll") { "" } else { line });
    let source = &Vec::from_iter(lines.chain([""])).join("\n");
    let tokens = tokens(source);
    let words = Vec::from_iter(tokens.iter().map(|token| token.text));
    let mut edits = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        match token.text {
            "__shared__" => edits.extend(shared_declaration(&words, at).unwrap_or_default()),
            "asm" | "__asm" | "__asm__" if !token.is_system => edits.extend(inline_ptx(&words, at)),
            "<" if source[token.start..].starts_with("<<<") => {
                edits.extend(launch(&words, at).into_iter().flatten())
            }
            _ => {}
        }
    }
    edits.sort_by_key(|(range, _)| range.start);
    let (mut result, mut done) = (String::with_capacity(source.len()), 0);
    for (range, text) in edits {
        // What lies between the tokens is kept, since it has the line breaks and line markers.
        for (token, text) in tokens[range].iter().zip(std::iter::once(&*text).chain(std::iter::repeat(""))) {
            if token.start >= done {
                result.extend([&source[done..token.start], text]);
                done = token.start + token.text.len();
            }
        }
    }
    result + &source[done..]
}

/// The index after the bracket that closes the one at `open`.
fn after_brackets(words: &[&str], open: usize) -> Option<usize> {
    let mut depth = 0;
    let close = words.get(open..)?.iter().position(|word| {
        depth += i32::from(matches!(*word, "(" | "[" | "{")) - i32::from(matches!(*word, ")" | "]" | "}"));
        depth <= 0
    });
    Some(open + close? + 1)
}

/// Turns `__shared__ float a[8];` into a typedef of `float[8]`, and a reference `a` to memory that the runtime guards.
fn shared_declaration(words: &[&str], keyword: usize) -> Option<Vec<Edit>> {
    let is_boundary = |at: &usize| match words[*at] {
        ":" => words.get(at + 1) != Some(&":") && (*at == 0 || words[at - 1] != ":"),
        word => matches!(word, ";" | "{" | "}"),
    };
    let start = (0..keyword).rev().find(is_boundary).map_or(0, |at| at + 1);
    let (mut edits, mut names) = (Vec::new(), Vec::new());
    let (mut at, mut angles, mut name, mut is_dynamic) = (start, 0, None, false);
    loop {
        let mut next = at + 1;
        match *words.get(at)? {
            "extern" | "static" | "__device__" | "__shared__" => {
                is_dynamic |= words[at] == "extern";
                edits.push((at..next, String::new()));
            }
            // Every array starts on a multiple of 256 bytes.
            "alignas" | "__align__" | "__attribute__" => {
                next = after_brackets(words, next)?;
                edits.push((at..next, String::new()));
            }
            "(" | "[" | "{" => next = after_brackets(words, at)?,
            "<" => angles += 1,
            ">" => angles -= 1,
            "," if angles > 0 => {}
            "," => names.push(name.take()?),
            ";" => break,
            word if is_word(word.as_bytes()[0]) => name = Some(at),
            _ => {}
        }
        at = next;
    }
    names.push(name?);
    let mut references = String::from(";");
    for index in names {
        let (name, alias) = (words[index], format!("layerdiff_type_of_{}", words[index]));
        let memory = match is_dynamic {
            true => "dynamic_shared()".into(),
            false => format!("shared_array(\"{name}\", sizeof({alias}))"),
        };
        references += &format!(" static {alias}& {name} = *({alias}*)::layerdiff::{memory};");
        edits.push((index..index + 1, alias));
    }
    edits.push((at..at + 1, references));
    match edits.iter_mut().find(|(range, _)| range.start == start) {
        Some((_, text)) => text.insert_str(0, "typedef "),
        None => edits.push((start..start + 1, format!("typedef {}", words[start]))),
    }
    Some(edits)
}

/// Turns an `asm` statement into a call that is an error only if the entry point can reach it.
fn inline_ptx(words: &[&str], keyword: usize) -> Option<Edit> {
    let open = keyword + words[keyword..].iter().take(4).position(|word| *word == "(")?;
    // An empty statement only holds the optimiser back.
    let text = if words.get(open + 1) == Some(&"\"\"") { "" } else { "layerdiff_inline_ptx()" };
    Some((keyword..after_brackets(words, open)?, text.into()))
}

/// Turns `kernel<<<…>>>(…)` into a call that never happens. It is in host code, which has only to compile.
fn launch(words: &[&str], open: usize) -> Option<[Edit; 2]> {
    let mut statement = words[open..].windows(4).take_while(|window| window[0] != ";");
    let close = open + statement.position(|window| window == [">", ">", ">", "("])?;
    // The kernel's name may have template arguments and namespaces.
    let mut angles = 0;
    let mut start = words[..open].iter().rposition(|word| {
        angles += i32::from(*word == ">") - i32::from(*word == "<");
        angles == 0 && is_word(word.as_bytes()[0])
    })?;
    while let [.., name, ":", ":"] = words[..start] {
        start -= if is_word(name.as_bytes()[0]) && name != "else" { 3 } else { 2 };
    }
    let skip = format!("if (true) {{}} else {}", words[start]);
    (words[start] != "operator").then(|| [(start..start + 1, skip), (open..close + 3, String::new())])
}
