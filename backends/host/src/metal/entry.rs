//! Finds an entry point by its name, its `host_name`, or as an instance of a template.

use layerdiff_gpu::runner::Program;

use super::declarations::{Declaration, name, parameters, without_template};
use super::tokens::{self, Token, attribute, items, spell};

/// An entry point of a file.
pub(super) struct Entry<'t, 'a> {
    /// Declares `layerdiff_entry`, a pointer to the function.
    pub pointer: Declaration<'a>,
    /// The parameters as the function or its template declares them, with their attributes.
    pub parameters: Vec<&'t [Token<'a>]>,
}

fn is_kernel(tokens: &[Token]) -> bool {
    tokens.iter().any(|token| token.is("kernel")) || attribute(tokens, "kernel").is_some()
}

fn own_name<'t>(declaration: &'t Declaration) -> Option<&'t str> {
    name(&declaration.tokens).map(|at| &*declaration.tokens[at].text)
}

/// The name by which Metal's API knows a declaration, if it is an entry point.
fn host_name(declaration: &Declaration) -> Option<String> {
    let tokens = &declaration.tokens;
    match attribute(tokens, "host_name") {
        Some(parts) => Some(parts.iter().map(|part| part.text.trim_matches('"')).collect()),
        None if is_kernel(tokens) && !tokens[0].is("template") => {
            Some(declaration.qualifier() + own_name(declaration)?)
        }
        None => None,
    }
}

pub(super) fn find<'t, 'a>(
    all: &'t [Declaration<'a>],
    program: &'a Program,
) -> Result<Entry<'t, 'a>, String> {
    let templates = all.iter().filter(|found| {
        let tokens = &found.tokens;
        tokens[0].is("template")
            && !found.is_instantiation()
            && parameters(tokens).is_some()
            && !tokens[2].is(">")
    });
    let named = all.iter().rfind(|found| host_name(found).as_ref() == Some(&program.entry));
    let instance = tokens::read(&program.entry).unwrap_or_default();
    let template = name(&instance).filter(|&at| at + 1 < instance.len()).and_then(|at| {
        templates
            .clone()
            .find(|found| is_kernel(&found.tokens) && own_name(found) == Some(&instance[at].text))
    });
    let Some(found) = named.or(template) else {
        let templates = templates.filter(|found| is_kernel(&found.tokens)).filter_map(own_name);
        let names =
            all.iter().filter_map(host_name).chain(templates.map(|name| format!("{name}<…>"))).collect();
        let (path, entry) = (program.path.display(), &program.entry);
        return Err(format!("{path} has no entry point `{entry}`{}", similar(entry, names)));
    };
    let (first, own) = (&found.tokens[0], parameter_list(found));
    let pointer = match named {
        Some(_) => pointer_to(found).ok_or_else(|| format!("{}: this declares no function", first.place))?,
        None => {
            let instance = instance.iter().map(|token| Token { place: first.place, ..token.clone() });
            [first.with_text("constexpr auto layerdiff_entry = &")].into_iter().chain(instance).collect()
        }
    };
    // An instantiation takes its attributes from its template.
    let mut lists = Vec::from_iter(own.clone());
    if found.is_instantiation() {
        let same = templates.filter(|other| own_name(other) == own_name(found)).filter_map(parameter_list);
        lists = same.filter(|list| own.as_ref().is_none_or(|own| own.len() == list.len())).collect();
    }
    let bindings = |list: &[&[Token]]| {
        Vec::from_iter(
            list.iter().map(|item| item.iter().filter_map(Token::attributes).map(spell).collect::<String>()),
        )
    };
    lists.dedup_by_key(|list| bindings(list));
    let [parameters] = <[_; 1]>::try_from(lists).map_err(|lists| {
        format!(
            "{}: `{}` must be an instance of one template, and fits {}",
            first.place,
            program.entry,
            lists.len()
        )
    })?;
    let tokens = [pointer, vec![first.with_text(";")]].concat();
    Ok(Entry { pointer: Declaration { scope: found.scope.clone(), tokens }, parameters })
}

fn parameter_list<'t, 'a>(declaration: &'t Declaration<'a>) -> Option<Vec<&'t [Token<'a>]>> {
    let list = items(&declaration.tokens[parameters(&declaration.tokens)?].inner);
    Some(list.into_iter().filter(|item| !matches!(item, [only] if only.is("void"))).collect())
}

/// Declares a pointer to the function that a declaration names. Its type chooses among overloads and deduces arguments.
fn pointer_to<'a>(declaration: &Declaration<'a>) -> Option<Vec<Token<'a>>> {
    let all = &declaration.tokens;
    let tokens = if declaration.is_instantiation() { &all[1..] } else { without_template(all) };
    let mut start = name(tokens)?;
    let end = tokens::step(tokens, start);
    while start >= 2 && tokens[start - 1].is("::") {
        start -= 2;
    }
    let text = |text| vec![tokens[start].with_text(text)];
    let declarator = match parameters(tokens) {
        Some(at) => [text("void (*layerdiff_entry)"), vec![tokens[at].clone()]].concat(),
        None => [&tokens[..start], &text("*layerdiff_entry")].concat(),
    };
    Some([text("constexpr"), declarator, text("= &"), tokens[start..end].to_vec()].concat())
}

/// The end of a message, with the few names that are most like `wanted`.
pub(super) fn similar(wanted: &str, mut names: Vec<String>) -> String {
    const SHOWN: usize = 5;
    names.sort_by_cached_key(|name| (strsim::levenshtein(wanted, name), name.clone()));
    names.dedup();
    let nearest = Vec::from_iter(names.iter().take(SHOWN).map(|name| format!("`{name}`"))).join(", ");
    match names.len() {
        0 => "; it has none".into(),
        1..=SHOWN => format!("; it has {nearest}"),
        count => format!("; the nearest of its {count} are {nearest}"),
    }
}
