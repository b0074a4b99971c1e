//! Cases as files, for kernels in any language: we write the inputs, and another program the outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Suite;
use super::report::{SuiteReport, SuiteRunBuilder};
use crate::case::EXTENSION;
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
        let is_emitted =
            |path: &Path| Case::open(path).is_ok_and(|c| c.fault.is_none() && c.is_saved_as(path));
        for path in earlier.into_iter().filter(|path| is_emitted(path)) {
            remove_output(&path)?;
            std::fs::remove_file(&path).map_err(|cause| Error::Io { path, cause })?;
        }
        let paths: BTreeSet<_> = cases.map(|case| case.save(folder)).collect::<Result<_, _>>()?;
        paths.iter().try_for_each(|path| remove_output(path))?;
        Ok(Vec::from_iter(paths))
    }

    /// Judges the output beside each case in `folder`. A case with none makes the verdict inconclusive.
    pub fn judge(&self, folder: &Path, progress: Progress) -> Result<SuiteReport, Error> {
        let paths = cases_in(folder)?;
        if paths.is_empty() {
            return Err(Error::NoCases(folder.to_owned()));
        }
        let mut run = SuiteRunBuilder::new(&folder.display().to_string());
        let mut faults_by_trial = BTreeMap::<String, Vec<(usize, Fault)>>::new();
        let missing = paths.iter().filter(|path| !path.with_extension(OUTPUT_EXTENSION).exists()).count();
        let lacking = format!(
            "{missing} of {} cases have no .{OUTPUT_EXTENSION} file beside them; run your program on each, or emit only its ops",
            paths.len()
        );
        for (index, path) in paths.iter().enumerate() {
            let case = Case::open(path)?.allowing(self.allow);
            let output = path.with_extension(OUTPUT_EXTENSION);
            if !output.exists() {
                run.count_unjudged(&case.name, &lacking);
            } else if let Some(fault) = run.count(&case, case.judge(&case.read_output(&output)?))? {
                let fault = Fault { case: Some(path.display().to_string()), ..fault };
                faults_by_trial.entry(case.name.clone()).or_default().push((case.output_values(), fault));
            }
            progress(index + 1, paths.len());
        }
        run.trials.sort_by(|a, b| a.name.cmp(&b.name));
        run.evidence.faults.extend(faults_by_trial.into_values().filter_map(clearest));
        Ok(SuiteReport::of(run.finish()))
    }
}

/// Picks one of a trial's faults, each given with its case's number of output values: the smallest case that has
/// the cause which the most values support.
fn clearest(faults: Vec<(usize, Fault)>) -> Option<Fault> {
    /// A case counts for this many values at most, so that one large case does not decide alone.
    const MAX_SUPPORT: usize = 1000;
    /// A true cause may show in only some cases, but one that fits under a quarter of them has fitted by chance.
    const WEIGHT_OF_A_CAUSE: usize = 3;
    let cause = |fault: &Fault| fault.causes.first().map(|cause| cause.id.clone());
    let mut support = BTreeMap::<Option<String>, usize>::new();
    for (size, fault) in &faults {
        let weight = if fault.causes.is_empty() { 1 } else { WEIGHT_OF_A_CAUSE };
        *support.entry(cause(fault)).or_default() += weight * MAX_SUPPORT.min(*size);
    }
    let rank = |(size, fault): &(usize, Fault)| (support[&cause(fault)], std::cmp::Reverse(*size));
    faults.into_iter().max_by_key(rank).map(|(_, fault)| fault)
}

fn cases_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|cause| Error::Io { path: folder.to_owned(), cause })?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    paths.sort();
    Ok(paths)
}

fn remove_output(case: &Path) -> Result<(), Error> {
    let path = case.with_extension(OUTPUT_EXTENSION);
    match std::fs::remove_file(&path) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::Io { path, cause }),
        _ => Ok(()),
    }
}
