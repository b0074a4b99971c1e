//! Reads the TOML of a launch file, and refuses all that is wrong with it whatever the case.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use layerdiff_core::{Allow, Op, Precision};
use serde::Deserialize;
use toml::Spanned;

use super::expression::Expression;
use super::launch::{At, Description, Language, Launch};
use super::parts::{Given, Table, Template, Type};
use super::signatures::{OPTIONAL_INPUTS, OpSignature};
use super::syntax::Tokens;

type Parsed<T> = Result<T, At<String>>;
type Key<T> = Option<Spanned<T>>;

/// A number or a flag may stand where an expression is expected.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a number, true or false")]
enum Plain {
    Text(String),
    Number(f64),
    Flag(bool),
}

impl Plain {
    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
            Self::Flag(flag) => flag.to_string(),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list such as [\"f16\"], or a table such as { f16 = \"half\" }")]
enum Types {
    List(Vec<String>),
    Named(BTreeMap<String, String>),
}

/// The file, or one of its `[[launch]]` tables. Those take the keys from `source` on, and inherit them from the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    op: Key<String>,
    types: Key<Types>,
    allow: Key<Vec<String>>,
    heads_first: Key<Vec<String>>,
    in_place: Key<BTreeMap<String, String>>,
    zeroed: Key<Vec<String>>,
    #[serde(default)]
    values: BTreeMap<String, Spanned<Plain>>,
    #[serde(default)]
    buffers: BTreeMap<String, Spanned<String>>,
    #[serde(default)]
    launch: Vec<Spanned<Keys>>,
    #[serde(rename = "where")]
    condition: Key<Plain>,
    source: Key<String>,
    include: Key<Vec<String>>,
    entry: Key<String>,
    defines: Option<BTreeMap<String, Spanned<Plain>>>,
    constants: Option<BTreeMap<String, Spanned<Plain>>>,
    arguments: Key<Vec<Spanned<String>>>,
    groups: Key<Vec<Plain>>,
    grid: Key<Vec<Plain>>,
    threads: Key<Vec<Plain>>,
    shared: Key<Vec<Plain>>,
}

/// Turns keys into a [`Description`], and notes the names that they use.
struct Reader<'a> {
    text: &'a str,
    /// Paths start here.
    folder: &'a Path,
    passed: BTreeMap<String, At<Option<Type>>>,
    read: BTreeMap<String, usize>,
}

fn refuse<T>(line: usize, problem: impl Into<String>) -> Parsed<T> {
    Err(At { line, value: problem.into() })
}

/// Parses `text`, whose paths start at `folder`.
pub(super) fn parse(text: &str, folder: &Path) -> Parsed<Description> {
    let mut reader = Reader { text, folder, passed: BTreeMap::new(), read: BTreeMap::new() };
    let keys: Keys = toml::from_str(text).or_else(|error: toml::de::Error| {
        refuse(reader.line_at(error.span().map_or(0, |span| span.start)), error.message().replace('\n', "; "))
    })?;
    let Some(op) = &keys.op else {
        return refuse(1, "`op` is missing; add a line such as op = \"rms_norm\"");
    };
    let (name, format) = match op.get_ref().rsplit_once("::").map(|(name, format)| (name, format.parse())) {
        Some((name, Ok(format))) => (name, Some(format)),
        _ => (op.get_ref().as_str(), None),
    };
    let op = At { line: reader.line(op), value: name.to_owned() };
    let Some(signature) = OpSignature::of(name) else {
        let known = Vec::from_iter(Op::names().filter(|name| OpSignature::of(name).is_some())).join(", ");
        let remedy = "a fused:: trial or an op with a weight format, as `layerdiff ops --list` shows them";
        return refuse(op.line, format!("there is no op `{name}`; use {known}, {remedy}"));
    };

    let mut launches = Vec::new();
    for own in &keys.launch {
        launches.push(reader.launch(own.get_ref(), &keys, reader.line(own))?);
    }
    let condition = reader.expression(keys.condition.as_ref())?;
    if launches.is_empty() {
        launches.push(reader.launch(&keys, &keys, op.line)?);
    }
    let language = Language::of(&launches[0].source).expect("`Reader::launch` has checked it");
    if let Some(other) = launches.iter().find(|launch| Language::of(&launch.source) != Some(language)) {
        return refuse(other.entry.line, "all launches of a file must be in one language");
    }
    let mut values = reader.named(Some(&keys.values), |reader, value| reader.parsed(value))?;
    values.sort_by_key(|(name, _)| keys.values[name].span().start);
    let table = |(name, text): (&String, &Spanned<String>)| {
        let table = reader.at(text, Tokens::whole(text.get_ref(), Table::parse))?;
        reader.note(table.line, table.value.names());
        Ok((name.clone(), table))
    };
    let tables = keys.buffers.iter().map(table).collect::<Parsed<_>>()?;
    let roundings = |names: &Spanned<Vec<String>>| {
        let parsed = names.get_ref().iter().map(|name| name.parse().map_err(|error| format!("{error}")));
        reader.at(names, parsed.collect()).map(|allow| allow.value)
    };
    let allow = keys.allow.as_ref().map_or(Ok(Allow::default()), roundings)?;

    let among = |known: &[&str], line, names: Vec<&String>| match names
        .iter()
        .find(|name| !known.contains(&name.as_str()))
    {
        Some(other) => refuse(line, format!("`{other}` does not belong here; use {}", known.join(", "))),
        None => Ok(Vec::from_iter(names.into_iter().cloned())),
    };
    let list = |key: &Key<Vec<String>>, known: &[&str]| {
        key.as_ref()
            .map_or(Ok(Vec::new()), |key| among(known, reader.line(key), key.get_ref().iter().collect()))
    };
    let heads_first = list(&keys.heads_first, &Vec::from_iter(signature.operands()))?;
    let zeroed = list(&keys.zeroed, signature.outputs)?;
    if let Some(key) = &keys.in_place {
        among(signature.outputs, reader.line(key), key.get_ref().keys().collect())?;
        let mut always = signature.inputs.to_vec();
        always.retain(|input| !OPTIONAL_INPUTS.contains(&(name, input)));
        among(&always, reader.line(key), key.get_ref().values().collect())?;
    }
    let in_place = keys.in_place.as_ref().map_or(BTreeMap::new(), |key| key.get_ref().clone());
    let types = keys.types.as_ref().map(|types| reader.types(types)).transpose()?;

    let Reader { passed, read, .. } = reader;
    let mut file = Description {
        op,
        signature,
        format,
        language,
        types: Vec::new(),
        allow,
        condition,
        heads_first,
        in_place,
        zeroed,
        values,
        tables,
        launches,
        passed,
        read,
        told: BTreeSet::new(),
        tested: BTreeSet::new(),
        prelude: None,
    };
    file.follow_names();
    file.types = types.unwrap_or_else(|| implied_types(&file));
    check_operands(&file).map(|()| file)
}

/// All three if an operand has the activations' type, and else the coarsest that an operand is stored in.
fn implied_types(file: &Description) -> Vec<(Precision, String)> {
    let is_passed = |name: &&str| file.passed.contains_key(*name) && !name.ends_with("ids");
    let stored = Vec::from_iter(file.signature.operands().filter(is_passed).map(|name| file.type_of(name)));
    let is_stored =
        |precision: &Precision| stored.contains(&Some(Type::Fixed(Type::Activations.scalar(*precision))));
    let is_generic = stored.iter().any(|each| matches!(each, None | Some(Type::Activations)));
    let coarsest = Precision::ALL.into_iter().filter(is_stored).max().filter(|_| !is_generic);
    let types = coarsest.map_or(Precision::ALL.into(), |coarsest| vec![coarsest]);
    types.into_iter().map(|precision| (precision, precision.to_string())).collect()
}

/// Every input must reach the kernel, and every output be an argument.
fn check_operands(file: &Description) -> Parsed<()> {
    let line = file.launches[0].arguments.line;
    for name in file.signature.operands() {
        let is_passed = file.passed.keys().any(|other| file.buffer_of(other) == file.buffer_of(name));
        let may_be_missing = OPTIONAL_INPUTS.contains(&(&file.op.value, name));
        if !is_passed && !may_be_missing && (file.signature.outputs.contains(&name) || !file.uses(name)) {
            let all = Vec::from_iter(file.signature.operands()).join(", ");
            return refuse(
                line,
                format!("no argument is `{name}`; the tensors of {} are {all}", file.op.value),
            );
        }
    }
    Ok(())
}

impl Reader<'_> {
    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn line<T>(&self, key: &Spanned<T>) -> usize {
        self.line_at(key.span().start)
    }

    /// Gives the line of `key` to what was made of it.
    fn at<K, T>(&self, key: &Spanned<K>, result: Result<T, String>) -> Parsed<At<T>> {
        let line = self.line(key);
        result.map(|value| At { line, value }).or_else(|problem| refuse(line, problem))
    }

    fn note(&mut self, line: usize, names: Vec<&str>) {
        names.into_iter().for_each(|name| _ = self.read.entry(name.to_owned()).or_insert(line));
    }

    fn parsed(&mut self, key: &Spanned<Plain>) -> Parsed<At<Expression>> {
        let parsed = self.at(key, Tokens::whole(&key.get_ref().text(), Expression::parse))?;
        self.note(parsed.line, parsed.value.names());
        Ok(parsed)
    }

    fn expression(&mut self, key: Option<&Spanned<Plain>>) -> Parsed<Option<At<Expression>>> {
        key.map(|key| self.parsed(key)).transpose()
    }

    fn template<K>(&mut self, key: &Spanned<K>, text: &str) -> Parsed<At<Template>> {
        let template = self.at(key, Template::parse(text))?;
        self.note(template.line, template.value.names());
        Ok(template)
    }

    fn named<T>(
        &mut self,
        table: Option<&BTreeMap<String, Spanned<Plain>>>,
        parse: fn(&mut Self, &Spanned<Plain>) -> Parsed<T>,
    ) -> Parsed<Vec<(String, T)>> {
        table.into_iter().flatten().map(|(name, key)| Ok((name.clone(), parse(self, key)?))).collect()
    }

    /// A list of from one to `max` expressions.
    fn sizes(
        &mut self,
        key: Option<&Spanned<Vec<Plain>>>,
        max: usize,
    ) -> Parsed<Option<At<Vec<Expression>>>> {
        let Some(key) = key else { return Ok(None) };
        if !(1..=max).contains(&key.get_ref().len()) {
            return refuse(self.line(key), format!("give from 1 to {max} sizes"));
        }
        let parsed = key.get_ref().iter().map(|size| Tokens::whole(&size.text(), Expression::parse));
        let sizes: At<Vec<_>> = self.at(key, parsed.collect())?;
        self.note(sizes.line, sizes.value.iter().flat_map(Expression::names).collect());
        Ok(Some(sizes))
    }

    fn types(&self, key: &Spanned<Types>) -> Parsed<Vec<(Precision, String)>> {
        let pairs = match key.get_ref() {
            Types::List(names) => Vec::from_iter(names.iter().zip(names)),
            Types::Named(names) => Vec::from_iter(names),
        };
        if pairs.is_empty() {
            return refuse(self.line(key), "give at least one of f32, f16 and bf16");
        }
        let parse = |(name, text): (&String, &String)| {
            Ok((name.parse::<Precision>().map_err(|error| error.to_string())?, text.clone()))
        };
        self.at(key, pairs.into_iter().map(parse).collect()).map(|types| types.value)
    }

    fn argument(&mut self, key: &Spanned<String>) -> Parsed<At<Given>> {
        let given = self.at(key, Tokens::whole(key.get_ref(), Given::parse))?;
        match &given.value {
            Given::Null => {}
            Given::Numbers(numbers) => {
                self.note(given.line, numbers.iter().flat_map(|(_, each)| each.names()).collect())
            }
            Given::Tensor(name, stored) => {
                let first =
                    self.passed.entry(name.clone()).or_insert(At { line: given.line, value: *stored });
                first.value = first.value.or(*stored);
                if stored.is_some() && first.value != *stored {
                    return refuse(given.line, format!("`{name}` has another type in line {}", first.line));
                }
            }
        }
        Ok(given)
    }

    /// `own` is the file itself if that has no `[[launch]]`.
    fn launch(&mut self, own: &Keys, file: &Keys, line: usize) -> Parsed<Launch> {
        let is_inner = !std::ptr::eq(own, file);
        let Keys { op, types, allow, heads_first, in_place, zeroed, values, buffers, launch, .. } = own;
        let lists = [allow, heads_first, zeroed].iter().any(|key| key.is_some());
        let tables = in_place.is_some() || !values.is_empty() || !buffers.is_empty() || !launch.is_empty();
        if is_inner && (op.is_some() || types.is_some() || lists || tables) {
            let keys = "op, types, allow, heads_first, in_place, zeroed, values and buffers";
            return refuse(
                line,
                format!("{keys} hold for the whole file; move them above the first [[launch]]"),
            );
        }
        let missing = |key: &str, example: &str| At {
            line,
            value: format!("`{key}` is missing; add {key} = {example}"),
        };

        let key =
            own.source.as_ref().or(file.source.as_ref()).ok_or_else(|| missing("source", "\"FILE\""))?;
        let source = self.folder.join(key.get_ref());
        let Some(language) = Language::of(&source) else {
            return refuse(self.line(key), "the source must be a .metal, .cu or .wgsl file");
        };
        if !source.is_file() {
            return refuse(self.line(key), format!("there is no file {}", source.display()));
        }
        let include = own.include.as_ref().or(file.include.as_ref());
        let includes =
            Vec::from_iter(include.into_iter().flat_map(Spanned::get_ref).map(|each| self.folder.join(each)));
        if let Some((key, absent)) = include.zip(includes.iter().find(|folder| !folder.join(".").is_dir())) {
            return refuse(self.line(key), format!("there is no folder {}", absent.display()));
        }
        let entry = match own.entry.as_ref().or(file.entry.as_ref()) {
            Some(entry) => self.template(entry, entry.get_ref())?,
            None if language == Language::Wgsl => At { line: self.line(key), value: Template::default() },
            None => return Err(missing("entry", "\"NAME\"")),
        };
        let key =
            own.arguments.as_ref().or(file.arguments.as_ref()).ok_or_else(|| missing("arguments", "[…]"))?;
        let value = key.get_ref().iter().map(|each| self.argument(each)).collect::<Parsed<_>>()?;
        let arguments = At { line: self.line(key), value };

        let sized = if own.groups.is_some() || own.grid.is_some() { own } else { file };
        let (grid, counts_threads) =
            match (self.sizes(sized.groups.as_ref(), 3)?, self.sizes(sized.grid.as_ref(), 3)?) {
                (Some(groups), None) => (groups, false),
                (None, Some(grid)) => (grid, true),
                (Some(_), Some(grid)) => return refuse(grid.line, "give `groups` or `grid`, and not both"),
                (None, None) => return Err(missing("groups", "[\"tokens\"], or the like")),
            };
        let threads = self.sizes(own.threads.as_ref().or(file.threads.as_ref()), 3)?;
        if threads.is_none() && language != Language::Wgsl {
            return Err(missing("threads", "[256], or the like"));
        }
        let (defines, constants) = (own.defines.as_ref(), own.constants.as_ref());
        Ok(Launch {
            condition: self.expression(own.condition.as_ref().filter(|_| is_inner))?,
            defines: self.named(defines.or(file.defines.as_ref()), |reader, key| {
                reader.template(key, &key.get_ref().text())
            })?,
            constants: self.named(constants.or(file.constants.as_ref()), |reader, key| reader.parsed(key))?,
            shared: self.sizes(own.shared.as_ref().or(file.shared.as_ref()), 31)?,
            source,
            includes,
            entry,
            arguments,
            grid,
            counts_threads,
            threads,
            has_run: false.into(),
        })
    }
}
