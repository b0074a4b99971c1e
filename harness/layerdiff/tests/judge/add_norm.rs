//! The fused kernel that adds the residual and normalises the sum, in the suite and in a model.

use layerdiff::{
    Backend, BackendError, Call, Case, Check, Cpu, Description, Fused, Input, Model, Op, Precision, Report,
    RmsNorm, Suite, Verdict, assert_case,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    NormsRoundedSum,
    NormsExactSum,
    /// Right, and only for one token at a time.
    OnlyDecodes,
    WrongEps,
    NoWeight,
    NormsX,
    LargeNorm,
    /// The residual is written back as it came.
    StaleResidual,
    /// Each row adds the residual of the first.
    OtherResidual,
    LargeSum,
}
use Variant::*;

/// Each wrong variant, with the result that is to be blamed.
const WRONG: [(Variant, &str); 7] = [
    (WrongEps, "norm"),
    (NoWeight, "norm"),
    (NormsX, "norm"),
    (LargeNorm, "norm"),
    (StaleResidual, "sum"),
    (OtherResidual, "sum"),
    (LargeSum, "sum"),
];

impl Backend for Variant {
    type Buffer = Vec<f32>;
    type Kernel = (RmsNorm, Precision);

    fn describe(&self) -> Description {
        Description { name: format!("{self:?}"), ..Cpu.describe() }
    }

    fn prepare(&mut self, _: &Op, _: Precision) -> Result<Self::Kernel, BackendError> {
        Err(BackendError::Unsupported)
    }

    fn prepare_fused(&mut self, fused: &Fused, precision: Precision) -> Result<Self::Kernel, BackendError> {
        if let Fused::AddNorm(norm) = fused {
            Ok((norm.clone(), precision))
        } else {
            Err(BackendError::Unsupported)
        }
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(
        &mut self,
        (norm, precision): &Self::Kernel,
        call: Call<'_, Vec<f32>>,
    ) -> Result<(), BackendError> {
        if *self == OnlyDecodes && call.tokens.len() > 1 {
            return Err(BackendError::Unsupported);
        }
        let factor = |variant| if *self == variant { 1.02 } else { 1.0 };
        let row = |input: usize, token| &call.inputs[input].buffer[call.inputs[input].layout.row(token)];
        for token in 0..call.tokens.len() {
            let (x, residual) = (row(0, token), row(1, if *self == OtherResidual { 0 } else { token }));
            let sum = Vec::from_iter(x.iter().zip(residual).map(|(x, residual)| x + residual));
            let normed = match self {
                NormsX => x.to_vec(),
                NormsExactSum => sum.clone(),
                _ => sum.iter().map(|&sum| precision.round(sum)).collect(),
            };
            let eps = norm.eps as f32 * if *self == WrongEps { 10.0 } else { 1.0 };
            let scale = (normed.iter().map(|x| x * x).sum::<f32>() / x.len() as f32 + eps).sqrt().recip();
            let (sums, norms) = call.output.buffer[call.output.layout.row(token)].split_at_mut(x.len());
            for (column, &weight) in norm.weight.iter().enumerate() {
                let weight = if *self == NoWeight { 1.0 } else { weight };
                let sum = if *self == StaleResidual { residual[column] } else { sum[column] };
                sums[column] = precision.round(sum * factor(LargeSum));
                norms[column] = precision.round(normed[column] * scale * weight * factor(LargeNorm));
            }
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}

fn suite(precision: Precision) -> Suite {
    Suite::default().only("fused::add_norm").activations(&[precision]).repeats(1).save_in(None)
}

fn check(model: &Model, precision: Precision, backend: Variant) -> Report {
    let schedule =
        Input { steps: Some("19,1,2".parse().unwrap()), ..Input::default() }.schedule(model).unwrap();
    Check::new(model).schedule(schedule).activations(precision).run(backend).unwrap()
}

#[test]
fn the_norm_may_be_of_the_rounded_sum_or_of_the_exact_one() {
    let model = Model::builtin();
    for precision in Precision::ALL {
        for (variant, steps) in [(NormsRoundedSum, 3), (NormsExactSum, 3), (OnlyDecodes, 1)] {
            suite(precision).run(variant).unwrap().assert_passed();
            let report = check(&model, precision, variant);
            report.assert_passed();
            // Each of 4 layers has two adds, and the norm of its last one lies in the next block.
            assert_eq!(report.runs[0].judged, 4 * 2 * 2 * steps);
            assert!(report.covers("fused::add_norm") && !report.covers("rms_norm"), "{report}");
        }
    }
}

#[test]
fn the_suite_names_the_wrong_result() {
    for precision in Precision::ALL {
        for (variant, result) in WRONG {
            let report = suite(precision).fail_fast().run(variant).unwrap();
            assert_eq!(report.verdict, Verdict::Fail, "{report}");
            assert!(report.runs[0].faults[0].pattern.contains(&format!("{result} is wrong")), "{report}");
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let report = suite(Precision::Bf16).save_in(Some(folder.path().into())).run(NoWeight).unwrap();
    assert_eq!(report.runs[0].faults[0].causes[0].id, "norm-no-weight");
    assert_replays(report.runs[0].faults[0].case.as_ref().unwrap(), NoWeight);
}

#[test]
fn a_check_blames_the_wrong_result_and_saves_the_whole_kernel() {
    let (model, folder) = (Model::builtin(), tempfile::tempdir().unwrap());
    for (variant, result) in WRONG {
        let mut report = check(&model, Precision::F16, variant);
        assert_eq!(report.verdict, Verdict::Fail, "{report}");
        report.save_cases(folder.path(), &[]);
        let (faults, op) = (&report.runs[0].faults, if result == "sum" { "add" } else { "rms_norm" });
        assert!(faults.iter().all(|fault| fault.op == op), "{report}");
        assert!(faults[0].pattern.contains(&format!("{result} is wrong")), "{report}");
        assert_replays(faults[0].case.as_ref().unwrap(), variant);
    }
}

fn assert_replays(path: &str, wrong: Variant) {
    let case = Case::open(path).unwrap();
    assert_eq!(Suite::default().replay(&case, wrong).unwrap().verdict, Verdict::Fail);
    assert_eq!(Suite::default().replay_all(&case, &[]).unwrap().verdict, Verdict::Fail);
    assert_case(path, NormsExactSum);
    assert_case(path, Cpu);
}
