//! The settings and tensors of the quantization libraries: what is refused, and what makes no difference.

use layerdiff_core::{Rounding, Weight};
use layerdiff_model::{Model, Stored, StoredTensor};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::copy::{Scratch, assert_refused};

const UP: &str = "model.layers.0.mlp.up_proj";

fn llama(name: &str) -> Scratch {
    Scratch::of_folder(&format!("quantized/llama/{name}"))
}

fn with_settings(name: &str, settings: &Value) -> Scratch {
    llama(name).edit_json("config.json", |config| {
        config["quantization_config"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    })
}

fn with_tensor(copy: Scratch, name: &str, dtype: Dtype, shape: &[usize], byte: u8) -> Scratch {
    let bytes = vec![byte; shape.iter().product::<usize>() * dtype.bitsize() / 8].into();
    copy.edit_tensors(|tensors| {
        _ = tensors.insert(name.to_owned(), StoredTensor { dtype, shape: shape.to_vec(), bytes })
    })
}

fn values(model: &Model) -> Vec<Vec<f32>> {
    model.graph().nodes.iter().flat_map(|node| node.op.matrices()).map(Weight::decode).collect()
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    let group = |weights: Value| json!({"config_groups": {"group_0": {"weights": weights}}});
    let rotation =
        json!({"config_groups": {"u": {"apply": [{"location": "weight_output"}, {"location": "output"}]}}});
    for (name, settings, expected) in [
        ("gptq", json!({"bits": 5}), "bits = 5 is not supported"),
        ("gptq", json!({"checkpoint_format": "marlin"}), "checkpoint_format = \"marlin\" is not supported"),
        ("gptq", json!({"is_marlin_format": true}), "is_marlin_format = true is not supported"),
        ("gptq", json!({"pack_dtype": "int16"}), "pack_dtype = \"int16\" is not supported"),
        ("gptq", json!({"group_size": 0}), "-1 or a positive whole number"),
        ("gptq", json!({"group_size": 64}), "scales has shape [2, 64], not [1, 64]"),
        ("gptq", json!({"bits": 8}), "qweight has shape [8, 64], not [16, 64]"),
        ("gptq", json!({"quant_method": "awq", "version": "GEMV"}), "version = \"GEMV\" is not supported"),
        ("gptq", json!({"quant_method": "awq"}), "qweight has shape [8, 64], not [64, 8]"),
        ("nf4", json!({"load_in_8bit": true}), "load_in_8bit = true is not supported"),
        ("w4a16", json!({"format": "marlin-24"}), "format = \"marlin-24\" is not supported"),
        (
            "w4a16",
            json!({"sparsity_config": {"format": "sparse-bitmask"}}),
            "\"sparse-bitmask\" is not supported",
        ),
        ("w4a16", json!({"transform_config": rotation}), "transform_config.config_groups.u.apply ="),
        ("w4a16", group(json!({"num_bits": 6})), "num_bits = 6 is not supported"),
        ("w4a16", group(json!({"type": "codebook"})), "type = \"codebook\" is not supported"),
        ("w4a16", group(json!({"num_bits": 4, "group_size": 16})), "fits no single scheme"),
        (
            "w4a4",
            json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}),
            "\"NVFP4_AWQ\" is not supported",
        ),
    ] {
        assert_refused(with_settings(name, &settings).open(), expected);
    }
}

#[test]
fn tensors_that_are_damaged_or_not_implemented_are_refused_by_name() {
    let (state, words) = ("weight.quant_state.bitsandbytes__nf4", Dtype::I32);
    for (name, tensor, dtype, shape, expected) in [
        ("gptq", "g_idx", words, &[64][..], "name a group that is not among its 2"),
        ("gptq", "weight", Dtype::F16, &[64, 64], "is stored both packed and plain"),
        ("gptq", "act.scales", Dtype::F16, &[64], "scaled activation functions are not supported"),
        ("gptq", "bias", Dtype::F16, &[64], "bias has no place in this model"),
        ("nf4", state, Dtype::U8, &[9], "is not a JSON object"),
        ("nf4", "weight.absmax", Dtype::U8, &[63], "absmax has shape [63], not [64]"),
        ("w4a16", "weight_shape", Dtype::I64, &[2], "weight_shape is not [64, 64]"),
        ("w4a4", "pre_quant_scale", Dtype::F16, &[64], "pre_quant_scale is no part of a supported format"),
        ("w4a4", "weight_global_scale", Dtype::F32, &[0], "has shape [0], not [1]"),
        ("w8a8", "weight_zero_point", Dtype::F8_E4M3, &[64, 1], "is not supported for float codes"),
        ("w8a8", "weight", Dtype::F8_E5M2, &[64, 64], "has type F8_E5M2"),
        ("w8a8", "weight", Dtype::BF16, &[64, 64], "save the model compressed"),
    ] {
        assert_refused(with_tensor(llama(name), &format!("{UP}.{tensor}"), dtype, shape, 1).open(), expected);
    }
    let without = llama("gptq").edit_tensors(|tensors| _ = tensors.remove(&format!("{UP}.qzeros")));
    assert_refused(without.open(), "qweight has no qzeros beside it");
}

#[test]
fn what_older_releases_write_gives_the_same_weights() {
    let zero_bias = with_tensor(llama("gptq"), &format!("{UP}.bias"), Dtype::F16, &[64], 0);
    let apart = llama("gptq")
        .unset("quantization_config")
        .write("quantize_config.json", r#"{"bits": 4, "group_size": 32}"#);
    let zero_points =
        with_tensor(llama("w8a8"), &format!("{UP}.weight_zero_point"), Dtype::F8_E4M3, &[64, 1], 0);
    let unset_order = with_tensor(llama("w4a16"), &format!("{UP}.weight_g_idx"), Dtype::I32, &[64], 0xFF);
    let cache_scale = with_tensor(llama("w8a8"), "model.layers.0.self_attn.k_scale", Dtype::F32, &[], 1);
    for (name, copy) in [
        ("gptq", zero_bias),
        ("gptq", apart),
        ("w8a8", zero_points),
        ("w4a16", unset_order),
        ("w8a8", cache_scale),
    ] {
        assert_eq!(values(&copy.open().unwrap()), values(&llama(name).open().unwrap()), "{name}");
    }
}

#[test]
fn a_config_tells_the_roundings_that_it_intends() {
    let cache = json!({"kv_cache_scheme": {"type": "float", "num_bits": 8}});
    let modelopt = r#"{"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}"#;
    let modelopt = llama("w4a4").unset("quantization_config").write("hf_quant_config.json", modelopt);
    for (copy, expected, may_lose_more) in [
        (llama("w4a16"), &[][..], false),
        (llama("w8a8"), &[Rounding::Fp8Activations], false),
        (with_settings("w4a16", &cache), &[Rounding::Fp8Cache], true),
        (llama("w4a4"), &[Rounding::Fp4Activations], true),
        (modelopt, &[Rounding::Fp8Cache, Rounding::Fp4Activations], true),
    ] {
        let intended = copy.open().unwrap().intended_roundings().unwrap();
        let of_activations = Vec::from_iter(intended.roundings.iter().filter(|each| !each.is_of_weights()));
        assert_eq!((&of_activations[..], intended.may_lose_more), (expected, may_lose_more));
    }
    assert_eq!(llama("original").open().unwrap().intended_roundings().unwrap(), Default::default());
}

/// Each tensor in turn gets another shape and type. That may be refused or not, but what opens must decode.
#[test]
fn no_tensor_of_a_library_causes_a_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for library in ["gptq", "awq", "compressed-tensors", "modelopt", "bitsandbytes", "mxfp4"] {
        for _ in 0..60 {
            let copy = Scratch::of_folder(&format!("quantized/vectors/{library}")).edit_tensors(|tensors| {
                let tensor = rng.choice(tensors.values_mut()).unwrap();
                match rng.usize(..4) {
                    0 => tensor.shape.reverse(),
                    1 => {
                        tensor.dtype = rng
                            .choice([Dtype::I32, Dtype::I8, Dtype::U8, Dtype::F8_E4M3, Dtype::F32])
                            .unwrap()
                    }
                    2 => tensor.shape = Vec::from_iter((0..rng.usize(..5)).map(|_| rng.usize(..4))),
                    _ => tensor.shape.insert(0, rng.usize(..3)),
                }
                let length = tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8;
                tensor.bytes = (0..length).map(|_| rng.u8(..)).collect();
            });
            for stored in Stored::open(copy.path("").to_str().unwrap()).unwrap_or_default().weights {
                assert_eq!(stored.weight.decode().len(), stored.shape.iter().product::<usize>());
            }
        }
    }
}
