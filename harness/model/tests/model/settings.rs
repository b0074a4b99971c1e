//! What a config means, and which configs are refused.

use layerdiff_core::{Factors, Op};
use serde_json::{Value, json};

use crate::copy::{Scratch, assert_refused, fixture, read_json};
use crate::graphs::{run, windows};

#[track_caller]
fn refuses(model: &str, settings: Value, expected: &str) {
    assert_refused(Scratch::of(model).set(&settings).open(), expected);
}

/// Each op of the model, with its settings if it has no weights.
fn ops(scratch: Scratch) -> Vec<String> {
    let model = scratch.open().unwrap();
    let described = model.graph().nodes.iter().map(|node| match &node.op {
        Op::Rope(_) | Op::Attention(_) | Op::Rescale(_) => format!("{:?}", node.op),
        other => other.name().to_owned(),
    });
    described.collect()
}

/// A fixture with the setting at each JSON pointer changed. A null there removes it.
fn edited(model: &str, changes: &[(&str, Value)]) -> Scratch {
    Scratch::of(model).edit_json("config.json", |config| {
        for (pointer, value) in changes {
            let (parent, key) = pointer.rsplit_once('/').unwrap();
            let parent = config.pointer_mut(parent).unwrap().as_object_mut().unwrap();
            drop(if value.is_null() {
                parent.remove(key)
            } else {
                parent.insert(key.to_owned(), value.clone())
            });
        }
    })
}

#[test]
fn rope_frequencies_are_those_of_transformers() {
    let cases = read_json(&fixture("rope.json"));
    assert!(cases.as_array().unwrap().len() >= 13);
    for case in cases.as_array().unwrap() {
        // One head of the case's size takes the place of the fixture's, with zeros for weights.
        let head_dim = case["config"]["head_dim"].as_u64().unwrap() as usize;
        let copy = Scratch::of("mistral").unset("rope_theta").unset("rope_scaling").set(&case["config"]);
        let copy =
            copy.set(&json!({"num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": null}));
        let copy = copy.edit_tensors(|tensors| {
            for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("self_attn")) {
                tensor.shape[usize::from(name.contains("o_proj"))] = head_dim;
                tensor.bytes = vec![0; 2 * tensor.shape.iter().product::<usize>()].into();
            }
        });
        let model = copy.open().unwrap();
        let mut ops = model.graph().nodes.iter().map(|node| &node.op);
        let rope = ops.find_map(|op| if let Op::Rope(rope) = op { Some(rope) } else { None }).unwrap();

        let name = &case["name"];
        let expected: Vec<f64> = serde_json::from_value(case["frequencies"].clone()).unwrap();
        assert_eq!(rope.frequencies().len(), expected.len(), "{name}");
        for (pair, (ours, theirs)) in rope.frequencies().into_iter().zip(expected).enumerate() {
            // transformers takes a power and blends in f32.
            assert!((ours / theirs - 1.0).abs() < 2e-6, "{name}, pair {pair}: {ours} against {theirs}");
        }
        assert!((rope.amplitude() - case["attention_factor"].as_f64().unwrap()).abs() < 1e-12, "{name}");
    }
}

#[test]
fn windows_follow_each_familys_rules() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    for (model, settings, expected) in [
        ("mistral", json!({}), [Some(6), Some(6)]),
        ("mistral", json!({"sliding_window": null}), [None, None]),
        ("mistral", json!({"layer_types": [full, sliding]}), [None, Some(6)]),
        ("qwen2", json!({}), [None, Some(7)]),
        ("qwen2", json!({"max_window_layers": 0}), [Some(7), Some(7)]),
        ("qwen2", json!({"use_sliding_window": false}), [None, None]),
        ("qwen2", json!({"layer_types": [sliding, full]}), [Some(7), None]),
        ("qwen3", json!({"layer_types": null}), [None, None]),
    ] {
        assert_eq!(
            windows(&Scratch::of(model).set(&settings).open().unwrap()),
            expected,
            "{model} {settings}"
        );
    }
}

#[test]
fn what_is_left_out_takes_the_familys_default() {
    assert_eq!(windows(&Scratch::of("mistral").unset("sliding_window").open().unwrap()), [Some(4096); 2]);
    assert_refused(Scratch::of("qwen3").unset("head_dim").open(), "not [512, 40]");
    assert_refused(Scratch::of("llama").unset("head_dim").open(), "not [32, 32]");
    assert_refused(Scratch::of("llama").unset("num_key_value_heads").open(), "not [64, 32]");
    assert_refused(Scratch::of("qwen2").unset("tie_word_embeddings").open(), "no tensor lm_head.weight");
}

#[test]
fn arithmetic_that_is_not_implemented_is_refused_by_name() {
    for (settings, expected) in [
        (json!({"model_type": "mamba"}), "model_type = \"mamba\""),
        (json!({"hidden_act": "relu2"}), "hidden_act = \"relu2\""),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "rope_scaling.type = \"dynamic\""),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "rope_scaling.rope_type = \"longrope\""),
        (json!({"rope_scaling": {"llama_4_scaling_beta": 0.1}}), "llama_4_scaling_beta = 0.1"),
        (json!({"rope_scaling": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor = 0.5"),
        (json!({"partial_rotary_factor": 0.25}), "partial_rotary_factor = 0.25"),
        (json!({"rope_traditional": true}), "rope_traditional = true"),
        (json!({"is_causal": false}), "is_causal = false"),
        (json!({"layer_types": ["linear_attention", "full_attention"]}), "\"full_attention\"]"),
        (json!({"model_type": "llama"}), "sliding_window = 6"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "quant_method = \"hqq\""),
        (json!({"quantization_config": {"load_in_8bit": true}}), "{\"load_in_8bit\":true}"),
    ] {
        refuses("mistral", settings, &format!("{expected} is not supported"));
    }
    let neutral =
        json!({"partial_rotary_factor": 1.0, "rope_interleaved": false, "quantization_config": null});
    Scratch::of("mistral").set(&neutral).open().unwrap();
}

#[test]
fn quantization_must_be_known_and_fit_the_tensors() {
    for (quantization, expected) in [
        (json!({"mode": "nf4"}), "quantization.mode = \"nf4\" is not supported"),
        (json!({"mode": "mxfp4", "group_size": 64}), "quantization.group_size = 64 is not supported"),
        (
            json!({"model.embed_tokens": {"mode": "nvfp4"}}),
            "scales has type BF16, but its format calls for U8",
        ),
        (json!({"bits": 7}), "quantization.bits = 7 is not supported"),
        (json!({"group_size": 16}), "quantization.group_size = 16 is not supported"),
        (json!({"model.embed_tokens": {"bits": 8}}), "weight has shape [128, 8], not [128, 16]"),
        (json!({"model.embed_tokens": {"group_size": 32}}), "scales has shape [128, 1], not [128, 2]"),
        (json!({"model.embed_tokens": {"group_size": 128}}), "rows of 64 do not divide into groups of 128"),
        (json!(null), "is packed, but the config has no quantization"),
    ] {
        refuses(
            "qwen3-mlx-4bit",
            json!({"quantization": quantization, "quantization_config": null}),
            expected,
        );
    }
}

#[test]
fn fp8_must_be_scaled_by_tiles_that_fit_the_tensors() {
    for (mut settings, expected) in [
        (json!({}), "weight_scale_inv has shape [3, 2], not [1, 1]"),
        (json!({"weight_block_size": null}), "weight_scale_inv has shape [3, 2], not [1, 1]"),
        (json!({"weight_block_size": [16, 0]}), "two whole numbers from 1 to 65535"),
        (json!({"weight_block_size": [16, 28]}), "tiles of 16 by 28 are not supported"),
        (json!({"fmt": "e5m2"}), "fmt = \"e5m2\" is not supported"),
    ] {
        settings["quant_method"] = json!("fp8");
        refuses("qwen3-fp8", json!({"quantization_config": settings}), expected);
    }
    refuses(
        "qwen3-fp8",
        json!({"quantization_config": null}),
        "is packed, but the config has no quantization",
    );
}

#[test]
fn senseless_sizes_are_refused() {
    let sizes = ["vocab_size", "hidden_size", "intermediate_size", "head_dim", "num_attention_heads"];
    for key in sizes.into_iter().chain(["num_key_value_heads", "num_hidden_layers", "sliding_window"]) {
        for value in [json!(0), json!(-1), json!(1.5), json!("4"), json!(u64::MAX)] {
            refuses("mistral", json!({key: value}), &format!("{key} is {value}, but must be a whole number"));
        }
    }
    for key in sizes {
        refuses("mistral", json!({key: 2_000_000_000}), "has shape");
    }
    refuses("mistral", json!({"num_hidden_layers": 9000}), "no tensor model.layers.2.input_layernorm.weight");
    refuses("mistral", json!({"num_key_value_heads": 4}), "a divisor of the 6 query heads");
    refuses("mistral", json!({"head_dim": 7}), "head_dim is 7, but must be even");
    refuses("qwen2", json!({"hidden_size": 2}), "where it comes to 0");
    refuses("qwen3", json!({"layer_types": ["full_attention"]}), "a list of 2 types");
    refuses("qwen3", json!({"use_sliding_window": false}), "in a model with no window");
}

#[test]
fn senseless_numbers_are_refused() {
    for key in ["rms_norm_eps", "rope_theta"] {
        for value in [json!(0), json!(-1e-5), json!(1e300), json!({"__float__": "NaN"})] {
            refuses(
                "mistral",
                json!({key: value}),
                &format!("{key} is {value}, but must be a positive number"),
            );
        }
    }
    refuses("mistral", json!({"rope_theta": 1}), "must be above 1");
    refuses("mistral", json!({"rope_scaling": {"type": "linear"}}), "rope_scaling.factor is missing");
    let llama3 = json!({"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4});
    refuses("mistral", json!({"rope_scaling": llama3}), "above low_freq_factor");
    refuses("mistral", json!({"rope_scaling": {"type": "yarn", "beta_slow": 64}}), "at least beta_slow");
    refuses("qwen3", json!({"rope_scaling": {"type": "linear", "factor": 2}}), "whose rope_theta it hides");
}

#[test]
fn older_spellings_give_the_same_ops() {
    let scaling = json!({"rope_type": "linear", "factor": 4.0});
    for (family, older) in [
        ("gemma3", json!({"rope_theta": 3000, "rope_local_base_freq": 300, "rope_scaling": scaling})),
        ("gemma2", json!({"rope_theta": 2000})),
        (
            "qwen3_next",
            json!({"rope_theta": 2000, "partial_rotary_factor": 0.5, "full_attention_interval": 2}),
        ),
    ] {
        let respelled = Scratch::of(family).unset("rope_parameters").unset("layer_types").set(&older);
        assert_eq!(ops(respelled), ops(Scratch::of(family)), "{family}");
    }
}

#[test]
fn the_newer_families_refuse_what_they_cannot_compute() {
    let text = |settings| json!({"text_config": settings});
    for (family, settings, expected) in [
        ("gemma3", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping = 50 is not supported"),
        ("gemma3", json!({"rope_parameters": {"rope_theta": 10}}), "rope_parameters.rope_theta = 10 is not"),
        ("gemma4", text(json!({"enable_moe_block": true})), "text_config.num_experts is missing"),
        (
            "gemma4",
            text(json!({"enable_moe_block": true, "num_experts": 2, "top_k_experts": 3})),
            "at most the 2 experts",
        ),
        (
            "gemma4",
            text(json!({"attention_k_eq_v": true, "num_global_key_value_heads": 3})),
            "a divisor of the 8 query heads",
        ),
        ("mistral3", text(json!({"model_type": "mistral4"})), "text_config.model_type = \"mistral4\" is not"),
        ("gemma4", text(json!({"use_bidirectional_attention": "all"})), "attention = \"all\" is not"),
        ("gemma4", text(json!({"num_kv_shared_layers": 29})), "num_kv_shared_layers is 29"),
        ("gemma4", json!({"text_config": null}), "text_config is null"),
        ("qwen3_moe", json!({"num_experts_per_tok": 7}), "at most the 6 experts"),
        ("qwen3_moe", json!({"mlp_only_layers": []}), "no tensor model.layers.0.mlp.gate.weight"),
        ("qwen3_next", json!({"linear_num_key_heads": 3}), "a divisor of the 4 value heads"),
        ("qwen3_next-mlx-4bit", json!({"partial_rotary_factor": 0.4}), "a number of pairs"),
        ("qwen3_next-mlx-4bit", json!({"moe_intermediate_size": 64}), "not 6 matrices of 64 rows"),
    ] {
        refuses(family, settings, expected);
    }
}

#[test]
fn settings_that_transformers_ignores_change_nothing() {
    for (family, pointer, value) in [
        ("qwen2", "/rope_scaling/attn_factor", json!(0.878)),
        ("qwen2", "/rope_scaling/extrapolation_factor", json!(1)),
        ("qwen3", "/rope_parameters/mrope_section", json!([4, 2, 2])),
        ("qwen3", "/rope_parameters/llama_4_scaling_beta", json!(0)),
        ("llama", "/sliding_window", json!(256)),
        ("gemma3", "/rope_parameters/rope_type", json!("default")),
        ("gemma4", "/text_config/rope_theta", json!(10_000)),
        ("gemma4", "/text_config/num_global_key_value_heads", json!(2)),
        ("gemma4_unified", "/text_config/hidden_size_per_layer_input", json!(8)),
        ("mistral", "/model_type", json!("ministral")),
        ("mistral3", "/text_config/llama_4_scaling", json!({"beta": 0.3})),
        ("mistral3", "/text_config/rope_parameters/apply_yarn_scaling", json!(false)),
    ] {
        assert_eq!(ops(edited(family, &[(pointer, value)])), ops(Scratch::of(family)), "{family} {pointer}");
    }
    let saved_by_5_2 = Scratch::of("gemma3").edit_json("config.json", |config| {
        config["rope_parameters"]["rope_theta"] = Value::Null;
    });
    assert_eq!(ops(saved_by_5_2), ops(Scratch::of("gemma3")));
}

#[test]
fn fewer_layers_than_layer_types_are_the_first_layers() {
    for (family, pointer, kept) in [
        ("qwen3", "/num_hidden_layers", 1),
        ("qwen3_5", "/text_config/num_hidden_layers", 1),
        ("gemma4", "/text_config/num_hidden_layers", 1),
        ("gemma4", "/text_config/num_hidden_layers", 3),
        ("gemma4_moe", "/text_config/num_hidden_layers", 1),
    ] {
        let (whole, cut) =
            (Scratch::of(family).open().unwrap(), edited(family, &[(pointer, json!(kept))]).open().unwrap());
        let (whole, cut) = (whole.graph(), cut.graph());
        let layers = Vec::from_iter(cut.blocks.iter().filter(|block| block.layer.is_some()));
        assert_eq!(layers.len(), kept, "{family}");
        let (tokens, last) = (Vec::from_iter(0..12), layers[kept - 1].output());
        assert_eq!(run(cut, &tokens)[last], run(whole, &tokens)[last], "{family}");
    }
}

#[test]
fn the_published_spelling_of_gemma_4s_full_heads_gives_the_same_ops() {
    let published = [
        ("/text_config/per_layer_config", Value::Null),
        ("/text_config/global_head_dim", json!(16)),
        ("/text_config/num_global_key_value_heads", json!(1)),
    ];
    for family in ["gemma4_moe", "gemma4_unified"] {
        assert_eq!(ops(edited(family, &published)), ops(Scratch::of(family)), "{family}");
    }
}

#[test]
fn mistral_3_has_the_text_model_that_it_names() {
    let scale = |changes: &[(&str, Value)]| {
        let model = edited("mistral3", changes).open().unwrap();
        model
            .graph()
            .nodes
            .iter()
            .find_map(|node| if let Op::Rescale(by) = &node.op { Some(by.clone()) } else { None })
    };
    let no_rope = ("/text_config/rope_parameters", Value::Null);
    assert_eq!(scale(&[]), Some(Factors::Positions { beta: 0.3, period: 6 }));
    assert_eq!(scale(std::slice::from_ref(&no_rope)), Some(Factors::Positions { beta: 0.1, period: 16_384 }));
    for model_type in [json!("mistral"), json!("ministral"), Value::Null] {
        assert_eq!(scale(&[no_rope.clone(), ("/text_config/model_type", model_type)]), None);
    }
    let headless =
        |scratch: Scratch| scratch.edit_tensors(|all| all.retain(|name, _| !name.contains("lm_head")));
    headless(Scratch::of("mistral3").unset("tie_word_embeddings")).open().unwrap();
    assert_refused(headless(Scratch::of("mistral3")).open(), "no tensor lm_head.weight");
}
