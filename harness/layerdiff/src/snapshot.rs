//! Snapshots of each layer's output, through insta, that all backends share.

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use insta::{Comparator, Snapshot};
use layerdiff_core::{Backend, Precision, Schedule};
use layerdiff_model::Model;
use ndarray::{ArcArray2, ArrayView1};

use crate::batch::Batch;
use crate::random::splitmix;
use crate::{Check, Error, Injection, Input};

/// A prefill past a short window, two single tokens, and a short step.
const STEPS: &str = "19,1,1,3";
/// Values of each token that are printed as they are.
const SHOWN: usize = 3;
/// Weighted sums of each token's values. With weights of at least 1, each moves by as much as any one value.
const PROJECTIONS: u64 = 3;
/// How far a number may move, as a share of its token's RMS. f32 backends differ by under a hundredth of
/// this, and a change of 1% in any one element is over twice this.
const TOLERANCE: f64 = 4e-3;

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

fn render(schedule: &Schedule, values: &ArcArray2<f32>) -> String {
    let mut text = format!("{} values a token\n", values.ncols());
    text += &format!("position  token | {:>11} | {:^35} | {:^35}", "rms", "first values", "projections");
    text.truncate(text.trim_end().len());
    let tokens = schedule.steps.iter().flat_map(|step| step.positions().zip(&step.tokens));
    for ((position, token), row) in tokens.zip(values.outer_iter()) {
        let rms = (row.fold(0.0, |sum, &x| sum + f64::from(x).powi(2)) / row.len() as f64).sqrt();
        let shown = row.iter().take(SHOWN).map(|&x| f64::from(x));
        let projections = (1..=PROJECTIONS).map(|seed| project(row, seed));
        // Enough decimals that printing moves a number by far less than the tolerance.
        let decimals =
            if rms.is_normal() { (4.0 - rms.log10().floor()).clamp(0.0, 45.0) as usize } else { 4 };
        let cells = |numbers: Vec<f64>| {
            Vec::from_iter(numbers.iter().map(|x| format!("{x:>11.decimals$}"))).join(" ")
        };
        let columns = [vec![rms], shown.collect(), projections.collect()].map(cells).join(" | ");
        write!(text, "\n{position:>8} {token:>6} | {columns}").expect("a string takes any text");
    }
    text
}

/// The sum of the values, each times a seeded weight between 1 and 2 of either sign.
fn project(row: ArrayView1<f32>, seed: u64) -> f64 {
    let weight =
        |bits: u64| (1.0 + (bits >> 40) as f64 / f64::from(1 << 24)) * if bits & 1 == 0 { 1.0 } else { -1.0 };
    row.iter().enumerate().map(|(column, &x)| f64::from(x) * weight(splitmix(seed, column))).sum()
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

/// The two lines of the heading must be equal. NaN is close to nothing, itself included.
fn is_close(stored: &str, fresh: &str) -> bool {
    let is_close_row = |(stored, fresh): (&str, &str)| match (parse_row(stored), parse_row(fresh)) {
        (Some((token, stored)), Some((fresh_token, fresh)))
            if token == fresh_token && stored.len() == fresh.len() =>
        {
            stored.iter().zip(&fresh).all(|(a, b)| (a - b).abs() <= TOLERANCE * stored[0] && a.is_finite())
        }
        _ => false,
    };
    stored.lines().count() == fresh.lines().count()
        && stored.lines().take(2).eq(fresh.lines().take(2))
        && stored.lines().zip(fresh.lines()).skip(2).all(is_close_row)
}

/// A row's position and token, and its numbers, of which the first is the RMS.
fn parse_row(line: &str) -> Option<(&str, Vec<f64>)> {
    let (token, numbers) = line.split_once('|')?;
    let numbers = numbers.split(['|', ' ']).filter(|cell| !cell.is_empty()).map(|cell| cell.parse().ok());
    Some((token, numbers.collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Schedule;
    use ndarray::ArcArray2;

    use super::{is_close, render, splitmix};

    fn sample(size: f32) -> (Schedule, ArcArray2<f32>) {
        let value = |(row, column)| ((splitmix(row as u64 + 9, column) % 2001) as f32 / 1000.0 - 1.0) * size;
        (Schedule::consecutive([&[5, 6][..], &[7]]), ArcArray2::from_shape_fn((3, 300), value))
    }

    #[test]
    fn one_percent_in_any_element_shows_at_any_size() {
        for size in [1e-12, 0.03, 1.0, 7e4, 1e12] {
            let (schedule, values) = sample(size);
            let stored = render(&schedule, &values);
            for ((row, column), _) in values.indexed_iter() {
                let mut moved = values.clone();
                moved[[row, column]] += 0.01 * values.row(row).pow2().mean().unwrap().sqrt();
                assert!(!is_close(&stored, &render(&schedule, &moved)), "[{row}, {column}] at size {size}");
            }
            assert!(is_close(&stored, &render(&schedule, &(&values * 1.000_01).into_shared())));
        }
    }

    #[test]
    fn swapped_elements_other_tokens_and_nan_show() {
        let (schedule, values) = sample(1.0);
        let stored = render(&schedule, &values);
        let mut swapped = values.clone();
        swapped.swap([1, 100], [1, 200]);
        assert!(!is_close(&stored, &render(&schedule, &swapped)));
        assert!(!is_close(&stored, &render(&Schedule::consecutive([&[5, 6, 8][..]]), &values)));
        swapped[[2, 250]] = f32::NAN;
        assert!(!is_close(&render(&schedule, &swapped), &render(&schedule, &swapped)));
    }
}
