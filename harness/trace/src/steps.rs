//! Reads the steps of a trace: their tokens, the place of each, and which rows of their tensors are padding.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::{Place, RowOptions, Schedule, Step};
use layerdiff_model::StoredTensor;

use crate::format::{COLUMNS, MAX_ROPE_OFFSET, MAX_SHARED, OUTPUTS};
use crate::integers::{integers, widened_integers};
use crate::{MAX_TOKENS, TraceProblem};

/// Consecutive rows of a tensor that are consecutive rows of the run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// The first of them in the tensor.
    pub first: usize,
    pub rows: Range<usize>,
}

/// Which rows of the run the tensors of one step hold. Padding has rows in a tensor, and none in the run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StepRows {
    /// For each row of a whole tensor, that of the run.
    all: Vec<Option<usize>>,
    /// The same for a tensor that has only the step's outputs, which by default are its last row.
    outputs: Vec<Option<usize>>,
}

impl StepRows {
    pub fn plain(rows: Range<usize>) -> Self {
        Self { outputs: Vec::from_iter(rows.clone().last().map(Some)), all: rows.map(Some).collect() }
    }

    /// The rows of a whole tensor.
    pub fn width(&self) -> usize {
        self.all.len()
    }

    /// The rows of a tensor that has only the outputs.
    pub fn outputs(&self) -> usize {
        self.outputs.len()
    }

    /// What a tensor with this many `rows` holds, if it is whole or has the outputs.
    pub fn runs(&self, rows: usize) -> Option<Vec<Run>> {
        let held = [&self.all, &self.outputs].into_iter().find(|held| held.len() == rows)?;
        let (mut runs, mut first) = (Vec::new(), 0);
        for run in held.chunk_by(|a, b| a.is_some_and(|a| Some(a + 1) == *b)) {
            runs.extend(run[0].map(|row| Run { first, rows: row..row + run.len() }));
            first += run.len();
        }
        Some(runs)
    }

    /// Each padding row of a whole tensor, with the row of the run that comes next, or else the one before.
    pub fn padding(&self) -> impl Iterator<Item = (usize, usize)> {
        let (mut next, mut padding) = (self.all.iter().rev().find_map(|row| *row), Vec::new());
        for (at, row) in self.all.iter().enumerate().rev() {
            next = row.or(next);
            padding.extend(next.filter(|_| row.is_none()).map(|beside| (at, beside)));
        }
        padding.into_iter().rev()
    }
}

/// Takes what describes the steps out of `tensors`. In version 1, the names of the later lists are those of taps.
pub(crate) fn take_steps(
    tensors: &mut BTreeMap<String, StoredTensor>,
    version: u32,
) -> Result<(Schedule, Vec<StepRows>), TraceProblem> {
    let (mut steps, mut rows) = (Vec::new(), 0);
    while let Some(step) = ListedStep::take(tensors, steps.len(), version)? {
        rows += step.tokens.len();
        (rows <= MAX_TOKENS).then_some(()).ok_or(TraceProblem::TooManyTokens)?;
        steps.push(step);
    }
    steps.first().ok_or(TraceProblem::NoTokens(0))?;
    read(&steps)
}

/// The steps that have these tokens, and perhaps the parent of each as the trace format gives it.
pub(crate) fn with_parents<'a>(
    steps: impl Iterator<Item = (&'a [u32], Option<&'a Vec<i64>>)>,
) -> Result<Schedule, TraceProblem> {
    let listed = steps.enumerate().map(|(index, (tokens, parents))| {
        let (key, count) = (format!("the parents of step {index}"), tokens.len());
        if let Some(parents) = parents.filter(|parents| parents.len() != count) {
            return Err(TraceProblem::Column { key, count, found: format!("a list of {}", parents.len()) });
        }
        let columns = BTreeMap::from_iter(parents.map(|parents| ("parents", parents.clone())));
        Ok(ListedStep { index, tokens: tokens.to_vec(), columns, outputs: None })
    });
    Ok(read(&listed.collect::<Result<Vec<_>, _>>()?)?.0)
}

fn read(steps: &[ListedStep]) -> Result<(Schedule, Vec<StepRows>), TraceProblem> {
    let (mut reader, mut layouts) = (Reader::default(), Vec::new());
    for step in steps {
        layouts.push(reader.add(step)?);
    }
    let schedule = Schedule { steps: reader.steps };
    if schedule.shared_positions() > MAX_SHARED {
        return Err(TraceProblem::TooManyRollbacks);
    }
    Ok((schedule, layouts))
}

/// One step as the file lists it.
struct ListedStep {
    index: usize,
    tokens: Vec<u32>,
    /// Those of [`COLUMNS`] that it has, with the values of all rows.
    columns: BTreeMap<&'static str, Vec<i64>>,
    outputs: Option<Vec<u32>>,
}

impl ListedStep {
    fn take(
        tensors: &mut BTreeMap<String, StoredTensor>,
        index: usize,
        version: u32,
    ) -> Result<Option<Self>, TraceProblem> {
        let mut take = |name: &str| {
            let is_list = version > 1 || ["tokens", "positions"].contains(&name);
            is_list.then(|| tensors.remove_entry(&format!("{index}/{name}")))?
        };
        let Some(tokens) = take("tokens").map(|(key, tensor)| integers(&key, &tensor)).transpose()? else {
            return Ok(None);
        };
        let mut columns = BTreeMap::new();
        for (name, each) in COLUMNS {
            let Some((key, tensor)) = take(name) else { continue };
            let (values, count) = (widened_integers(&tensor), each * tokens.len());
            let fits =
                values.len() == count && values.iter().all(|value| (-1..=u32::MAX.into()).contains(value));
            let found = format!("{} of shape {:?}", tensor.dtype, tensor.shape);
            fits.then_some(()).ok_or(TraceProblem::Column { key, count, found })?;
            columns.insert(name, values);
        }
        let outputs = take(OUTPUTS).map(|(key, tensor)| integers(&key, &tensor)).transpose()?;
        Ok(Some(Self { index, tokens, columns, outputs }))
    }

    /// The value at `at`, if the step has that column. −1 stands for none.
    fn get(&self, column: &str, at: usize) -> Option<Option<u32>> {
        Some(self.columns.get(column)?[at].try_into().ok())
    }

    fn options(&self, at: usize) -> RowOptions {
        let number = |column| self.get(column, at).flatten().unwrap_or(0);
        let cell = [0, 1, 2].map(|axis| self.get("image_cells", 3 * at + axis).flatten());
        let image_cell = cell.iter().all(Option::is_some).then(|| cell.map(Option::unwrap_or_default));
        RowOptions {
            is_given: number("given") > 0 || image_cell.is_some(),
            image_cell,
            rope_offset: number("rope_offsets"),
            ignores_window: number("ignores_window") > 0,
        }
    }
}

/// Numbers the rows of the run, and finds the parent of each.
#[derive(Default)]
struct Reader {
    steps: Vec<Step>,
    /// For each row of the file, that of the run.
    listed: Vec<Option<usize>>,
    /// For each row of the run, its position, and the nearest row before it in a single cache. That is its parent unless
    /// positions were skipped.
    rows: Vec<(usize, Option<usize>)>,
    /// For each row of the run, what RoPE adds to the positions of its sequence.
    rope_offsets: Vec<u32>,
    /// How many rows the rollbacks so far have dropped.
    dropped: usize,
}

impl Reader {
    fn add(&mut self, step: &ListedStep) -> Result<StepRows, TraceProblem> {
        let (first, mut own) = (self.listed.len(), Step { tokens: Vec::new(), places: Vec::new() });
        for (at, &token) in step.tokens.iter().enumerate() {
            let wrong = |problem: String| TraceProblem::Row { row: first + at, step: step.index, problem };
            let Some((position, before)) = self.place(step, at, own.tokens.is_empty()).map_err(wrong)? else {
                self.listed.push(None);
                continue;
            };
            let (row, parent) =
                (self.rows.len(), before.filter(|&before| self.rows[before].0 + 1 == position));
            let (options, inherited) = (step.options(at), parent.map(|parent| self.rope_offsets[parent]));
            if options.rope_offset > inherited.map_or(MAX_ROPE_OFFSET, |_| 0)
                && Some(options.rope_offset) != inherited
            {
                let remedy = format!("give one of at most {MAX_ROPE_OFFSET} to a sequence's first token");
                return Err(wrong(format!("has the RoPE offset {}; {remedy}", options.rope_offset)));
            } else if self.dropped > MAX_SHARED {
                return Err(TraceProblem::TooManyRollbacks);
            }
            self.rope_offsets.push(inherited.unwrap_or(options.rope_offset));
            own.tokens.push(token);
            own.places.push(Place { position, to_parent: parent.map_or(0, |it| row - it), options });
            self.listed.push(Some(row));
            self.rows.push((position, before));
        }
        let all = self.listed[first..].to_vec();
        let wrong =
            |problem: &str| TraceProblem::Row { row: first, step: step.index, problem: problem.to_owned() };
        own.tokens
            .first()
            .ok_or_else(|| wrong("starts a step that has only padding; leave that step out"))?;
        let outputs = step.outputs.clone().unwrap_or_else(|| vec![all.len() as u32 - 1]);
        let is_in_order = outputs.is_sorted_by(|a, b| a < b);
        let outputs = outputs.iter().map(|&at| all.get(at as usize).copied().filter(|_| is_in_order));
        let outputs = outputs.collect::<Option<_>>();
        let outputs = outputs
            .ok_or_else(|| wrong("starts a step whose `outputs` are not rows of it in rising order"))?;
        self.steps.push(own);
        Ok(StepRows { all, outputs })
    }

    /// The position of a row and the row before it, or `None` for padding. An error says what is wrong with the row.
    fn place(
        &mut self,
        step: &ListedStep,
        at: usize,
        is_first: bool,
    ) -> Result<Option<(usize, Option<usize>)>, String> {
        let after = |row: Option<usize>| row.map_or(0, |row| self.rows[row].0 + 1);
        let position = match step.get("positions", at) {
            Some(None) => return Ok(None),
            position => position.flatten().map(|position| position as usize),
        };
        let Some(parent) = step.get("parents", at) else {
            let last = self.rows.len().checked_sub(1);
            let position = position.unwrap_or(after(last));
            if !is_first && position != after(last) {
                return Err(format!(
                    "has position {position} after {}; give the step `parents`, and the file `layerdiff_version` 2",
                    after(last) - 1
                ));
            }
            let mut cache =
                std::iter::successors(last, |&row| self.rows[row].1).inspect(|_| self.dropped += 1);
            return Ok(Some((position, cache.find(|&row| self.rows[row].0 < position))));
        };
        let row_of = |parent: u32| match self.listed.get(parent as usize) {
            None => Err(format!(
                "has the parent {parent}, which does not come before it; give an earlier row, or -1"
            )),
            Some(None) => {
                Err(format!("has the parent {parent}, which is padding; give the token before it, or -1"))
            }
            Some(&Some(row)) => Ok(row),
        };
        let parent = parent.map(row_of).transpose()?;
        match position {
            Some(position) if parent.is_some() && position != after(parent) => Err(format!(
                "has position {position}, and its parent has {}; a token's position is one more than its parent's",
                after(parent) - 1
            )),
            _ => Ok(Some((position.unwrap_or(after(parent)), parent))),
        }
    }
}
