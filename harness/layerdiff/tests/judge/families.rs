//! Routing, recurrent state, shared caches and scaled embeddings.

use layerdiff::ndarray::{ArcArray2, array};
use layerdiff::{Allow, Check, Cpu, Mistake, Op, OpRun, Precision, Run, Schedule, Trace, Verdict};
use layerdiff_core::Attention;
use layerdiff_cpu::reference;
use layerdiff_model::{TensorFile, canonical_path};

use crate::edited::{Edited, causes, fixture, is_layer_output, taps};

const FAMILIES: [&str; 10] = [
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
    "mistral3",
    "qwen3_moe",
    "qwen3_omni",
    "qwen3_next",
    "qwen3_5",
];
const PRECISIONS: [Precision; 2] = [Precision::F32, Precision::Bf16];

#[test]
fn partial_traces_raise_no_alarm() {
    let subsets: [fn(&str) -> bool; 4] = [
        |tap| is_layer_output(&canonical_path(tap)),
        |tap| !tap.ends_with("topk_ids"),
        |tap| !tap.ends_with(".gate") && !tap.ends_with("topk_weights"),
        |tap| tap.ends_with("_proj") || tap.ends_with("embed_tokens") || tap == "logits",
    ];
    for (family, precision) in FAMILIES.into_iter().flat_map(|family| PRECISIONS.map(|each| (family, each))) {
        for (index, subset) in subsets.into_iter().enumerate() {
            let run = Edited::open(family, precision).keep(subset).run();
            // Without the ids, a token near a tie and the tensors in the order of the experts cannot be judged.
            let lacks_ids = index != 2
                && !run.gaps.is_empty()
                && run.gaps.iter().all(|gap| gap.reason.contains("topk_ids"));
            let expected = if lacks_ids { Verdict::Inconclusive } else { Verdict::Pass };
            assert!(
                run.verdict == expected && run.judged > 0,
                "{family} in {precision}, subset {index}: {run:#?}"
            );
        }
    }
}

#[test]
fn results_in_an_unknown_order_of_experts_are_unjudged() {
    let run = Edited::open("qwen3_moe", Precision::F32).keep(|tap| !tap.ends_with("topk_ids")).run();
    assert_eq!(run.unjudged, ["model.layers.1.mlp.gate.topk_weights"]);
}

#[test]
fn a_choice_is_right_in_any_order_and_either_way_at_a_near_tie() {
    let (schedule, logits) =
        (Schedule::consecutive([&[0][..]]), [array![[3.0, 1.0, 1.007_812_5, -2.0]].into()]);
    let is_right = |ids: [f32; 2], precision| {
        let run = OpRun { op: &Op::TopK(2), schedule: &schedule, inputs: &logits, precision };
        run.judge(&ArcArray2::from(array![[ids[0], ids[1]]]), Allow::default()).unwrap().is_none()
    };
    for precision in PRECISIONS {
        assert!(is_right([0.0, 2.0], precision) && is_right([2.0, 0.0], precision));
        assert_eq!(is_right([1.0, 0.0], precision), precision == Precision::Bf16);
        for wrong in [[0.0, 3.0], [1.0, 2.0], [0.0, 0.0], [0.0, 4.0], [0.0, -1.0], [0.0, f32::NAN]] {
            assert!(!is_right(wrong, precision), "{wrong:?} in {precision}");
        }
    }
}

/// A run with a planted fault, of which the trace has only the taps that transformers' hooks give.
fn planted(family: &str, precision: Precision, injection: &str) -> Run {
    let (healthy, folder) = (Edited::open(family, precision), tempfile::tempdir().unwrap());
    let theirs = Trace::open(&fixture(family).join("f32.trace.safetensors")).unwrap();
    let check = Check::new(&healthy.model).schedule(theirs.schedule().clone()).activations(precision);
    let path = folder.path().join("trace.safetensors");
    check.inject(injection.parse().unwrap()).record(Cpu, &path).unwrap();
    let planted = Edited { file: TensorFile::open(&path).unwrap(), ..healthy };
    planted.keep(|tap| theirs.stored(tap).next().is_some()).run()
}

#[test]
fn faults_of_these_families_are_located_and_named() {
    let weights = "model.layers.0.mlp.gate.topk_weights";
    let recurrence = "model.layers.0.linear_attn.norm:in";
    for (family, injection, tap) in [
        ("qwen3_omni", "router-sigmoid@0", weights),
        ("qwen3_omni", "router-raw-logits@0", weights),
        ("qwen3_omni", "router-not-renormalised@0", weights),
        ("qwen3_next", "delta-state-lost@0", recurrence),
        ("qwen3_5", "conv-state-lost@0", recurrence),
        ("gemma4_moe", "router-not-renormalised@0", "model.layers.0.router.topk_weights"),
        ("gemma4_moe", "scale-skipped@1.router.topk_weights", "model.layers.1.router.topk_weights"),
        ("gemma4_moe", "scale-skipped@1.router.scale", "model.layers.1.router.proj:in"),
        ("gemma4_moe", "expert-stride@1", "model.layers.1.experts"),
        ("gemma4_unified", "norm-centred@1.self_attn.v_norm", "model.layers.1.self_attn.v_norm"),
        ("mistral3", "scale-skipped@1", "model.layers.1.self_attn.o_proj:in"),
        ("gemma4", "attention-wrong-kv-layer@3", "model.layers.3.self_attn.o_proj:in"),
    ] {
        for precision in PRECISIONS {
            let (run, id) = (planted(family, precision, injection), injection.split('@').next().unwrap());
            assert_eq!(taps(&run), [tap], "{injection} in {precision}");
            assert!(causes(&run).contains(&id), "{injection} in {precision}: {:#?}", run.faults);
        }
    }
}

#[test]
fn a_query_scale_of_1_leaves_attention_as_sharp_as_without_it() {
    let tap = "0/model.language_model.layers.0.self_attn.o_proj:in";
    let mut trace = Edited::open("mistral3", Precision::F32);
    // The scale first rises at position 6.
    trace.file.tensors.retain(|key, _| key.starts_with("0/"));
    for tensor in trace.file.tensors.values_mut() {
        tensor.bytes = tensor.bytes.slice(..tensor.bytes.len() / 13 * 6);
        tensor.shape[0] = 6;
    }
    let run = trace.change(tap, |values| values.iter_mut().for_each(|value| *value *= 1.01)).run();
    assert_eq!((&*run.faults[0].op, run.faults[0].missing_taps.len()), ("attention", 0));
}

#[test]
fn an_embedding_that_is_never_scaled_does_not_pass() {
    let mut trace = Edited::open("gemma2", Precision::F32)
        .keep(|tap| tap.contains("embed") || tap == "model.layers.0:in");
    for key in
        (0..4).flat_map(|step| ["model.embed_tokens", "model.layers.0:in"].map(|tap| format!("{step}/{tap}")))
    {
        let unscale = |value: &mut f32| *value = Precision::Bf16.round(*value / 20_f32.sqrt());
        trace = trace.change(&key, |values| values.iter_mut().for_each(unscale));
    }
    let run = trace.run();
    // An engine may apply the scale later, and no tap shows whether this one does.
    assert_eq!(
        (run.verdict, &run.gaps[0].taps[..]),
        (Verdict::Inconclusive, &["model.layers.0:in".to_owned()][..])
    );
}

#[test]
fn mistakes_in_the_embedding_scale_and_the_logit_cap_are_named() {
    let inputs =
        [ArcArray2::from_shape_fn((4, 64), |(row, column)| 20.0 * ((row * 64 + column) as f32).sin())];
    let schedule = Schedule::consecutive([&[0, 1, 2, 3][..]]);
    for (op, id) in [(Op::Scale(2560_f64.sqrt()), "scale-bf16"), (Op::SoftCap(30.0), "soft-cap-skipped")] {
        let run = OpRun { op: &op, schedule: &schedule, inputs: &inputs, precision: Precision::F32 };
        let wrong = run.with_mistake(Mistake::named(id).unwrap(), &[]).unwrap();
        assert_eq!(run.judge(&wrong.into(), Allow::default()).unwrap().unwrap().causes[0].id, id);
    }
}

#[test]
fn a_factor_on_scores_as_large_as_gemma_4s_is_named() {
    let op = Attention { heads: 8, kv_heads: 8, head_dim: 512, scale: 1.0, window: None, soft_cap: None };
    let schedule = Schedule::consecutive([&Vec::from_iter(0..24)[..]]);
    // These have an RMS of 1.2, so the scores have one of 33.
    let inputs = [1.1, 2.3, 3.7].map(|seed: f64| {
        let value = |index: usize| 1.7 * (seed * (index as f64).powi(2)).sin();
        ArcArray2::from_shape_fn((24, 4096), |(row, column)| {
            Precision::Bf16.round(value(row * 4096 + column) as f32)
        })
    });
    let wide = inputs.each_ref().map(|x| x.mapv(f64::from));
    let run = OpRun {
        op: &Op::Attention(op.clone()),
        schedule: &schedule,
        inputs: &inputs,
        precision: Precision::Bf16,
    };
    for (scale, cause) in
        [(1.0, None), (1.004, None), (1.1, Some("attention-scale")), (0.935, Some("attention-scale"))]
    {
        let changed = Attention { scale, ..op };
        let got = reference::attention(
            &changed,
            wide[0].view(),
            wide[1].view(),
            wide[2].view(),
            &Vec::from_iter(0..24),
        );
        let fault =
            run.judge(&got.mapv(|y| Precision::Bf16.round(y as f32)).into(), Allow::default()).unwrap();
        assert_eq!(fault.as_ref().map(|fault| fault.causes[0].id.as_str()), cause, "{scale}");
        assert!(
            fault.iter().all(|fault| fault.pattern.contains("weights of the keys")),
            "{scale}: {:?}",
            fault.map(|fault| fault.pattern)
        );
    }
}
