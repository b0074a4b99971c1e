//! `bisect width` on an engine that goes wrong in a single call.

use layerdiff::{
    Bisect, BisectReport, Cpu, Engine, EngineError, EngineInfo, GraphEngine, Model, Precision, StepPath,
    StepRequest, Tap, Verdict, Widths,
};

/// A step's path, first position and width.
type Kind = (StepPath, usize, usize);

struct Glitching<'a> {
    inner: GraphEngine<'a, Cpu>,
    kind: Kind,
    /// The steps of that kind that are still to come, with the wrong one last.
    remaining: isize,
    spoil: fn(&mut [Tap]),
}

impl Engine for Glitching<'_> {
    fn describe(&self) -> EngineInfo {
        self.inner.describe()
    }

    fn step(&mut self, request: &StepRequest) -> Result<Vec<Tap>, EngineError> {
        let mut taps = self.inner.step(request)?;
        if (request.path, request.start, request.tokens.len()) == self.kind {
            self.remaining -= 1;
            if self.remaining == 0 {
                (self.spoil)(&mut taps);
            }
        }
        Ok(taps)
    }

    fn reset(&mut self) -> Result<(), EngineError> {
        self.inner.reset()
    }
}

fn width(kind: Kind, remaining: isize, spoil: fn(&mut [Tap])) -> BisectReport {
    let model = Model::builtin();
    let inner = GraphEngine::new(&model, Cpu, Precision::F32).unwrap();
    let widths = Widths { widths: vec![2, 3, 8], ..Widths::default() };
    let bisect = Bisect::default().prompt((1..=10).collect());
    bisect.width(&mut Glitching { inner, kind, remaining, spoil }, widths).unwrap()
}

fn replace(tap: &mut Tap, values: &[f32]) {
    *tap = Tap::new(tap.name(), tap.rows(), Precision::F32, values);
}

#[test]
fn a_glitch_on_either_side_is_not_blamed_on_a_path() {
    fn negate_logits(taps: &mut [Tap]) {
        let logits = taps.last_mut().unwrap();
        replace(logits, &Vec::from_iter(logits.values().iter().map(|logit| -logit)));
    }
    // The first is a step of the reference, and the others are steps of cases.
    for kind in [(StepPath::Decode, 12, 1), (StepPath::Verify, 10, 3), (StepPath::Prefill, 5, 5)] {
        let report = width(kind, 1, negate_logits);
        assert_eq!(report.verdict, Verdict::Fail, "{kind:?}\n{report}");
        assert_eq!(report.runs[0].faults[0].causes[0].id, "not-repeatable", "{kind:?}\n{report}");
    }
}

#[test]
fn a_tap_that_changes_its_shape_in_any_repeat_is_a_gap() {
    fn halve_a_tap(taps: &mut [Tap]) {
        let values = taps[3].values();
        replace(&mut taps[3], &values[..values.len() / 2]);
    }
    for call in [2, 3] {
        let report = width((StepPath::Verify, 10, 8), call, halve_a_tap);
        assert_eq!(report.verdict, Verdict::Inconclusive, "{call}\n{report}");
    }
}
