//! Each op on its own, judged on the shapes and values where kernels tend to break.

use layerdiff::{
    Activation, AnyBackend, Attention, Candidate, Op, Precision, Rope, RopeScaling, TrialResult, Trials,
};

use crate::case::{Case, Draw, Format, affine_formats, attention, steps_at, steps_of};
use crate::{experts, recurrent};

type Cases = fn(&mut Draw) -> Vec<Case>;

const FAMILIES: [(&str, Cases); 27] = [
    ("embed", embed),
    ("matmul::dense", dense_matmul),
    ("matmul::affine", affine_matmul),
    ("matmul::extremes", extreme_matmul),
    ("rms_norm", rms_norm),
    ("rope", rope),
    ("attention::heads", attention_heads),
    ("attention::windows", attention_windows),
    ("attention::rollback", attention_rollback),
    ("attention::extremes", extreme_attention),
    ("silu", |draw| activation(draw, Activation::Silu)),
    ("gelu", |draw| activation(draw, Activation::Gelu)),
    ("gelu_tanh", |draw| activation(draw, Activation::GeluTanh)),
    ("mul", |draw| binary(draw, &Op::Mul)),
    ("add", |draw| binary(draw, &Op::Add)),
    ("attention::soft_cap", capped_attention),
    ("sigmoid", |draw| activation(draw, Activation::Sigmoid)),
    ("scale", |draw| [0.0, 0.71, -0.3].into_iter().flat_map(|by| unary(draw, &Op::Scale(by))).collect()),
    ("soft_cap", |draw| [1.0, 30.0].into_iter().flat_map(|cap| unary(draw, &Op::SoftCap(cap))).collect()),
    ("select", select),
    ("top_k", experts::top_k),
    ("router_weights", experts::router_weights),
    ("expert_matmul", experts::matmul),
    ("weighted_sum", experts::weighted_sum),
    ("conv", recurrent::conv),
    ("gated_delta", recurrent::gated_delta),
    ("gated_delta::extremes", recurrent::extreme_delta),
];

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for (name, cases) in FAMILIES {
        trials.for_each(backends, &format!("ops::{name}"), move |backend| {
            let mut cases = Precision::ALL.into_iter().flat_map(|precision| cases(&mut Draw::new(precision)));
            cases.try_for_each(|case| case.judge(&case.run(&mut *backend)?))
        });
    }
    trials.for_each(backends, "ops::mul::f16_overflow", f16_overflow);
}

/// A backend must not clamp an overflow, and the judge must report it.
fn f16_overflow(backend: &mut AnyBackend) -> TrialResult {
    // 65,504 is the largest f16, and 65,520 is halfway to the next power of two.
    let factors = [[2047.0, 1008.0, -300.0], [32.0, 65.0, 300.0]];
    let factor = |_: &mut Draw, input: usize, (_, column): (usize, usize)| factors[input][column];
    let case = Draw::new(Precision::F16).case_with(Op::Mul, steps_of(&[1]), &[3, 3], factor);
    let output = case.run(backend)?;
    assert_eq!(output.row(0).to_vec(), [65_504.0, f32::INFINITY, f32::NEG_INFINITY], "{case}");
    let fault = case.judge(&output).expect_err("an overflow is a fault").to_string();
    assert!(fault.contains("f16-overflow"), "{fault}");
    Ok(())
}

/// The sizes that are finite in `precision`.
fn held(precision: Precision, sizes: &[f32]) -> Vec<f32> {
    sizes.iter().copied().filter(|&size| precision.round(size).is_finite()).collect()
}

fn packed() -> impl Iterator<Item = (Format, usize)> {
    affine_formats().map(|(bits, group, scales)| (Format::Affine { bits, group, scales }, group))
}

fn embed(draw: &mut Draw) -> Vec<Case> {
    let dense = [1, 33, 1040].into_iter().flat_map(|width| Precision::ALL.map(|p| (Format::Dense(p), width)));
    let mut schedule = steps_of(&[5, 1]);
    schedule.steps[0].tokens = vec![6, 0, 3, 3, 1];
    let tables = dense.chain(packed().map(|(format, group)| (format, 5 * group)));
    let case = |(format, width)| {
        let table = draw.weight(7, width, format);
        draw.case(Op::Embed(table), schedule.clone(), &[])
    };
    tables.map(case).collect()
}

fn matmul(draw: &mut Draw, (outputs, inputs): (usize, usize), format: Format, steps: &[usize]) -> Case {
    let op = draw.matmul(outputs, inputs, format);
    draw.case(op, steps_of(steps), &[inputs])
}

fn dense_matmul(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for format in Precision::ALL.map(Format::Dense) {
        for shape in [(1, 1), (1, 64), (7, 33), (32, 128), (96, 544), (33, 1040), (7, 1041)] {
            cases.push(matmul(draw, shape, format, &[1, 9]));
        }
        cases.push(matmul(draw, (35, 71), format, &[1, 2, 4, 5, 8, 9, 16, 31, 32, 33, 63, 64, 65]));
    }
    cases
}

fn affine_matmul(draw: &mut Draw) -> Vec<Case> {
    // Five shapes against three of each setting, so that no setting keeps one shape.
    let shapes = [(1, 1), (7, 17), (32, 2), (33, 3), (96, 1)].into_iter().cycle();
    let case =
        |((format, group), (outputs, groups))| matmul(draw, (outputs, groups * group), format, &[1, 9]);
    packed().zip(shapes).map(case).collect()
}

fn extreme_matmul(draw: &mut Draw) -> Vec<Case> {
    let four_bits = Format::Affine { bits: 4, group: 32, scales: Precision::F16 };
    // More outputs than 16 bits count, and no multiple of a tile.
    let mut cases = vec![matmul(draw, (73_448, 32), four_bits, &[2])];
    for size in held(draw.precision, &[1e-4, 3e3, 1e6]) {
        for format in [Format::Dense(Precision::F16), four_bits] {
            let op = draw.matmul(8, 544, format);
            cases.push(draw.case_with(op, steps_of(&[33, 1]), &[544], |draw, _, _| draw.value(size)));
        }
    }
    cases
}

fn rms_norm(draw: &mut Draw) -> Vec<Case> {
    let sizes = held(draw.precision, &[1.0, 0.0, 1e-4, 300.0, 6e4, 1e10]);
    let case = |(length, heads)| {
        let op = draw.rms_norm(length);
        // Neighbouring heads differ in size, so a sum that crosses into the next one shows.
        draw.case_with(op, steps_of(&[7, 1]), &[length * heads], |draw, _, (row, column)| {
            draw.value(sizes[(row + column / length) % sizes.len()])
        })
    };
    [(1, 1), (33, 1), (132, 1), (1040, 1), (33, 3), (64, 6), (512, 2)].map(case).into()
}

fn rope(draw: &mut Draw) -> Vec<Case> {
    let yarn = |truncate| RopeScaling::Yarn {
        factor: 4.0,
        beta_slow: 1.0,
        beta_fast: 32.0,
        original_context: 32_768.0,
        truncate,
        attention_factor: 1.1386,
    };
    let llama3 = RopeScaling::Llama3 {
        factor: 8.0,
        low_freq_factor: 1.0,
        high_freq_factor: 4.0,
        original_context: 8192.0,
    };
    let schedule = steps_at([(0, 2), (257, 1), (2049, 1), (4095, 3), (32_767, 3), (131_071, 1)]);
    let mut cases = Vec::new();
    for scaling in
        [RopeScaling::Default, RopeScaling::Linear { factor: 4.0 }, llama3, yarn(true), yarn(false)]
    {
        for (heads, head_dim, theta) in [(1, 2, 1e4), (6, 64, 1e4), (3, 80, 5e5), (2, 512, 1e6)] {
            let op = Op::Rope(Rope::whole(head_dim, theta, scaling.clone()));
            cases.push(draw.case(op, schedule.clone(), &[heads * head_dim]));
        }
    }
    let proportional = Rope::whole(512, 1e6, RopeScaling::Proportional { factor: 2.0, pairs: 64 });
    let partial = |head_dim, rotary_dim| Rope { rotary_dim, ..Rope::whole(head_dim, 1e7, yarn(true)) };
    for rope in [proportional, partial(256, 64), partial(7, 2)] {
        let width = 3 * rope.head_dim;
        cases.push(draw.case(Op::Rope(rope), schedule.clone(), &[width]));
    }
    cases
}

fn attention_heads(draw: &mut Draw) -> Vec<Case> {
    let shapes: [(_, _, _, &[usize]); 6] = [
        (1, 1, 1, &[1, 1]),
        (6, 2, 64, &[33, 1, 2, 29, 1]),
        (3, 3, 80, &[1, 16]),
        (4, 1, 128, &[17, 1]),
        (2, 1, 512, &[17, 1]),
        (2, 2, 10, &[257, 1]),
    ];
    let case = |(heads, kv_heads, head_dim, steps)| {
        let (op, widths) = attention(heads, kv_heads, head_dim, None);
        draw.case(op, steps_of(steps), &widths)
    };
    shapes.map(case).into()
}

fn attention_windows(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for (window, heads) in [(1, 6), (16, 6), (65, 2)] {
        // The window's edge falls between single steps, and then inside one long step.
        for steps in [&[(window - 1).max(1), 1, 1, window][..], &[2 * window + 1]] {
            let (op, widths) = attention(heads, 2, 16, Some(window));
            cases.push(draw.case(op, steps_of(steps), &widths));
        }
    }
    cases
}

fn attention_rollback(draw: &mut Draw) -> Vec<Case> {
    // Drafts of four, of which none, some and all are kept, before and after the window wraps. Then a new prompt.
    let drafts = |from: usize| [(from, 4), (from, 4), (from + 2, 4), (from + 6, 1)];
    let steps = [&[(0, 3)][..], &drafts(3), &[(10, 20)], &drafts(30), &[(0, 1), (1, 2)]].concat();
    let case = |window| {
        let (op, widths) = attention(6, 2, 32, window);
        draw.case(op, steps_at(steps.clone()), &widths)
    };
    [None, Some(16)].map(case).into()
}

fn extreme_attention(draw: &mut Draw) -> Vec<Case> {
    let values: [fn(&mut Draw, usize, _) -> f32; 4] = [
        // Every score is below -50,000, where a finite mask would win.
        |draw, input, _| [100.0, -100.0, 0.0][input] + draw.value(1.0),
        // Scores whose exponentials overflow.
        |draw, input, _| draw.value([20.0, 20.0, 1.0][input]),
        // Values whose plain sum overflows f16.
        |draw, input, _| if input == 2 { 5e4 + draw.value(1e4) } else { draw.value(0.5) },
        // Equal scores.
        |draw, input, _| if input == 0 { 0.0 } else { draw.value(1.0) },
    ];
    let case = |value| {
        let (op, widths) = attention(2, 1, 64, None);
        draw.case_with(op, steps_of(&[17, 1]), &widths, value)
    };
    values.map(case).into()
}

/// Scores far below the cap, near it and far past it.
fn capped_attention(draw: &mut Draw) -> Vec<Case> {
    let case = |size| {
        let op = Attention {
            heads: 2,
            kv_heads: 1,
            head_dim: 64,
            scale: 0.125,
            window: Some(9),
            soft_cap: Some(50.0),
        };
        let value = |draw: &mut Draw, input, _| draw.value(if input == 2 { 1.0 } else { size });
        draw.case_with(Op::Attention(op), steps_of(&[17, 1]), &[128, 64, 64], value)
    };
    [1.0, 10.0, 200.0].map(case).into()
}

fn select(draw: &mut Draw) -> Vec<Case> {
    let columns = [(1, vec![0; 130]), (1041, vec![1040]), (1041, (0..1041).rev().collect())];
    columns.map(|(width, columns)| draw.case(Op::Select(columns.into()), steps_of(&[4, 1]), &[width])).into()
}

fn activation(draw: &mut Draw, function: Activation) -> Vec<Case> {
    unary(draw, &Op::Activation(function))
}

fn unary(draw: &mut Draw, op: &Op) -> Vec<Case> {
    let edges = [0.0, 1e-7, 1e-3, 10.0, 15.0, 20.0, 44.0, 45.0, 88.0, 89.0, 100.0, 65_504.0, 1e6, 1e15];
    let edges = held(draw.precision, &edges);
    let edge = |_: &mut Draw, _, (row, column): (usize, usize)| edges[column] * [1.0, -1.0][row];
    let mut cases = vec![draw.case_with(op.clone(), steps_of(&[2]), &[edges.len()], edge)];
    for (width, size) in [(1, 1.0), (1041, 6.0), (132, 20.0)] {
        cases.push(draw.case_with(op.clone(), steps_of(&[4, 1]), &[width], |draw, _, _| draw.value(size)));
    }
    cases
}

fn binary(draw: &mut Draw, op: &Op) -> Vec<Case> {
    // Products reach nearly the largest number, and in f16 the subnormals.
    let largest = if draw.precision == Precision::F16 { 255.0 } else { 1e19 };
    let sizes = [1.0, 0.0, 1e-4, 30.0, largest];
    let count = sizes.len();
    let case = |width| {
        draw.case_with(op.clone(), steps_of(&[count * count, 1]), &[width; 2], |draw, input, (row, _)| {
            draw.value(sizes[[row, row / count][input] % count])
        })
    };
    [1, 33, 1041].map(case).into()
}
