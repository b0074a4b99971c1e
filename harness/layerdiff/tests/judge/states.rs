//! Traces that hold the recurrent state after each step. The recorders' tests have those of transformers and MLX.

use layerdiff::ndarray::{Array2, ArrayView1, s};
use layerdiff::reference::gated_delta_step;
use layerdiff::{Check, Cpu, Op, Precision, Run, Schedule, Verdict};
use layerdiff_model::TensorFile;

use crate::edited::{Edited, causes, taps, tensor};

const MODULE: &str = "model.layers.0.linear_attn";
/// The first position and the width of each step. The third is a rollback.
const STEPS: [(usize, usize); 4] = [(0, 2), (2, 9), (7, 1), (8, 3)];

type Edit = fn(usize, Array2<f64>) -> Array2<f64>;

/// Our own run, with what `edit` makes of each step's `[3, channels]` or `[heads · value, key]` state.
fn run(tap: &str, edit: Edit) -> Run {
    let (theirs, folder) = (Edited::open("qwen3_5", Precision::F32), tempfile::tempdir().unwrap());
    let steps = STEPS.map(|(start, width)| (start, Vec::from_iter(1..=width as u32)));
    let path = folder.path().join("trace.safetensors");
    Check::new(&theirs.model).schedule(Schedule::starting_at(steps)).record(Cpu, &path).unwrap();
    let mut trace = Edited { file: TensorFile::open(&path).unwrap(), ..theirs };
    let mut ops = trace.model.graph().nodes.iter().map(|node| node.op.clone());
    let Some(Op::GatedDelta(rule)) = ops.find(|op| matches!(op, Op::GatedDelta(_))) else {
        panic!("no rule")
    };

    let mut history: Vec<[Vec<f64>; 4]> = Vec::new();
    for (step, (start, width)) in STEPS.into_iter().enumerate() {
        let read =
            |tap| Vec::from_iter(trace.values(&format!("{step}/{MODULE}.{tap}")).into_iter().map(f64::from));
        let all = ["in_proj_qkv", "conv_act", "in_proj_b", "in_proj_a"].map(read);
        history.truncate(start);
        history.extend(
            (0..width)
                .map(|row| all.each_ref().map(|x| x.chunks(x.len() / width).nth(row).unwrap().to_vec())),
        );
        let mut state = Array2::zeros((rule.value_width(), rule.key_dim));
        for [_, inputs @ ..] in &history {
            gated_delta_step(&rule, &mut state, inputs.each_ref().map(ArrayView1::from));
        }
        if tap == "conv_state" {
            let input = |(row, channel): (usize, usize)| {
                (history.len() + row).checked_sub(3).map_or(0.0, |at| history[at][0][channel])
            };
            state = Array2::from_shape_fn((3, history[0][0].len()), input);
        }
        let state = edit(step, state);
        let values = Vec::from_iter(state.iter().map(|&x| x as f32));
        trace
            .file
            .tensors
            .insert(format!("{step}/{MODULE}.{tap}"), tensor(&values, state.ncols(), Precision::F32));
    }
    trace.run()
}

fn moved_in_step_2(step: usize, mut state: Array2<f64>) -> Array2<f64> {
    state[[2, 3]] += if step == 2 { 0.01 } else { 0.0 };
    state
}

#[test]
fn right_states_are_judged() {
    let (by_channel, newest_first): (Edit, Edit) =
        (|_, x| x.reversed_axes(), |_, x| x.slice_move(s![..;-1, ..]));
    let kept: Edit = |_, state| state;
    for (tap, edit) in
        [("state", kept), ("conv_state", kept), ("conv_state", by_channel), ("conv_state", newest_first)]
    {
        let run = run(tap, edit);
        assert_eq!((run.verdict, run.unjudged), (Verdict::Pass, vec![]), "{tap}");
    }
}

#[test]
fn one_wrong_element_is_found_at_its_step() {
    for tap in ["conv_state", "state"] {
        let run = run(tap, moved_in_step_2);
        assert_eq!(taps(&run), [format!("{MODULE}.{tap}")]);
        let (fault, worst) = (&run.faults[0], run.faults[0].worst.as_ref().unwrap());
        assert_eq!((&*fault.op, fault.step, fault.steps, worst.position), ("state", 2, 1, 7), "{fault:#?}");
        assert!((f64::from(worst.got) - worst.expected - 0.01).abs() < 1e-5, "{worst:?}");
    }
}

#[test]
fn a_known_mistake_in_every_step_is_named() {
    assert_eq!(causes(&run("state", |_, state| state * 1.01)), ["scaled"]);
}

#[test]
fn an_unknown_layout_or_size_is_listed_and_not_blamed() {
    let edits: [Edit; 2] =
        [|_, state| state.slice_move(s![.., ..;-1]), |_, state| state.slice_move(s![2.., ..])];
    for (tap, edit) in ["conv_state", "state"].into_iter().flat_map(|tap| edits.map(|edit| (tap, edit))) {
        let run = run(tap, edit);
        assert_eq!((run.verdict, run.unjudged), (Verdict::Inconclusive, vec![format!("{MODULE}.{tap}")]));
    }
}

#[test]
fn a_state_of_nan_is_no_pass() {
    for tap in ["conv_state", "state"] {
        assert_eq!(run(tap, |_, state| state * f64::NAN).verdict, Verdict::Inconclusive);
    }
}
