//! The op suite on kernels that take only some shapes, as shipped ones do, and on a user's own shapes.

use layerdiff::{
    Allow, Backend, BackendError, Call, Case, Description, Encoding, Op, Precision, RopeScaling, Rounding,
    Suite, SuiteReport, Verdict,
};

use crate::planted::{Bug, Planted, planted};

/// Whether a kernel is there for an op and a type of activation.
type Prepares = fn(&Op, Precision) -> bool;
/// Whether it runs a step, given the tokens and the values in a row of the output.
type Runs = fn(usize, usize) -> bool;

struct Limited {
    inner: Planted,
    prepares: Prepares,
    runs: Runs,
    roundings: Allow,
}

fn limited(prepares: Prepares, runs: Runs, bug: Bug) -> Limited {
    Limited { inner: planted(bug), prepares, runs, roundings: Allow::default() }
}

impl Backend for Limited {
    type Buffer = <Planted as Backend>::Buffer;
    type Kernel = <Planted as Backend>::Kernel;

    fn describe(&self) -> Description {
        self.inner.describe()
    }

    fn roundings(&self) -> Allow {
        self.roundings
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        (self.prepares)(op, precision).then_some(()).ok_or(BackendError::Unsupported)?;
        self.inner.prepare(op, precision)
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Self::Buffer, BackendError> {
        self.inner.upload(values, precision)
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        let is_taken = (self.runs)(call.tokens.len(), call.output.layout.columns);
        is_taken.then_some(()).ok_or(BackendError::Unsupported)?;
        self.inner.run(kernel, call)
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        self.inner.download(buffer)
    }
}

const RIGHT: Bug = |at| at.run();
const ANY_STEP: Runs = |_, _| true;
const ONE_TOKEN: Runs = |tokens, _| tokens == 1;

/// The last condition only keeps the test short.
const MATVEC: Prepares = |op, precision| {
    let Op::Matmul(op) = op else { return false };
    let Encoding::Affine(affine) = op.weight.encoding() else { return false };
    (affine.bits, affine.group, affine.precision, precision) == (4, 64, Precision::F16, Precision::F16)
        && op.bias.is_none()
        && op.weight.columns() % 512 == 0
        && op.weight.rows() % 8 == 0
        && op.weight.rows() <= 256
};

const FLASH: Prepares = |op, precision| {
    let Op::Attention(op) = op else { return false };
    precision == Precision::F32
        && [64, 128].contains(&op.head_dim)
        && (op.window, op.soft_cap) == (None, None)
};

fn suite(trial: &str) -> Suite {
    Suite::default().only(trial).repeats(1).save_in(None)
}

fn shrunk(report: &SuiteReport) -> &str {
    assert_eq!(report.verdict, Verdict::Fail, "{report}");
    report.runs[0].faults[0].shrunk_to.as_deref().unwrap()
}

#[test]
fn every_declined_case_of_a_matvec_is_replaced_and_counted() {
    let report = Suite::default().repeats(1).save_in(None).run(limited(MATVEC, ONE_TOKEN, RIGHT)).unwrap();
    report.assert_passed();
    let run = &report.runs[0];
    assert_eq!(run.unsupported.len() + 1, run.trials.len());
    let trial = run.trials.iter().find(|trial| trial.name == "matmul::affine4").unwrap();
    let cases = Vec::from_iter(suite("affine4").cases().unwrap());
    let runs = cases.iter().filter_map(Case::as_run).filter(|run| run.op.name() == "matmul");
    let (in_f16, others): (Vec<_>, Vec<_>) = runs.partition(|run| run.precision == Precision::F16);
    assert_eq!((trial.judged, trial.unsupported), (in_f16.len(), others.len()));
    let counts = format!("{} declined ({} replaced)", others.len() + trial.replaced, trial.replaced);
    assert!(report.to_string().lines().next().unwrap().contains(&counts), "{report}");
}

#[test]
fn a_limited_kernel_that_breaks_at_real_sizes_is_caught_and_shrunk_within_its_limits() {
    let short_sum: Bug = |at| at.run_on(|_, (_, column), x| if column < 2048 { x } else { 0.0 });
    let report = suite("matmul::affine4").run(limited(MATVEC, ONE_TOKEN, short_sum)).unwrap();
    assert!(shrunk(&report).starts_with("matmul in f16, 1 token of 2,560 values, 8 by 2,560 "), "{report}");

    let group_of_8: Bug = |at| {
        let is_wrong = matches!(&at.op, Op::Attention(op) if op.heads == 8 * op.kv_heads);
        at.run_and(|_, _, y| if is_wrong { 1.1 * y } else { y });
    };
    let report = suite("attention").run(limited(FLASH, ONE_TOKEN, group_of_8)).unwrap();
    assert!(shrunk(&report).contains("1 token of 512 values, heads 8, kv_heads 1, head_dim 64"), "{report}");

    // Only the steps of a decoding kernel's replacement reach this many keys.
    let few_keys: Bug = |at| at.run_and(|at, _, y| if at.start == 40 { 0.0 } else { y });
    let report = suite("attention").run(limited(FLASH, ONE_TOKEN, few_keys)).unwrap();
    assert!(shrunk(&report).contains("1 token of 64 values from position 40, heads 1"), "{report}");
}

#[test]
fn sizes_that_must_be_equal_move_together() {
    let whole_heads: Prepares = |op, _| matches!(op, Op::Rope(op) if op.rotary_dim == op.head_dim && op.scaling == RopeScaling::Default);
    let suite = suite("rope").activations(&[Precision::F32]);
    let report = suite.run(limited(whole_heads, ANY_STEP, RIGHT)).unwrap();
    assert_eq!((report.verdict, report.runs[0].trials[0].unsupported), (Verdict::Pass, 0));
    // The listed head of 256 values has partial rotary.
    let at_256: Bug =
        |at| at.run_and(|at, _, y| if matches!(&at.op, Op::Rope(op) if op.head_dim == 256) { -y } else { y });
    let report = suite.random_cases(0).run(limited(whole_heads, ANY_STEP, at_256)).unwrap();
    assert!(shrunk(&report).contains("head_dim 256, rotary_dim 256"), "{report}");
}

#[test]
fn a_kernel_that_declines_when_it_runs_keeps_the_tails_that_it_takes() {
    let drops_tail: Bug =
        |at| at.run_and(|at, (row, _), y| if row < at.tokens.len() / 8 * 8 { y } else { 0.0 });
    let wide: Runs = |tokens, columns| tokens > 8 && columns % 4 == 0;
    let report = suite("rms_norm").run(limited(|_, _| true, wide, drops_tail)).unwrap();
    assert!(shrunk(&report).starts_with("rms_norm in f32, 9 tokens of 4 values"), "{report}");
}

#[test]
fn a_shape_is_tested_as_given_or_the_run_does_not_pass() {
    let fitting = suite("matmul::affine4").shape("inputs=1536,outputs=24,tokens=1");
    let only_that: Bug = |at| {
        let is_blank = at.row(0, 0).iter().all(|&x| x == 0.0);
        assert!(is_blank || (at.columns(), at.output.1.columns, at.tokens.len()) == (1536, 24, 1));
        at.run();
    };
    fitting.run(limited(MATVEC, ONE_TOKEN, only_that)).unwrap().assert_passed();
    let report = fitting.shape("inputs=576").run(limited(MATVEC, ONE_TOKEN, RIGHT)).unwrap();
    assert_eq!(report.verdict, Verdict::Inconclusive);
    assert!(report.to_string().contains("no case of the shape inputs=576 ran"), "{report}");

    let decoding = suite("attention").shape("head_dim=96,group=7,kv_heads=4,keys=50").random_cases(2);
    for case in decoding.cases().unwrap() {
        assert!(case.to_string().contains("1 token of 2,688 values from position 49, heads 28,"), "{case}");
    }
}

#[test]
fn a_backends_own_roundings_count_as_declared() {
    let rounds: Bug = |at| at.run_on(|_, _, x| Precision::F16.round(x));
    let roundings = Allow::default().with(Rounding::F16Activations);
    let declaring = |bug| Limited { roundings, ..limited(|_, _| true, ANY_STEP, bug) };
    let folder = tempfile::tempdir().unwrap();
    let suite = suite("matmul::q8_0").activations(&[Precision::F32]).save_in(Some(folder.path().into()));
    let saved = |report: SuiteReport| Case::open(report.runs[0].faults[0].case.as_ref().unwrap()).unwrap();

    let undeclared = saved(suite.run(planted(rounds)).unwrap());
    suite.replay(&undeclared, declaring(rounds)).unwrap().assert_passed();
    suite.run(declaring(rounds)).unwrap().assert_passed();
    // The saved case of a true fault holds the declaration.
    let declared = saved(suite.run(declaring(|at| at.run_and(|_, _, y| 2.0 * y))).unwrap());
    suite.replay(&declared, planted(rounds)).unwrap().assert_passed();
}
