//! Snapshots of each layer's output, through insta, that all backends share.

mod table;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use insta::{Comparator, Snapshot};
use layerdiff_core::{Backend, Precision, Schedule};
use layerdiff_model::Model;

use self::table::{is_close, render};
use crate::batch::Batch;
use crate::{Check, Error, Injection, Input};

/// A prefill past a short window, two single tokens, and a short step.
const STEPS: &str = "19,1,1,3";
/// One small text snapshot for each layer's f32 output, which `cargo insta review` shows and accepts.
///
/// ```no_run
/// use layerdiff::{Cpu, Model, Snapshots};
///
/// let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots");
/// Snapshots::new(&Model::builtin(), folder, "builtin").assert_matches(Cpu);
/// ```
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
        Self {
            check: Check::new(model).activations(Precision::F32),
            schedule: None,
            folder,
            name: name.to_owned(),
        }
    }

    /// Runs these steps, in place of 24 seeded tokens.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Plants a fault, to see the snapshots fail.
    #[must_use]
    pub fn inject(self, injection: Injection) -> Self {
        Self { check: self.check.inject(injection), ..self }
    }

    /// Holds every layer's output on `backend` against its snapshot.
    ///
    /// # Panics
    /// If a layer differs or has no snapshot yet, after insta has left a pending one for each such layer.
    #[track_caller]
    pub fn assert_matches(&self, backend: impl Backend) {
        let description = backend.describe();
        let layers = match self.render(backend) {
            Ok(layers) => layers,
            Err(error) => panic!("{error}"),
        };
        let differs = |(layer, text): &&(&str, String)| !self.matches(layer, text, &description.name);
        let changed: Vec<&str> = layers.iter().filter(differs).map(|(layer, _)| *layer).collect();
        if let [first, later @ ..] = &changed[..] {
            let later = later.len();
            panic!(
                "{description} differs from the {:?} snapshots first at {first}, and in {later} later ones. `Check` \
                 says which op is wrong. If the change is meant, run `cargo insta review`.",
                self.name
            );
        }
    }

    fn render(&self, backend: impl Backend) -> Result<Vec<(&'a str, String)>, Error> {
        let (model, graph) = (self.check.model, self.check.model.graph());
        let seeded = || Input { steps: Some(STEPS.parse()?), ..Input::default() }.schedule(model);
        let check = self.check.clone().schedule(self.schedule.clone().map_or_else(seeded, Ok)?);
        let schedule = check.checked_schedule()?;
        let mut runner = check.runner(backend, &schedule);
        let each = graph.blocks.iter().map(|block| {
            let output = runner.block(&Batch::whole(block, &schedule), &schedule)?.pop();
            let values = output.map(|output| output.values).unwrap_or_default();
            Ok((graph.nodes[block.output()].name(), render(&schedule, &values)))
        });
        each.collect()
    }

    fn matches(&self, layer: &str, text: &str, backend: &str) -> bool {
        let name = format!("{}.{layer}", self.name);
        let source = format!("output of {layer}, as last accepted from {backend}");
        let read =
            |extension: &str| Snapshot::from_file(&self.folder.join(format!("{name}.{extension}"))).ok();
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
