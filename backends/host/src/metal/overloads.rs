//! Keeps definitions apart that differ only in an address space, which C++ on the host does not have.
//!
//! Nearly all such definitions have one body, and then the first stands for all. Functions with different bodies become one
//! function, which looks at run time where its argument lies.

use std::collections::HashMap;

use super::declarations::{Declaration, name, parameters, split, without_template};
use super::rewrite::SPACES;
use super::tokens::{Token, flatten, items, spell};

/// Merges the overloads among the declarations, and among the members of their structs.
pub(super) fn merge(declarations: &mut Vec<Declaration>) {
    let mut groups = HashMap::<_, Vec<usize>>::new();
    for (index, declaration) in declarations.iter_mut().enumerate() {
        merge_members(&mut declaration.tokens);
        if let Some(definition) = Definition::of(&declaration.tokens) {
            groups.entry((declaration.qualifier(), definition.key(false))).or_default().push(index);
        }
    }
    for group in groups.into_values().filter(|group| group.len() > 1) {
        let originals = Vec::from_iter(group.iter().map(|&index| declarations[index].tokens.clone()));
        let all = Vec::from_iter(originals.iter().filter_map(|tokens| Definition::of(tokens)));
        let spaces = Vec::from_iter(all.iter().map(Definition::spaces));
        if spaces.iter().all(|other| *other == spaces[0]) {
            continue;
        }
        let has_one_body = all.iter().all(|other| other.body_key() == all[0].body_key());
        for (position, (&index, definition)) in group.iter().zip(&all).enumerate() {
            if all[..position].iter().any(|earlier| earlier.key(true) == definition.key(true)) {
                declarations[index].tokens.clear();
            } else if !has_one_body {
                declarations[index].tokens = definition.choosing_among(&all);
            }
        }
    }
    declarations.retain(|declaration| !declaration.tokens.is_empty());
}

fn merge_members(tokens: &mut [Token]) {
    let is_struct = tokens.iter().any(|token| token.is_any(&["struct", "class", "union"]));
    if let Some(body) = tokens.iter_mut().find(|token| is_struct && token.is("{")) {
        let member = |tokens: &[_]| Declaration { scope: Vec::new(), tokens: tokens.to_vec() };
        let mut members = split(&body.inner).into_iter().map(member).collect();
        merge(&mut members);
        body.inner = members.into_iter().flat_map(|member| member.tokens).collect();
    }
}

/// A function, or a specialisation of a template.
struct Definition<'t, 'a> {
    /// All before the body, or before a constructor's initialisers.
    head: &'t [Token<'a>],
    body: &'t [Token<'a>],
    /// The index of a function's parameters in the head.
    parameters: Option<usize>,
}

impl<'t, 'a> Definition<'t, 'a> {
    fn of(tokens: &'t [Token<'a>]) -> Option<Self> {
        let parameters = parameters(tokens);
        let start = parameters.unwrap_or(tokens.len() - without_template(tokens).len());
        let end = (start..tokens.len()).find(|&at| tokens[at].is_any(&["{", ":", "=", ";"]))?;
        let (head, body) = tokens.split_at(end);
        (start > 0).then_some(Self { head, body, parameters })
    }

    /// Each parameter's type and name. The last one stands for `this`, and has a method's qualifiers.
    fn operands(&self) -> Vec<(Vec<Token<'a>>, Option<&'t str>)> {
        let Some(at) = self.parameters else { return vec![(self.head.to_vec(), None)] };
        let operand = |item: &'t [Token<'a>]| {
            let is_type = |token: &Token| !token.is_any(&SPACES) && !token.is_any(&["const", "unsigned"]);
            let is_name = |&at: &usize| {
                item[..at].iter().any(is_type)
                    && !item[at - 1].is("::")
                    && !item.get(at + 1).is_some_and(|next| next.is_any(&["*", "&", "<"]))
            };
            let named = name(item).filter(is_name);
            let rest = item.iter().enumerate().filter(|(at, _)| Some(*at) != named);
            (rest.map(|(_, token)| token.clone()).collect(), named.map(|at| &*item[at].text))
        };
        let this = (self.head[at + 1..].to_vec(), Some("this"));
        items(&self.head[at].inner).into_iter().map(operand).chain([this]).collect()
    }

    /// What overloads that differ only in address spaces have in common. With `counts_const`, it is what C++ tells apart.
    fn key(&self, counts_const: bool) -> (String, Vec<(String, bool)>, bool) {
        let operand = |(mut tokens, name): (Vec<Token>, Option<&str>)| {
            let is_const = |token: &&Token| token.is("const") || token.is("constant") && name != Some("this");
            let was_const = flatten(&tokens).iter().any(is_const);
            tokens.retain(|token| !token.is("const"));
            (without_spaces(&tokens), counts_const && was_const)
        };
        let start = without_spaces(&self.head[..self.parameters.unwrap_or(0)]);
        (start, self.operands().into_iter().map(operand).collect(), self.body[0].is(";"))
    }

    /// Its body, in which each parameter goes by its position.
    fn body_key(&self) -> String {
        let operands = self.operands();
        let word = |token: &Token| match operands.iter().position(|operand| operand.1 == Some(&token.text)) {
            Some(position) => format!("${position} "),
            None => format!(
                "{} {} ",
                token.text,
                token.inner.iter().filter(|token| !token.is_any(&SPACES)).count()
            ),
        };
        flatten(self.body).into_iter().filter(|token| !token.is_any(&SPACES)).map(word).collect()
    }

    /// The address space of each operand.
    fn spaces(&self) -> Vec<&'static str> {
        let space = |tokens: &[Token]| {
            let tokens = flatten(tokens);
            SPACES.into_iter().find(|space| tokens.iter().any(|token| token.is(space))).unwrap_or("thread")
        };
        self.operands().iter().map(|operand| space(&operand.0)).collect()
    }

    /// This definition with a body that runs whichever of `all` fits its arguments, or that is an error where it is used.
    fn choosing_among(&self, all: &[Self]) -> Vec<Token<'a>> {
        let at = &self.body[0];
        let why = "\"it has definitions for address spaces that metal-on-host cannot tell apart\"";
        let body = match (self.parameters, self.branches(all)) {
            (Some(_), Some(inner)) => Token { inner, ..at.with_text("{") },
            (Some(_), None) => at.with_text(format!("__attribute__((unavailable({why})));")),
            (None, _) => at.with_text(format!("{{ static_assert(false, {why}); }};")),
        };
        [self.head, &[body]].concat()
    }

    fn branches(&self, all: &[Self]) -> Option<Vec<Token<'a>>> {
        let (at, operands) = (&self.body[0], self.operands());
        let spaces = Vec::from_iter(all.iter().map(Self::spaces));
        let varies = |position: usize| spaces.iter().any(|other| other[position] != spaces[0][position]);
        let (mut tokens, mut tests) = (Vec::new(), Vec::new());
        for (position, (_, name)) in operands.iter().enumerate() {
            if let Some(name) = name.filter(|&name| name != "this") {
                tokens.push(at.with_text(format!("auto& layerdiff_{position} = {name};")));
            }
        }
        for (other, spaces) in all.iter().zip(&spaces) {
            let [body] = other.body else { return None };
            let (mut test, mut names) = (Vec::new(), String::new());
            for (position, (kind, name)) in other.operands().into_iter().enumerate() {
                let mut value = format!("layerdiff_{position}");
                if varies(position) {
                    let is_reference = spell(&kind).contains('&');
                    let address = match operands[position].1? {
                        "this" => "this".into(),
                        _ => format!("{}{value}", if is_reference { "&" } else { "" }),
                    };
                    test.push(format!("::metal::host::is_in_{}({address})", spaces[position]));
                    if !kind.iter().any(|token| token.is_any(&["const", "constant"])) {
                        value = format!(
                            "{}::metal::host::writable({address})",
                            if is_reference { "*" } else { "" }
                        );
                    }
                }
                if let Some(name) = name.filter(|&name| name != "this") {
                    operands[position].1?;
                    names += &format!("auto&& {name} = {value};");
                }
            }
            let inner = vec![body.with_text(names), body.clone()];
            tokens.push(body.with_text(format!("if ({})", test.join(" && "))));
            tokens.extend([Token { inner, ..body.with_text("{") }, body.with_text("else")]);
            // Both kinds of buffer are the same memory here.
            let test = test.concat().replace("is_in_constant", "is_in_device");
            if tests.contains(&test) {
                return None;
            }
            tests.push(test);
        }
        tokens.push(at.with_text("__builtin_trap();"));
        Some(tokens)
    }
}

fn without_spaces(tokens: &[Token]) -> String {
    let kept = flatten(tokens).into_iter().filter(|token| !token.is_any(&SPACES));
    kept.map(|token| format!("{} ", token.text)).collect()
}
