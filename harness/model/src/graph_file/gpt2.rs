//! GPT-2, the first model that many people port, which therefore must not need Python and torch.
//!
//! Its checkpoints store their matrices transposed, under several prefixes. The reader of graph files knows all of
//! that, so this family is written as the file that transformers would give, and is not made of components.

use serde_json::{Value, json};

use super::{Description, GraphFile, write};
use crate::checkpoint::Checkpoint;
use crate::components::input_of;
use crate::config::Config;
use crate::error::CHECK_CONFIG;
use crate::family::MAX_LAYERS;
use crate::origins::{run, tensor};
use crate::{Graph, ModelError, Result};

/// Settings that change what transformers computes, each with the value that changes nothing. With any other value,
/// the graph is read from transformers.
const UNIMPLEMENTED: [(&str, Value); 10] = [
    ("add_cross_attention", Value::Bool(false)),
    ("auto_map", Value::Null),
    ("is_causal", Value::Bool(true)),
    ("scale_attn_by_inverse_layer_idx", Value::Bool(false)),
    ("scale_attn_weights", Value::Bool(true)),
    ("sliding_window", Value::Null),
    // transformers takes these in place of n_embd, n_positions, n_head and n_layer.
    ("hidden_size", Value::Null),
    ("max_position_embeddings", Value::Null),
    ("num_attention_heads", Value::Null),
    ("num_hidden_layers", Value::Null),
];
const TOKENS: &str = "transformer.wte";
const POSITIONS: &str = "transformer.wpe";
const FINAL_NORM: &str = "transformer.ln_f";
const HEAD_WEIGHT: &str = "lm_head.weight";

/// The settings of a GPT-2.
pub struct Gpt2 {
    vocabulary: usize,
    positions: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    layers: usize,
    eps: f64,
    /// The op's name in a graph file.
    activation: &'static str,
    tied_head: bool,
}

impl Gpt2 {
    /// Gives `None` for a config of another family.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        if config.text("model_type")? != Some("gpt2") {
            return Ok(None);
        }
        UNIMPLEMENTED.iter().try_for_each(|(key, neutral)| config.refuse_unless(key, neutral))?;
        let (hidden, heads) = (config.size("n_embd")?.unwrap_or(768), config.size("n_head")?.unwrap_or(12));
        if !hidden.is_multiple_of(heads) {
            return Err(config.invalid("n_head", &format!("a divisor of n_embd, which is {hidden}")));
        }
        let activation = match config.text("activation_function")? {
            None | Some("gelu_new" | "gelu_pytorch_tanh") => "gelu_tanh",
            Some("gelu") => "gelu",
            Some(_) => {
                return Err(config.unsupported("activation_function", "gelu_new, gelu_pytorch_tanh or gelu"));
            }
        };
        Ok(Some(Self {
            vocabulary: config.size("vocab_size")?.unwrap_or(50_257),
            positions: config.size("n_positions")?.unwrap_or(1024),
            hidden,
            intermediate: config.size("n_inner")?.unwrap_or(4 * hidden),
            heads,
            layers: config.whole("n_layer", 1, MAX_LAYERS)?.unwrap_or(12),
            eps: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
            activation,
            tied_head: config.flag("tie_word_embeddings")?.unwrap_or(true),
        }))
    }

    /// The graph with the weights of `checkpoint`. `config` is the one that the settings were read from.
    pub fn graph(&self, config: &Config, checkpoint: Checkpoint) -> Result<(Graph, Description)> {
        let file = GraphFile::parse(config.path(), self.text(config, &checkpoint).as_bytes())?;
        match file.graph(config, || Ok(checkpoint)) {
            // The user has no graph file that could be repaired.
            Err(ModelError::Graph { path, problem, .. }) => {
                Err(ModelError::file(&path, format!("does not fit the weights: {problem}; {CHECK_CONFIG}")))
            }
            graph => Ok((graph?, file.into_description())),
        }
    }

    fn text(&self, config: &Config, checkpoint: &Checkpoint) -> String {
        let table = |name: &str, rows| tensor(name, &[rows, self.hidden]);
        let tokens = table(&format!("{TOKENS}.weight"), self.vocabulary);
        let positions = table(&format!("{POSITIONS}.weight"), self.positions);
        let mut x = "transformer.drop:in".to_owned();
        let embedding = vec![
            json!({ "name": TOKENS, "op": "embed", "weight": tokens }),
            json!({ "name": POSITIONS, "op": "position_embed", "weight": positions, "offset": 0 }),
            json!({ "name": x, "aliases": ["transformer.drop"], "op": "add", "inputs": [TOKENS, POSITIONS] }),
        ];
        let mut blocks = vec![(None, embedding)];
        for index in 0..self.layers {
            let layer = format!("transformer.h.{index}");
            blocks.push((Some(index), self.layer(&layer, &x)));
            x = layer;
        }
        // transformers uses a stored head even where the config ties it.
        let is_tied = self.tied_head && !checkpoint.has(HEAD_WEIGHT);
        let weight = if is_tied { tokens } else { table(HEAD_WEIGHT, self.vocabulary) };
        let head = json!({
            "name": "lm_head", "aliases": ["logits"], "fed": ["lm_head:in"],
            "op": "matmul", "inputs": [FINAL_NORM], "weight": weight,
        });
        blocks.push((None, vec![self.norm(FINAL_NORM, &[FINAL_NORM], &x), head]));
        blocks.iter_mut().flat_map(|(_, nodes)| nodes).for_each(add_mlx_names);
        write::file(config, self.vocabulary, &[], &blocks)
    }

    /// The nodes of the module `layer`, which takes `x`.
    fn layer(&self, layer: &str, x: &str) -> Vec<Value> {
        let child = |name: &str| format!("{layer}.{name}");
        let [ln_1, attn, c_attn, q, k, v, attn_proj] =
            ["ln_1", "attn", "attn.c_attn", "attn.q", "attn.k", "attn.v", "attn.c_proj"].map(child);
        let [mixed, sum, ln_2, mlp, c_fc, act, mlp_proj] =
            ["attn.c_proj:in", "ln_2:in", "ln_2", "mlp", "mlp.c_fc", "mlp.act", "mlp.c_proj"].map(child);
        let (hidden, head_dim) = (self.hidden, self.hidden / self.heads);
        let third = |name: &str, index: usize| {
            let columns = run(index * hidden, &[hidden], &[1]);
            json!({ "name": name, "op": "select", "inputs": [c_attn], "columns": columns })
        };
        // A branch ends in a dropout, which passes its input on.
        let ending = |mut node: Value, branch: &str, dropout: &str| {
            node["aliases"] =
                json!([format!("{branch}.{dropout}"), branch, format!("{branch}.{dropout}:in")]);
            node
        };
        vec![
            self.norm(&ln_1, &[layer, &ln_1], x),
            linear(&c_attn, &[&attn, &c_attn], &ln_1, [hidden, 3 * hidden]),
            third(&q, 0),
            third(&k, 1),
            third(&v, 2),
            json!({
                "name": mixed, "op": "attention", "inputs": [q, k, v], "heads": self.heads,
                "kv_heads": self.heads, "head_dim": head_dim, "scale": (head_dim as f64).powf(-0.5),
            }),
            ending(linear(&attn_proj, &[], &mixed, [hidden, hidden]), &attn, "resid_dropout"),
            json!({ "name": sum, "fed": inputs_of(&[layer]), "op": "add", "inputs": [x, attn_proj] }),
            self.norm(&ln_2, &[], &sum),
            linear(&c_fc, &[&mlp, &c_fc], &ln_2, [hidden, self.intermediate]),
            json!({ "name": act, "fed": inputs_of(&[&act]), "op": self.activation, "inputs": [c_fc] }),
            ending(linear(&mlp_proj, &[&mlp_proj], &act, [self.intermediate, hidden]), &mlp, "dropout"),
            json!({ "name": layer, "op": "add", "inputs": [sum, mlp_proj] }),
        ]
    }

    /// `x` is also the input of the modules `fed`.
    fn norm(&self, module: &str, fed: &[&str], x: &str) -> Value {
        let [weight, bias] = ["weight", "bias"].map(|own| tensor(&format!("{module}.{own}"), &[self.hidden]));
        json!({
            "name": module, "fed": inputs_of(fed), "op": "layer_norm", "inputs": [x],
            "weight": weight, "eps": self.eps, "bias": bias,
        })
    }
}

/// A projection whose matrix has a row for each input. `x` is also the input of the modules `fed`.
fn linear(module: &str, fed: &[&str], x: &str, [inputs, outputs]: [usize; 2]) -> Value {
    let mut weight = tensor(&format!("{module}.weight"), &[inputs, outputs]);
    weight["transposed"] = true.into();
    let bias = tensor(&format!("{module}.bias"), &[outputs]);
    json!({ "name": module, "fed": inputs_of(fed), "op": "matmul", "inputs": [x], "weight": weight, "bias": bias })
}

fn inputs_of(modules: &[&str]) -> Value {
    modules.iter().map(|module| input_of(module)).collect()
}

/// mlx-lm calls the root module `model`, so each name under `transformer` gets that spelling too.
fn add_mlx_names(node: &mut Value) {
    for (key, own) in [("aliases", Some(node["name"].clone())), ("fed", None)] {
        let mut names = node[key].as_array().cloned().unwrap_or_default();
        let inner = own.iter().chain(&names).filter_map(|name| name.as_str()?.strip_prefix("transformer."));
        let respelled = Vec::from_iter(inner.map(|inner| json!(format!("model.{inner}"))));
        names.extend(respelled);
        node[key] = names.into();
    }
}
