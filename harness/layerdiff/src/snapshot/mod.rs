//! Snapshots of each layer's output, through insta, that all backends share.

mod table;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use insta::{Comparator, Snapshot};
use layerdiff_core::{Backend, Precision, Schedule};
use layerdiff_model::Model;
use layerdiff_report::{ModelInput, ModelRun};

use self::table::{is_close, render, tokens_in};
use crate::executor::{Batch, Source};
use crate::judged_run::cover_nodes;
use crate::{Check, Error, Fault, Injection, Input, Report};

/// A prefill past a short window and past a kernel's first tile of up to 128 keys, two single tokens, and a short step.
const STEPS: &str = "131,1,1,3";
/// The steps of a stored snapshot that has 24 tokens.
const SHORT_STEPS: (usize, &str) = (24, "19,1,1,3");
const RENEW: &str = "these snapshots have 24 tokens; delete them for new ones that cross a kernel's tiles";

/// One small text snapshot for each layer's f32 output, which `cargo insta review` shows and accepts.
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
    /// With the report of [`Snapshots::run`], unless that is a pass.
    #[track_caller]
    pub fn assert_matches(&self, backend: impl Backend) {
        match self.run(backend) {
            Ok(report) => report.assert_passed(),
            Err(error) => panic!("{error}"),
        }
    }

    /// Has a fault for the first layer that differs or has no snapshot yet. insta leaves a pending snapshot for each.
    pub fn run(&self, backend: impl Backend) -> Result<Report, Error> {
        let (model, graph) = (self.check.model, self.check.model.graph());
        let check = self.check.clone().schedule(self.schedule.clone().map_or_else(|| self.seeded(), Ok)?);
        let (schedule, mut evidence) = (check.checked_schedule()?, check.evidence(&backend));
        let (mut run, mut layers) = (check.start(backend, &schedule), Vec::new());
        for block in &graph.blocks {
            let outputs = run.outputs(&Batch::whole(block, &schedule), &schedule)?;
            let own = Vec::from_iter(
                block.nodes.clone().zip(&outputs).filter(|(_, (source, _))| *source == Source::Backend),
            );
            evidence.judged += own.len() * schedule.steps.len();
            cover_nodes(&mut evidence.coverage, graph, own.iter().map(|(id, _)| *id));
            layers.extend(outputs.last().map(|(_, values)| (block.output(), render(&schedule, values))));
        }
        (evidence.coverage.steps, evidence.coverage.all_steps) =
            ((0..schedule.steps.len()).collect(), Some(schedule.steps.len()));
        // The reference's own outputs must not be offered as a backend's snapshots.
        layers.retain(|(id, text)| {
            evidence.judged > 0 && !self.matches(graph.nodes[*id].name(), text, &evidence.engine)
        });
        if let [(first, _), later @ ..] = &layers[..] {
            let pattern = format!(
                "it is the first to differ from the {:?} snapshots, and {} later ones do; `Check` says which op is \
                 wrong, and if the change is meant, run `cargo insta review`",
                self.name,
                later.len()
            );
            let found_in = Some(format!("in {}", self.folder.display()));
            evidence.faults.push(Fault { found_in, pattern, ..Fault::at(graph.nodes[*first].name()) });
        }
        let is_short = self.schedule.is_none() && schedule.rows() == SHORT_STEPS.0;
        evidence.warnings.extend(is_short.then(|| RENEW.to_owned()));
        let figures = ModelRun { filled_in: run.executor.filled_in(), ..ModelRun::default() };
        let runs = vec![check.conclude(evidence, figures)];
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

    fn read(&self, layer: &str, extension: &str) -> Option<Snapshot> {
        Snapshot::from_file(&self.folder.join(format!("{}.{layer}.{extension}", self.name))).ok()
    }

    fn matches(&self, layer: &str, text: &str, backend: &str) -> bool {
        let name = format!("{}.{layer}", self.name);
        let source = format!("output of {layer}, as last accepted from {backend}");
        let read = |extension| self.read(layer, extension);
        // On a match insta deletes the pending snapshot, which must not be one that another backend left.
        if read("snap.new").is_some_and(|pending| pending.metadata().description() != Some(&source))
            && read("snap").is_some_and(|stored| is_close(&text_of(&stored), text))
        {
            return true;
        }
        let mut settings = insta::Settings::clone_current();
        settings.set_snapshot_path(&self.folder);
        settings.set_prepend_module_to_snapshot(false);
        settings.set_omit_expression(true);
        settings.set_description(source);
        settings.set_comparator(Box::new(WithinTolerance));
        // insta stops at the first difference, but a review needs the later layers too.
        catch_unwind(AssertUnwindSafe(|| settings.bind(|| insta::assert_snapshot!(name.as_str(), text))))
            .is_ok()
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
