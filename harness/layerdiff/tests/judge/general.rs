//! Graphs as they are read from a model's own code: their mistakes, the order of their experts, and their names.

use std::path::Path;

use layerdiff::ndarray::Array2;
use layerdiff::{
    Activation, Allow, BackendError, Binary, Cpu, Encoding, Matmul, Mistake, Op, OpRun, Precision, Reduction,
    Schedule, Suite, Trace, Unary, Weight, reference, run_op,
};
use layerdiff_judge::{Findings, Judge, Observer, Settings};
use layerdiff_model::{Block, Graph, Node};

use crate::edited::tensor;

/// Each mistake of the general ops, with a trial that shows it.
pub const MISTAKES: [(&str, &str); 21] = [
    ("position-offset", "position_embed::f32"),
    ("position-restarts", "position_embed::f32"),
    ("lookup-expert-0", "lookup::f32"),
    ("lookup-first-choice", "lookup::f32"),
    ("lookup-by-rank", "lookup::f32"),
    ("lookup-offset", "lookup::f32"),
    ("concat-reversed", "concat"),
    ("where-inverted", "where"),
    ("ids-ignored", "gather"),
    ("scatter-adds", "scatter"),
    ("function-skipped", "unary"),
    ("function-without-one", "unary"),
    ("relu-smooth", "unary"),
    ("floor-truncates", "unary"),
    ("softplus-overflow", "unary"),
    ("operands-swapped", "binary"),
    ("clamp-skipped", "binary"),
    ("comparison-tie", "binary"),
    ("pow-negative-base", "binary"),
    ("reduce-tail-dropped", "reduce"),
    ("reduce-from-zero", "reduce"),
];

#[test]
fn each_mistake_is_named_in_its_trial() {
    for (id, trial) in MISTAKES {
        let suite = Suite::default().only(trial).inject(Mistake::named(id).unwrap()).fail_fast();
        let report = suite.run(Cpu).unwrap();
        assert!(report.runs[0].faults[0].causes.iter().any(|cause| cause.id == id), "{id}: {report}");
    }
}

const WIDTH: usize = 32;
const EXPERTS: usize = 8;
const CHOSEN: usize = 2;

fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| Precision::Bf16.round(rng.f32() - 0.5)).collect()
}

fn matrix(values: &[f32], columns: usize) -> Weight {
    let encoding = Encoding::Dense(Precision::F32, Precision::F32.encode(values).into());
    Weight::new("table.weight", values.len() / columns, columns, encoding).unwrap()
}

fn weight(seed: u64, rows: usize, columns: usize) -> Weight {
    matrix(&random(seed, rows * columns), columns)
}

/// A node as its name, its op and the names of its inputs.
type Line = (&'static str, Op, &'static [&'static str]);

fn graph(lines: Vec<Line>) -> Graph {
    let mut nodes = Vec::<Node>::new();
    for (name, op, inputs) in lines {
        let id = |input: &&str| nodes.iter().position(|node| node.name() == *input).expect(input);
        let inputs = Vec::from_iter(inputs.iter().map(id));
        let width = op.output_width(&Vec::from_iter(inputs.iter().map(|&id| nodes[id].width))).expect(name);
        nodes.push(Node { op, inputs, width, names: vec![name.to_owned()], fed: Vec::new() });
    }
    let blocks = vec![Block { layer: None, nodes: 0..nodes.len() }];
    Graph::new(nodes, blocks, 64)
}

fn schedule() -> Schedule {
    Schedule::consecutive([&Vec::from_iter(0..36)[..], &[36], &[37, 38, 39]])
}

/// Changes what an engine gives for the node with this name.
type Edit<'a> = &'a dyn Fn(&str, &mut Array2<f64>);

/// Runs the `engine`'s graph op by op in `precision`, records `taps`, and judges that against the `model`'s graph.
fn judge(model: &Graph, engine: &Graph, edit: Edit, taps: &[&str], precision: Precision) -> Findings {
    let (schedule, mut values, mut tensors) = (schedule(), Vec::<Array2<f64>>::new(), Vec::new());
    let (tokens, positions) = (Vec::from_iter(0..40), Vec::from_iter(0..40));
    for node in &engine.nodes {
        let inputs = Vec::from_iter(node.inputs.iter().map(|&id| values[id].view()));
        let mut y = reference::run(&node.op, &tokens, &positions, &inputs);
        edit(node.name(), &mut y);
        let rounded = Vec::from_iter(y.iter().map(|&y| precision.round(y as f32)));
        for (step, (_, rows)) in schedule.spans().enumerate().filter(|_| taps.contains(&node.name())) {
            let rows = &rounded[rows.start * node.width..rows.end * node.width];
            tensors.push((step, node.name().to_owned(), tensor(rows, node.width, precision)));
        }
        values.push(y.mapv(|y| precision.round(y as f32).into()));
    }
    let (trace, allow) = (Trace::from_steps(Path::new("engine"), schedule, tensors), Allow::default());
    let observer = Observer::new(model, &trace, allow).unwrap();
    let mut judge = Judge::of_trace(&observer, Settings { precision, allow });
    let observations = (0..model.nodes.len()).map(|id| observer.observe(id, &(0..40)).unwrap());
    judge.block(&model.blocks[0], &(0..40), &Vec::from_iter(observations));
    judge.finish()
}

const AS_IT_IS: Edit = &|_, _| ();

fn assert_right(findings: &Findings, model: &Graph) {
    assert!(findings.faults.is_empty() && findings.gaps.is_empty(), "{findings:#?}");
    assert!(findings.nodes.contains(&model.output()), "{findings:#?}");
}

#[track_caller]
fn assert_cause(findings: &Findings, id: &str, value: Option<f64>) {
    let causes = findings.faults.iter().flat_map(|fault| &fault.causes);
    assert!(
        causes.clone().any(|cause| cause.id == id && cause.value == value),
        "{id}: {:#?}",
        Vec::from_iter(causes)
    );
}

/// The start of a GPT-2 with a ReLU, whose positions start at row `offset`.
fn gpt2(offset: usize, projection: Matmul, activation: Op) -> Graph {
    graph(vec![
        ("wte", Op::Embed(weight(1, 64, WIDTH)), &[]),
        ("wpe", Op::PositionEmbed { table: weight(2, 48, WIDTH), offset }, &[]),
        ("sum", Op::Add, &["wte", "wpe"]),
        ("fc", Op::Matmul(projection), &["sum"]),
        ("act", activation, &["fc"]),
        ("out", Op::Matmul(Matmul { weight: weight(5, WIDTH, WIDTH), bias: None }), &["act"]),
    ])
}

#[test]
fn the_mistakes_of_a_gpt2_port_are_named_through_unrecorded_ops() {
    let (stored, relu) = (random(3, WIDTH * WIDTH), Op::Unary(Unary::Relu));
    let right = Matmul { weight: matrix(&stored, WIDTH), bias: Some(random(4, WIDTH).into()) };
    let transposed = Vec::from_iter((0..stored.len()).map(|at| stored[at % WIDTH * WIDTH + at / WIDTH]));
    let model = gpt2(0, right.clone(), relu.clone());
    for precision in Precision::ALL {
        let judge = |engine: &Graph, edit: Edit, taps: &[&str]| judge(&model, engine, edit, taps, precision);
        assert_right(&judge(&model, AS_IT_IS, &["out"]), &model);
        for taps in [&["wpe", "out"][..], &["out"]] {
            assert_cause(
                &judge(&gpt2(2, right.clone(), relu.clone()), AS_IT_IS, taps),
                "position-offset",
                Some(2.0),
            );
            let restart = |name: &str, y: &mut Array2<f64>| {
                for (row, position) in
                    [(36, 0), (37, 0), (38, 1), (39, 2)].into_iter().filter(|_| name == "wpe")
                {
                    let earlier = y.row(position).to_owned();
                    y.row_mut(row).assign(&earlier);
                }
            };
            assert_cause(&judge(&model, &restart, taps), "position-restarts", None);
        }
        let engine = gpt2(0, Matmul { weight: matrix(&transposed, WIDTH), ..right.clone() }, relu.clone());
        assert_cause(&judge(&engine, AS_IT_IS, &["out"]), "matmul-transposed", None);
        let engine = gpt2(0, Matmul { bias: None, ..right.clone() }, relu.clone());
        assert_cause(&judge(&engine, AS_IT_IS, &["out"]), "matmul-bias", Some(0.0));
        // A ReLU rounds nothing, and must still be searched.
        let findings =
            judge(&gpt2(0, right.clone(), Op::Activation(Activation::Gelu)), AS_IT_IS, &["fc", "out"]);
        assert_cause(&findings, "relu-smooth", None);
        assert_eq!(findings.faults[0].missing_taps, ["act"]);
    }
}

#[test]
fn a_position_past_the_table_is_refused() {
    let op = Op::PositionEmbed { table: weight(1, 41, WIDTH), offset: 2 };
    let run = OpRun { op: &op, schedule: &schedule(), inputs: &[], precision: Precision::F32 };
    assert!(
        matches!(run_op(Cpu, &run), Err(BackendError::InvalidCall(text)) if text.contains("position 39"))
    );
    assert!(run.judge(&Array2::zeros((40, WIDTH)).into(), Allow::default()).is_err());
}

/// A mixture as gpt-oss has it, whose experts are summed by the lines of `sum`.
fn mixture(sum: Vec<Line>) -> Graph {
    let mut lines: Vec<Line> = vec![
        ("x", Op::Embed(weight(1, 64, WIDTH)), &[]),
        ("logits", Op::Matmul(Matmul { weight: weight(2, EXPERTS, WIDTH), bias: None }), &["x"]),
        ("ids", Op::TopK(CHOSEN), &["logits"]),
        ("best", Op::Gather, &["logits", "ids"]),
        ("weights", Op::Softmax, &["best"]),
        ("zeros", Op::Constant([0.0; EXPERTS].into()), &[]),
        ("scores", Op::Scatter, &["zeros", "ids", "weights"]),
        (
            "products",
            Op::ExpertMatmul(weight(3, EXPERTS * WIDTH, WIDTH).row_chunks(WIDTH).into()),
            &["x", "ids"],
        ),
        ("biases", Op::Lookup(weight(4, EXPERTS, WIDTH)), &["ids"]),
        ("results", Op::Add, &["products", "biases"]),
    ];
    lines.extend(sum);
    lines.push(("out", Op::Add, &["sum", "x"]));
    graph(lines)
}

#[test]
fn a_mixture_is_judged_in_any_order_of_its_experts_with_or_without_their_ids() {
    let by_column = (0..CHOSEN * WIDTH).map(|at| at % CHOSEN * WIDTH + at / CHOSEN);
    let sums: [Vec<Line>; 2] = [
        vec![("sum", Op::WeightedSum, &["results", "weights"])],
        vec![
            ("repeated", Op::Select((0..CHOSEN * WIDTH).map(|at| at / WIDTH).collect()), &["weights"]),
            ("terms", Op::Mul, &["results", "repeated"]),
            ("by_column", Op::Select(by_column.collect()), &["terms"]),
            ("sum", Op::Reduce { function: Reduction::Sum, run: CHOSEN }, &["by_column"]),
        ],
    ];
    let reversed = |name: &str, y: &mut Array2<f64>| {
        y.outer_iter_mut().filter(|_| name == "ids").for_each(|mut ids| ids.swap(0, 1));
    };
    for model in sums.map(mixture) {
        let id = |name: &str| model.nodes.iter().position(|node| node.name() == name).unwrap();
        for has_ids in [true, false] {
            let taps = ["ids", "logits", "weights", "scores", "results", "sum", "out"];
            let taps = &taps[usize::from(!has_ids)..];
            let findings = judge(&model, &model, &reversed, taps, Precision::F32);
            assert_right(&findings, &model);
            let is_judged =
                ["scores", "sum", "weights", "results"].map(|name| findings.nodes.contains(&id(name)));
            assert_eq!(is_judged, [true, true, has_ids, has_ids]);

            let first_bias = |name: &str, y: &mut Array2<f64>| {
                let first = random(4, WIDTH);
                y.indexed_iter_mut()
                    .filter(|_| name == "biases")
                    .for_each(|((_, at), y)| *y = first[at % WIDTH].into());
            };
            assert_cause(&judge(&model, &model, &first_bias, taps, Precision::F32), "lookup-expert-0", None);
        }
    }
}

/// Llama 4 runs every expert, on zeros for the tokens that did not choose it. `load` gives each stack as the engine has it.
fn llama4(load: fn(Vec<f32>) -> Vec<f32>) -> Graph {
    let stack = |seed| {
        Op::ExpertMatmul(matrix(&load(random(seed, EXPERTS * WIDTH * WIDTH)), WIDTH).row_chunks(WIDTH).into())
    };
    let columns = |column: fn(usize) -> usize| Op::Select((0..EXPERTS * WIDTH).map(column).collect());
    graph(vec![
        ("x", Op::Embed(weight(1, 64, WIDTH)), &[]),
        ("logits", Op::Matmul(Matmul { weight: weight(2, EXPERTS, WIDTH), bias: None }), &["x"]),
        ("ids", Op::TopK(1), &["logits"]),
        ("best", Op::Gather, &["logits", "ids"]),
        ("masked", Op::Constant([-32768.0; EXPERTS].into()), &[]),
        ("placed", Op::Scatter, &["masked", "ids", "best"]),
        ("scores", Op::Activation(Activation::Sigmoid), &["placed"]),
        ("repeated_scores", columns(|at| at / WIDTH), &["scores"]),
        ("repeated", columns(|at| at % WIDTH), &["x"]),
        ("routed", Op::Binary(Binary::Mul), &["repeated", "repeated_scores"]),
        ("all", Op::ExpertIds((0..EXPERTS).collect()), &[]),
        ("up", stack(3), &["routed", "all"]),
        ("act", Op::Activation(Activation::Silu), &["up"]),
        ("out", stack(4), &["act", "all"]),
    ])
}

#[test]
fn wrong_experts_are_found_through_two_products() {
    let model = llama4(|stack| stack);
    let wrapped = llama4(|stack| (0..stack.len()).map(|at| stack[at % (stack.len() * 4 / 5)]).collect());
    let third_negated = llama4(|mut stack| {
        stack[2 * WIDTH * WIDTH..3 * WIDTH * WIDTH].iter_mut().for_each(|weight| *weight = -*weight);
        stack
    });
    for precision in Precision::ALL {
        let judge = |engine: &Graph, edit: Edit| judge(&model, engine, edit, &["routed", "out"], precision);
        assert!(judge(&model, AS_IT_IS).faults.is_empty());
        assert_cause(&judge(&wrapped, AS_IT_IS), "last-experts", Some(6.0));
        assert_cause(&judge(&third_negated, AS_IT_IS), "one-expert", Some(2.0));
        // A fault that follows the position is no expert's.
        let late = |name: &str, y: &mut Array2<f64>| {
            y.outer_iter_mut().skip(30).filter(|_| name == "up").for_each(|mut y| y.mapv_inplace(f64::abs));
        };
        assert_eq!(judge(&model, &late).faults[0].causes, []);
    }
}

/// transformers scales inside the embedding's module, and MLX after it. A graph may have either's names.
#[test]
fn an_embedding_is_judged_whether_or_not_its_module_scales_it() {
    for factor in [12.0, 0.1, -3.0] {
        let scaled = |plain: &'static [&'static str], scaled: &'static [&'static str]| {
            graph(vec![
                (plain[0], Op::Embed(weight(1, 64, WIDTH)), &[]),
                (scaled[0], Op::Scale(factor), plain),
                ("out", Op::Activation(Activation::Silu), scaled),
            ])
        };
        let graphs = [scaled(&["table"], &["layer:in"]), scaled(&["rows"], &["table"])];
        for (model, engine) in
            [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(model, engine)| (&graphs[model], &graphs[engine]))
        {
            assert_right(&judge(model, engine, AS_IT_IS, &["table", "out"], Precision::F32), model);
            let too_large = |name: &str, y: &mut Array2<f64>| *y *= if name == "table" { 1.05 } else { 1.0 };
            assert_eq!(
                judge(model, engine, &too_large, &["table", "out"], Precision::F32).faults[0].tap,
                "table"
            );
        }
    }
}
