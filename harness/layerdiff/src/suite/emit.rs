//! Cases as files, for kernels in any language: we write the inputs, and another program the outputs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Suite;
use super::report::{SuiteReport, SuiteRunBuilder};
use crate::case::EXTENSION;
use crate::{Case, Error, Fault, Progress};

/// Takes the place of a case's extension in the name of its output.
const OUTPUT_EXTENSION: &str = "out";

const MANIFEST: &str = "emitted.json";

/// The list of the cases that were written into a folder, from which deleted ones are known.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    /// By the name of the file.
    emitted_cases: BTreeMap<String, Emitted>,
}

#[derive(Serialize, Deserialize)]
struct Emitted {
    trial: String,
    /// The kind of case that it is, if its trial needs one of that kind.
    requirement: Option<String>,
}

impl Manifest {
    /// A folder of saved faults has none, nor has one that an earlier version emitted.
    fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(MANIFEST);
        if path.symlink_metadata().is_err() {
            return Ok(None);
        } else if !path.is_file() {
            return Err(Error::NotAManifest(path));
        }
        let bytes = std::fs::read(&path).map_err(|cause| Error::Io { path: path.clone(), cause })?;
        serde_json::from_slice(&bytes).map(Some).map_err(|_| Error::NotAManifest(path))
    }

    fn write(&self, folder: &Path) -> Result<(), Error> {
        let (path, text) = (folder.join(MANIFEST), serde_json::to_string_pretty(self));
        let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, text?));
        written.map_err(|cause| Error::Io { path, cause })
    }
}

impl Suite {
    /// Writes every case into `folder`, and gives their paths.
    ///
    /// The cases that an earlier call wrote there are removed, and so are their outputs, which would be stale.
    pub fn emit(&self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let cases = self.cases_and_requirements()?;
        // A file of that name which is not ours must stay.
        Manifest::read(folder)?;
        let earlier = if folder.exists() { cases_in(folder)? } else { Vec::new() };
        let is_emitted =
            |path: &Path| Case::open(path).is_ok_and(|c| c.fault.is_none() && c.is_saved_as(path));
        for path in earlier.into_iter().filter(|path| is_emitted(path)) {
            remove_output(&path)?;
            std::fs::remove_file(&path).map_err(|cause| Error::Io { path, cause })?;
        }
        let mut manifest = Manifest::default();
        for (case, requirement) in cases {
            let path = case.save(folder)?;
            remove_output(&path)?;
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            manifest.emitted_cases.insert(name, Emitted { trial: case.name, requirement });
        }
        manifest.write(folder)?;
        Ok(manifest.emitted_cases.keys().map(|name| folder.join(name)).collect())
    }

    /// Judges the output beside each case in `folder`. A case with none makes the verdict inconclusive.
    ///
    /// Cases that were emitted and then deleted are counted. A trial that has lost all of its larger listed cases, or all of
    /// one shape, is inconclusive too.
    pub fn judge(&self, folder: &Path, progress: Progress) -> Result<SuiteReport, Error> {
        let paths = cases_in(folder)?;
        if paths.is_empty() {
            return Err(Error::NoCases(folder.to_owned()));
        }
        let mut run = SuiteRunBuilder::new(&folder.display().to_string());
        let manifest = Manifest::read(folder)?;
        for (name, Emitted { trial, requirement }) in manifest.iter().flat_map(|it| &it.emitted_cases) {
            let is_kept = paths.binary_search(&folder.join(name)).is_ok();
            run.trial(trial).deleted += usize::from(!is_kept);
            run.require(trial, requirement.clone(), is_kept);
        }
        let mut may_lack_cases = false;
        let mut faults_by_trial = BTreeMap::<String, Vec<(usize, Fault)>>::new();
        let missing = paths.iter().filter(|path| !path.with_extension(OUTPUT_EXTENSION).exists()).count();
        let lacking = format!(
            "{missing} of {} cases have no .{OUTPUT_EXTENSION} file beside them; run your program on each, or emit only its ops",
            paths.len()
        );
        for (index, path) in paths.iter().enumerate() {
            let case = Case::open(path)?.allowing(self.allow);
            may_lack_cases |= manifest.is_none() && case.fault.is_none();
            let output = path.with_extension(OUTPUT_EXTENSION);
            if !output.exists() {
                run.count_unjudged(&case.name, &lacking);
            } else if let Some(fault) = run.count(&case, case.judge(&case.read_output(&output)?))? {
                let fault = Fault { case: Some(path.display().to_string()), ..fault };
                faults_by_trial.entry(case.name.clone()).or_default().push((case.output_values(), fault));
            }
            progress(index + 1, paths.len());
        }
        let uncounted = format!("the folder has no {MANIFEST}, so cases that were deleted are not counted");
        run.evidence.warnings.extend(may_lack_cases.then_some(uncounted));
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
