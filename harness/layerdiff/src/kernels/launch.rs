//! What a launch file says, once it is parsed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use layerdiff_core::{Allow, BackendError, Precision};

use super::expression::{Expression, NoValue};
use super::parts::{Given, Table, Template, Type};
use super::signatures::OpSignature;
use crate::weight_format::WeightFormat;

/// The language of a kernel's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Language {
    Metal,
    Cuda,
    Wgsl,
}

impl Language {
    /// Going by the file's extension.
    pub fn of(path: &std::path::Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_lowercase().as_str() {
            "metal" => Some(Self::Metal),
            "cu" | "cuh" => Some(Self::Cuda),
            "wgsl" => Some(Self::Wgsl),
            _ => None,
        }
    }
}

/// Something in a launch file, with its line.
#[derive(Clone, Debug)]
pub(super) struct At<T> {
    pub line: usize,
    pub value: T,
}

impl<T> At<T> {
    pub fn misfit(&self, problem: impl Into<String>) -> Stop {
        Stop::Misfit(At { line: self.line, value: problem.into() })
    }

    /// Gives this line to the error of one of its expressions.
    pub fn check<V>(&self, result: Result<V, NoValue>) -> Result<V, Stop> {
        result.map_err(|reason| match reason {
            NoValue::Invalid(problem) => self.misfit(problem),
            NoValue::Pending => self.misfit("it needs a value that only a step has"),
        })
    }
}

/// Why a kernel was not run on a case, or did not finish.
#[derive(Debug)]
pub(super) enum Stop {
    /// The kernel is not meant for the case. The text completes "it was declined because".
    Declined(String),
    /// The launch file does not fit its op or its kernel.
    Misfit(At<String>),
    Backend(BackendError),
}

/// A whole launch file.
#[derive(Debug)]
pub(super) struct Description {
    /// The op's name as the op suite spells it, such as `matmul` or `fused::gate`.
    pub op: At<String>,
    pub signature: OpSignature,
    /// The format of its matrices. Without one, they are plain numbers.
    pub format: Option<WeightFormat>,
    pub language: Language,
    /// The types of activation that it takes, each with the text that `T` then stands for.
    pub types: Vec<(Precision, String)>,
    pub allow: Allow,
    pub condition: Option<At<Expression>>,
    /// The operands that lie as `[heads, tokens, head_dim]`.
    pub heads_first: Vec<String>,
    /// For each output that overwrites an input, that input.
    pub in_place: BTreeMap<String, String>,
    /// The outputs that start as zeros.
    pub zeroed: Vec<String>,
    /// Named expressions, each of which may use those before it.
    pub values: Vec<(String, At<Expression>)>,
    pub tables: BTreeMap<String, At<Table>>,
    pub launches: Vec<Launch>,
    /// Each tensor that is an argument, with its type if one is given.
    pub passed: BTreeMap<String, At<Option<Type>>>,
    /// Each name that an expression has, with the first line that has it.
    pub read: BTreeMap<String, usize>,
    /// The names that reach a kernel or its grid, and those that only a condition tests. [`Self::follow_names`] finds them.
    pub told: BTreeSet<String>,
    pub tested: BTreeSet<String>,
    /// Source of ours that a file in our own convention is compiled with. Such a file may also leave out its last inputs.
    pub prelude: Option<String>,
}

impl Description {
    /// Whether `name` reaches a kernel, its grid or a condition.
    pub fn uses(&self, name: &str) -> bool {
        self.told.contains(name) || self.tested.contains(name)
    }

    /// Finds the names that are in use, through any values and buffers. One of those that nothing uses counts for nothing.
    pub fn follow_names(&mut self) {
        let follow = |first: Vec<&str>| {
            let (mut found, mut open) = (BTreeSet::new(), Vec::from_iter(first.iter().copied()));
            while let Some(name) = open.pop() {
                if found.insert(name.to_owned()) {
                    let values = self.values.iter().filter(|(own, _)| own == name);
                    open.extend(values.flat_map(|(_, expression)| expression.value.names()));
                    open.extend(self.tables.get(name).into_iter().flat_map(|table| table.value.names()));
                }
            }
            found
        };
        let conditions = self.launches.iter().flat_map(|launch| &launch.condition).chain(&self.condition);
        let tested = follow(conditions.flat_map(|condition| condition.value.names()).collect());
        (self.told, self.tested) = (follow(self.launches.iter().flat_map(Launch::names).collect()), tested);
    }

    /// The name of the buffer that holds a tensor, which for an output in place is that of its input.
    pub fn buffer_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.in_place.get(name).map_or(name, String::as_str)
    }

    /// The type that the file gives a tensor, under its own name or that of the output that overwrites it.
    pub fn type_of(&self, name: &str) -> Option<Type> {
        let shares = |other: &str| self.buffer_of(other) == self.buffer_of(name);
        self.passed.iter().find_map(|(other, given)| given.value.filter(|_| shares(other)))
    }
}

/// One launch of one entry point.
#[derive(Debug)]
pub(super) struct Launch {
    /// It is left out of a step for which this is false.
    pub condition: Option<At<Expression>>,
    pub source: PathBuf,
    pub includes: Vec<PathBuf>,
    pub entry: At<Template>,
    pub defines: Vec<(String, At<Template>)>,
    pub constants: Vec<(String, At<Expression>)>,
    pub arguments: At<Vec<At<Given>>>,
    /// On each axis, the number of groups, or that of threads if `counts_threads`.
    pub grid: At<Vec<Expression>>,
    pub counts_threads: bool,
    pub threads: Option<At<Vec<Expression>>>,
    pub shared: Option<At<Vec<Expression>>>,
    pub has_run: AtomicBool,
}

impl Launch {
    /// Every name in it, apart from its condition's.
    fn names(&self) -> Vec<&str> {
        let numbers = self.arguments.value.iter().flat_map(|given| match &given.value {
            Given::Numbers(numbers) => &numbers[..],
            _ => &[],
        });
        let sizes =
            [&self.grid].into_iter().chain(&self.threads).chain(&self.shared).flat_map(|sizes| &sizes.value);
        let constants = self.constants.iter().map(|(_, each)| &each.value);
        let expressions =
            numbers.map(|(_, each)| each).chain(sizes).chain(constants).flat_map(Expression::names);
        let texts = self
            .defines
            .iter()
            .map(|(_, text)| text)
            .chain([&self.entry])
            .flat_map(|text| text.value.names());
        expressions.chain(texts).chain(self.tensors()).collect()
    }

    /// The names of the tensors among its arguments.
    pub fn tensors(&self) -> impl Iterator<Item = &str> {
        self.arguments.value.iter().filter_map(|given| match &given.value {
            Given::Tensor(name, _) => Some(name.as_str()),
            _ => None,
        })
    }
}
