//! A checkpoint's tensors and settings, under names that another checkpoint of the same model shares.

use std::path::Path;

use layerdiff_core::{Encoding, Factors, Field, Matmul, Op, Precision, Weight};
use layerdiff_cpu::fast::dequantize;
use layerdiff_model::{
    Graph, Model, ModelError, Node, Stored, UNSCALED, canonical_path, is_bookkeeping, split_layer,
};
use ndarray::{Array2, Axis};

use crate::Error;

/// The keys of the settings that are not compared, as a change in one is already a change in the shape of a weight.
const SHOWN_BY_SHAPES: [&str; 5] = ["heads", "head_dim", "key_heads", "key_dim", "value_dim"];

/// A weight with the scales that are stored apart from it, in transformers' order of columns.
#[derive(Clone)]
pub(super) struct ScaledWeight {
    pub weight: Weight,
    /// Where each column is stored, if not in its place.
    columns: Option<Vec<usize>>,
    /// What multiplies each row, as a `.scale` in GGUF does, or one factor for all rows.
    scales: Vec<f32>,
}

impl ScaledWeight {
    fn plain(weight: Weight) -> Self {
        Self { weight, columns: None, scales: vec![1.0] }
    }

    /// The transpose of a matrix that was [matched by name](Parameter::Tensor), and so has no scales apart from it.
    pub fn transposed(&self) -> Self {
        Self::plain(self.weight.transposed())
    }

    pub fn first_rows(&self, rows: usize) -> Self {
        Self { weight: self.weight.row_range(0, rows), ..self.clone() }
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

/// One tensor or setting of a checkpoint.
pub(super) enum Parameter {
    Matrix(ScaledWeight),
    /// A tensor of a family without a graph, so that nothing says which of its axes are inputs.
    Tensor(ScaledWeight),
    /// Values that the graph holds widened, so that their stored type is not known.
    Vector(ScaledWeight),
    Setting(Vec<f64>),
    /// A value in the config of a family without a graph. Another config may leave it to its default.
    Stated(serde_json::Value),
    /// A tensor of integers, which only its own library can decode.
    Undecodable,
}

impl Parameter {
    fn number(value: f64) -> Self {
        Self::Setting(vec![value])
    }

    fn vector(values: &[f32]) -> Self {
        let encoding = Encoding::Dense(Precision::F32, Precision::F32.encode(values).into());
        let weight = Weight::new("vector", 1, values.len(), encoding);
        weight.map_or(Self::Setting(Vec::new()), |weight| Self::Vector(ScaledWeight::plain(weight)))
    }

    /// A field of an op, unless it is not compared.
    fn of(field: Field) -> Option<Self> {
        Some(match field {
            Field::Unset => Self::number(0.0),
            Field::Count(count) => Self::number(count as f64),
            Field::Number(number) => Self::number(number),
            Field::Flag(flag) => Self::number(u8::from(flag).into()),
            Field::Word(word) => Self::Stated(word.into()),
            Field::Text(text) => Self::Stated(text.into()),
            Field::Floats { values, .. } => Self::vector(&values),
            Field::Derived(values) => Self::Setting(values),
            Field::Matrix(weight) => Self::Matrix(ScaledWeight::plain(weight)),
            // Experts are compared one by one, with their scales. Any other list must not pass unseen.
            Field::Matrices(_) => Self::Undecodable,
            // Indices only undo the order in which a format stores columns.
            Field::Indices(_) => return None,
        })
    }
}

pub(super) type Contents = Vec<(String, Parameter)>;

/// Through their graphs, which undo each file format's layout. By stored name if a family has none.
///
/// It also gives the names of the gaps in the `graph` that a file gives both.
pub(super) fn of_both(
    models: [&str; 2],
    graph: Option<&Path>,
) -> Result<([Contents; 2], Vec<String>), Error> {
    let [first, second] =
        models.map(|model| graph.map_or_else(|| Model::open(model), |file| Model::with_graph(model, file)));
    if [&first, &second].iter().any(|model| model.as_ref().is_err_and(has_no_graph)) {
        return Ok(([of_stored(Stored::open(models[0])?), of_stored(Stored::open(models[1])?)], Vec::new()));
    }
    let (first, second) = (first?, second?);
    let gaps = first.graph().gaps.keys().map(|&id| first.graph().nodes[id].name().to_owned()).collect();
    Ok(([of_graph(first.graph()), of_graph(second.graph())], gaps))
}

fn of_stored(Stored { weights, others, settings }: Stored) -> Contents {
    let matrix =
        |weight: Weight| (canonical_path(weight.name()), Parameter::Tensor(ScaledWeight::plain(weight)));
    let mut contents = Vec::from_iter(weights.into_iter().map(|each| matrix(each.weight)));
    let settings = settings.into_iter().filter(|(key, _)| !is_bookkeeping(key));
    contents.extend(settings.map(|(key, value)| (key, Parameter::Stated(value))));
    contents.extend(others.into_iter().map(|name| (name, Parameter::Undecodable)));
    contents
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

/// Where each column of a projection is stored. If that is another order, `input` puts its inputs in that order.
fn stored_columns(input: &Node, projection: &str) -> Option<Vec<usize>> {
    let Op::Select(inputs) = &input.op else { return None };
    let mut columns = Vec::from_iter(0..inputs.len());
    columns.sort_by_key(|&column| inputs[column]);
    input.name().starts_with(projection).then_some(columns)
}

fn of_graph(graph: &Graph) -> Contents {
    let layers = graph.layers();
    let mut contents = vec![("the number of layers".to_owned(), Parameter::number(layers as f64))];
    let mut nodes = graph.nodes.iter().peekable();
    while let Some(node) = nodes.next() {
        // The op after an unscaled product applies the scale of its matrices, and has the name of their module.
        let is_unscaled = node.op.is_matmul() && node.name().ends_with(UNSCALED);
        let scaling = nodes.next_if(|next| is_unscaled && matches!(next.op, Op::Scale(_) | Op::Rescale(_)));
        let module = scaling.unwrap_or(node);
        let scales = |expert: usize| match scaling.map(|scaling| &scaling.op) {
            Some(Op::Scale(scale)) => vec![*scale as f32],
            Some(Op::Rescale(Factors::Columns(scales))) => scales.to_vec(),
            Some(Op::Rescale(Factors::Experts(scales))) => vec![scales[expert]],
            _ => vec![1.0],
        };
        let mut add = |part: &str, parameter| {
            let suffix = if part == "weight" { String::new() } else { format!(" ({part})") };
            contents.push((format!("{}{suffix}", module.name()), parameter));
        };
        match &node.op {
            Op::Matmul(Matmul { weight, bias }) => {
                let columns = stored_columns(&graph.nodes[node.inputs[0]], module.name());
                let matrix = ScaledWeight { weight: weight.clone(), columns, scales: scales(0) };
                add("weight", Parameter::Matrix(matrix));
                add("number of biases", Parameter::number(bias.as_ref().map_or(0, |bias| bias.len()) as f64));
                if let Some(bias) = bias {
                    let scaled = bias.iter().zip(scales(0).into_iter().cycle()).map(|(b, scale)| b * scale);
                    add("bias", Parameter::vector(&Vec::from_iter(scaled)));
                }
            }
            Op::ExpertMatmul(experts) => {
                add("number of experts", Parameter::number(experts.len() as f64));
                let factors = factors_of_results(graph, module);
                for (index, weight) in experts.iter().cloned().enumerate() {
                    let factor = factors.map_or(1.0, |all| all[index]);
                    let scales = scales(index).iter().map(|scale| scale * factor).collect();
                    let matrix = ScaledWeight { weight, columns: None, scales };
                    add(&format!("expert {index}"), Parameter::Matrix(matrix));
                }
            }
            // Formats state one scaling in different ways, so only what follows from it is compared.
            Op::Rope(op) => {
                add("frequencies, from theta and its scaling", Parameter::Setting(op.frequencies()));
                add("attention factor", Parameter::number(op.amplitude()));
            }
            Op::Activation(kind) => add("kind of activation", Parameter::number(f64::from(*kind as u8))),
            // A layer's last factor is a weight, and is rounded as weights are.
            Op::Scale(scalar) if matches!(split_layer(node.name()), Some((_, _, ""))) => {
                add("layer_scalar", Parameter::vector(&[*scalar as f32]))
            }
            // These are compared as part of the experts' last matrices.
            Op::Rescale(Factors::Experts(_)) => {}
            op => {
                let fields = op.fields().into_iter().filter(|(key, _)| !SHOWN_BY_SHAPES.contains(key));
                fields.for_each(|(key, field)| Parameter::of(field).into_iter().for_each(|it| add(key, it)));
            }
        }
    }
    contents
}
