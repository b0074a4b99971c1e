//! Saves a fault of `check` or `verify` as the smallest case that still shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use layerdiff_core::{Matmul, Op, Row, Stage, Timeline, expert_index};
use layerdiff_model::map_file;
use layerdiff_report::{CaseFile, Fault, Reproducer};
use ndarray::{ArcArray2, Axis, s};

use super::{Case, NotPassed, SavedFault, TestOptions};
use crate::{AnyBackend, Candidate, Report};

/// The largest case that is saved. One that spans whole layers holds all of their weights.
const MAX_BYTES: usize = 64 << 20;
/// Weight rows are cut at multiples of this, so that the wrong column keeps its place in a tile.
const TILE: usize = 64;

impl Report {
    /// Saves faults as cases in `folder`, and notes each file in its fault. Of the faults with one kind of
    /// op and one cause, the first is saved. What cannot be saved becomes a warning of its run.
    ///
    /// If a run's backend is among `backends`, each case is cut only as far as it still fails there.
    pub fn save_cases(&mut self, folder: &Path, backends: &[Candidate]) {
        for run in &mut self.runs {
            let candidate = backends.iter().find(|each| each.name == run.engine && each.device == run.device);
            let (mut backend, engine) = (None, run.full_name());
            for fault in &mut run.faults {
                let Some(reproducer) = fault.reproducer.clone() else { continue };
                backend = backend.or_else(|| candidate?.open().ok());
                let whole = Case::of(&reproducer, fault, engine.clone()).without_token_ids();
                let smallest = whole.smallest(reproducer.spot, &mut backend).map_err(str::to_owned);
                let saved = smallest.and_then(|(case, fails_again)| {
                    Ok((case.save(folder).map_err(|error| error.to_string())?, case, fails_again))
                });
                match saved {
                    Ok((path, case, fails_again)) => {
                        note_saved(fault, &case, &path, candidate.filter(|_| fails_again))
                    }
                    Err(why) => run.warnings.push(format!("no case was saved for {}: {why}", fault.tap)),
                }
            }
        }
    }
}

/// Notes in `fault` that `case` is at `path`, and the command that runs it on `candidate` or else judges its saved
/// output. A small file is kept too, for the page.
pub(crate) fn note_saved(fault: &mut Fault, case: &Case, path: &Path, candidate: Option<&Candidate>) {
    fault.reproduce = Some(Candidate::replay_command(candidate, path));
    fault.case = Some(path.display().to_string());
    fault.case_file = map_file(path).ok().filter(|bytes| bytes.len() <= CaseFile::MAX_BYTES).map(|bytes| {
        let name = path.file_name().unwrap_or_default().display().to_string();
        let has_output = case.saved_output().is_some();
        Arc::new(CaseFile { name, description: case.to_string(), has_output, bytes: bytes.to_vec() })
    });
}

impl Case {
    pub(super) fn of(reproducer: &Reproducer, fault: &Fault, engine: String) -> Self {
        let Reproducer { stages, schedule, inputs, output, judged, precision, allow, .. } =
            reproducer.clone();
        // A kernel that crashed or hung has left no output.
        let output = Some(output).filter(|output| !output.is_empty());
        let saved = SavedFault { engine, problem: fault.summary().to_owned(), output };
        let (name, fault) = (fault.tap.clone(), Some(saved));
        Self { name, stages, schedule, inputs, precision, allow, cached: 0, judged, fault }
    }

    /// This case with its tokens numbered in the order in which they first come, so that it does not spell out the
    /// prompt. Only an embedding reads the ids. The judge needs to know no more than which tokens are the same.
    fn without_token_ids(mut self) -> Self {
        if !self.stages.iter().any(|stage| matches!(stage.op, Op::Embed(_))) {
            let mut numbers = BTreeMap::new();
            for token in self.tokens_mut() {
                let next = numbers.len() as u32;
                *token = *numbers.entry(*token).or_insert(next);
            }
        }
        self
    }

    /// `reproducer` with its spot in the first wrong step, if its output is wrong.
    pub(crate) fn if_wrong(reproducer: Reproducer) -> Option<Reproducer> {
        let result = Self::of(&reproducer, &Fault::default(), String::new()).judge(&reproducer.output);
        let Err(NotPassed::Failed(fault, _)) = result else { return None };
        let (_, rows) = reproducer.schedule.spans().nth(fault.step)?;
        Some(Reproducer { spot: (rows.start, 0), ..reproducer })
    }

    /// The smallest cut that fails on `backend`, or else the smallest whose saved output is wrong, and whether it is
    /// the first. A cut is this case with fewer rows or weights. `spot` is the row and column of a wrong value.
    ///
    /// With no saved output, only the backend can show that a cut still fails. Otherwise it keeps all of its weights,
    /// and every row that may have caused the fault. The search ends at the first failure, so it waits for one hang.
    fn smallest(&self, spot: (usize, usize), backend: &mut Option<AnyBackend>) -> Result<(Self, bool), &str> {
        let mut wrong = Err("it would take more than 64 MiB; record more taps, or use fewer tokens");
        let fails = |result| matches!(result, Err(NotPassed::Failed(..)));
        let with_fewer_rows = self.row_choices(spot.0).into_iter().map(|rows| self.with_rows(&rows));
        let judged_rows = |case: &Self| case.judged.iter().filter(|&&is_judged| is_judged).count();
        let cuts = with_fewer_rows.flat_map(|cut| {
            let cuts = cut.weight_cuts(spot.1);
            let last = cuts.len() - 1;
            cuts.into_iter().enumerate().map(move |(index, cut)| (cut, index == last))
        });
        for (cut, has_all_weights) in
            cuts.filter(|(cut, _)| cut.validate().is_ok() && cut.bytes() <= MAX_BYTES)
        {
            let holds_fault = match cut.saved_output() {
                Some(output) if fails(cut.judge(output)) => true,
                Some(_) => {
                    wrong = wrong.or(Err("the fault shows only in the whole run"));
                    continue;
                }
                None => has_all_weights && judged_rows(&cut) == judged_rows(self),
            };
            match backend {
                None if holds_fault => return Ok((cut, false)),
                None => {}
                Some(backend) => {
                    if fails(cut.test_fused_or_apart(backend, TestOptions::default())) {
                        return Ok((cut, true));
                    } else if holds_fault {
                        wrong = wrong.or(Ok((cut, false)));
                    }
                }
            }
        }
        wrong
    }

    /// This case, or a cut of its weights around the output's `column` that still fails.
    pub(crate) fn with_fewer_weights(self, column: usize, fails: impl FnMut(&Self) -> bool) -> Self {
        let mut cuts = self.weight_cuts(column);
        cuts.pop();
        cuts.into_iter().find(fails).unwrap_or(self)
    }

    /// Sets of rows that hold `row`, from few to all.
    fn row_choices(&self, row: usize) -> Vec<Vec<usize>> {
        let timeline = Timeline::new(&self.schedule);
        let Row { in_step, step_width, .. } = timeline.rows[row];
        let (first, all) = (row - in_step, Vec::from_iter(0..self.schedule.rows()));
        let mut choices = if self.stages.iter().any(|stage| stage.op.has_history()) {
            let history = timeline.history_of(&timeline.rows[row]).into_iter();
            Vec::from_iter(history.chain([&all[..first + step_width], &all]).map(<[usize]>::to_vec))
        } else {
            vec![(first..first + step_width).collect(), all]
        };
        choices.dedup();
        choices
    }

    /// Each of `rows` stays in its step and at its position.
    fn with_rows(&self, rows: &[usize]) -> Self {
        let select = |values: &ArcArray2<f32>| values.select(Axis(0), rows).into_shared();
        let mut cut = Self {
            schedule: self.schedule.select(rows),
            inputs: self.inputs.iter().map(select).collect(),
            judged: rows.iter().map(|&row| self.judged[row]).collect(),
            ..self.clone()
        };
        cut.change_output(select);
        cut
    }

    fn change_output(&mut self, change: impl Fn(&ArcArray2<f32>) -> ArcArray2<f32>) {
        if let Some(SavedFault { output: Some(output), .. }) = &mut self.fault {
            *output = change(output);
        }
    }

    /// With only the weights that the output's `column` needs, and last with all of them.
    fn weight_cuts(&self, column: usize) -> Vec<Self> {
        let mut cut = self.clone();
        let is_smaller = cut.keep_own_tokens() | cut.keep_chosen_experts();
        let near = column / TILE * TILE..(column / TILE + 1) * TILE;
        let around = column.saturating_sub(8 * TILE) / TILE * TILE..near.end + 8 * TILE;
        let blocks = [near, around].into_iter().filter_map(|columns| cut.with_outputs(columns));
        blocks.chain(is_smaller.then(|| cut.clone())).chain([self.clone()]).collect()
    }

    fn with_outputs(&self, columns: Range<usize>) -> Option<Self> {
        let Op::Matmul(Matmul { weight, bias }) = self.last_op() else { return None };
        let columns = Some(columns.start..columns.end.min(weight.rows()))
            .filter(|kept| (1..weight.rows()).contains(&kept.len()))?;
        let bias = bias.as_ref().map(|bias| bias[columns.clone()].into());
        let mut cut = self.clone();
        cut.stages.last_mut()?.op =
            Op::Matmul(Matmul { weight: weight.row_range(columns.start, columns.len()), bias });
        cut.change_output(|output| output.slice(s![.., columns.clone()]).to_shared());
        Some(cut)
    }

    /// Cuts each embedding table down to the rows of the tokens, and numbers those anew.
    fn keep_own_tokens(&mut self) -> bool {
        let tokens = self.schedule.steps.iter().flat_map(|step| &step.tokens).map(|&token| token as usize);
        let (used, mut has_table) = (Vec::from_iter(BTreeSet::from_iter(tokens)), false);
        for stage in &mut self.stages {
            if let Op::Embed(table) = &mut stage.op {
                (*table, has_table) = (table.gather(&used), true);
            }
        }
        for token in self.tokens_mut().filter(|_| has_table) {
            *token = used.partition_point(|&row| row < *token as usize) as u32;
        }
        has_table
    }

    /// Keeps the experts that a token chooses, and numbers those anew.
    fn keep_chosen_experts(&mut self) -> bool {
        let [Stage { op: Op::ExpertMatmul(experts), .. }] = &mut self.stages[..] else {
            return false;
        };
        let index = |&id: &f32| expert_index(id.into(), experts.len());
        // Expert 0 stays, as a kernel with a wrong stride reads it.
        let used = Vec::from_iter(BTreeSet::from_iter(self.inputs[1].iter().filter_map(index).chain([0])));
        self.inputs[1] = self.inputs[1]
            .map(|id| index(id).map_or(f32::NAN, |id| used.partition_point(|&each| each < id) as f32))
            .into_shared();
        *experts = used.iter().map(|&id| experts[id].clone()).collect();
        true
    }
}
