//! The verdict does not depend on how the caller's arrays lie in memory.

use layerdiff::{
    Activation, Allow, Attention, Encoding, Fault, Matmul, Op, OpRun, Precision, RmsNorm, Rounding, Schedule,
    Weight,
};
use layerdiff_cpu::reference;
use layerdiff_judge::{Judge, Observation, Settings};
use layerdiff_model::{Block, Graph, Node};
use layerdiff_trace::Recorded;
use ndarray::{ArcArray2, Axis, ShapeBuilder, s};

const ROWS: usize = 9;
const WIDTH: usize = 32;
type Relayout = fn(&ArcArray2<f32>) -> ArcArray2<f32>;

/// The same values by columns, in every other column of a wider array, and with both axes reversed.
const LAYOUTS: [Relayout; 3] = [
    |x| ArcArray2::from_shape_fn(x.dim().f(), |at| x[at]),
    |x| ArcArray2::from_shape_fn((ROWS, 2 * WIDTH), |(row, at)| x[[row, at / 2]]).slice_move(s![.., ..;2]),
    |x| {
        ArcArray2::from_shape_fn(x.dim(), |(row, at)| x[[ROWS - 1 - row, WIDTH - 1 - at]])
            .slice_move(s![..;-1, ..;-1])
    },
];

/// The faults that the judge finds in one op on its own, and in a graph of that op.
fn faults(op: &Op, inputs: &[ArcArray2<f32>], output: &ArcArray2<f32>, allow: Allow) -> [Option<Fault>; 2] {
    let (schedule, precision) =
        (Schedule::consecutive([&Vec::from_iter(0..ROWS as u32)[..]]), Precision::F32);
    let alone = OpRun { op, schedule: &schedule, inputs, precision }.judge(output, allow).unwrap();

    let node = |op, inputs| Node { op, inputs, width: WIDTH, names: vec!["x".to_owned()], fed: Vec::new() };
    let mut nodes = vec![node(Op::Input { width: WIDTH }, Vec::new()); inputs.len()];
    nodes.push(node(op.clone(), (0..inputs.len()).collect()));
    let graph = Graph::new(nodes, vec![Block { layer: None, nodes: 0..inputs.len() + 1 }], 0);
    let recorded = |values: &ArcArray2<f32>| Recorded {
        name: "x".to_owned(),
        precision,
        values: values.clone(),
        present: vec![true; ROWS],
    };
    let given = inputs.iter().map(|x| Observation::given(recorded(x)));
    let mut judge = Judge::new(&graph, &schedule, Settings { precision, allow });
    judge.block(&graph.blocks[0], &(0..ROWS), &Vec::from_iter(given.chain([recorded(output).into()])));
    let mut findings = judge.finish();
    assert_eq!(findings.gaps, []);
    [alone, findings.faults.pop()]
        .map(|fault| fault.map(|fault| Fault { reproducer: None, picture: None, ..fault }))
}

#[test]
fn transposed_and_strided_arrays_get_the_same_verdict() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |rows| ArcArray2::from_shape_simple_fn((rows, WIDTH), || 2.0 * rng.f32() - 1.0);
    let bytes = Precision::F32.encode(random(WIDTH).as_slice().unwrap()).into();
    let weight = Weight::new("w", WIDTH, WIDTH, Encoding::Dense(Precision::F32, bytes)).unwrap();
    let attention =
        Attention { heads: 2, kv_heads: 2, head_dim: 16, scale: 0.25, window: None, soft_cap: None };
    let ops = [
        (Op::Matmul(Matmul { weight, bias: None }), 1),
        (Op::RmsNorm(RmsNorm { weight: [1.5; WIDTH].into(), eps: 1e-5 }), 1),
        (Op::Activation(Activation::Silu), 1),
        (Op::Add, 2),
        (Op::Attention(attention), 3),
    ];
    for (op, count) in ops {
        let inputs = Vec::from_iter((0..count).map(|_| random(ROWS)));
        let wide = Vec::from_iter(inputs.iter().map(|x| x.mapv(f64::from)));
        let views = Vec::from_iter(wide.iter().map(|x| x.view()));
        let right = reference::run(&op, &[0; ROWS], &Vec::from_iter(0..ROWS), &views)
            .mapv(|y| y as f32)
            .into_shared();
        let mut wrong = right.clone();
        wrong.index_axis_mut(Axis(0), 5)[7] += 0.5;
        for allow in [Allow::default(), Allow::from_iter([Rounding::F16Activations])] {
            for (output, is_wrong) in [(&right, false), (&wrong, true)] {
                let expected = faults(&op, &inputs, output, allow);
                assert!(expected.iter().all(|fault| fault.is_some() == is_wrong), "{}", op.name());
                for relayout in LAYOUTS {
                    let (inputs, output) = (Vec::from_iter(inputs.iter().map(relayout)), relayout(output));
                    assert!(!output.is_standard_layout());
                    assert_eq!(faults(&op, &inputs, &output, allow), expected, "{}", op.name());
                }
            }
        }
    }
}
