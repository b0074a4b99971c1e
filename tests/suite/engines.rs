//! A backend and a model as an engine: the bisections, any history of its cache, and the EAGLE-3 head.

use std::cell::RefCell;

use layerdiff::bisect::Agreement;
use layerdiff::draft::{Drafter, Eagle3, EagleDrafter, ModelDrafter, PromptLookup};
use layerdiff::ndarray::{Array2, ArrayView1, Axis, aview1, concatenate, s};
use layerdiff::{
    AnyBackend, Bisect, BisectReport, Candidate, Cpu, Engine, Extension, GraphEngine, Lifecycle, Model, Move,
    Precision, Speculation, StepPath, StepRequest, TrialResult, Trials, Widths,
};
use layerdiff_model::TensorFile;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::files::{self, Outcome};

/// Dense, with a sliding window, with experts, and with a gated delta layer.
const MODELS: [(&str, Precision); 4] = [
    ("llama", Precision::F32),
    ("mistral", Precision::F16),
    ("qwen3_moe", Precision::Bf16),
    ("qwen3_next", Precision::F32),
];
const EAGLE_TARGET: &str = "qwen3_moe";
/// Every fixture has at least this many tokens.
const VOCABULARY: u32 = 40;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for (name, precision) in MODELS {
        trials
            .for_each(backends, &format!("bisect::{name}"), move |backend| bisect(backend, name, precision));
        for candidate in backends.iter().filter(|candidate| candidate.unavailable.is_none()).cloned() {
            // It opens the backend anew for each trial, which `for_each` does not allow.
            let device = candidate.device.as_deref().unwrap_or_default();
            trials.add(&format!("{} ({device})::lifecycle::{name}", candidate.name), move || {
                let model = files::model(name)?;
                let open = || Ok(GraphEngine::new(&model, candidate.open()?, precision)?);
                assert_same_bits(&Bisect::default().exact().lifecycle(open, Lifecycle::default())?, 3);
                Ok(())
            });
        }
        trials.for_each(backends, &format!("history::{name}"), move |backend| {
            history(backend, name, precision)
        });
    }
    trials.for_each(backends, "eagle::matches_pytorch", eagle);
}

#[track_caller]
fn assert_same_bits(report: &BisectReport, cases: usize) {
    report.assert_passed();
    let same = report.runs[0].cases.iter().filter(|case| case.agreement == Agreement::SameBits).count();
    assert_eq!((same, &report.runs[0].unjudged[..]), (cases, &[][..]), "\n{report}");
}

fn head(target: &Model) -> Outcome<Eagle3> {
    Ok(Eagle3::open(files::root().join("fixtures/eagle3").to_str().ok_or("the path is not UTF-8")?, target)?)
}

fn bisect(backend: &mut AnyBackend, name: &str, precision: Precision) -> TrialResult {
    // Short enough for every step to stay within the widths whose bits the backends keep.
    let (model, exact) = (files::model(name)?, Bisect::default().exact().prompt(vec![7, 3, 31, 7, 21]));
    let mut engine = GraphEngine::new(&model, &mut *backend, precision)?;
    let widths = Widths { widths: (1..=8).collect(), repeats: 1, ..Widths::default() };
    assert_same_bits(&exact.width(&mut engine, widths)?, 16);

    assert_same_bits(&exact.batch(&mut engine)?, 6);

    let head = (name == EAGLE_TARGET).then(|| head(&model)).transpose()?;
    let same = ModelDrafter::new("same model", GraphEngine::new(&model, Cpu, precision)?);
    let mut drafters: Vec<Box<dyn Drafter>> = vec![Box::new(PromptLookup), Box::new(same)];
    if let Some(head) = &head {
        drafters.push(Box::new(EagleDrafter::new(head, Cpu, precision)?));
    }
    let cases = 4 + drafters.len();
    let report = exact.speculative(&mut engine, Speculation { drafts: 3, generate: 6, drafters })?;
    assert_same_bits(&report, cases);
    let accepted = Vec::from_iter(report.runs[0].cases.iter().filter_map(|case| case.accepted));
    assert_eq!(accepted[..3], [(6, 6), (3, 9), (0, 18)], "\n{report}");
    if precision == Precision::F32 {
        assert_eq!(accepted[4], (6, 6), "a model drafts what it decodes itself");
    }

    Ok(())
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let paths = prop::sample::select(vec![StepPath::Prefill, StepPath::Decode, StepPath::Verify]);
    let next = prop_oneof![
        5 => (paths, vec(0..VOCABULARY, 1..=5)).prop_map(|(path, tokens)| Move::Step(path, tokens)),
        2 => Just(Move::Snapshot),
        4 => (0..16_usize).prop_map(Move::Rollback),
        1 => Just(Move::Reset),
    ];
    vec(next, 0..12).prop_map(|moves| [vec![Move::Snapshot], moves].concat())
}

/// Batches in which sequences take turns, fork from each other, roll back and end.
fn batches() -> impl Strategy<Value = Vec<Move>> {
    const SLOTS: usize = 4;
    let source = prop::option::weighted(0.3, (0..SLOTS, 0..40_usize));
    let extension = (0..SLOTS, vec(0..VOCABULARY, 1..=8), source).prop_map(|(slot, tokens, source)| {
        let own = Extension::of(slot, &tokens);
        source.into_iter().fold(own, |own, (after, keep)| own.after(after, keep))
    });
    let next = prop_oneof![6 => vec(extension, 1..=SLOTS).prop_map(Move::Batch), 1 => (0..SLOTS).prop_map(Move::Free)];
    vec(next, 1..8)
}

/// One engine serves every case, so each also starts on what the last one left.
fn history(backend: &mut AnyBackend, name: &str, precision: Precision) -> TrialResult {
    let cases = if layerdiff::Backend::describe(backend).name == "cpu" { 64 } else { 4 };
    let model = files::model(name)?;
    let engine = RefCell::new(GraphEngine::new(&model, backend, precision)?);
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() };
    for strategy in [moves().boxed(), batches().boxed()] {
        TestRunner::new(config.clone()).run(&strategy, |moves| {
            let report = Bisect::default().exact().history(&mut *engine.borrow_mut(), &moves)?;
            let cases = report.runs[0].cases.iter().filter(|case| case.name.starts_with("history")).count();
            assert_same_bits(&report, cases.max(1));
            Ok(())
        })?;
    }
    Ok(())
}

fn eagle(backend: &mut AnyBackend) -> TrialResult {
    let (model, precision) = (files::model(EAGLE_TARGET)?, Precision::F32);
    let (head, file) =
        (head(&model)?, TensorFile::open(&files::root().join("fixtures/eagle3/drafts.safetensors"))?);
    let read = |key: &str| precision.decode(&file.tensors[key].bytes);
    let ids = |key: &str| Vec::from_iter(read(key).into_iter().map(|id| id as u32));

    let tokens = ids("tokens");
    let request = StepRequest { tokens: &tokens, start: 0, path: StepPath::Prefill, taps: tokens.len() };
    let taps = GraphEngine::new(&model, &mut *backend, precision)?.step(&request)?;
    let mut features = Array2::zeros((tokens.len(), 0));
    for name in &head.captures {
        let values = taps.iter().find(|tap| tap.name() == name).ok_or("a captured tap is missing")?.values();
        let tap = Array2::from_shape_vec((tokens.len(), values.len() / tokens.len()), values)?;
        features = concatenate(Axis(1), &[features.view(), tap.view()])?;
    }

    let mut drafter = EagleDrafter::new(&head, backend, precision)?;
    for length in [9, 11] {
        let (drafts, logits) = (ids(&format!("{length}/drafts")), read(&format!("{length}/logits")));
        // Only the last step's logits come back, so each count shows one more of them.
        for (index, expected) in logits.chunks(head.target_ids.len()).map(ArrayView1::from).enumerate().rev()
        {
            let draft = drafter.draft(&tokens[..length], features.slice(s![..length - 1, ..]), index + 1)?;
            assert_eq!(draft.tokens, drafts[..=index]);
            let got = draft.taps.last().ok_or("the draft has no logits")?.values();
            let difference = &aview1(&got[got.len() - expected.len()..]) - &expected;
            let error = (difference.pow2().sum() / expected.pow2().sum()).sqrt();
            assert!(
                error <= 1e-5,
                "draft {index} after {length} tokens is {error:e} (relative RMS) from PyTorch's"
            );
        }
    }
    Ok(())
}
