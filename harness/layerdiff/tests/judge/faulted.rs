//! What a backend says of itself: that a kernel crashed or hung, and which roundings it does.

use std::cell::Cell;
use std::rc::Rc;

use layerdiff::{
    Allow, Backend, BackendError, Call, Candidate, Case, Check, Cpu, Description, Input, Model, Op,
    Precision, Rounding, Suite, Verdict,
};

/// The cpu backend, in which `hangs` picks the calls that fault. It also gets the number of earlier calls.
#[derive(Clone)]
struct Hanging {
    hangs: fn(&Op, &Call<Vec<f32>>, usize) -> bool,
    /// Whether it reports that only when it is next asked for a result.
    is_queued: bool,
    has_hung: bool,
    calls: usize,
    waits: Rc<Cell<usize>>,
    /// Whether it rounds a matmul's input to f16, and whether it says so.
    rounds: bool,
    declares: bool,
}

fn hanging(hangs: fn(&Op, &Call<Vec<f32>>, usize) -> bool) -> Hanging {
    let waits = Rc::default();
    Hanging { hangs, is_queued: false, has_hung: false, calls: 0, waits, rounds: false, declares: false }
}

impl Hanging {
    fn wait(&mut self) -> Result<(), BackendError> {
        if !std::mem::take(&mut self.has_hung) {
            return Ok(());
        }
        self.waits.set(self.waits.get() + 1);
        Err(BackendError::Faulted { id: "hang", text: "the kernel hangs", detail: "in group 3".to_owned() })
    }
}

impl Backend for Hanging {
    type Buffer = Vec<f32>;
    type Kernel = (Op, Precision);

    fn describe(&self) -> Description {
        Description { name: "hanging".to_owned(), ..Cpu.describe() }
    }

    fn roundings(&self) -> Allow {
        self.declares.then_some(Rounding::F16Activations).into_iter().collect()
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Cpu.prepare(op, precision)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Vec<f32>>) -> Result<(), BackendError> {
        self.has_hung |= (self.hangs)(&kernel.0, &call, self.calls);
        self.calls += 1;
        if !self.is_queued {
            self.wait()?;
        }
        if self.rounds && matches!(kernel.0, Op::Matmul(_)) {
            let x = Vec::from_iter(call.inputs[0].buffer.iter().map(|&x| Precision::F16.round(x)));
            let inputs = vec![layerdiff::View { buffer: &x, layout: call.inputs[0].layout }];
            return Cpu.run(kernel, Call { inputs, ..call });
        }
        Cpu.run(kernel, call)
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        self.wait().map(|()| buffer.clone())
    }
}

fn check(model: &Model) -> Check<'_> {
    Check::new(model).schedule(
        Input { steps: Some("9,1,3".parse().unwrap()), ..Input::default() }.schedule(model).unwrap(),
    )
}

#[test]
fn a_hang_is_one_fault_at_its_tap_with_a_case() {
    let (model, folder) = (Model::builtin(), tempfile::tempdir().unwrap());
    for is_queued in [false, true] {
        let open = move || Hanging {
            is_queued,
            ..hanging(|op, call, _| matches!(op, Op::Attention(_)) && call.tokens.len() == 1)
        };
        let mut backend = open();
        let mut report = check(&model).run(&mut backend).unwrap();
        let run = &report.runs[0];
        assert_eq!(
            (report.verdict, run.faults.len(), backend.waits.get()),
            (Verdict::Fail, 1, 1),
            "{report}"
        );
        let fault = &run.faults[0];
        assert_eq!((&*fault.tap, &*fault.causes[0].id), ("model.layers.0.self_attn.o_proj:in", "hang"));
        assert!(is_queued || (fault.step, fault.position) == (1, 9), "{report}");
        assert!(run.warnings[0].ends_with("the reference ran 3 later ops"), "{report}");
        assert!(report.covers("attention") && run.layers[1].failed && run.gaps.is_empty(), "{report}");
        // Every other op is still judged, in each of the three steps.
        assert_eq!(run.judged, 3 * (model.graph().nodes.len() - 4) + 1);

        for backends in [vec![], vec![Candidate::new(backend.describe(), move || Ok(open()))]] {
            report.save_cases(folder.path(), &backends);
            let case = Case::open(report.runs[0].faults[0].case.as_ref().unwrap()).unwrap();
            let again = Suite::default().replay(&case, open()).unwrap();
            assert_eq!(again.runs[0].faults[0].causes[0].id, "hang");
            Suite::default().replay(&case, Cpu).unwrap().assert_passed();
        }
        assert!(check(&model).record(open(), &folder.path().join("run.trace")).is_err());
    }
}

#[test]
fn a_hang_takes_its_place_among_other_faults() {
    let model = Model::builtin();
    let backend = hanging(|op, _, _| matches!(op, Op::Mul));
    let report = check(&model).inject("rope-adjacent-pairs@2".parse().unwrap()).run(backend).unwrap();
    assert_eq!(Vec::from_iter(report.runs[0].faults.iter().map(|fault| &*fault.op)), ["mul", "rope"]);
}

#[test]
fn a_hang_in_a_later_run_of_a_case_says_what_set_that_run_apart() {
    let strided = hanging(|_, call, _| call.output.layout.stride > call.output.layout.columns);
    for (mut backend, second) in [(strided, "offset-or-stride"), (hanging(|_, _, calls| calls == 5), "race")]
    {
        let report = Suite::default().only("silu").fail_fast().save_in(None).run(&mut backend).unwrap();
        let causes = Vec::from_iter(report.runs[0].faults[0].causes.iter().map(|cause| &*cause.id));
        assert_eq!((causes, backend.waits.get()), (vec!["hang", second], 1));
    }
}

#[test]
fn a_backend_declares_roundings_for_its_own_run_and_its_cases() {
    let (model, folder) = (Model::builtin(), tempfile::tempdir().unwrap());
    let rounding = |declares| Hanging { rounds: true, declares, ..hanging(|_, _, _| false) };
    let report = check(&model).run_all(vec![rounding(true), rounding(false)]).unwrap();
    assert_eq!(Vec::from_iter(report.runs.iter().map(|run| run.verdict)), [Verdict::Pass, Verdict::Fail]);
    assert_eq!(report.runs[0].allow, ["f16-activations"]);

    let wrong = check(&model).inject("scaled@1.mlp.up_proj".parse().unwrap());
    let mut report = wrong.run(rounding(true)).unwrap();
    report.save_cases(folder.path(), &[]);
    // This backend declares nothing, so only the case can allow its rounding.
    layerdiff::assert_case(report.runs[0].faults[0].case.as_ref().unwrap(), rounding(false));
}
