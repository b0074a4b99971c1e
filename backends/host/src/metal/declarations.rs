//! Cuts a file or a struct into declarations, and finds those that an entry point reaches.
//!
//! This knows no types. Where it is unsure of a declaration's name, it gives more names or none, and either keeps more.

use std::collections::{HashMap, HashSet};

use super::tokens::{Token, flatten, items, outer, step};

/// Words whose parentheses are not a function's parameters.
const NOT_FUNCTIONS: [&str; 6] = ["decltype", "alignas", "__attribute__", "sizeof", "noexcept", "coherent"];

/// One declaration or definition.
#[derive(Clone)]
pub(super) struct Declaration<'a> {
    /// The namespaces around it, from the outermost, each as its opening words, such as `inline namespace v1`.
    pub scope: Vec<Vec<Token<'a>>>,
    /// Never empty.
    pub tokens: Vec<Token<'a>>,
}

/// The declarations of a file, with those in its namespaces.
pub(super) fn of_file<'a>(tokens: &[Token<'a>]) -> Vec<Declaration<'a>> {
    fn collect<'a>(tokens: &[Token<'a>], scope: &[Vec<Token<'a>>], all: &mut Vec<Declaration<'a>>) {
        for tokens in split(tokens) {
            match tokens.split_last() {
                Some((body, head)) if body.is("{") && is_namespace(head) => {
                    let scope = [scope, &[head.to_vec()]].concat();
                    // This declares the namespace even if nothing in it is reached.
                    all.push(Declaration { scope: scope.clone(), tokens: vec![body.with_text(";")] });
                    collect(&body.inner, &scope, all);
                }
                _ => all.push(Declaration { scope: scope.to_vec(), tokens: tokens.to_vec() }),
            }
        }
    }
    let mut all = Vec::new();
    collect(tokens, &[], &mut all);
    all
}

fn is_namespace(head: &[Token]) -> bool {
    head.iter().take(2).any(|token| token.is("namespace"))
}

/// Cuts the body of a namespace or a struct after each declaration.
pub(super) fn split<'t, 'a>(mut tokens: &'t [Token<'a>]) -> Vec<&'t [Token<'a>]> {
    let mut all = Vec::new();
    while !tokens.is_empty() {
        let ends = |at: usize| match &*tokens[at].text {
            ";" => true,
            ":" => at == 1 && tokens[0].is_any(&["public", "protected", "private"]),
            // The braces of a member's initialiser are followed by the next member or by the body.
            "{" => {
                !tokens.get(at + 1).is_some_and(|next| next.is_any(&[",", "{"]))
                    && (is_namespace(&tokens[..at]) || parameters(&tokens[..at]).is_some())
            }
            text => text.starts_with('\n'),
        };
        let end = (0..tokens.len()).find(|&at| ends(at)).map_or(tokens.len(), |at| at + 1);
        all.extend(tokens.split_off(..end));
    }
    all
}

/// The index of the parentheses that hold a function's parameters, if the tokens declare a function.
pub(super) fn parameters(tokens: &[Token]) -> Option<usize> {
    for at in outer(tokens) {
        match &*tokens[at].text {
            // The first pair in `operator()(…)` is part of the name.
            "operator" => return (at + 2..tokens.len()).find(|&at| tokens[at].is("(")),
            "(" if at > 0 && !tokens[at - 1].is_any(&NOT_FUNCTIONS) => return Some(at),
            "=" | "{" | ";" | ":" => return None,
            _ => {}
        }
    }
    None
}

/// The index of the name that a function, a variable or a parameter declares.
pub(super) fn name(tokens: &[Token]) -> Option<usize> {
    let is_end =
        |token: &Token| token.is_any(&["=", "{", ";", ":", ",", "["]) && token.attributes().is_none();
    let end = parameters(tokens).or_else(|| outer(tokens).find(|&at| is_end(&tokens[at])));
    let head = &tokens[..end.unwrap_or(tokens.len())];
    outer(head)
        .filter(|&at| head[at].is_word() && !head[at].is_any(&NOT_FUNCTIONS) && !head[at].is("final"))
        .last()
}

/// The tokens after any `template <…>`.
pub(super) fn without_template<'t, 'a>(mut tokens: &'t [Token<'a>]) -> &'t [Token<'a>] {
    while tokens.first().is_some_and(|first| first.is("template")) {
        tokens = &tokens[step(tokens, 0)..];
    }
    tokens
}

impl Declaration<'_> {
    /// Whether this is an explicit instantiation of a template.
    pub fn is_instantiation(&self) -> bool {
        self.tokens[0].is("template") && self.tokens.get(1).is_some_and(|next| !next.is("<"))
    }

    /// What goes before one of its names at file scope, such as `mlx::steel::`.
    pub fn qualifier(&self) -> String {
        let words = self
            .scope
            .iter()
            .flatten()
            .filter(|word| word.is_word() && !word.is_any(&["inline", "namespace"]));
        words.map(|word| format!("{}::", word.text)).collect()
    }

    /// The names through which other code can use it. It has none if it works without being named, as an operator does.
    fn names(&self) -> Vec<&str> {
        let tokens = without_template(&self.tokens);
        let has = |words: &[&str]| outer(tokens).any(|at| tokens[at].is_any(words));
        if has(&["operator", "enum", "static_assert", "namespace"]) || has(&["using"]) && !has(&["="]) {
            return Vec::new();
        }
        let mut names = Vec::new();
        if let Some(at) = parameters(tokens) {
            // A member that is defined outside its struct comes with the struct.
            let head = &tokens[..at];
            names
                .extend(outer(head).filter(|&at| head.get(step(head, at)).is_some_and(|next| next.is("::"))));
            names.retain(|&at| !head[at].is("metal"));
            if has(&["typedef"]) || tokens[at].inner.first().is_some_and(|first| first.is_any(&["*", "&"])) {
                return Vec::new();
            }
        }
        let body = tokens.iter().position(|token| token.is("{")).map_or(0, |at| at + 1);
        let declarators = items(tokens).into_iter().chain([&tokens[body..]]);
        let declared = declarators.filter_map(|item| name(item).map(|at| &*item[at].text));
        names.into_iter().map(|at| &*tokens[at].text).chain(declared).collect()
    }
}

/// The declarations that `roots` name, those that these name in turn, and so on, in their order.
pub(super) fn reached<'a>(all: &[Declaration<'a>], roots: &[Token]) -> Vec<Declaration<'a>> {
    let (mut by_name, mut pending) = (HashMap::<&str, Vec<usize>>::new(), Vec::new());
    for (index, declaration) in all.iter().enumerate().filter(|(_, found)| !found.is_instantiation()) {
        let names = declaration.names();
        if names.is_empty() {
            pending.push(index);
        }
        names.into_iter().for_each(|name| by_name.entry(name).or_default().push(index));
    }
    let mut follow = |tokens: &[Token], pending: &mut Vec<usize>| {
        let mut is_member = false;
        for token in flatten(tokens) {
            if !is_member {
                pending.extend(by_name.remove(&*token.text).unwrap_or_default());
            }
            is_member = token.is(".");
        }
    };
    follow(roots, &mut pending);
    let mut kept = HashSet::new();
    while let Some(index) = pending.pop() {
        if kept.insert(index) {
            follow(&all[index].tokens, &mut pending);
        }
    }
    all.iter().enumerate().filter(|(index, _)| kept.contains(index)).map(|(_, found)| found.clone()).collect()
}

/// Puts declarations back into their namespaces.
pub(super) fn join<'a>(declarations: Vec<Declaration<'a>>) -> Vec<Token<'a>> {
    let wrap = |inner: Vec<Token<'a>>, mut head: Vec<Token<'a>>| {
        head.push(Token { inner, ..head[0].with_text("{") });
        head
    };
    declarations.into_iter().flat_map(|found| found.scope.into_iter().rfold(found.tokens, wrap)).collect()
}
