//! Makes the lanes of a SIMD group meet before and after each store to threadgroup memory.
//!
//! On a GPU the lanes run in lockstep, and published kernels rely on that: one lane overwrites a value that the others have
//! just read, with no barrier in between. Here each lane runs alone, so without this the first would overwrite it too early.
//! The lanes also meet after a branch or a loop that stores, so that those which skip it do not read too early.

use std::collections::HashSet;

use super::declarations::{Declaration, name, parameters, split, without_template};
use super::order::{head_length, statement_length};
use super::tokens::{Token, flatten};

/// Adds the meetings to each function that stores through a name which it, or its struct, declares as `threadgroup`.
pub(super) fn add_meetings(declarations: &mut [Declaration]) {
    let mut shared = SharedNames::default();
    for declaration in declarations {
        shared.memory.clear();
        shared.learn(&declaration.tokens);
        shared.declaration(&mut declaration.tokens);
    }
}

/// The function in which the lanes meet.
const MEET: &str = "simdgroup_barrier";

fn meeting<'a>(at: &Token<'a>) -> [Token<'a>; 4] {
    let flags = Token { inner: vec![at.with_text("::metal::mem_flags::mem_none")], ..at.with_text("(") };
    [at.with_text("::metal::"), at.with_text(MEET), flags, at.with_text(";")]
}

/// A name too many among these only costs time.
#[derive(Default)]
struct SharedNames {
    /// Those of threadgroup memory in one declaration, and of pointers and references to it.
    memory: HashSet<String>,
    /// The functions so far in which the lanes meet.
    functions: HashSet<String>,
}

impl SharedNames {
    fn learn(&mut self, tokens: &[Token]) {
        for (index, token) in tokens.iter().enumerate() {
            let rest = &tokens[index + 1..];
            let rest = &rest[..rest.iter().position(|token| token.is_any(&[";", "{"])).unwrap_or(rest.len())];
            if token.is("threadgroup") || token.is("auto") && self.is_in(rest) {
                // A declared name is the last word before a size, a value, an attribute, a comma or the end.
                let ends_name = |at: usize| rest.get(at).is_none_or(|next| next.is_any(&["[", "=", ","]));
                let value = rest.iter().position(|token| token.is("=")).unwrap_or(rest.len());
                let names = (0..value).filter(|&at| rest[at].is_word() && ends_name(at + 1));
                // In a list of parameters, those after the first comma outside a template have types of their own.
                let is_list = rest.len() == tokens.len() - index - 1;
                let is_outside = |at: &usize| {
                    let count = |text| rest[..*at].iter().filter(|token| token.is(text)).count();
                    count("<") == count(">")
                };
                let names = names.filter(is_outside).take(if is_list { 1 } else { usize::MAX });
                self.memory.extend(names.map(|at| rest[at].text.to_string()));
            }
            self.learn(&token.inner);
        }
    }

    /// Whether the tokens name threadgroup memory, other than inside an index.
    fn is_in(&self, tokens: &[Token]) -> bool {
        tokens
            .iter()
            .any(|token| self.memory.contains(&*token.text) || token.is("(") && self.is_in(&token.inner))
    }

    fn declaration(&mut self, tokens: &mut [Token]) {
        let is_function = parameters(tokens).is_some();
        let is_constexpr = tokens.iter().any(|token| token.is("constexpr"));
        let Some(body) = tokens.iter_mut().rfind(|token| token.is("{")).filter(|_| !is_constexpr) else {
            return;
        };
        if is_function {
            body.inner = self.block(&body.inner);
            let tokens = without_template(tokens);
            if self.has_meeting(tokens) {
                self.functions.extend(name(tokens).map(|at| tokens[at].text.to_string()));
            }
        } else {
            let mut members = Vec::from_iter(split(&body.inner).into_iter().map(<[_]>::to_vec));
            members.iter_mut().for_each(|member| self.declaration(member));
            body.inner = members.concat();
        }
    }

    fn has_meeting(&self, tokens: &[Token]) -> bool {
        flatten(tokens).iter().any(|token| token.is(MEET) || self.functions.contains(&*token.text))
    }

    fn block<'a>(&self, mut tokens: &[Token<'a>]) -> Vec<Token<'a>> {
        let mut changed = Vec::new();
        while let Some(first) = tokens.first() {
            let (statement, rest) = tokens.split_at(statement_length(tokens));
            let statement = self.statement(statement);
            let must_join = head_length(tokens).is_some() && self.has_meeting(&statement);
            changed.extend(statement.into_iter().chain(meeting(first).into_iter().filter(|_| must_join)));
            tokens = rest;
        }
        changed
    }

    /// One statement, with any that are inside it.
    fn statement<'a>(&self, mut tokens: &[Token<'a>]) -> Vec<Token<'a>> {
        let mut changed = Vec::new();
        while let Some(first) = tokens.first() {
            let head = head_length(tokens).or(first.is("else").then_some(1));
            let (part, rest) = tokens.split_at(head.unwrap_or_else(|| statement_length(tokens)));
            if first.is("{") {
                changed.push(Token { inner: self.block(&first.inner), ..first.with_text("{") });
            } else if head.is_none() && self.is_store(part) {
                let meet = meeting(first);
                changed.push(Token { inner: [&meet, part, &meet].concat(), ..first.with_text("{") });
            } else {
                changed.extend_from_slice(part);
            }
            tokens = rest;
        }
        changed
    }

    /// Whether a statement assigns to threadgroup memory. One that starts with a type declares something instead.
    fn is_store(&self, statement: &[Token]) -> bool {
        let Some(target) = statement.iter().position(|token| token.is("=")).map(|at| &statement[..at]) else {
            return false;
        };
        let mut words = (0..target.len()).filter(|&at| target[at].is_word() && !target[at].is("this"));
        let is_cast = words.clone().next().is_some_and(|first| target[first].text.ends_with("_cast"));
        let is_declaration = words.nth(1).is_some_and(|second| !target[second - 1].is_any(&[".", "->"]));
        (is_cast || !is_declaration) && self.is_in(target)
    }
}
