//! Kernels with bugs that are on no list, each of which must be said in words. No bug here shares code with the judge.

use layerdiff::{
    Check, Encoding, Fault, Ggml, Input, Model, Op, Precision, Suite, Verdict, Weight, dequantize,
};

use crate::edited::fixture;
use crate::planted::{Bug, Launch, planted};

/// The first fault of a kernel with `bug`, on steps of 19, 1, 1 and 6 tokens.
fn first_fault(model: &Model, bug: Bug, precision: Precision) -> Fault {
    let input = Input { steps: Some("19,1,1,6".parse().unwrap()), ..Input::default() };
    let mut report = Check::new(model)
        .schedule(input.schedule(model).unwrap())
        .activations(precision)
        .run(planted(bug))
        .unwrap();
    assert_eq!(report.verdict, Verdict::Fail, "{report}");
    report.runs.remove(0).faults.remove(0)
}

#[track_caller]
fn assert_observed(model: &Model, cases: &[(Bug, &str)]) {
    for (&(bug, words), precision) in
        cases.iter().flat_map(|case| [(case, Precision::F32), (case, Precision::Bf16)])
    {
        let fault = first_fault(model, bug, precision);
        let texts = Vec::from_iter(fault.observed.iter().map(|observed| &observed.text));
        assert!(
            texts.iter().any(|text| text.contains(words)),
            "{words}, {precision}: {texts:?} {:?}",
            fault.causes
        );
    }
}

fn reads(at: &Launch, name: &str) -> bool {
    at.op.matrices().first().is_some_and(|weight| at.op.is_matmul() && weight.name().contains(name))
}

/// Runs the op on its right inputs, and takes each result from the place that `source` gives.
fn rearrange(at: &mut Launch, source: impl Fn((usize, usize)) -> (usize, usize)) {
    at.run();
    let (right, layout) = (at.output.0.clone(), at.output.1);
    at.run_and(|_, place, _| {
        let (row, column) = source(place);
        right[layout.offset + row * layout.stride + column]
    });
}

#[test]
fn results_that_are_moved_or_rescaled_are_traced_back() {
    assert_observed(
        &Model::builtin(),
        &[
            (
                |at| if reads(at, "up_proj") { rearrange(at, |(_, column)| (0, column)) } else { at.run() },
                "the right result for the first token of its step",
            ),
            (
                |at| {
                    if reads(at, "up_proj") {
                        rearrange(at, |(row, column)| (row, column ^ 3))
                    } else {
                        at.run()
                    }
                },
                "permuted within each block of 4, in the order 3, 2, …, 0",
            ),
            (
                |at| {
                    at.run_and(
                        |at, (_, column), y| {
                            if reads(at, "q_proj") && column / 32 == 2 { 1.5 * y } else { y }
                        },
                    )
                },
                "1.5",
            ),
            (
                |at| at.run_and(|at, _, y| if reads(at, "up_proj") { y.min(0.5) } else { y }),
                "0.5 wherever the right result is at least 0.5",
            ),
            (|at| at.run_and(|at, _, y| if reads(at, "up_proj") { 0.0 } else { y }), "the result is zero"),
            (
                |at| {
                    let is_wrong = reads(at, "up_proj");
                    at.run_on(
                        |_, (_, column), x| if is_wrong && (32..48).contains(&column) { 0.0 } else { x },
                    );
                },
                "the terms of input columns 32-47 are left out",
            ),
            (
                |at| {
                    let is_sum = matches!(at.op, Op::Add);
                    at.run_on(|input, _, x| if is_sum && input == 0 { 2.0 * x } else { x });
                },
                "2 times its input model.embed_tokens, plus its input",
            ),
        ],
    );
}

#[test]
fn positions_and_keys_are_solved_for() {
    assert_observed(
        &Model::builtin(),
        &[
            (
                |at| {
                    at.start = if matches!(at.op, Op::Rope(_)) { 2 * at.start } else { at.start };
                    at.run();
                },
                "the length of the cache is added to each position twice",
            ),
            (
                |at| {
                    let (is_attention, start) = (matches!(at.op, Op::Attention(_)), at.start);
                    at.run_on(|input, (row, _), x| {
                        if is_attention && input > 0 && (4..8).contains(&(start + row)) { 0.0 } else { x }
                    });
                },
                "slots 4-7 hold zeros for the keys and values",
            ),
            (
                |at| {
                    if matches!(at.op, Op::Attention(_)) && at.start == 19 {
                        at.state[0].iter_mut().for_each(|key| *key *= 0.5);
                    }
                    at.run();
                },
                "the scores of the keys that the first step wrote are multiplied by 0.5",
            ),
        ],
    );
}

#[test]
fn a_state_that_is_not_written_back_is_named() {
    let bug: Bug = |at| {
        let before = Vec::from_iter(at.state.iter().map(|state| (**state).clone()));
        at.run();
        if matches!(at.op, Op::Conv(_)) && at.tokens.len() == 1 {
            at.state.iter_mut().zip(before).for_each(|(state, before)| **state = before);
        }
    };
    let model = Model::open(fixture("qwen3_5").to_str().unwrap()).unwrap();
    assert_observed(&model, &[(bug, "each step of one token does not write its state back")]);
}

#[test]
fn the_weight_of_each_expert_is_solved_for() {
    let bug: Bug = |at| {
        let is_sum = matches!(at.op, Op::WeightedSum);
        at.run_on(|input, (_, slot), x| if is_sum && input == 1 && slot == 1 { 0.0 } else { x });
    };
    let model = Model::open(fixture("qwen3_moe").to_str().unwrap()).unwrap();
    assert_observed(&model, &[(bug, "number 2")]);
}

#[test]
fn noise_and_nan_get_no_explanation() {
    let bugs: [Bug; 2] = [
        |at| {
            at.run_and(|at, (row, column), y| {
                y + f32::from(reads(at, "up_proj")) * (1e4 * y + (row * column) as f32).sin()
            })
        },
        |at| at.run_and(|at, (row, _), y| if reads(at, "up_proj") && row % 3 == 1 { f32::NAN } else { y }),
    ];
    for (bug, precision) in bugs.into_iter().flat_map(|bug| Precision::ALL.map(|precision| (bug, precision)))
    {
        let fault = first_fault(&Model::builtin(), bug, precision);
        assert!(
            fault.observed.is_empty() && fault.causes.is_empty(),
            "{:?} {:?}",
            fault.observed,
            fault.causes
        );
    }
}

#[test]
fn a_fault_gives_its_plain_relative_error() {
    let bug: Bug = |at| at.run_and(|at, _, y| if reads(at, "up_proj") { 1.25 * y } else { y });
    let fault = first_fault(&Model::builtin(), bug, Precision::F32);
    assert!((fault.error.unwrap() - 0.25).abs() < 1e-4);
}

/// In a block of Q4_K, the last four of its 12 bytes of scales hold the low bits of sub-blocks 4 to 7.
#[test]
fn a_live_kernel_shows_the_weights_that_it_uses() {
    let bug: Bug = |at| {
        let Op::Matmul(op) = &mut at.op else { panic!() };
        let Encoding::Ggml(format @ Ggml::Q4_K, blocks) = op.weight.encoding() else { panic!() };
        let mut blocks = blocks.to_vec();
        blocks.chunks_mut(144).for_each(|block| block[12..16].iter_mut().for_each(|byte| *byte ^= 0x05));
        let (rows, columns) = dequantize(&op.weight).dim();
        op.weight = Weight::new("", rows, columns, Encoding::Ggml(*format, blocks.into())).unwrap();
        at.run();
    };
    let report = Suite::default().only("matmul::q4_k").random_cases(0).fail_fast().run(planted(bug)).unwrap();
    let observed = &report.runs[0].faults[0].observed;
    assert!(
        observed
            .iter()
            .any(|it| it.id == "used-weights" && it.text.contains("sub-blocks 4-7") && it.map.is_some()),
        "{report}"
    );
}
