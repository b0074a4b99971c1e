//! The op suite's memory checks, its shrinking, and fused kernels.

use layerdiff::ndarray::ArcArray2;
use layerdiff::{
    Backend, BackendError, Call, Case, Check, Cpu, Description, Fault, Fused, Input, Model, Op, OpRun,
    Precision, Schedule, Suite, Verdict, assert_case, run_op,
};
use layerdiff_core::Stage;

use crate::planted::{Bug, planted};

fn fault_in(trial: &str, bug: Bug) -> Fault {
    Suite::default().only(trial).save_in(None).run(planted(bug)).unwrap().runs.remove(0).faults.remove(0)
}

#[test]
fn each_misuse_of_memory_is_named() {
    let bugs: [(&str, &str, Bug); 9] = [
        ("writes-outside-output", "silu", |at| {
            at.run();
            at.output.0[at.output.1.end()] = f32::NAN;
        }),
        ("unwritten", "silu", |at| {
            let last = at.output.1.end() - 1;
            let before = at.output.0[last];
            at.run();
            at.output.0[last] = before;
        }),
        ("changes-input", "silu", |at| {
            at.run();
            let first = at.inputs[0].1.offset;
            at.inputs[0].0[first] += 1.0;
        }),
        ("reads-outside-input", "silu", |at| {
            at.run_and(|at, _, y| y + 0.0 * at.inputs[0].0[at.inputs[0].1.end()])
        }),
        ("offset-or-stride", "silu", |at| {
            at.output.1.offset -= at.output.1.offset % 4;
            at.run();
        }),
        ("writes-past-state", "conv", |at| {
            at.run();
            let end = at.op.state_lengths(0)[0];
            at.state[0][end] = 0.0;
        }),
        ("cache-changed", "attention", |at| {
            at.run();
            let last = (at.start + at.tokens.len()) * at.inputs[1].1.columns - 1;
            at.state[0][last] += if at.start == 65 { 1.0 } else { 0.0 };
        }),
        ("race", "silu", |at| at.run_and(|at, _, y| if at.calls == 5 { y + 1.0 } else { y })),
        ("panic", "silu", |_| panic!("out of bounds")),
    ];
    for (id, trial, bug) in bugs {
        let fault = fault_in(trial, bug);
        assert_eq!(fault.causes[0].id, id, "{fault:#?}");
    }
    let of_matmul =
        Suite::default().only("attention").allow(layerdiff::Rounding::Int8Activations).fail_fast();
    assert_eq!(of_matmul.run(planted(bugs[6].2)).unwrap().runs[0].faults[0].causes[0].id, "cache-changed");
}

#[test]
fn runs_that_differ_within_rounding_fail_only_where_equal_bits_are_required() {
    let jitter: Bug =
        |at| at.run_and(|at, _, y| if at.calls % 3 == 0 && y.is_normal() { y.next_up() } else { y });
    let suite = Suite::default().only("rms_norm").activations(&[Precision::F32]).fail_fast();
    let report = suite.run(planted(jitter)).unwrap();
    report.assert_passed();
    assert!(report.runs[0].warnings[0].contains("differ within rounding"), "{report}");
    assert_eq!(
        suite.bit_exact().run(planted(jitter)).unwrap().runs[0].faults[0].causes[0].id,
        "not-bit-exact"
    );
}

/// After the first tile of 32, only whole tiles are summed.
const DROPS_TAIL: Bug = |at| {
    let kept = (at.columns() / 32 * 32).max(32);
    at.run_on(|_, (_, column), x| if column < kept { x } else { 0.0 });
};

#[test]
fn a_tail_bug_shrinks_to_the_smallest_shape_and_replays() {
    let folder = tempfile::tempdir().unwrap();
    let suite = Suite::default().only("matmul::f16").save_in(Some(folder.path().into()));
    let fault = suite.run(planted(DROPS_TAIL)).unwrap().runs.remove(0).faults.remove(0);
    assert_eq!(fault.causes[0].id, "matmul-tail-dropped");
    assert_eq!(fault.shrunk_to.unwrap(), "matmul in f32, 1 token of 33 values, 1 by 33 weights (f16)");

    let path = fault.case.unwrap();
    assert_case(&path, Cpu);
    let case = Case::open(&path).unwrap();
    assert_eq!(suite.replay(&case, planted(DROPS_TAIL)).unwrap().verdict, Verdict::Fail);
    assert_eq!(suite.replay_all(&case, &[]).unwrap().verdict, Verdict::Fail);
}

#[test]
fn a_bug_in_wide_steps_and_outputs_keeps_both() {
    let bug: Bug =
        |at| at.run_and(|at, (_, column), y| if at.tokens.len() > 8 && column >= 32 { 0.0 } else { y });
    let smallest = fault_in("matmul::q4_0", bug).shrunk_to.unwrap();
    assert_eq!(smallest, "matmul in f32, 9 tokens of 32 values, 33 by 32 weights (Q4_0)");
}

#[test]
fn a_check_saves_the_weight_rows_that_its_fault_needs() {
    let (model, folder) = (Model::builtin(), tempfile::tempdir().unwrap());
    let bug: Bug = |at| {
        at.run_and(|at, (_, column), y| {
            if matches!(at.op, Op::Matmul(_)) && at.output.1.columns > 128 && column == 70 { 0.0 } else { y }
        });
    };
    let candidate = layerdiff::Candidate::new(planted(bug).describe(), move || Ok(planted(bug)));
    let mut report = Check::new(&model).schedule(steps(&model)).run(planted(bug)).unwrap();
    let mut rows = |backends: &[layerdiff::Candidate]| {
        report.save_cases(folder.path(), backends);
        let case = Case::open(report.runs[0].faults[0].case.as_ref().unwrap()).unwrap();
        let Op::Matmul(op) = case.as_run().unwrap().op else { panic!("{case}") };
        (op.weight.rows(), Suite::default().replay(&case, planted(bug)).unwrap().verdict)
    };
    assert_eq!(rows(&[]), (64, Verdict::Pass));
    assert!(matches!(rows(&[candidate]), (129.., Verdict::Fail)));
}

fn steps(model: &Model) -> Schedule {
    Input { steps: Some("19,1,2".parse().unwrap()), ..Input::default() }.schedule(model).unwrap()
}

/// Has only the fused kernels that `takes` accepts. They round once, at the end.
struct Fusing {
    takes: fn(&Fused) -> bool,
    change: fn(&mut [Stage]),
    /// It declines a call with more tokens.
    widest: usize,
}

impl Backend for Fusing {
    type Buffer = Vec<f32>;
    type Kernel = (Vec<Stage>, Precision);

    fn describe(&self) -> Description {
        Description { name: "fusing".to_owned(), ..Cpu.describe() }
    }

    fn prepare(&mut self, _: &Op, _: Precision) -> Result<Self::Kernel, BackendError> {
        Err(BackendError::Unsupported)
    }

    fn prepare_fused(&mut self, fused: &Fused, precision: Precision) -> Result<Self::Kernel, BackendError> {
        let mut stages = fused.stages();
        (self.change)(&mut stages);
        if (self.takes)(fused) { Ok((stages, precision)) } else { Err(BackendError::Unsupported) }
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(
        &mut self,
        (stages, precision): &Self::Kernel,
        call: Call<'_, Vec<f32>>,
    ) -> Result<(), BackendError> {
        if call.tokens.len() > self.widest {
            return Err(BackendError::Unsupported);
        }
        let index =
            |at: layerdiff::Layout, (row, column): (usize, usize)| at.offset + row * at.stride + column;
        let read = |view: &layerdiff::View<Vec<f32>>| {
            ArcArray2::from_shape_fn((view.layout.rows, view.layout.columns), |at| {
                view.buffer[index(view.layout, at)]
            })
        };
        let (mut values, schedule) =
            (Vec::from_iter(call.inputs.iter().map(read)), Schedule::consecutive([call.tokens]));
        for Stage { op, inputs } in stages {
            let inputs = Vec::from_iter(inputs.iter().map(|&input| values[input].clone()));
            values.push(run_op(
                Cpu,
                &OpRun { op, schedule: &schedule, inputs: &inputs, precision: Precision::F32 },
            )?);
        }
        for (at, &y) in values.pop().unwrap().indexed_iter() {
            call.output.buffer[index(call.output.layout, at)] = precision.round(y);
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}

const HEALTHY: Fusing = Fusing { takes: |_| true, change: |_| {}, widest: usize::MAX };
const WRONG: Fusing = Fusing {
    takes: |_| true,
    change: |stages| {
        for stage in stages {
            match &mut stage.op {
                Op::Activation(function) => *function = layerdiff::Activation::Gelu,
                Op::RmsNorm(norm) => norm.weight = norm.weight.iter().map(|w| 1.0 + w).collect(),
                _ => {}
            }
        }
    },
    ..HEALTHY
};

#[test]
fn the_suite_judges_fused_kernels_and_lists_the_rest_as_unsupported() {
    let suite = Suite::default().only("fused").only("rope").save_in(None);
    let report = suite.run(HEALTHY).unwrap();
    assert_eq!(
        (report.verdict, &report.runs[0].unjudged[..]),
        (Verdict::Inconclusive, &["rope".to_owned()][..])
    );
    assert_eq!(report.runs[0].unsupported, ["rope", "rope::batched"]);
    Suite::default().only("fused").run(HEALTHY).unwrap().assert_passed();

    let folder = tempfile::tempdir().unwrap();
    let report = suite.save_in(Some(folder.path().into())).run(WRONG).unwrap();
    let causes = Vec::from_iter(report.runs[0].faults.iter().map(|fault| fault.causes[0].id.as_str()));
    let [norm, activation] = ["norm-one-plus-weight", "activation-gelu"];
    assert_eq!(causes, [norm, activation, activation, norm], "{report}");
    for fault in &report.runs[0].faults {
        assert_case(fault.case.as_ref().unwrap(), HEALTHY);
        assert_case(fault.case.as_ref().unwrap(), Cpu);
    }
    assert_eq!(Suite::default().only("rope").run(HEALTHY).unwrap().verdict, Verdict::Inconclusive);
}

#[test]
fn a_check_judges_each_fused_kernel_as_one_stretch() {
    let model = Model::builtin();
    let check = Check::new(&model).schedule(steps(&model));
    for precision in Precision::ALL {
        let judged = |backend| {
            let report = check.clone().activations(precision).run(backend).unwrap();
            report.assert_passed();
            report.runs[0].judged / report.steps.len()
        };
        // Each of 4 layers has q, k, v and its MLP's first half, and then comes the head.
        assert_eq!(
            judged(Fusing { takes: |fused| !matches!(fused, Fused::AddNorm(_)), ..HEALTHY }),
            4 * 4 + 1
        );
        // Each add gives two results, and takes its norm from the matmuls. Only the first layer has one left.
        assert_eq!(judged(HEALTHY), 3 + 4 * 5);
        assert_eq!(
            judged(Fusing {
                takes: |fused| matches!(fused, Fused::NormMatmul { .. } | Fused::Gate(_)),
                ..HEALTHY
            }),
            4 * 6 + 1
        );
    }
    let mut report = check.run(Fusing { takes: |fused| matches!(fused, Fused::Gate(_)), ..WRONG }).unwrap();
    let folder = tempfile::tempdir().unwrap();
    report.save_cases(folder.path(), &[]);
    let fault = &report.runs[0].faults[0];
    assert_eq!((&*fault.tap, &*fault.causes[0].id), ("model.layers.0.mlp.down_proj:in", "activation-gelu"));
    let case = Case::open(fault.case.as_ref().unwrap()).unwrap();
    assert_eq!(Suite::default().replay(&case, WRONG).unwrap().verdict, Verdict::Fail);
}

#[test]
fn a_fused_kernel_may_decline_the_prefill() {
    let model = Model::builtin();
    let check = Check::new(&model).schedule(steps(&model)).activations(Precision::F16);
    let report = check.run(Fusing { widest: 1, ..HEALTHY }).unwrap();
    report.assert_passed();
    assert_eq!(report.runs[0].judged, 3 + 4 * 5);
    assert!(
        ["norm_matmul", "gated_matmul", "add_norm"].iter().all(|it| report.covers(&format!("fused::{it}")))
    );

    let faults = check.run(Fusing { widest: 1, ..WRONG }).unwrap().runs.remove(0).faults;
    assert_eq!(faults[0].tap, "model.layers.0.self_attn.q_proj");
    assert!(faults.iter().all(|fault| (fault.step, fault.steps) == (1, 1)));
}

#[test]
fn every_op_and_format_is_read_back_as_it_was_saved() {
    let (folder, suite) = (tempfile::tempdir().unwrap(), Suite::default().activations(&[Precision::F16]));
    for name in suite.names().unwrap() {
        // RoPE has a scaling for each of its first cases.
        for case in suite.clone().only(&name).cases().unwrap().take(if name == "rope" { 8 } else { 1 }) {
            let path = case.save(folder.path()).unwrap();
            // A file's name holds a checksum of everything in it.
            assert_eq!(Case::open(&path).unwrap().save(folder.path()).unwrap(), path, "{case}");
        }
    }
}

/// In bf16, a cap of 30 moves values under 2 by less than half an ulp, so the right result is the input.
#[test]
fn a_soft_cap_that_rounding_undoes_is_not_taken_for_a_skipped_one() {
    let schedule = Schedule::consecutive([&Vec::from_iter(0..400)[..]]);
    let x = ArcArray2::from_shape_fn((400, 64), |(row, column)| {
        Precision::Bf16.round(2.0 * ((row * 64 + column) as f32).sin())
    });
    let judge = |x: ArcArray2<f32>| {
        let inputs = [x.clone()];
        let run = OpRun {
            op: &Op::SoftCap(30.0),
            schedule: &schedule,
            inputs: &inputs,
            precision: Precision::Bf16,
        };
        run.judge(&x, layerdiff::Allow::default()).unwrap().map(|fault| fault.causes[0].id.clone())
    };
    assert_eq!(judge(x.clone()), None);
    assert_eq!(judge(x * 4.0).as_deref(), Some("soft-cap-skipped"));
}

#[test]
fn a_device_that_flushes_subnormal_scales_passes() {
    let flushes: Bug = |at| {
        let (Op::Embed(weight) | Op::Matmul(layerdiff::Matmul { weight, .. })) = &mut at.op else { panic!() };
        let layerdiff::Encoding::Affine(mut affine) = weight.encoding().clone() else { panic!() };
        let flushed =
            affine.precision.decode(&affine.scales).into_iter().map(|x| if x.is_normal() { x } else { 0.0 });
        affine.scales = affine.precision.encode(&Vec::from_iter(flushed)).into();
        *weight =
            layerdiff::Weight::new("", weight.rows(), weight.columns(), layerdiff::Encoding::Affine(affine))
                .unwrap();
        at.run();
    };
    Suite::default()
        .only("embed::affine8")
        .only("matmul::affine8")
        .fail_fast()
        .run(planted(flushes))
        .unwrap()
        .assert_passed();
}

/// The order of candle's CPU kernel, and the same with a rounded inverse. The RMS of a small row is √eps.
#[test]
fn a_norm_that_rounds_its_rms_passes_also_where_eps_outweighs_the_rows() {
    fn normalise(at: &mut crate::planted::Launch, apply: fn(Precision, f32, f32) -> f32) {
        at.run_and(|at, (row, column), _| {
            let Op::RmsNorm(norm) = &at.op else { panic!() };
            let (length, x) = (norm.weight.len(), at.row(0, row));
            let squares: f32 = x[column / length * length..][..length].iter().map(|x| x * x).sum();
            let rms = (squares / length as f32 + norm.eps as f32).sqrt();
            at.precision.round(apply(at.precision, x[column], rms)) * norm.weight[column % length]
        });
    }
    let divides: Bug = |at| normalise(at, |precision, x, rms| x / precision.round(rms));
    let suite = Suite::default().only("rms_norm").activations(&[Precision::Bf16]).repeats(1).fail_fast();
    let multiplies: Bug = |at| normalise(at, |precision, x, rms| x * precision.round(1.0 / rms));
    for order in [divides, multiplies] {
        suite.clone().random_cases(60).run(planted(order)).unwrap().assert_passed();
    }
}

/// A tanh that is made of exponentials, as Mesa's is, errs alike on all small arguments.
#[test]
fn kernels_that_are_built_on_a_tanh_pass() {
    let suite = Suite::default().only("soft_cap").only("silu").only("sigmoid").repeats(1).random_cases(60);
    let with_tanh: Bug = |at| {
        at.run_and(|at, (row, column), _| {
            let tanh = |x: f32| {
                let grown = (2.0 * x.clamp(-15.0, 15.0)).exp().next_up();
                (grown - 1.0) / (grown + 1.0)
            };
            let x = at.row(0, row)[column];
            match at.op {
                Op::SoftCap(cap) => cap as f32 * tanh(x / cap as f32),
                Op::Activation(layerdiff::Activation::Silu) => 0.5 * x * (1.0 + tanh(0.5 * x)),
                _ => 0.5 + 0.5 * tanh(0.5 * x),
            }
        });
    };
    suite.save_in(None).run(planted(with_tanh)).unwrap().assert_passed();
}

/// This seed has cases in which a sink takes nearly all of the weight, and f32 flushes that of each of many keys.
#[test]
fn weights_that_are_all_flushed_beside_a_sink_are_no_fault() {
    let suite = Suite::default().only("sinks").only("combined::paged").seed(77).random_cases(250).repeats(1);
    suite.save_in(None).run(layerdiff::Cpu).unwrap().assert_passed();
}
