//! The ops within a token as torch and MLX compute them, alone and in chains of which only the end is recorded.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use layerdiff::ndarray::ArcArray2;
use layerdiff::{Allow, Op, Precision, Schedule, Weight};
use layerdiff_core::FieldSource;
use layerdiff_judge::{Findings, Judge, Observation, Settings};
use layerdiff_model::{Block, Graph, Node, TensorFile};
use layerdiff_trace::Recorded;

/// The settings on one line of a chain. `fixtures/scripts/chain_vectors.py` has the format.
struct Line<'a>(BTreeMap<&'a str, &'a str>);

impl FieldSource for Line<'_> {
    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key).map(|&text| text.to_owned())
    }

    fn shape(&self, _: &str) -> Option<Vec<usize>> {
        None
    }

    fn floats(&self, key: &str) -> Result<Arc<[f32]>, String> {
        let parts = self.0[key].split(',').map(|part| part.split_once('*').unwrap_or((part, "1")));
        Ok(parts.flat_map(|(value, count)| vec![value.parse().unwrap(); count.parse().unwrap()]).collect())
    }

    fn indices(&self, key: &str) -> Result<Arc<[usize]>, String> {
        Ok(self.floats(key)?.iter().map(|&index| index as usize).collect())
    }

    fn matrix(&self, key: &str) -> Result<Weight, String> {
        Err(self.invalid(key))
    }

    fn invalid(&self, key: &str) -> String {
        key.to_owned()
    }
}

struct Chain<'a> {
    name: &'a str,
    file: &'a TensorFile,
    graph: Graph,
}

impl<'a> Chain<'a> {
    fn all(file: &'a TensorFile) -> impl Iterator<Item = Self> {
        file.metadata.iter().map(move |(name, text)| {
            let mut nodes = Vec::<Node>::new();
            for line in text.lines() {
                let [own, op, rest @ ..] = &Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
                let settings = Line(rest.iter().filter_map(|word| word.split_once('=')).collect());
                let op = match settings.text("width") {
                    Some(width) => Op::Input { width: width.parse().unwrap() },
                    None => Op::from_fields(op, &settings).unwrap(),
                };
                let inputs = Vec::from_iter(
                    rest.iter().filter_map(|&word| nodes.iter().position(|node| node.name() == word)),
                );
                let width =
                    op.output_width(&Vec::from_iter(inputs.iter().map(|&id| nodes[id].width))).expect(line);
                nodes.push(Node { op, inputs, width, names: vec![(*own).to_owned()], fed: Vec::new() });
            }
            let blocks = vec![Block { layer: None, nodes: 0..nodes.len() }];
            Self { name, file, graph: Graph::new(nodes, blocks, 0) }
        })
    }

    fn tensor(&self, key: &str) -> ArcArray2<f32> {
        let tensor = &self.file.tensors[&format!("{}/{key}", self.name)];
        let values = tensor.precision().unwrap().decode(&tensor.bytes);
        ArcArray2::from_shape_vec((tensor.shape[0], tensor.shape[1]), values).unwrap()
    }

    /// Each library's result in each type. A compiled model runs a whole chain in f32, and rounds only its end.
    fn runs(&self) -> Vec<(String, Precision, ArcArray2<f32>)> {
        let mut runs = Vec::new();
        for precision in Precision::ALL {
            let fused = self.tensor("torch/f32").mapv_into(|y| precision.round(y));
            let [torch, mlx] = ["torch", "mlx"].map(|library| self.tensor(&format!("{library}/{precision}")));
            for (library, y) in [("torch", torch), ("mlx", mlx), ("one kernel", fused)] {
                runs.push((format!("{} in {library}, {precision}", self.name), precision, y));
            }
        }
        runs
    }

    fn judge(&self, y: &ArcArray2<f32>, precision: Precision) -> Findings {
        let recorded = |node: &Node, values: ArcArray2<f32>| Recorded {
            name: node.name().to_owned(),
            precision,
            values,
            present: vec![true; y.nrows()],
        };
        let observation = |node: &Node| match node.op {
            Op::Input { .. } => Observation::given(recorded(node, self.tensor(node.name()))),
            _ if node.name() == "y" => recorded(node, y.clone()).into(),
            _ => Observation::fused(),
        };
        let schedule = Schedule::consecutive([&Vec::from_iter(0..y.nrows() as u32)[..]]);
        let mut judge = Judge::new(&self.graph, &schedule, Settings { precision, allow: Allow::default() });
        let observations = Vec::from_iter(self.graph.nodes.iter().map(observation));
        judge.block(&self.graph.blocks[0], &(0..y.nrows()), &observations);
        judge.finish()
    }
}

fn fixture() -> TensorFile {
    TensorFile::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/chains.safetensors"))
        .unwrap()
}

#[test]
fn torch_and_mlx_pass_in_every_type() {
    let (file, mut alarms) = (fixture(), Vec::new());
    assert_eq!(Chain::all(&file).count(), 42);
    for chain in Chain::all(&file) {
        for (name, precision, y) in chain.runs() {
            let Findings { faults, gaps, .. } = chain.judge(&y, precision);
            alarms.extend(faults.iter().map(|fault| format!("{name}: {:?}, {}", fault.worst, fault.pattern)));
            alarms.extend(gaps.iter().map(|gap| format!("{name}: {gap:?}")));
        }
    }
    assert!(alarms.is_empty(), "{alarms:#?}");
}

/// The errors are 5% in bf16 and 1% in the finer types, once as a factor and once with alternating signs.
#[test]
fn a_small_error_at_the_end_of_a_chain_shows() {
    let (file, mut missed) = (fixture(), Vec::new());
    for chain in Chain::all(&file) {
        for (name, precision, y) in chain.runs().into_iter().step_by(3) {
            let error = if precision == Precision::Bf16 { 0.05 } else { 0.01 };
            for signs in [[1.0, 1.0], [1.0, -1.0]] {
                let wrong = ArcArray2::from_shape_fn(y.dim(), |(row, column)| {
                    precision.round(y[[row, column]] * (1.0 + error * signs[(row + column) % 2]))
                });
                missed.extend(
                    chain.judge(&wrong, precision).faults.is_empty().then(|| format!("{name}, {signs:?}")),
                );
            }
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

/// Otherwise the chains at an edge would pass whatever the judge does there.
#[test]
fn the_libraries_do_fall_on_both_sides_of_an_edge() {
    let file = fixture();
    for chain in Chain::all(&file).filter(|chain| chain.name.ends_with("at its edge")) {
        let runs = chain.runs();
        let is_tipped = |y: &ArcArray2<f32>| y.column(0) != runs[0].2.column(0);
        assert!(runs.iter().any(|(_, _, y)| is_tipped(y)), "{}", chain.name);
    }
}
