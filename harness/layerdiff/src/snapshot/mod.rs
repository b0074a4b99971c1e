//! Snapshots of each layer's output, through insta, that all backends share.

mod pending;
mod table;

use std::panic::Location;
use std::path::{Path, PathBuf};

use insta::{Comparator, Snapshot};
use layerdiff_core::{Backend, Precision, Schedule};
use layerdiff_model::Model;
use layerdiff_report::wording::count;
use layerdiff_report::{ModelInput, ModelRun};

use self::pending::OnChange;
use self::table::{first_change, is_close, render, tokens_in};
use crate::executor::{Batch, Source};
use crate::judged_run::cover_nodes;
use crate::{Check, Error, Fault, Injection, Input, Report, Verdict};

/// A prefill past a short window and past a kernel's first tile of up to 128 keys, two single tokens, and a short step.
const STEPS: &str = "131,1,1,3";
/// The steps of a stored snapshot that has 24 tokens.
const SHORT_STEPS: (usize, &str) = (24, "19,1,1,3");
const RENEW: &str = "these snapshots have 24 tokens; delete them for new ones that cross a kernel's tiles";

/// One small text snapshot for each layer's f32 output, which `cargo insta review` shows and accepts. It
/// needs the cargo feature `snapshots`.
///
/// ```no_run
/// use layerdiff::{Cpu, Model, Snapshots};
///
/// let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots");
/// Snapshots::new(&Model::builtin(), folder, "builtin").assert_matches(Cpu);
/// ```
#[must_use]
pub struct Snapshots<'a> {
    check: Check<'a>,
    schedule: Option<Schedule>,
    folder: PathBuf,
    name: String,
}

impl<'a> Snapshots<'a> {
    /// The files are `{folder}/{name}.{layer}.snap`.
    pub fn new(model: &'a Model, folder: impl AsRef<Path>, name: &str) -> Self {
        let folder = std::path::absolute(&folder).unwrap_or_else(|_| folder.as_ref().to_owned());
        let check = Check::new(model).activations(Precision::F32);
        Self { check, schedule: None, folder, name: name.to_owned() }
    }

    /// Runs these steps, in place of 136 seeded tokens.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Plants a fault, to see the snapshots fail.
    pub fn inject(self, injection: Injection) -> Self {
        Self { check: self.check.inject(injection), ..self }
    }

    /// Holds every layer's output on `backend` against its snapshot.
    ///
    /// # Panics
    /// Once, with what changed first and how to accept it, unless [`Snapshots::run`] gives a pass.
    #[track_caller]
    pub fn assert_matches(&self, backend: impl Backend) {
        match self.run(backend) {
            Ok(report) if report.verdict == Verdict::Fail => {
                // A snapshot says that a layer has changed, and not that an op is wrong.
                let mut section = report.runs[0].section(&report.subject);
                section.headline =
                    format!("{} does not match the {:?} snapshots", report.runs[0].full_name(), self.name);
                panic!("\n{section}");
            }
            Ok(report) => report.assert_passed(),
            Err(error) => panic!("{error}"),
        }
    }

    /// Has a fault for the first layer that differs or has no snapshot yet, and leaves a pending snapshot for each.
    #[track_caller]
    pub fn run(&self, backend: impl Backend) -> Result<Report, Error> {
        let (model, graph) = (self.check.model, self.check.model.graph());
        let check = self.check.clone().schedule(self.schedule.clone().map_or_else(|| self.seeded(), Ok)?);
        let (schedule, mut evidence) = (check.checked_schedule()?, check.evidence(&backend));
        let (mut run, mut layers) = (check.start(backend, &schedule), Vec::new());
        for block in &graph.blocks {
            let outputs = run.outputs(&Batch::whole(block, &schedule), &schedule)?;
            for (id, output) in
                block.nodes.clone().zip(&outputs).filter(|(_, it)| it.source == Source::Backend)
            {
                let spans = schedule.spans().map(|(_, rows)| rows).enumerate();
                let steps =
                    Vec::from_iter(spans.filter(|(_, rows)| output.own_rows[rows.clone()].contains(&true)));
                evidence.judged += steps.len();
                evidence.coverage.steps.extend(steps.into_iter().map(|(step, _)| step));
                cover_nodes(&mut evidence.coverage, graph, [id]);
            }
            layers.extend(outputs.last().map(|output| (block.output(), render(&schedule, &output.values))));
        }
        evidence.coverage.all_steps = Some(schedule.steps.len());
        // The reference's own outputs must not be offered as a backend's snapshots.
        layers.retain(|_| evidence.judged > 0);
        let mut changes = Vec::new();
        for (id, text) in &layers {
            let layer = graph.nodes[*id].name();
            changes.extend(
                self.compare(layer, text, &evidence.engine, Location::caller())?.map(|it| (layer, it)),
            );
        }
        if let [(layer, (pattern, on_change)), later @ ..] = &changes[..] {
            let found_in = Some(format!("in {}", self.folder.display()));
            evidence.faults.push(Fault { found_in, pattern: pattern.clone(), ..Fault::at(layer) });
            let (later, remedy) = (count(later.len(), "later layer"), on_change.remedy());
            evidence.warnings.push(format!("to accept this and {later}, {remedy}"));
            evidence.warnings.push("if the change is not meant, `Check` says which op is wrong".to_owned());
        }
        let is_short = self.schedule.is_none() && schedule.rows() == SHORT_STEPS.0;
        evidence.warnings.extend(is_short.then(|| RENEW.to_owned()));
        let runs = vec![check.conclude(evidence, &run, ModelRun::default())];
        Ok(Report::new(ModelInput::new(model.name(), &schedule), runs, Vec::new()))
    }

    /// Stored snapshots keep the tokens that they were taken with.
    fn seeded(&self) -> Result<Schedule, Error> {
        let (model, graph) = (self.check.model, self.check.model.graph());
        let stored =
            graph.blocks.iter().find_map(|block| self.read(graph.nodes[block.output()].name(), "snap"));
        let is_short = stored.is_some_and(|stored| tokens_in(&text_of(&stored)) == SHORT_STEPS.0);
        Input { steps: Some(if is_short { SHORT_STEPS.1 } else { STEPS }.parse()?), ..Input::default() }
            .schedule(model)
    }

    fn path(&self, layer: &str, extension: &str) -> PathBuf {
        // insta spells a file's name in this way.
        self.folder.join(format!("{}.{layer}.{extension}", self.name).replace(['/', '\\'], "__"))
    }

    fn read(&self, layer: &str, extension: &str) -> Option<Snapshot> {
        Snapshot::from_file(&self.path(layer, extension)).ok()
    }

    /// The change in a layer that fails the test, if there is one, and what was done about it.
    fn compare(
        &self,
        layer: &str,
        text: &str,
        backend: &str,
        caller: &Location,
    ) -> Result<Option<(String, OnChange)>, Error> {
        let source = format!("output of {layer}, as last accepted from {backend}");
        let change = match self.read(layer, "snap") {
            Some(stored) => first_change(&text_of(&stored), text),
            None => Some("it has no snapshot yet, or none that can be read".to_owned()),
        };
        let on_change = OnChange::from_environment(self.path(layer, "snap").exists());
        let is_of_other = |pending: Snapshot| pending.metadata().description() != Some(&source);
        match change {
            Some(change) if on_change != OnChange::Pass => {
                if on_change == OnChange::Review {
                    pending::write(&self.path(layer, "snap.new"), caller, &source, text)?;
                }
                return Ok(Some((change, on_change)));
            }
            // On a match insta deletes the pending snapshot, which must not be one that another backend left.
            None if self.read(layer, "snap.new").is_some_and(is_of_other) => return Ok(None),
            _ => {}
        }
        // insta will not panic now. It notes that the file is in use, and updates it if it was told to.
        let mut settings = insta::Settings::clone_current();
        settings.set_snapshot_path(&self.folder);
        settings.set_prepend_module_to_snapshot(false);
        settings.set_omit_expression(true);
        settings.set_description(source);
        settings.set_comparator(Box::new(WithinTolerance));
        settings.bind(|| insta::assert_snapshot!(format!("{}.{layer}", self.name), text));
        Ok(None)
    }
}

#[derive(Clone)]
struct WithinTolerance;

impl Comparator for WithinTolerance {
    fn matches(&self, reference: &Snapshot, test: &Snapshot) -> bool {
        is_close(&text_of(reference), &text_of(test))
    }

    fn dyn_clone(&self) -> Box<dyn Comparator> {
        Box::new(self.clone())
    }
}

fn text_of(snapshot: &Snapshot) -> String {
    snapshot.as_text().map(ToString::to_string).unwrap_or_default()
}
