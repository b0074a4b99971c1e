//! Compares two traces without a model.

mod evidence;
mod report;
mod text;

use layerdiff_core::{Allow, Rounding};
use layerdiff_model::layer_of;
use layerdiff_report::{Cause, Evidence, Fault, Gap, Ignore};
use layerdiff_trace::Trace;
pub use layerdiff_trace::compare::TapDistance;
pub use report::{Comparison, DiffInput, DiffReport, LogitsAgreement};

use crate::Error;

/// Rotating the wrong pairs puts some token further off than this.
const MISPAIRED: f64 = 0.1;

/// Holds runs against a trusted one, of any architecture.
///
/// ```
/// use layerdiff::{Check, Cpu, Diff, Model, Trace};
///
/// # let folder = tempfile::tempdir()?;
/// # let [trusted, other] = ["trusted", "other"].map(|name| folder.path().join(name));
/// let model = Model::builtin();
/// Check::new(&model).record(Cpu, &trusted)?;
/// Check::new(&model).inject("rope-reversed@1".parse()?).record(Cpu, &other)?;
///
/// let report = Diff::new(&Trace::open(&trusted)?).run(&Trace::open(&other)?)?;
/// assert_eq!(report.runs[0].faults[0].tap, "model.layers.1.self_attn.q_rope");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Diff<'a> {
    trusted: &'a Trace,
    twin: Option<&'a Trace>,
    allow: Allow,
    ignore: Ignore,
}

impl<'a> Diff<'a> {
    /// Takes its limits from the two runs' precisions, and from how their distance grows.
    pub fn new(trusted: &'a Trace) -> Self {
        Self { trusted, twin: None, allow: Allow::default(), ignore: Ignore::default() }
    }

    /// Takes its limits from `twin`, the trusted engine's run in the precision of the runs in question.
    pub fn twin(self, twin: &'a Trace) -> Self {
        Self { twin: Some(twin), ..self }
    }

    /// Declares a rounding that either engine does on purpose.
    pub fn allow(self, rounding: Rounding) -> Self {
        Self { allow: self.allow.with(rounding), ..self }
    }

    /// Leaves out the taps that match `pattern`, if they cannot be compared: see [`Verify::ignore`](crate::Verify::ignore).
    pub fn ignore(self, pattern: &str) -> Self {
        Self { ignore: self.ignore.with(pattern), ..self }
    }

    /// Finds the first tap and token at which `other` leaves the trusted run.
    pub fn run(&self, other: &Trace) -> Result<DiffReport, Error> {
        let (evidence, figures) = self.compare_in_either_order(other)?;
        let mut notes = Vec::new();
        let traces = [self.trusted, other].into_iter().chain(self.twin);
        for (who, trace) in ["A", "B", "the twin"].iter().zip(traces) {
            notes.extend(trace.import_info().notes.iter().map(|note| format!("{who}: {note}")));
        }
        let [trusted, other] = [self.trusted, other].map(|trace| trace.path().display().to_string());
        let run = evidence.conclude(&self.ignore, figures);
        Ok(DiffReport::new(DiffInput { trusted, other }, vec![run], notes))
    }

    /// Compares the runs, and if they part at q or k, also with those in the order in which they were stored.
    ///
    /// The importer reorders llama.cpp's q and k because its RoPE pairs neighbours. That is wrong for a model that
    /// does so in transformers too, and for a GGUF whose converter left out the permutation.
    fn compare_in_either_order(&self, other: &Trace) -> Result<(Evidence, Comparison), Error> {
        let (mut evidence, figures) = self.compare(other)?;
        let Some(first) = evidence.faults.first().cloned() else { return Ok((evidence, figures)) };
        let median = |run: &Comparison| Some(run.taps.iter().find(|each| each.tap == first.tap)?.median);
        let is_closer = |(_, stored): &(Evidence, Comparison)| {
            median(stored).zip(median(&figures)).is_some_and(|(now, before)| now < before / 4.0)
        };
        let Some(stored) = self.in_stored_orders(other, &first.tap)?.into_iter().find(is_closer) else {
            return Ok((evidence, figures));
        };
        let is_rotated =
            |tap: &str| layer_of(tap) == first.layer && (tap.ends_with("_rope") || tap.contains("o_proj"));
        if stored.1.taps.iter().any(|tap| is_rotated(&tap.tap) && tap.jumps && tap.worst > MISPAIRED) {
            let text = "q and k rows that were not permuted for llama.cpp's RoPE, which pairs (2i, 2i+1); convert the GGUF again";
            let causes = vec![Cause::new("qk-not-permuted", text)];
            evidence.faults = vec![Fault { causes, doubt: None, ..first }];
            return Ok((evidence, figures));
        }
        let (mut evidence, figures) = stored;
        evidence.warnings.push("q and k agree in the GGUF's own order, and were compared in it".to_owned());
        if !figures.taps.iter().any(|tap| tap.tap.ends_with("_rope") && tap.tokens > 1) {
            let reason = "the GGUF may lack the permutation of q and k; record the values after RoPE";
            evidence.gaps.push(Gap::new(reason));
        }
        Ok((evidence, figures))
    }

    /// A comparison for each run whose `tap` was reordered, with that run's q and k as they were stored.
    fn in_stored_orders(&self, other: &Trace, tap: &str) -> Result<Vec<(Evidence, Comparison)>, Error> {
        let mut tried = Vec::new();
        if other.import_info().reordered.contains_key(tap) {
            tried.push(self.compare(&other.in_stored_order())?);
        }
        if self.trusted.import_info().reordered.contains_key(tap) {
            let (trusted, twin) = (self.trusted.in_stored_order(), self.twin.map(Trace::in_stored_order));
            tried.push(Diff { trusted: &trusted, twin: twin.as_ref(), ..self.clone() }.compare(other)?);
        }
        Ok(tried)
    }
}
