//! Turns what Metal adds to C++ into plain C++: address spaces, threadgroup variables, attributes and literals.

use std::collections::BTreeSet;

use super::declarations::{name, parameters};
use super::tokens::{Token, flatten, items, outer};

/// Metal's address spaces.
pub(super) const SPACES: [&str; 4] = ["device", "constant", "threadgroup", "thread"];

/// The tokens as C++.
pub(super) fn rewrite<'a>(tokens: &[Token<'a>]) -> Vec<Token<'a>> {
    let (mut out, mut at) = (Vec::<Token>::new(), 0);
    while let Some(token) = tokens.get(at) {
        let before = at.checked_sub(1).map(|at| &tokens[at]);
        let starts_statement =
            before.is_none_or(|before| before.text.ends_with([';', '{', ':']) && !before.is("::"));
        if starts_statement && let Some(statement) = threadgroup_statement(&tokens[at..]) {
            out.extend(threadgroup_variables(token, statement));
            at += statement.len();
            continue;
        }
        at += 1;
        match &*token.text {
            "constant" if !is_method_qualifier(&out, tokens.get(at)) => out.push(token.with_text("const")),
            "kernel" => {}
            "coherent" if tokens.get(at).is_some_and(|next| next.is("(")) => at += 1,
            _ if token.is_any(&SPACES) || token.attributes().is_some() => {}
            _ => {
                let text = literal(&token.text).map_or_else(|| token.text.clone(), Into::into);
                let is_joined = token.is_joined && before.is_none_or(|before| before.attributes().is_none());
                out.push(Token { text, inner: rewrite(&token.inner), place: token.place, is_joined });
            }
        }
    }
    out
}

/// Whether an address space stands after a method's parameters, where it qualifies `this`.
fn is_method_qualifier(before: &[Token], next: Option<&Token>) -> bool {
    let last = before.iter().rfind(|token| !token.is_any(&["const", "volatile"]));
    last.is_some_and(|token| token.is("("))
        && next.is_some_and(|next| next.is_any(&["{", ";", ":", "=", "->", "const", "noexcept"]))
}

/// The first statement without its `;`, if it declares threadgroup memory and not a pointer or a reference to it.
fn threadgroup_statement<'t, 'a>(tokens: &'t [Token<'a>]) -> Option<&'t [Token<'a>]> {
    let end = tokens.iter().position(|token| token.text.ends_with(';')).filter(|&end| tokens[end].is(";"))?;
    let statement = &tokens[..end];
    let kind = if statement.first()?.is("using") { statement } else { &statement[..name(statement)?] };
    let has = |words: &[&str]| outer(kind).any(|at| kind[at].is_any(words));
    (parameters(statement).is_none() && has(&["threadgroup"]) && !has(&["*", "&"])).then_some(statement)
}

/// Makes a typedef of `threadgroup float a[8], b`, and of each name a reference to the group's memory.
fn threadgroup_variables<'a>(keyword: &Token<'a>, statement: &[Token<'a>]) -> Vec<Token<'a>> {
    if statement.iter().any(|token| token.is_any(&["typedef", "using"])) {
        // A variable of that type would silently belong to one thread.
        return vec![keyword.with_text(
            "static_assert(false, \"metal-on-host needs `threadgroup` on a variable, not in an alias\")",
        )];
    }
    // The runtime aligns every array more than these can ask.
    let is_dropped =
        |at: usize| statement[at].is_any(&["static", "alignas"]) || at > 0 && statement[at - 1].is("alignas");
    let statement =
        &Vec::from_iter((0..statement.len()).filter(|&at| !is_dropped(at)).map(|at| statement[at].clone()));
    let (mut types, mut references) = (vec![keyword.with_text("typedef")], Vec::new());
    for item in items(statement) {
        let Some(at) = name(item) else { continue };
        let variable = &item[at].text;
        let end = (at..item.len()).find(|&at| item[at].is_any(&["=", "{"])).unwrap_or(item.len());
        if !references.is_empty() {
            types.push(keyword.with_text(","));
        }
        types.extend(rewrite(&item[..at]));
        types.push(item[at].with_text(format!("layerdiff_{variable}")));
        types.extend(rewrite(&item[at + 1..end]));
        references
            .push(item[at].with_text(format!("; LAYERDIFF_THREADGROUP(layerdiff_{variable}, {variable})")));
        if end < item.len() {
            let first = vec![item[at].with_text(format!("layerdiff_{variable} layerdiff_first"))];
            let copy = vec![
                item[at].with_text(format!("; ::metal::host::initialise({variable}, layerdiff_first);")),
            ];
            let inner = [first, rewrite(&item[end..]), copy].concat();
            references.extend([keyword.with_text(";"), Token { inner, ..keyword.with_text("{") }]);
        }
    }
    [types, references].concat()
}

/// A floating literal in C++. Metal has no double, so one without a suffix is a float.
fn literal(text: &str) -> Option<String> {
    if !text.trim_start_matches('.').starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let text = text.to_ascii_lowercase();
    let marks: &[char] = if text.starts_with("0x") { &['p'] } else { &['.', 'e'] };
    if !text.contains(marks) {
        None
    } else if let Some(number) = text.strip_suffix("bf") {
        Some(format!("(::metal::host::bfloat({number}f))"))
    } else if let Some(number) = text.strip_suffix('h') {
        Some(format!("((half){number})"))
    } else {
        Some(format!("{}f", text.trim_end_matches(['f', 'l'])))
    }
}

/// Defines the macro that gives vectors the swizzles in the tokens, such as `.xy`. Declaring all 680 would be slow.
pub(super) fn swizzles(tokens: &[Token]) -> String {
    let tokens = flatten(tokens);
    let members = tokens.windows(2).filter(|pair| pair[0].is_any(&[".", "->"])).map(|pair| &*pair[1].text);
    let declare = |member: &str| {
        let indices =
            |letters: &str| member.chars().map(|c| letters.find(c).map(|at| at.to_string())).collect();
        let indices: Vec<String> = ["xyzw", "rgba"].into_iter().find_map::<_, _>(indices)?;
        let is_field = ["x", "y", "z", "w"].contains(&member);
        (indices.len() <= 4 && !is_field).then(|| format!(" SWIZZLE({member}, {})", indices.join(", ")))
    };
    let declared: String = BTreeSet::from_iter(members).into_iter().filter_map(declare).collect();
    format!("#define LAYERDIFF_SWIZZLES(SWIZZLE){declared}\n")
}
