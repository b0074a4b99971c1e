//! Planted faults are located, named and described.

use layerdiff::ndarray::s;
use layerdiff::{
    Check, Cpu, Error, GatedDelta, Input, Mistake, Model, Op, Precision, RmsNorm, Run, Schedule,
};
use serde_json::json;

use crate::edited::{Edited, causes, taps};
use crate::healthy::{TOKENS, random};
use crate::indexed_model;
use crate::rounded_weights::{judge, result_of};

fn schedule(model: &Model) -> Schedule {
    Input { steps: Some("19,1,1,5".parse().unwrap()), ..Input::default() }.schedule(model).unwrap()
}

fn injected(model: &Model, injection: &str, precision: Precision) -> Result<Run, Error> {
    let check = Check::new(model).schedule(schedule(model)).activations(precision).inject(injection.parse()?);
    Ok(check.run(Cpu)?.runs.remove(0))
}

#[test]
fn every_known_mistake_is_located_and_named() {
    let (builtin, gelu) = (Model::builtin(), Edited::open("qwen2", Precision::F32).model);
    let [gemma2, gemma4, moe, next] =
        ["gemma2", "gemma4", "qwen3_moe", "qwen3_next"].map(|name| Edited::open(name, Precision::F32).model);
    let plain = [(&builtin, Precision::F32, 1), (&gelu, Precision::F32, 1), (&builtin, Precision::F16, 1)];
    let others = [(&gemma2, 1), (&gemma4, 3), (&moe, 1), (&next, 1), (&next, 0)];
    let indexed =
        [json!({}), json!({"distances": null})].map(|changes| indexed_model::model(json!({}), changes));
    let indexed = indexed.each_ref().map(|model| (model, Precision::F32, 0));
    let tries = [&plain[..], &others.map(|(model, layer)| (model, Precision::F32, layer)), &indexed].concat();
    let mut never_planted = Vec::new();
    for mistake in Mistake::all() {
        let mut runs = tries.iter().map(|&(model, precision, layer)| {
            (injected(model, &format!("{}@{layer}", mistake.id), precision), layer)
        });
        match runs.find(|(run, _)| !matches!(run, Err(Error::Injection { .. }))) {
            None => never_planted.push(mistake.id),
            Some((run, layer)) => {
                let run = run.unwrap();
                assert!(
                    matches!(taps(&run)[..], [tap] if tap.starts_with(&format!("model.layers.{layer}"))),
                    "{}: {run:#?}",
                    mistake.id
                );
                assert!(causes(&run).contains(&mistake.id), "{}: {:#?}", mistake.id, run.faults);
            }
        }
    }
    // These need larger values or other formats than the models have. See `overflow.rs`, `formats.rs` and `quantized.rs`.
    let mut elsewhere = ["norm-f16-overflow", "f16-overflow"].to_vec();
    elsewhere.extend(["dequant-adjacent-nibbles", "dequant-raw-scale"]);
    elsewhere.extend(crate::quantized::MISTAKES.map(|(id, ..)| id));
    // This needs short keys. The recorders' tests find it in llama.cpp itself.
    elsewhere.push("delta-no-eps");
    // These strike only outside the layers. See `families.rs`.
    elsewhere.extend(["scale-bf16", "soft-cap-skipped"]);
    // No built-in family has a LayerNorm. See `layer_norm.rs`.
    elsewhere.extend(crate::layer_norm::MISTAKES.map(|(id, _)| id));
    // Nor does any have the general ops. See `general.rs`.
    elsewhere.extend(crate::general::MISTAKES.map(|(id, _)| id));
    // Nor has any a scan, a plain delta rule, or a router with a bias or a factor. See `scans.rs`.
    elsewhere.extend(crate::scans::MISTAKES.map(|(id, _)| id));
    elsewhere.push("router-bias-in-weights");
    // This needs an image. The recorders' tests find it in Gemma 3.
    elsewhere.push("attention-image-causal");
    never_planted.sort_unstable();
    elsewhere.sort_unstable();
    assert_eq!(never_planted, elsewhere);
}

#[test]
fn patterns_say_where() {
    let model = Model::builtin();
    let expected = [
        ("rope-adjacent-pairs@0", "every position from 1 on"),
        ("attention-window-ignored@1", "every position from 16 on"),
        ("cache-stale-row@0", "in every step but the first"),
        ("attention-gqa-modulo@0", "only heads 1, 4 of 6"),
        ("tail-unwritten@0.self_attn.k_proj", "only column 63 of 64"),
        ("stray-element@2.mlp.up_proj", "position 13; one element, in column 11"),
        ("stray-nan@2.mlp.up_proj", "NaN or infinity is born here, at position 13"),
        ("attention-gqa-modulo@0", "only heads 1, 4 of 6"),
    ];
    for (injection, pattern) in expected {
        let run = injected(&model, injection, Precision::F32).unwrap();
        assert!(run.faults[0].pattern.contains(pattern), "{injection}: {}", run.faults[0].pattern);
    }
}

/// What transformers computed, held against a config that says otherwise, gives back transformers' values.
#[test]
fn fitted_values_are_the_engines() {
    for precision in [Precision::F32, Precision::Bf16] {
        for (setting, wrong, id) in [
            ("rope_theta", 777.0, "rope-theta"),
            ("sliding_window", 11.0, "attention-window"),
            ("rms_norm_eps", 0.05, "norm-eps"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let source = crate::edited::fixture("qwen3");
            std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
            let config = std::fs::read_to_string(source.join("config.json")).unwrap();
            let (before, rest) = config.split_once(&format!("\"{setting}\": ")).unwrap();
            let (right, after) = rest.split_at(rest.find([',', '\n']).unwrap());
            std::fs::write(
                folder.path().join("config.json"),
                format!("{before}\"{setting}\": {wrong}{after}"),
            )
            .unwrap();

            let model = Model::open(folder.path().to_str().unwrap()).unwrap();
            let run = Edited { model, ..Edited::open("qwen3", precision) }.run();
            let value =
                run.faults[0].causes.iter().find(|cause| cause.id == id).and_then(|cause| cause.value);
            let error = value.map(|value| (value / right.parse::<f64>().unwrap() - 1.0).abs());
            assert!(error.is_some_and(|error| error < 0.05), "{setting} is {right}: {:#?}", run.faults[0]);
        }
    }
}

#[test]
fn independent_faults_are_each_reported_and_inherited_ones_are_not() {
    let trace =
        Edited::open("llama", Precision::F32).keep(|tap| !tap.ends_with(":in") || tap.ends_with("_proj:in"));
    let scale = |values: &mut Vec<f32>| values.iter_mut().for_each(|value| *value *= 1.01);
    let run = trace
        .change("3/logits", scale)
        .change("3/lm_head", scale)
        .change("0/model.layers.1.self_attn.q_rope", scale)
        .run();
    // The edited queries no longer fit the attention that transformers computed from the true ones.
    assert_eq!(
        taps(&run),
        ["model.layers.1.self_attn.q_rope", "model.layers.1.self_attn.o_proj:in", "lm_head"]
    );
    assert_eq!((run.faults[2].step, run.faults[2].position), (3, 15));

    let run = injected(&Model::builtin(), "stray-nan@1.self_attn.k_proj", Precision::Bf16).unwrap();
    assert_eq!(taps(&run), ["model.layers.1.self_attn.k_proj"]);
    assert!(run.unjudged.iter().any(|tap| tap == "lm_head"));
}

#[test]
fn an_input_that_is_not_its_producers_output_is_a_fault_of_the_op_that_got_it() {
    let trace = Edited::open("llama", Precision::Bf16);
    let up = trace.values("1/model.layers.0.mlp.up_proj");
    let run = trace.change("1/model.layers.0.mlp.act_fn:in", |gate| *gate = up).run();
    assert_eq!((taps(&run), run.faults[0].step), (vec!["model.layers.0.mlp.act_fn"], 1));
    assert_eq!(causes(&run), ["wrong-input"]);
}

#[test]
fn a_mistake_that_is_not_known_gets_no_name() {
    let warp =
        |values: &mut Vec<f32>| values.iter_mut().for_each(|value| *value += 0.05 * (*value * 7.0).sin());
    for precision in [Precision::F32, Precision::Bf16] {
        let run =
            Edited::open("mistral", precision).keep(|tap| tap != "lm_head").change("0/logits", warp).run();
        assert_eq!((taps(&run), causes(&run)), (vec!["logits"], vec![]));
    }
}

#[test]
fn a_huge_value_is_not_blamed_on_the_ops_that_read_it() {
    let trace =
        Edited::open("llama", Precision::F32).keep(|tap| !tap.ends_with(":in") || tap.ends_with("_proj:in"));
    assert_eq!(taps(&trace.change("0/model.layers.0", |values| values[70] = 1e30).run()), ["model.layers.0"]);
}

#[test]
fn a_fault_that_no_element_shows_gives_the_statistic_that_does() {
    let pattern = |change: fn(usize, f32) -> f32| {
        let change =
            |values: &mut Vec<f32>| values.iter_mut().enumerate().for_each(|(at, y)| *y = change(at, *y));
        let run = Edited::open("llama", Precision::Bf16)
            .keep(|tap| tap != "lm_head")
            .change("0/logits", change)
            .run();
        assert!(run.faults[0].worst.as_ref().is_some_and(|worst| worst.ratio < 6.0), "{:#?}", run.faults[0]);
        run.faults[0].pattern.clone()
    };
    let by_rms = pattern(|at, y| if at % 2 == 0 { y * 1.014 } else { y / 1.014 });
    assert!(by_rms.contains("the RMS error of step 0 is"), "{by_rms}");

    // Truncating takes half an ulp off on average, which is about 0.28% in bf16.
    let run = injected(&Model::builtin(), "truncated@0.mlp.up_proj", Precision::Bf16).unwrap();
    assert!(run.faults[0].pattern.contains("% too small on the whole"), "{:#?}", run.faults[0]);
}

#[test]
fn logits_that_are_wrong_in_one_step_do_not_put_the_checkpoint_in_doubt() {
    let doubts_checkpoint = |steps: &[usize]| {
        let trace = Edited::open("llama", Precision::F32).keep(|tap| tap == "logits");
        let trace =
            steps.iter().fold(trace, |trace, step| trace.change(&format!("{step}/logits"), |y| y.reverse()));
        let report = trace.verify_with(|verify| verify).unwrap();
        assert_eq!(taps(&report.runs[0]), ["logits"]);
        report.to_string().contains("very checkpoint")
    };
    assert!(!doubts_checkpoint(&[2]));
    assert!(doubts_checkpoint(&[0, 1, 2, 3]));
}

/// mlx-lm up to 0.31 makes unit vectors with an RMSNorm, whose eps meets the mean square.
#[test]
fn a_delta_rule_whose_eps_meets_the_mean_square() {
    let (rate, bias) = ([0.1, 0.5].into(), [0.0, 1.0].into());
    let op = Op::GatedDelta(GatedDelta { key_heads: 2, key_dim: 64, value_dim: 16, rate, bias });
    let [qkv, b, a] =
        [(288, 0.1), (2, 1.0), (2, 0.9)].map(|(width, size)| random(TOKENS, width, size, Precision::F32, 3));
    // Vectors an eighth as long have the same direction, and their sum of squares is the others' mean square.
    let mut short = qkv.clone();
    short.slice_mut(s![.., ..256]).mapv_inplace(|x| x / 8.0);
    let fault = judge(&op, &[&qkv, &b, &a], &result_of(&op, &[&short, &b, &a]), Precision::F32, &[]).unwrap();
    assert_eq!((&*fault.causes[0].id, fault.causes[0].value), ("delta-eps", Some(6.4e-5)));
}

#[test]
fn a_fault_in_the_bits_of_a_norm_says_so() {
    let x = random(TOKENS, 512, 0.1, Precision::Bf16, 3);
    let weight = random(1, 512, 1.0, Precision::Bf16, 4);
    let [op, wrong] =
        [1e-6, 1e-5].map(|eps| Op::RmsNorm(RmsNorm { weight: weight.iter().copied().collect(), eps }));
    let fault = judge(&op, &[&x], &result_of(&wrong, &[&x]), Precision::Bf16, &[]).unwrap();
    assert!(fault.pattern.contains("% of the results match no usual order of rounding"), "{}", fault.pattern);
}
