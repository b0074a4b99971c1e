//! A checkpoint's tensors and settings, under names that another checkpoint of the same model shares.

use layerdiff_core::{Encoding, Factors, Field, Op, Precision, Weight};
use layerdiff_cpu::fast::dequantize;
use layerdiff_model::{Graph, Model, ModelError, Node, Stored, canonical_path, split_layer};
use ndarray::{Array2, Axis};

use crate::Error;

/// The keys of the settings that are not compared, as a change in one is already a change in the shape of a weight.
const SHOWN_BY_SHAPES: [&str; 5] = ["heads", "head_dim", "key_heads", "key_dim", "value_dim"];

/// A weight, in transformers' order of columns.
pub(super) struct Matrix {
    pub weight: Weight,
    /// Where each column is stored, if not in its place.
    columns: Option<Vec<usize>>,
    /// What multiplies each row, as a `.scale` in GGUF does, or one factor for all rows.
    scales: Vec<f32>,
}

impl Matrix {
    pub fn first_rows(&self, rows: usize) -> Self {
        Self {
            weight: self.weight.block(0, rows),
            columns: self.columns.clone(),
            scales: self.scales.clone(),
        }
    }

    /// The values of a block of the weight's rows, which starts at row `first`.
    pub fn values(&self, block: &Weight, first: usize) -> Array2<f32> {
        let mut stored = dequantize(block);
        for (mut values, row) in stored.outer_iter_mut().zip(first..) {
            values *= self.scales[row % self.scales.len()];
        }
        self.columns.as_ref().map(|columns| stored.select(Axis(1), columns)).unwrap_or(stored)
    }
}

impl From<Weight> for Matrix {
    fn from(weight: Weight) -> Self {
        Self { weight, columns: None, scales: vec![1.0] }
    }
}

pub(super) enum Item {
    Matrix(Matrix),
    /// Values that the graph holds widened, so that their stored type is not known.
    Vector(Matrix),
    Setting(Vec<f64>),
    /// A value in the config of a family without a graph. Another config may leave it to its default.
    Stated(serde_json::Value),
    /// A tensor of integers, which only its own library can decode.
    Undecodable,
}

pub(super) type Contents = Vec<(String, Item)>;

/// Through their graphs, which undo each file format's layout. By stored name if a family has none.
pub(super) fn of_both(models: [&str; 2]) -> Result<[Contents; 2], Error> {
    let [first, second] = models.map(Model::open);
    if [&first, &second].iter().any(|model| model.as_ref().is_err_and(has_no_graph)) {
        let item = |weight: Weight| (canonical_path(weight.name()), Item::Matrix(weight.into()));
        let stored = |model| {
            let Stored { weights, others, settings } = Stored::open(model)?;
            let settings = settings.into_iter().filter(|(key, _)| !is_bookkeeping(key));
            let rest = settings.map(|(key, value)| (key, Item::Stated(value)));
            let rest = rest.chain(others.into_iter().map(|name| (name, Item::Undecodable)));
            Ok::<_, Error>(weights.into_iter().map(|each| item(each.weight)).chain(rest).collect())
        };
        return Ok([stored(models[0])?, stored(models[1])?]);
    }
    Ok([of_graph(first?.graph()), of_graph(second?.graph())])
}

/// Whether a config's key is known to leave the arithmetic as it is, or to show in the tensors.
fn is_bookkeeping(key: &str) -> bool {
    const PARTS: [&str; 13] = [
        "quantization",
        "_token_id",
        "version",
        "dtype",
        "name_or_path",
        "architectures",
        "auto_map",
        "use_cache",
        "dropout",
        "pdrop",
        "initializer",
        "output_router_logits",
        "vocab_size",
    ];
    PARTS.iter().any(|part| key.contains(part))
}

fn has_no_graph(error: &ModelError) -> bool {
    error.is_unknown_family()
        || matches!(error, ModelError::Unsupported { key, .. } if key == "general.architecture")
}

/// The factor that each expert's weight has, if `node` gives the experts' results. llama.cpp's converter stores the
/// scale of an NVFP4 matrix in that factor, so only their product is the same in both checkpoints.
fn factors_of_results<'a>(graph: &'a Graph, node: &Node) -> Option<&'a [f32]> {
    let sums = graph.nodes.iter().filter(|sum| matches!(sum.op, Op::WeightedSum));
    let mut inputs = sums.map(|sum| Vec::from_iter(sum.inputs.iter().map(|&input| &graph.nodes[input])));
    let inputs = inputs.find(|inputs| inputs.iter().any(|input| input.name() == node.name()))?;
    inputs.into_iter().find_map(|input| match &input.op {
        Op::Rescale(Factors::Experts(factors)) if input.name() != node.name() => Some(&factors[..]),
        _ => None,
    })
}

fn of_graph(graph: &Graph) -> Contents {
    let layers = graph.blocks.iter().filter(|block| block.layer.is_some()).count();
    let mut contents = vec![("the number of layers".to_owned(), Item::Setting(vec![layers as f64]))];
    let mut nodes = graph.nodes.iter().peekable();
    while let Some(node) = nodes.next() {
        // The op after an unscaled product applies the scale of its matrices, and has the name of their module.
        let is_unscaled =
            matches!(node.op, Op::Matmul(_) | Op::ExpertMatmul(_)) && node.name().ends_with(".unscaled");
        let module = nodes.next_if(|next| is_unscaled && matches!(next.op, Op::Scale(_) | Op::Rescale(_)));
        let scales = |expert: usize| match module.map(|module| &module.op) {
            Some(Op::Scale(scale)) => vec![*scale as f32],
            Some(Op::Rescale(Factors::Columns(scales))) => scales.to_vec(),
            Some(Op::Rescale(Factors::Experts(scales))) => vec![scales[expert]],
            _ => vec![1.0],
        };
        let name = module.unwrap_or(node).name();
        let mut add = |part: &str, item: Item| contents.push((format!("{name}{part}"), item));
        let one = |value: f64| Item::Setting(vec![value]);
        let vector = |values: &[f32]| {
            let encoding = Encoding::Dense(Precision::F32, Precision::F32.encode(values).into());
            Weight::new(node.name(), 1, values.len(), encoding)
                .map_or(Item::Setting(Vec::new()), |weight| Item::Vector(weight.into()))
        };
        match &node.op {
            Op::Matmul(op) => {
                // A projection whose columns are stored in another order has its inputs put in that order.
                let input = &graph.nodes[node.inputs[0]];
                let columns = match &input.op {
                    Op::Select(inputs) if input.name().starts_with(name) => {
                        let mut columns = Vec::from_iter(0..inputs.len());
                        columns.sort_by_key(|&column| inputs[column]);
                        Some(columns)
                    }
                    _ => None,
                };
                add("", Item::Matrix(Matrix { weight: op.weight.clone(), columns, scales: scales(0) }));
                add(" (number of biases)", one(op.bias.as_ref().map_or(0, |bias| bias.len()) as f64));
                op.bias.iter().for_each(|bias| {
                    add(
                        " (bias)",
                        vector(&Vec::from_iter(
                            bias.iter().zip(scales(0).iter().cycle()).map(|(value, scale)| value * scale),
                        )),
                    )
                });
            }
            Op::ExpertMatmul(experts) => {
                add(" (number of experts)", one(experts.len() as f64));
                let factors = factors_of_results(graph, module.unwrap_or(node));
                let scales = |index| {
                    scales(index).iter().map(|scale| scale * factors.map_or(1.0, |all| all[index])).collect()
                };
                for (index, weight) in experts.iter().enumerate() {
                    add(
                        &format!(" (expert {index})"),
                        Item::Matrix(Matrix { scales: scales(index), ..weight.clone().into() }),
                    );
                }
            }
            // Formats state one scaling in different ways, so only what follows from it is compared.
            Op::Rope(op) => {
                add(" (frequencies, from theta and its scaling)", Item::Setting(op.frequencies()));
                add(" (attention factor)", one(op.amplitude()));
            }
            Op::Activation(kind) => add(" (kind of activation)", one(f64::from(*kind as u8))),
            // A layer's last factor is a weight, and is rounded as weights are.
            Op::Scale(scalar) if matches!(split_layer(node.name()), Some((_, _, ""))) => {
                add(" (layer_scalar)", vector(&[*scalar as f32]))
            }
            // These are compared as part of the experts' last matrices.
            Op::Rescale(Factors::Experts(_)) => {}
            op => {
                for (key, field) in op.fields().into_iter().filter(|(key, _)| !SHOWN_BY_SHAPES.contains(key))
                {
                    let part = if key == "weight" { String::new() } else { format!(" ({key})") };
                    match field {
                        Field::Unset => add(&part, one(0.0)),
                        Field::Count(count) => add(&part, one(count as f64)),
                        Field::Number(number) => add(&part, one(number)),
                        Field::Flag(flag) => add(&part, one(u8::from(flag).into())),
                        Field::Word(word) => add(&part, Item::Stated(word.into())),
                        Field::Floats { values, .. } => add(&part, vector(&values)),
                        Field::Derived(values) => add(&part, Item::Setting(values)),
                        // Indices only undo the order in which a format stores columns.
                        Field::Indices(_) => {}
                        Field::Matrix(weight) => add(&part, Item::Matrix(weight.into())),
                        Field::Matrices(all) => all.iter().zip(0..).for_each(|(weight, index)| {
                            add(&format!(" ({key} {index})"), Item::Matrix(weight.clone().into()));
                        }),
                    }
                }
            }
        }
    }
    contents
}
