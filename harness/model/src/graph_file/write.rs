//! Writes a built-in family's graph as a graph file, with one node on each line.

use layerdiff_core::{Field, Weight};
use serde_json::{Map, Value, json};

use super::{FORMAT, VERSION, indices};
use crate::config::Config;
use crate::origins::{self, Origins};
use crate::{Block, Graph, Node};

/// The file of a `graph` that was built for this `config`.
pub fn text(graph: &Graph, origins: &Origins, config: &Config) -> String {
    let nodes = |block: &Block| graph.nodes[block.nodes.clone()].iter().map(|own| node(graph, own, origins));
    let blocks = Vec::from_iter(graph.blocks.iter().map(|block| (block.layer, nodes(block).collect())));
    file(config, graph.vocabulary, &origins.unused, &blocks)
}

/// The file with these `blocks`, each of which is a layer's index, if it has one, and its nodes.
pub fn file(
    config: &Config,
    vocabulary: usize,
    unused: &[String],
    blocks: &[(Option<usize>, Vec<Value>)],
) -> String {
    let settings = config.keys().map(|key| (key.to_owned(), config.value(key).cloned().unwrap_or_default()));
    let header = [
        ("format", json!(FORMAT)),
        ("version", json!(VERSION)),
        ("family", json!(config.value("model_type"))),
        ("source", json!(concat!("layerdiff ", env!("CARGO_PKG_VERSION")))),
        ("vocabulary", json!(vocabulary)),
        ("config", Value::Object(settings.collect())),
        ("unused", json!(unused)),
    ];
    let blocks = blocks.iter().map(|(layer, nodes)| {
        let nodes = Vec::from_iter(nodes.iter().map(Value::to_string)).join(",\n   ");
        format!("  {{\"layer\": {}, \"nodes\": [\n   {nodes}]}}", json!(layer))
    });
    let header = header.map(|(key, value)| format!("\"{key}\": {value},\n ")).concat();
    format!("{{{header}\"blocks\": [\n{}]}}\n", Vec::from_iter(blocks).join(",\n"))
}

fn node(graph: &Graph, node: &Node, origins: &Origins) -> Value {
    let inputs = Vec::from_iter(node.inputs.iter().map(|&input| graph.nodes[input].name()));
    let head = [
        ("name", json!(node.name())),
        ("aliases", json!(node.names[1..])),
        ("fed", json!(node.fed)),
        ("op", json!(node.op.name())),
        ("inputs", json!(inputs)),
    ];
    let fields = node.op.fields().into_iter();
    let fields =
        fields.map(|(key, own)| (key, origins.get(node.name(), key).cloned().unwrap_or_else(|| field(own))));
    let given = head.into_iter().chain(fields).filter(|(_, value)| !value.is_null() && *value != json!([]));
    Value::Object(Map::from_iter(given.map(|(key, value)| (key.to_owned(), value))))
}

/// A field that the family has not said anything more about. Null leaves it out.
fn field(field: Field) -> Value {
    let matrix = |weight: &Weight| {
        origins::tensor(&origins::float_name(weight.name()), &[weight.rows(), weight.columns()])
    };
    match field {
        Field::Unset | Field::Derived(_) => Value::Null,
        Field::Count(count) => json!(count),
        Field::Number(number) => json!(number),
        Field::Flag(flag) => json!(flag),
        Field::Word(word) => json!(word),
        Field::Text(text) => json!(text),
        Field::Floats { shape, values } => {
            let flat = match values.first() {
                Some(first) if values.iter().all(|value| value == first) => {
                    json!({ "fill": first, "length": values.len() })
                }
                _ => json!(values[..]),
            };
            if shape.len() > 1 { json!({ "reshape": shape, "of": flat }) } else { flat }
        }
        Field::Indices(all) => indices::write(&all),
        Field::Matrix(weight) => matrix(&weight),
        Field::Matrices(all) => all.iter().map(matrix).collect(),
    }
}
