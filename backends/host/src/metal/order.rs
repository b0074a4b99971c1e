//! Makes each thread track how far it has come, from which `lanes.h` tells the lanes that a GPU would run together.
//!
//! Only functions and loops that lead to a SIMD-group function are tracked, so that the others stay as fast as they were.

use std::collections::HashSet;

use super::declarations::{Declaration, name, parameters, split, without_template};
use super::tokens::{Token, flatten};

/// Adds the tracking to each function that needs it.
pub(super) fn track(declarations: &mut [Declaration]) {
    let mut tracker = Tracker { names: HashSet::new(), statements: 0 };
    loop {
        let known = tracker.names.len();
        declarations.iter().for_each(|declaration| tracker.learn(&declaration.tokens));
        if tracker.names.len() == known {
            break;
        }
    }
    declarations.iter_mut().for_each(|declaration| tracker.declaration(&mut declaration.tokens));
}

struct Tracker {
    /// The user's functions and structs that lead to a SIMD-group function.
    names: HashSet<String>,
    /// How many statements have a number so far.
    statements: u32,
}

impl Tracker {
    fn needs_lanes(&self, tokens: &[Token]) -> bool {
        let tokens = flatten(tokens);
        let is_built_in = |call: &[&Token]| {
            let name = call[0].text.trim_start_matches("__metal_");
            call[1].is("(") && ["simd_", "simdgroup_", "quad_"].iter().any(|prefix| name.starts_with(prefix))
        };
        tokens.windows(2).any(is_built_in) || tokens.iter().any(|token| self.names.contains(&*token.text))
    }

    fn learn(&mut self, tokens: &[Token]) {
        let tokens = without_template(tokens);
        if self.needs_lanes(tokens) {
            self.names.extend(name(tokens).map(|at| tokens[at].text.to_string()));
            if let Some(body) = tokens.iter().find(|token| token.is("{") && parameters(tokens).is_none()) {
                split(&body.inner).into_iter().for_each(|member| self.learn(member));
            }
        }
    }

    fn declaration(&mut self, tokens: &mut [Token]) {
        let is_function = parameters(tokens).is_some();
        // A constexpr function can have no variable with a destructor.
        let is_constexpr = tokens.iter().any(|token| token.is("constexpr"));
        let Some(body) = tokens.iter_mut().rfind(|token| token.is("{")) else { return };
        if is_constexpr || !self.needs_lanes(&body.inner) {
            return;
        }
        if is_function {
            let block = self.block(body, &body.inner);
            body.inner = vec![body.with_text("::metal::host::Scope layerdiff_scope;"), block];
        } else {
            let mut members = Vec::from_iter(split(&body.inner).into_iter().map(<[_]>::to_vec));
            members.iter_mut().for_each(|member| self.declaration(member));
            body.inner = members.concat();
        }
    }

    fn block<'a>(&mut self, at: &Token<'a>, mut tokens: &[Token<'a>]) -> Token<'a> {
        let mut inner = Vec::new();
        while let Some(first) = tokens.first() {
            let (statement, rest) = tokens.split_at(statement_length(tokens));
            self.statements += 1;
            if !first.is_any(&["case", "default"]) {
                inner.push(first.with_text(format!("layerdiff_scope.statement = {};", self.statements)));
            }
            inner.extend(self.statement(statement).unwrap_or_else(|| statement.to_vec()));
            tokens = rest;
        }
        Token { inner, ..at.with_text("{") }
    }

    /// The statement with tracking inside it, if it has statements inside and needs that.
    fn statement<'a>(&mut self, tokens: &[Token<'a>]) -> Option<Vec<Token<'a>>> {
        let first = tokens.first().filter(|_| self.needs_lanes(tokens))?;
        if first.is("{") {
            return Some(vec![self.block(first, &first.inner)]);
        }
        let (head, rest) = tokens.split_at_checked(head_length(tokens)?)?;
        let (body, tail) = rest.split_at(statement_length(rest));
        let mut body = self.block(first, body);
        let mut tail = tail.to_vec();
        if first.is("if") && !tail.is_empty() {
            tail = vec![tail[0].clone(), self.block(first, &tail[1..])];
        }
        if first.is_any(&["if", "switch"]) {
            return Some([head, &[body], &tail].concat());
        }
        body.inner.insert(0, first.with_text("::metal::host::Turn layerdiff_turn{layerdiff_scope};"));
        let inner =
            [&[first.with_text("::metal::host::Scope layerdiff_scope;")], head, &[body], &tail].concat();
        Some(vec![Token { inner, ..first.with_text("{") }])
    }
}

/// How many tokens come before the body of a branch or a loop.
pub(super) fn head_length(tokens: &[Token]) -> Option<usize> {
    match &*tokens.first()?.text {
        "do" => Some(1),
        "if" | "switch" | "for" | "while" => Some(tokens.iter().position(|token| token.is("("))? + 1),
        _ => None,
    }
}

/// How many tokens the first statement has. A label counts as a statement.
pub(super) fn statement_length(tokens: &[Token]) -> usize {
    // The branches and loops whose bodies have not ended yet. A long chain of `else if` must not recurse.
    let (mut open, mut at) = (Vec::new(), 0);
    let past = |at: usize, end: &str| {
        (at..tokens.len()).find(|&at| tokens[at].is(end)).map_or(tokens.len(), |at| at + 1)
    };
    'statement: while let Some(first) = tokens.get(at) {
        if let Some(length) = head_length(&tokens[at..]) {
            open.push(first);
            at += length;
            continue;
        }
        at = match &*first.text {
            "{" => at + 1,
            "case" | "default" => past(at, ":"),
            _ => past(at, ";"),
        };
        while let Some(keyword) = open.pop() {
            if keyword.is("do") {
                at = past(at, ";");
            } else if keyword.is("if") && tokens.get(at).is_some_and(|next| next.is("else")) {
                at += 1;
                continue 'statement;
            }
        }
        break;
    }
    at
}
