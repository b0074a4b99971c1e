//! Paths, files and tensors, whole and damaged.

use std::fs;

use layerdiff_core::{Encoding, Op};
use layerdiff_model::{Model, Stored};
use safetensors::Dtype;
use serde_json::json;

use crate::copy::{Scratch, assert_refused, fixture, open};
use crate::graphs::run;

const Q_PROJ: &str = "model.layers.1.self_attn.q_proj";

fn logits(model: &Model) -> ndarray::Array2<f64> {
    run(model.graph(), &[5, 9, 2]).pop().unwrap()
}

#[test]
fn a_file_of_the_checkpoint_stands_for_its_folder() {
    for file in ["llama/config.json", "llama/model-00002-of-00003.safetensors", "qwen2/model.safetensors"] {
        let path = fixture("models").join(file);
        assert_eq!(open(&path).unwrap().folder(), path.parent());
    }
    assert_refused(open(&fixture("models/llama/f32.trace.safetensors")), "is a file; pass the folder");
}

#[test]
fn a_mistyped_path_is_no_hub_id() {
    for spec in ["", "nowhere", "./no/where", "../nowhere", "/no/where", "a/b/c", "~/smol", "no/config.json"]
    {
        assert_refused(Model::open(spec), "no such folder");
    }
}

#[test]
fn missing_files_are_named() {
    for (model, file) in [
        ("qwen2", "config.json"),
        ("qwen2", "model.safetensors"),
        ("llama", "model-00002-of-00003.safetensors"),
    ] {
        assert_refused(Scratch::of(model).remove(file).open(), &format!("has no {file}"));
    }
}

#[test]
fn a_truncated_file_is_named() {
    let whole = fs::read(fixture("models/qwen2/model.safetensors")).unwrap();
    for length in [0, 5, 100, whole.len() - 1] {
        let copy = Scratch::of("qwen2").write("model.safetensors", &whole[..length]);
        assert_refused(copy.open(), "model.safetensors is cut short");
    }
}

#[test]
fn broken_json_is_named() {
    for file in ["config.json", "model.safetensors.index.json"] {
        for text in ["", "{\"a\": 1", "[]", "{\"rms_norm_eps\": NaN}", "{\"rope_theta\": 1e999}"] {
            let copy = Scratch::of("llama").write(file, text);
            assert_refused(copy.open(), &format!("{file} is not a valid JSON object"));
        }
    }
}

#[test]
fn infinity_is_refused_only_in_a_setting_that_is_read() {
    let config = fs::read_to_string(fixture("models/llama/config.json")).unwrap();
    let with = |setting: &str| {
        let text = format!("{}, {setting}}}", config.trim_end().strip_suffix('}').unwrap());
        Scratch::of("llama").write("config.json", text).open()
    };
    with(r#""note": "\"Infinity\\", "time_step_limit": [0.0, Infinity]"#).unwrap();
    assert_refused(with(r#""rms_norm_eps": Infinity"#), "rms_norm_eps");
}

#[test]
fn an_index_names_only_files_beside_it() {
    let index = json!({"weight_map": {"model.norm.weight": "../model.safetensors"}});
    let copy = Scratch::of("llama").write("model.safetensors.index.json", index.to_string());
    assert_refused(copy.open(), "a file beside the index");
}

#[test]
fn a_single_file_wins_over_a_stale_index() {
    let index = fs::read(fixture("models/llama/model.safetensors.index.json")).unwrap();
    Scratch::of("qwen2").write("model.safetensors.index.json", index).open().unwrap();
}

#[test]
fn the_shards_that_are_there_win_over_a_stale_index() {
    let renamed = |copy: Scratch, number| {
        let new = format!("model.safetensors-0000{number}-of-00003.safetensors");
        copy.rename(&format!("model-0000{number}-of-00003.safetensors"), &new)
    };
    let copy =
        (1..=3).fold(Scratch::of("llama"), renamed).rename("f32.trace.safetensors", "model-run.safetensors");
    let expected = logits(&open(&fixture("models/llama")).unwrap());
    assert_eq!(logits(&copy.open().unwrap()), expected);
    assert_eq!(logits(&open(&copy.path("model.safetensors-00002-of-00003.safetensors")).unwrap()), expected);
    let copy = copy.remove("model.safetensors.index.json");
    assert_eq!(logits(&copy.open().unwrap()), expected);
    // Without this, a head in the missing shard could pass for a tied one.
    let last = "model.safetensors-00003-of-00003.safetensors";
    assert_refused(copy.remove(last).open(), &format!("has no {last}"));
}

#[test]
fn a_missing_tensor_is_named() {
    for (model, name) in [
        ("qwen2", format!("{Q_PROJ}.weight")),
        ("qwen2", format!("{Q_PROJ}.bias")),
        ("qwen3", "lm_head.weight".to_owned()),
        ("qwen3-mlx-4bit", format!("{Q_PROJ}.scales")),
        ("qwen3-mlx-4bit", format!("{Q_PROJ}.biases")),
    ] {
        let copy = Scratch::of(model).edit_tensors(|tensors| drop(tensors.remove(&name)));
        assert_refused(copy.open(), &format!("has no tensor {name};"));
    }
}

#[test]
fn a_transposed_tensor_is_refused() {
    let name = format!("{Q_PROJ}.weight");
    let copy = Scratch::of("qwen3").edit_tensors(|tensors| tensors.get_mut(&name).unwrap().shape.reverse());
    assert_refused(copy.open(), &format!("{name} has shape [40, 64], not [64, 40]"));
}

#[test]
fn a_tensor_of_another_type_is_refused() {
    for (model, part, dtype, expected) in [
        ("qwen3", "weight", Dtype::I16, "has the unsupported type I16"),
        ("qwen3-mlx-4bit", "weight", Dtype::F32, "has type F32, but its format calls for U32"),
        ("qwen3-mlx-4bit", "biases", Dtype::F16, "has type F16, but its format calls for BF16"),
    ] {
        let name = format!("{Q_PROJ}.{part}");
        let copy = Scratch::of(model).edit_tensors(|tensors| tensors.get_mut(&name).unwrap().dtype = dtype);
        assert_refused(copy.open(), &format!("{name} {expected}"));
    }
}

#[test]
fn a_tensor_is_refused_if_it_stands_for_arithmetic_that_the_graph_lacks() {
    let with = |name: &str| {
        let copy = Scratch::of("mistral");
        copy.edit_tensors(|tensors| {
            drop(tensors.insert(name.to_owned(), tensors["model.norm.weight"].clone()))
        })
    };
    for name in [&format!("{Q_PROJ}.bias"), &format!("{Q_PROJ}.weight_scale"), "lm_head.bias"] {
        assert_refused(with(name).open(), &format!("{name} has no place in this model"));
    }
    assert_refused(with("norm.weight").open(), "is stored twice");
    for name in
        ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.10.mlp.x", "visual.norm.weight"]
    {
        with(name).open().unwrap();
    }
}

#[test]
fn any_prefix_gives_the_same_model() {
    let expected = logits(&open(&fixture("models/qwen2-mlx-mixed")).unwrap());
    for prefix in ["", "language_model.model.", "model.language_model.", "thinker.model."] {
        let copy = Scratch::of("qwen2-mlx-mixed").edit_tensors(|tensors| {
            *tensors =
                tensors.iter().map(|(name, each)| (name.replace("model.", prefix), each.clone())).collect();
        });
        let config = fs::read_to_string(copy.path("config.json")).unwrap();
        let copy = copy.write("config.json", config.replace("model.", prefix));
        assert_eq!(logits(&copy.open().unwrap()), expected);
    }
}

#[test]
fn a_stored_head_is_used_even_if_the_config_ties_it() {
    let copy = Scratch::of("qwen3").set(&json!({"tie_word_embeddings": true}));
    assert_eq!(logits(&copy.open().unwrap()), logits(&open(&fixture("models/qwen3")).unwrap()));
}

#[test]
fn each_module_of_a_mixed_recipe_has_its_own_packing() {
    let model = open(&fixture("models/qwen2-mlx-mixed")).unwrap();
    let bits = |module: &str| {
        let node = model.graph().nodes.iter().find(|node| node.name() == module).unwrap();
        let Op::Matmul(matmul) = &node.op else { panic!("{module} is no projection") };
        if let Encoding::Affine(affine) = matmul.weight.encoding() { Some(affine.bits) } else { None }
    };
    assert_eq!([Q_PROJ, "lm_head", "model.layers.1.mlp.down_proj"].map(bits), [Some(3), Some(6), None]);
}

/// The shape and the format of each tensor, as `weights` reads them.
fn formats(copy: &Scratch) -> Result<Vec<String>, layerdiff_model::ModelError> {
    let stored = Stored::open(copy.path("").to_str().unwrap())?;
    Ok(stored.weights.iter().map(|each| format!("{:?} {:?}", each.shape, each.weight.encoding())).collect())
}

#[test]
fn a_packing_that_the_config_leaves_out_is_read_off_the_shapes() {
    for model in ["qwen2-mlx-mixed", "llama-mlx-floats", "qwen3_next-mlx-4bit", "gemma4-mlx-4bit"] {
        let declared = Scratch::of(model);
        for (bits, group) in [(4, 32), (4, 64), (8, 32), (2, 128)] {
            let copy = Scratch::of(model).set(&json!({"quantization": {"bits": bits, "group_size": group}}));
            assert_eq!(logits(&copy.open().unwrap()), logits(&declared.open().unwrap()), "{model}");
            assert_eq!(formats(&copy).unwrap(), formats(&declared).unwrap(), "{model} {bits} {group}");
        }
    }
}

#[test]
fn without_a_graph_a_packing_is_never_guessed() {
    let unknown = |model| Scratch::of(model).set(&json!({"model_type": "new", "quantization": {"bits": 5}}));
    assert_eq!(
        formats(&unknown("llama-mlx-floats")).unwrap(),
        formats(&Scratch::of("llama-mlx-floats")).unwrap()
    );
    // Rows of 64 values in 4 bits look like rows of 128 in 2 bits.
    assert_refused(formats(&unknown("qwen3-mlx-4bit")), "its shapes do not settle how");
}
