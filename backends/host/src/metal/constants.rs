//! Gives function constants their values.
//!
//! One without a value becomes a symbol that nothing defines. The loader then objects exactly if the entry point still reads
//! it, after templates and the other constants have removed what they can.

use layerdiff_gpu::runner::Program;

use super::declarations::{Declaration, name};
use super::entry::similar;
use super::tokens::{Token, attribute, spell};

const MISSING: &str = "layerdiff_missing.";

/// The index of the name, if this declares a function constant.
fn declared(declaration: &Declaration) -> Option<usize> {
    attribute(&declaration.tokens, "function_constant").and_then(|_| name(&declaration.tokens))
}

/// Refuses a value for a constant that the file does not have.
pub(super) fn check(all: &[Declaration], program: &Program) -> Result<(), String> {
    let names =
        Vec::from_iter(all.iter().filter_map(|found| Some(found.tokens[declared(found)?].text.to_string())));
    match program.constants.iter().find(|(given, _)| !names.contains(given)) {
        Some((given, _)) => Err(format!(
            "{} has no function constant `{given}`{}",
            program.path.display(),
            similar(given, names)
        )),
        None => Ok(()),
    }
}

/// Turns each function constant into a C++ constant, and answers `is_function_constant_defined`.
pub(super) fn define(declarations: &mut [Declaration], given: &[(String, f64)]) {
    let value = |name: &str| given.iter().rfind(|pair| pair.0 == name).map(|pair| pair.1);
    let names = declarations.iter().filter_map(|found| Some(found.tokens[declared(found)?].text.to_string()));
    let unset = Vec::from_iter(names.filter(|name| value(name).is_none()));
    for declaration in declarations {
        answer(&mut declaration.tokens, &|name| value(name).is_some());
        let Some(at) = declared(declaration) else { continue };
        let tokens = &mut declaration.tokens;
        let name = tokens[at].clone();
        let (start, end) = match value(&name.text) {
            Some(value) => {
                let (name, bits) = (&name.text, value.to_bits());
                let call = format!("<decltype({name})>(__builtin_bit_cast(double, {bits}ul))");
                let refusal = format!("the function constant `{name}` has a type that cannot hold {value}");
                let check = format!("static_assert(::metal::host::can_hold{call}, \"{refusal}\");");
                ("constexpr", format!("= ::metal::host::constant_of{call}; {check}"))
            }
            // The loader names only one symbol, so each also lists the others.
            None => ("extern", format!("asm(\"{MISSING}{}.{}\");", name.text, unset.join("."))),
        };
        tokens.truncate(at + 1);
        tokens.retain(|token| !token.is_any(&["static", "constexpr"]));
        tokens.insert(0, name.with_text(start));
        tokens.push(name.with_text(end));
    }
}

fn answer(tokens: &mut Vec<Token>, is_given: &impl Fn(&str) -> bool) {
    while let Some(at) = tokens.windows(2).position(|call| call[0].is("is_function_constant_defined")) {
        let operand = spell(&tokens.remove(at + 1).inner);
        let name = operand.rsplit("::").next().unwrap_or_default();
        tokens[at] = tokens[at].with_text(is_given(name.trim()).to_string());
    }
    tokens.iter_mut().for_each(|token| answer(&mut token.inner, is_given));
}

/// Says which constant lacks a value, if that is what the loader's `log` means.
pub(super) fn missing(log: &str, program: &Program) -> Option<String> {
    let mut names = log
        .split_once(MISSING)?
        .1
        .split(|c: char| !c.is_alphanumeric() && !"_.".contains(c))
        .next()?
        .split('.');
    let read = names.next()?;
    let others =
        Vec::from_iter(names.filter(|&name| name != read).map(|name| format!("`{name}`"))).join(", ");
    let others = if others.is_empty() { others } else { format!("; it may also need {others}") };
    let (path, entry) = (program.path.display(), &program.entry);
    Some(format!("{path}: `{entry}` reads the function constant `{read}`, which was given no value{others}"))
}
