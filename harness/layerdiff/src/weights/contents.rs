//! A checkpoint's tensors and settings, under names that another checkpoint of the same model shares.

use layerdiff_core::{Encoding, Op, Precision, Weight, canonical_path};
use layerdiff_model::{Graph, Model, Stored};

use crate::Error;

pub(super) enum Item {
    Matrix(Weight),
    /// Values that the graph holds widened, so that their stored type is not known.
    Vector(Weight),
    Setting(Vec<f64>),
}

pub(super) type Contents = Vec<(String, Item)>;

/// Through their graphs, which undo each file format's layout. By stored name if a family has none.
pub(super) fn of_both(models: [&str; 2]) -> Result<[Contents; 2], Error> {
    let [first, second] = models.map(Model::open);
    if [&first, &second].iter().any(|model| model.as_ref().is_err_and(|error| error.is_unknown_family())) {
        let item = |weight: Weight| (canonical_path(weight.name()), Item::Matrix(weight));
        let stored = |model| {
            Ok::<_, Error>(Stored::open(model)?.weights.into_iter().map(|each| item(each.weight)).collect())
        };
        return Ok([stored(models[0])?, stored(models[1])?]);
    }
    Ok([of_graph(first?.graph()), of_graph(second?.graph())])
}

fn of_graph(graph: &Graph) -> Contents {
    let layers = graph.blocks.iter().filter(|block| block.layer.is_some()).count();
    let mut contents = vec![("the number of layers".to_owned(), Item::Setting(vec![layers as f64]))];
    for node in &graph.nodes {
        let mut add = |part: &str, item: Item| contents.push((format!("{}{part}", node.name()), item));
        let one = |value: f64| Item::Setting(vec![value]);
        let vector = |values: &[f32]| {
            let encoding = Encoding::Dense(Precision::F32, Precision::F32.encode(values).into());
            Weight::new(node.name(), 1, values.len(), encoding)
                .map_or(Item::Setting(Vec::new()), Item::Vector)
        };
        match &node.op {
            Op::Embed(table) => add("", Item::Matrix(table.clone())),
            Op::Matmul(op) => {
                add("", Item::Matrix(op.weight.clone()));
                add(" (number of biases)", one(op.bias.as_ref().map_or(0, |bias| bias.len()) as f64));
                op.bias.iter().for_each(|bias| add(" (bias)", vector(bias)));
            }
            Op::ExpertMatmul(experts) => {
                add(" (number of experts)", one(experts.len() as f64));
                for (index, weight) in experts.iter().enumerate() {
                    add(&format!(" (expert {index})"), Item::Matrix(weight.clone()));
                }
            }
            Op::RmsNorm(op) => {
                add("", vector(&op.weight));
                add(" (eps)", one(op.eps));
            }
            Op::Rope(op) => {
                add(" (frequencies, from theta and its scaling)", Item::Setting(op.frequencies()));
                add(" (attention factor)", one(op.amplitude()));
            }
            Op::Attention(op) => {
                add(" (KV heads)", one(op.kv_heads as f64));
                add(" (scale)", one(op.scale));
                add(" (sliding window)", one(op.window.unwrap_or(0) as f64));
                add(" (soft cap)", one(op.soft_cap.unwrap_or(0.0)));
            }
            Op::Activation(kind) => add(" (kind of activation)", one(f64::from(*kind as u8))),
            Op::Scale(constant) | Op::SoftCap(constant) => add(" (constant)", one(*constant)),
            Op::TopK(count) => add(" (experts a token)", one(*count as f64)),
            Op::RouterWeights { renormalise } => {
                add(" (renormalisation)", one(f64::from(u8::from(*renormalise))))
            }
            Op::Conv(op) => add("", vector(&op.weight)),
            Op::GatedDelta(op) => {
                add(" (decay rate)", vector(&op.rate));
                add(" (dt_bias)", vector(&op.bias));
            }
            Op::Mul | Op::Add | Op::Select(_) | Op::WeightedSum => {}
        }
    }
    contents
}
