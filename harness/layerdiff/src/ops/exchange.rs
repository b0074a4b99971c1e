//! Cases as files, for kernels in any language: we write the inputs, and another program the outputs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::report::{Results, SuiteReport, TrialOutcome};
use super::{OpsError, Suite};
use crate::case::{EXTENSION, Tested, read_output};
use crate::{Case, Error, Fault, Progress};

/// Takes the place of a case's extension in the name of its output.
const OUTPUT_EXTENSION: &str = "out";

impl Suite {
    /// Writes every case into `folder`, and gives their paths.
    ///
    /// The cases that an earlier call wrote there are removed, and so are their outputs, which would be stale.
    pub fn emit(&self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let cases = self.cases()?;
        let earlier = if folder.exists() { cases_in(folder)? } else { Vec::new() };
        for path in earlier
            .into_iter()
            .filter(|path| Case::open(path).is_ok_and(|case| case.found.is_none() && case.is_saved_as(path)))
        {
            remove_output(&path)?;
            std::fs::remove_file(&path).map_err(|cause| OpsError::Io { path, cause })?;
        }
        let mut paths = Vec::new();
        for case in cases {
            let path = case.save(folder)?;
            remove_output(&path)?;
            paths.push(path);
        }
        paths.sort();
        paths.dedup();
        Ok(paths)
    }

    /// Judges the output beside each case in `folder`. A case with none makes the verdict inconclusive.
    pub fn judge(&self, folder: &Path, progress: Progress) -> Result<SuiteReport, Error> {
        let paths = cases_in(folder)?;
        if paths.is_empty() {
            return Err(OpsError::NoCases(folder.to_owned()).into());
        }
        let mut run = Results::new(&folder.display().to_string());
        let mut trials = BTreeMap::<String, (TrialOutcome, Vec<(usize, Fault)>)>::new();
        let missing = paths.iter().filter(|path| !path.with_extension(OUTPUT_EXTENSION).exists()).count();
        let lacking = format!(
            "{missing} of {} cases have no .{OUTPUT_EXTENSION} file beside them; run your program on each, or emit only its ops",
            paths.len()
        );
        for (index, path) in paths.iter().enumerate() {
            let case = Case::open(path)?.allowing(self.allow);
            let (outcome, faults) = trials
                .entry(case.name.clone())
                .or_insert_with(|| (TrialOutcome::new(&case.name), Vec::new()));
            let output = path.with_extension(OUTPUT_EXTENSION);
            if !output.exists() {
                run.leave_open(outcome, &lacking);
                continue;
            }
            let tested = Tested::of(&case, read_output(&case, &output)?);
            let size = (case.schedule.rows() - case.cached) * case.width();
            let fault = run.count(outcome, tested);
            faults
                .extend(fault.map(|fault| (size, Fault { case: Some(path.display().to_string()), ..fault })));
            progress(index + 1, paths.len());
        }
        for (outcome, faults) in trials.into_values() {
            run.trials.push(outcome);
            run.evidence.faults.extend(most_telling(faults));
        }
        Ok(SuiteReport::of(run.finish()))
    }
}

/// Of a trial's faults and their cases' sizes, the smallest with the cause that the most values bear out.
fn most_telling(faults: Vec<(usize, Fault)>) -> Option<Fault> {
    /// More values than this say no more.
    const ENOUGH: usize = 1000;
    let cause = |fault: &Fault| fault.causes.first().map(|cause| cause.id.clone());
    let mut support = BTreeMap::<String, usize>::new();
    for (size, fault) in &faults {
        cause(fault).into_iter().for_each(|id| *support.entry(id).or_default() += ENOUGH.min(*size));
    }
    let rank =
        |(size, fault): &(usize, Fault)| (cause(fault).map(|id| support[&id]), std::cmp::Reverse(*size));
    faults.into_iter().max_by_key(rank).map(|(_, fault)| fault)
}

fn cases_in(folder: &Path) -> Result<Vec<PathBuf>, OpsError> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|cause| OpsError::Io { path: folder.to_owned(), cause })?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    paths.sort();
    Ok(paths)
}

fn remove_output(case: &Path) -> Result<(), OpsError> {
    let path = case.with_extension(OUTPUT_EXTENSION);
    match std::fs::remove_file(&path) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(OpsError::Io { path, cause }),
        _ => Ok(()),
    }
}
