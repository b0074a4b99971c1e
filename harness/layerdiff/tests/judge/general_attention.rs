//! General attention, general RoPE and the choice of keys, against what transformers computed.

use std::sync::Arc;

use layerdiff::ndarray::{ArcArray2, Axis, array};
use layerdiff::{
    Allow, Attention, ChooseKeys, Cpu, Fault, GeneralAttention, GeneralRope, LongFactors, Op, OpRun,
    Precision, Rope, RopeScaling, Rounding, Schedule, run_op,
};
use layerdiff_model::TensorFile;

use crate::edited::fixture;

/// `fixtures/attention.safetensors`.
struct Vectors(TensorFile);

/// The name of a result, the op that gives it, and the names of the inputs.
type Case = (&'static str, Op, Vec<&'static str>);

impl Vectors {
    fn open() -> Self {
        Self(TensorFile::open(&fixture("../attention.safetensors")).unwrap())
    }

    fn vector(&self, name: &str) -> Arc<[f32]> {
        let tensor = &self.0.tensors[name];
        tensor.precision().unwrap().decode(&tensor.bytes).into()
    }

    fn rows(&self, name: &str) -> ArcArray2<f32> {
        let values = self.vector(name);
        ArcArray2::from_shape_vec((20, values.len() / 20), values.to_vec()).unwrap()
    }

    fn output(&self, (name, ..): &Case, precision: Precision) -> ArcArray2<f32> {
        self.rows(&format!("{name}.{precision}"))
    }

    fn attention(&self) -> Vec<Case> {
        let scale = 8_f64.powf(-0.5);
        let plain = Attention { heads: 6, kv_heads: 2, head_dim: 8, scale, window: None, soft_cap: None };
        let plain = || GeneralAttention::from(&plain);
        let (sinks, slopes) = (Some(self.vector("sinks")), self.vector("slopes"));
        let scaled = slopes.iter().map(|&slope| (f64::from(slope) * scale) as f32).collect();
        let all: [(_, _, &[_]); _] = [
            ("value_dim", GeneralAttention { value_dim: 4, ..plain() }, &["narrow_v"]),
            ("gpt_oss", GeneralAttention { sinks: sinks.clone(), ..plain() }, &["v"]),
            ("granite", GeneralAttention { sinks, ..plain() }, &["v"]),
            ("chunks", GeneralAttention { chunk: Some(7), ..plain() }, &["v"]),
            ("bloom", GeneralAttention { slopes: Some(slopes), ..plain() }, &["v"]),
            ("falcon", GeneralAttention { slopes: Some(scaled), ..plain() }, &["v"]),
            ("inkling", GeneralAttention { distances: Some(3), ..plain() }, &["v", "bias"]),
            ("chosen_keys", GeneralAttention { chosen_keys: Some(6), ..plain() }, &["v", "keys"]),
        ];
        all.map(|(name, op, more)| (name, Op::GeneralAttention(op), [&["q", "k"], more].concat())).into()
    }

    fn rope(&self) -> Vec<Case> {
        let whole = |scaling| GeneralRope::from(&Rope::whole(8, 100.0, scaling));
        let half = Rope { head_dim: 8, rotary_dim: 4, theta: 1e4, scaling: RopeScaling::Default };
        let long = Some(LongFactors { factors: self.vector("long_factor"), from: 16, by_row: false });
        // LongRoPE's amplitude is √(1 + ln(stretch) / ln(original context)).
        let (amplitude, short) = (1.5_f64.sqrt(), RopeScaling::Divided(self.vector("short_factor")));
        let all = [
            ("cohere", GeneralRope { adjacent: true, ..whole(RopeScaling::Default) }),
            ("gptj_at_end", GeneralRope { adjacent: true, first: 4, ..GeneralRope::from(&half) }),
            ("phi3", GeneralRope { long, amplitude, ..whole(short) }),
        ];
        all.map(|(name, op)| (name, Op::GeneralRope(op), vec!["k"])).into()
    }

    fn choices(&self) -> [Case; 2] {
        [("deepseek_v32", 1), ("qwen4", 3)].map(|(name, group)| {
            let op = ChooseKeys { heads: 6, head_dim: 8, count: 6, group };
            (name, Op::ChooseKeys(op), vec!["q", "index_k", "weights"])
        })
    }

    fn with_run<T>(&self, (_, op, inputs): &Case, precision: Precision, with: impl FnOnce(&OpRun) -> T) -> T {
        let (tokens, inputs) =
            (Vec::from_iter(0..20), Vec::from_iter(inputs.iter().map(|name| self.rows(name))));
        with(&OpRun {
            op,
            schedule: &Schedule::consecutive([&tokens[..12], &tokens[12..]]),
            inputs: &inputs,
            precision,
        })
    }

    fn judge(&self, case: &Case, precision: Precision, output: &ArcArray2<f32>) -> Option<Fault> {
        self.with_run(case, precision, |run| run.judge(output, Allow::default()).unwrap())
    }
}

fn causes(fault: Option<Fault>) -> Vec<String> {
    fault.expect("there is a fault").causes.into_iter().map(|cause| cause.id).collect()
}

#[test]
fn transformers_passes_and_a_small_error_does_not() {
    let vectors = Vectors::open();
    for case in [vectors.attention(), vectors.rope()].concat() {
        for (precision, error) in [(Precision::F32, 1e-5), (Precision::F16, 4e-3), (Precision::Bf16, 3e-2)] {
            let (name, output) = (case.0, vectors.output(&case, precision));
            assert_eq!(vectors.judge(&case, precision, &output), None, "{name} in {precision}");
            let wrong = output.map(|y| precision.round(y * (1.0 + error))).into_shared();
            assert!(vectors.judge(&case, precision, &wrong).is_some(), "{name} in {precision}");
        }
    }
}

#[test]
fn the_cpu_backend_gives_what_transformers_does() {
    let vectors = Vectors::open();
    for case in [vectors.attention(), vectors.rope()].concat() {
        let got = vectors.with_run(&case, Precision::F32, |run| run_op(Cpu, run).unwrap());
        let errors = got - vectors.output(&case, Precision::F32);
        assert!(errors.iter().all(|error| error.abs() < 1e-5), "{}: {errors}", case.0);
    }
}

/// What transformers computed for one model is held against the op of another.
#[test]
fn another_models_result_is_named() {
    let vectors = Vectors::open();
    let all = [vectors.attention(), vectors.rope()].concat();
    let find = |name: &str| all.iter().find(|case| case.0 == name).unwrap().clone();
    let changed = |name: &str, change: fn(&mut GeneralAttention)| {
        let mut op = find(name).1.as_attention().unwrap();
        change(&mut op);
        (find(name).0, Op::GeneralAttention(op), find(name).2)
    };
    let split = ("cohere", Op::Rope(Rope::whole(8, 100.0, RopeScaling::Default)), vec!["k"]);
    for (case, cause) in [
        (("falcon", find("bloom").1, find("bloom").2), "attention-alibi-scaled"),
        (changed("chunks", |op| op.sinks = Some([1.0; 6].into())), "attention-sinks-ignored"),
        (changed("gpt_oss", |op| op.chunk = Some(7)), "attention-chunk-ignored"),
        (changed("granite", |op| op.slopes = Some([0.25; 6].into())), "attention-alibi-ignored"),
        (changed("value_dim", |op| op.scale *= 0.5_f64.sqrt()), "attention-scale-of-values"),
        (split, "rope-adjacent-pairs"),
    ] {
        for precision in Precision::ALL {
            let found = causes(vectors.judge(&case, precision, &vectors.output(&case, precision)));
            assert!(found.iter().any(|id| id == cause), "{cause} in {precision}: {found:?}");
        }
    }
}

#[test]
fn a_choice_of_keys_is_right_in_any_order_and_wrong_with_any_other_change() {
    let vectors = Vectors::open();
    for case in vectors.choices() {
        for precision in Precision::ALL {
            let mut ids = vectors.output(&case, precision);
            assert_eq!(vectors.judge(&case, precision, &ids), None, "{} in {precision}", case.0);
            ids.invert_axis(Axis(1));
            assert_eq!(vectors.judge(&case, precision, &ids), None, "{} in {precision}", case.0);
            // Padding, a later key, a repeat, a fraction, and a key that was passed over.
            let row = ids.row(14).to_vec();
            let passed_over = (0..14_u8).map(f32::from).rfind(|key| !row.contains(key)).unwrap();
            let last = row.len() - 1;
            for id in [-1.0, 15.0, row[last - 1], row[last] + 0.5, passed_over, f32::NAN] {
                let mut wrong = ids.clone();
                wrong[[14, last]] = id;
                let position = vectors.judge(&case, precision, &wrong).map(|fault| fault.position);
                assert_eq!(position, Some(14), "{id} in {} in {precision}", case.0);
            }
        }
    }
}

/// The third query's scores are 0, 0 and 1, and the fourth's are 0, 0, 1 and 1 + 2⁻⁵, of which it takes one.
#[test]
fn ties_may_fall_either_way() {
    let judge = |count, precision, ids: ArcArray2<f32>| {
        let (op, ones) =
            (Op::ChooseKeys(ChooseKeys { heads: 1, head_dim: 1, count, group: 1 }), ArcArray2::ones((4, 1)));
        let inputs = [ones.clone(), array![[-1.0], [-2.0], [1.0], [1.031_25]].into(), ones];
        let run = OpRun {
            op: &op,
            schedule: &Schedule::consecutive([&[0, 1, 2, 3][..]]),
            inputs: &inputs,
            precision,
        };
        run.judge(&ids, Allow::default()).unwrap().map(|fault| fault.position)
    };
    let pairs = |third: [f32; 2]| array![[0.0, -1.0], [1.0, 0.0], third, [2.0, 3.0]].into();
    let found = [[2.0, 0.0], [2.0, 1.0], [0.0, 1.0]].map(|third| judge(2, Precision::F32, pairs(third)));
    assert_eq!(found, [None, None, Some(2)]);
    let found =
        Precision::ALL.map(|precision| judge(1, precision, array![[0.0], [1.0], [2.0], [2.0]].into()));
    assert_eq!(found, [Some(3), Some(3), None]);
}

/// Falcon rounds ALiBi to bf16 in an f32 run too, which only shows with slopes or positions that bf16 does not hold.
#[test]
fn alibi_in_bf16_is_named_and_can_be_declared() {
    let (tokens, precision) = (Vec::from_iter(0..300), Precision::F32);
    let plain =
        Attention { heads: 1, kv_heads: 1, head_dim: 16, scale: 0.25, window: Some(8), soft_cap: None };
    let op = Op::GeneralAttention(GeneralAttention { slopes: Some([0.25].into()), ..(&plain).into() });
    let v = crate::healthy::random(300, 16, 1.0, precision, 1).into_shared();
    let output = ArcArray2::from_shape_fn((300, 16), |(row, column)| {
        let weight =
            |key: usize| (f64::from(Precision::Bf16.round(0.25 * key as f32)) - 0.25 * row as f64).exp();
        let sum = |value: &dyn Fn(usize) -> f64| {
            plain.visible(row).map(|key| weight(key) * value(key)).sum::<f64>()
        };
        (sum(&|key| v[[key, column]].into()) / sum(&|_| 1.0)) as f32
    });
    let inputs = [ArcArray2::zeros((300, 16)), v.clone(), v];
    let run = OpRun { op: &op, schedule: &Schedule::consecutive([&tokens[..]]), inputs: &inputs, precision };
    assert!(
        causes(run.judge(&output, Allow::default()).unwrap()).contains(&"attention-alibi-bf16".to_owned())
    );
    assert_eq!(run.judge(&output, Allow::default().with(Rounding::Bf16Weights)).unwrap(), None);
}

#[test]
fn settings_that_do_not_fit_are_refused() {
    let vectors = Vectors::open();
    let attention = vectors.attention()[0].1.as_attention().unwrap();
    let changes: [fn(&mut GeneralAttention); _] = [
        |op| op.kv_heads = 0,
        |op| op.kv_heads = 4,
        |op| op.value_dim = 0,
        |op| op.value_dim = usize::MAX / 4,
        |op| op.chunk = Some(0),
        |op| op.sinks = Some([0.0; 5].into()),
        |op| op.slopes = Some([0.0; 7].into()),
        |op| op.distances = Some(0),
        |op| op.distances = Some(usize::MAX),
        |op| op.chosen_keys = Some(0),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut op = attention.clone();
        change(&mut op);
        let widths = op.input_widths();
        assert_eq!(Op::GeneralAttention(op).output_width(&widths), None, "{index}");
    }
    let rope = vectors.rope()[2].1.as_rope().unwrap();
    let too_few = Some(LongFactors { factors: [1.0].into(), from: 1, by_row: false });
    for (first, long) in [(1, None), (usize::MAX, None), (0, too_few)] {
        assert_eq!(Op::GeneralRope(GeneralRope { first, long, ..rope.clone() }).output_width(&[16]), None);
    }
    for (count, group) in [(0, 1), (4, 0), (4, 5), (usize::MAX, 2)] {
        assert_eq!(
            Op::ChooseKeys(ChooseKeys { heads: 2, head_dim: 4, count, group }).output_width(&[8, 4, 2]),
            None
        );
    }
}
