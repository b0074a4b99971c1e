//! LayerNorm kernels as people write them, right and wrong, before the op suite.

use layerdiff::ndarray::array;
use layerdiff::{Backend, HostBackend, LayerNorm, Op, Precision, Suite, SuiteReport, Verdict, reference};

/// Gives the normalised values of one head, before the weight and the bias.
type Normalise = fn(&[f32], f32) -> Vec<f32>;

fn mean(terms: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = terms.len() as f32;
    terms.sum::<f32>() / count
}

fn moments(x: &[f32]) -> (f32, f32) {
    let centre = mean(x.iter().copied());
    (centre, mean(x.iter().map(|x| (x - centre) * (x - centre))))
}

fn shifted(x: &[f32], centre: f32, deviation: f32) -> Vec<f32> {
    x.iter().map(|x| (x - centre) / deviation).collect()
}

fn two_passes(x: &[f32], eps: f32) -> Vec<f32> {
    shifted(x, moments(x).0, (moments(x).1 + eps).sqrt())
}

fn one_pass(x: &[f32], eps: f32) -> Vec<f32> {
    let centre = mean(x.iter().copied());
    shifted(x, centre, ((mean(x.iter().map(|x| x * x)) - centre * centre).max(0.0) + eps).sqrt())
}

fn welford(x: &[f32], eps: f32) -> Vec<f32> {
    let (mut centre, mut squares) = (0.0, 0.0);
    for (index, x) in x.iter().enumerate() {
        let before = x - centre;
        centre += before / (index + 1) as f32;
        squares += before * (x - centre);
    }
    shifted(x, centre, (squares / x.len() as f32 + eps).sqrt())
}

fn rounding_each_step(x: &[f32], eps: f32) -> Vec<f32> {
    let round = |x: f32| Precision::Bf16.round(x);
    let centre = round(mean(x.iter().copied()));
    let centred = Vec::from_iter(x.iter().map(|x| round(x - centre)));
    let factor = round(round(mean(centred.iter().map(|x| x * x)) + eps).sqrt().recip());
    centred.iter().map(|x| round(x * factor)).collect()
}

/// Sums over whole groups of 64 lanes, of which those past the row's end have loaded 0.
fn padded(x: &[f32], eps: f32) -> Vec<f32> {
    let centre = moments(x).0;
    let lanes = (0..x.len().next_multiple_of(64)).map(|lane| x.get(lane).unwrap_or(&0.0) - centre);
    shifted(x, centre, (lanes.map(|x| x * x).sum::<f32>() / x.len() as f32 + eps).sqrt())
}

/// A right or wrong way to normalise, and one to apply the weight and the bias.
type Kernel = (Normalise, fn(f32, f32, f32) -> f32);
const AFFINE: fn(f32, f32, f32) -> f32 = |t, w, b| t * w + b;

pub const MISTAKES: [(&str, Kernel); 8] = [
    ("layer-norm-padding", (padded, AFFINE)),
    ("layer-norm-eps", (|x, _| two_passes(x, 1e-3), AFFINE)),
    ("layer-norm-no-bias", (two_passes, |t, w, _| t * w)),
    ("layer-norm-one-plus-weight", (two_passes, |t, w, b| t + t * w + b)),
    (
        "layer-norm-not-centred",
        (|x, eps| shifted(x, 0.0, (mean(x.iter().map(|x| x * x)) + eps).sqrt()), AFFINE),
    ),
    (
        "layer-norm-raw-variance",
        (|x, eps| shifted(x, moments(x).0, (mean(x.iter().map(|x| x * x)) + eps).sqrt()), AFFINE),
    ),
    (
        "layer-norm-n-minus-one",
        (
            |x, eps| {
                shifted(x, moments(x).0, (moments(x).1 * x.len() as f32 / (x.len() - 1) as f32 + eps).sqrt())
            },
            AFFINE,
        ),
    ),
    ("layer-norm-eps-outside", (|x, eps| shifted(x, moments(x).0, moments(x).1.sqrt() + eps), AFFINE)),
];

fn backend((normalise, affine): Kernel) -> impl Backend {
    HostBackend::new("mine", &["layer_norm"], move |op, call| {
        let Op::LayerNorm(op) = op else { unreachable!() };
        let (x, y, length) = (&call.inputs[0], call.output, op.weight.len());
        for row in 0..call.tokens.len() {
            let heads = x.buffer[x.layout.row(row)].chunks(length);
            let normalised = heads.flat_map(|head| normalise(head, op.eps as f32).into_iter().enumerate());
            for (y, (i, t)) in y.buffer[y.layout.row(row)].iter_mut().zip(normalised) {
                *y = affine(t, op.weight[i], op.bias.as_ref().map_or(0.0, |bias| bias[i]));
            }
        }
        Ok(())
    })
}

fn tested(kernel: Kernel, precision: Precision, random_cases: usize) -> SuiteReport {
    let suite = Suite::default().only("layer_norm").activations(&[precision]).random_cases(random_cases);
    suite.save_in(None).fail_fast().run(backend(kernel)).unwrap()
}

/// The mean is 2.5 and the variance 1.25, so with this eps the deviation is 2.
#[test]
fn the_reference_follows_the_formula() {
    let op = LayerNorm {
        weight: [1.0, 2.0, -4.0, 1.0].into(),
        bias: Some([0.0, 1.0, 0.0, 0.5].into()),
        eps: 2.75,
    };
    let y = reference::layer_norm(&op, array![[1.0, 2.0, 3.0, 4.0, 7.0, 7.0, 7.0, 7.0]].view());
    assert_eq!(y, array![[-0.75, 0.5, -1.0, 1.25, 0.0, 1.0, 0.0, 0.5]]);
}

#[test]
fn healthy_kernels_pass() {
    for precision in Precision::ALL {
        for normalise in [two_passes, one_pass, welford] {
            tested((normalise, AFFINE), precision, 40).assert_passed();
        }
    }
    tested((rounding_each_step, |t, w, b| Precision::Bf16.round(t * w) + b), Precision::Bf16, 80)
        .assert_passed();
}

#[test]
fn wrong_kernels_are_named() {
    for precision in Precision::ALL {
        for (id, kernel) in MISTAKES
            .into_iter()
            .chain([("scaled", (two_passes as Normalise, (|t, w, b| 1.01 * AFFINE(t, w, b)) as _))])
        {
            let report = tested(kernel, precision, 0);
            let causes = report.runs[0].faults.iter().flat_map(|fault| &fault.causes);
            assert!(causes.into_iter().any(|cause| cause.id == id), "{id} in {precision}:\n{report}");
        }
    }
}

/// The values of a long row are much alike, so in 16 bits a part of them gives nearly the same mean and variance.
#[test]
fn sums_that_stop_short_of_a_long_row_fail_in_every_type() {
    fn capped<const COLUMNS: usize>(x: &[f32], eps: f32) -> Vec<f32> {
        let (centre, variance) = moments(&x[..x.len().min(COLUMNS)]);
        shifted(x, centre, (variance + eps).sqrt())
    }
    for precision in Precision::ALL {
        for normalise in [capped::<512>, capped::<1024>, capped::<4096>] {
            assert_eq!(tested((normalise, AFFINE), precision, 0).verdict, Verdict::Fail, "{precision}");
        }
    }
}

/// Rows of one spread are scaled by a smaller eps as they are by a factor, but no engine has a negative eps.
#[test]
fn a_negative_eps_is_never_a_cause() {
    let report = tested(
        (|x, _| shifted(x, moments(x).0, (moments(x).1 - 1e-3).abs().sqrt()), AFFINE),
        Precision::F32,
        0,
    );
    assert!(report.runs[0].faults[0].causes.iter().all(|cause| cause.id != "layer-norm-eps"), "{report}");
}
