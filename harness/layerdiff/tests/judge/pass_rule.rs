//! The rule for a verdict, on random parts of random runs: a healthy run never fails, and a run with a gross fault
//! that reaches a recorded tensor never passes.
//!
//! `LAYERDIFF_CASES=FIRST..END` runs other cases than the first few hundred.

use std::collections::BTreeSet;
use std::path::Path;

use fastrand::Rng;
use layerdiff::{Check, Cpu, Diff, Input, Mistake, Model, Precision, Tokens, Trace, Verdict, Verify};
use layerdiff_model::{StoredTensor, TensorFile};

use crate::edited::{Edited, fixture, is_layer_output, tensor};

/// Dense models, mixtures of experts and models with the delta rule.
const FAMILIES: [&str; 7] = ["llama", "qwen3", "gemma3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"];
/// A fault is gross in a tensor if it moves a token by this share of its size.
const GROSS: f32 = 0.5;

/// A run, and the healthy runs of the same tokens in its own type and in f32.
struct Runs {
    model: Model,
    got: TensorFile,
    healthy: TensorFile,
    trusted: TensorFile,
    is_faulty: bool,
    story: String,
}

fn draw(rng: &mut Rng) -> Runs {
    let (family, precision) = (rng.choice(FAMILIES).unwrap(), rng.choice(Precision::ALL).unwrap());
    if precision != Precision::F16 && rng.u8(..3) == 0 {
        let [got, healthy, trusted] =
            [precision, precision, Precision::F32].map(|it| Edited::open(family, it));
        let story = format!("{family} from transformers in {precision}");
        return Runs {
            model: got.model,
            got: got.file,
            healthy: healthy.file,
            trusted: trusted.file,
            is_faulty: false,
            story,
        };
    }
    let model = Model::open(fixture(family).to_str().unwrap()).unwrap();
    let steps = rng.choice(["9,1,1,3", "17,1", "5,4,1", "1,1,1,1", "12"]).unwrap();
    let count: usize = steps.split(',').map(|width| width.parse::<usize>().unwrap()).sum();
    let tokens = Tokens((0..count).map(|_| rng.u32(..model.graph().vocabulary as u32)).collect());
    let input = Input { tokens: Some(tokens), steps: Some(steps.parse().unwrap()), generate: 0 };
    let check = Check::new(&model).schedule(input.schedule(&model).unwrap());
    let record = |check: Check| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.safetensors");
        check.record(Cpu, &path).ok().map(|()| TensorFile::open(&path).unwrap())
    };
    let [healthy, trusted] =
        [precision, Precision::F32].map(|it| record(check.clone().activations(it)).unwrap());
    // No fixture has a LayerNorm.
    let is_in_models =
        |mistake: &&Mistake| crate::layer_norm::MISTAKES.iter().all(|(id, _)| *id != mistake.id);
    // Nor has any the general ops.
    let is_in_models = |mistake: &&Mistake| {
        is_in_models(mistake) && crate::general::MISTAKES.iter().all(|(id, _)| *id != mistake.id)
    };
    // Nor has any a scan, or a router with a bias.
    let is_in_models = |mistake: &&Mistake| {
        is_in_models(mistake) && crate::scans::MISTAKES.iter().all(|(id, _)| *id != mistake.id)
    };
    // Nor is any of these packed by a quantization library.
    let is_in_models = |mistake: &&Mistake| {
        is_in_models(mistake) && crate::quantized::MISTAKES.iter().all(|(id, ..)| *id != mistake.id)
    };
    let (mistakes, mut story) = (
        Vec::from_iter(Mistake::all().filter(is_in_models)),
        format!("{family} in {precision}, steps {steps}"),
    );
    let mut faulty = None;
    // Not every mistake can be made in every layer.
    for _ in 0..if rng.bool() { 8 } else { 0 } {
        let injection = format!("{}@{}", rng.choice(&mistakes).unwrap().id, rng.usize(..3));
        faulty = record(check.clone().activations(precision).inject(injection.parse().unwrap()));
        if faulty.is_some() {
            story += &format!(", with {injection}");
            break;
        }
    }
    let is_faulty = faulty.is_some();
    Runs { got: faulty.unwrap_or_else(|| copy(&healthy)), model, healthy, trusted, is_faulty, story }
}

fn copy(file: &TensorFile) -> TensorFile {
    TensorFile { tensors: file.tensors.clone(), metadata: file.metadata.clone() }
}

fn split(key: &str) -> (usize, &str) {
    key.split_once('/').map(|(step, tap)| (step.parse().unwrap(), tap)).unwrap()
}

fn is_input(tap: &str) -> bool {
    tap == "tokens" || tap == "positions"
}

/// Drops some taps, some layers and some steps' tensors.
fn thin_out(file: &mut TensorFile, rng: &mut Rng) -> String {
    let taps = BTreeSet::from_iter(file.tensors.keys().map(|key| split(key).1.to_owned()));
    let (kind, share, layer) = (rng.u8(..7), rng.choice([0.03, 0.1, 0.3, 0.6, 0.9]).unwrap(), rng.usize(..3));
    let kept = BTreeSet::from_iter(taps.into_iter().filter(|tap| match kind {
        0 | 1 => rng.f64() < share,
        2 => is_layer_output(tap),
        3 => tap.starts_with(&format!("model.layers.{layer}")),
        4 => tap == "logits" || tap == "model.norm" && layer == 0,
        _ => true,
    }));
    let steps = if rng.u8(..3) == 0 { rng.u8(1..16) } else { u8::MAX };
    file.tensors.retain(|key, _| {
        let (step, tap) = split(key);
        is_input(tap) || kept.contains(tap) && steps >> step & 1 == 1 && (kind != 5 || rng.f64() < share)
    });
    format!("subset {kind} of {share} or layer {layer}, steps {steps:04b}")
}

fn values(tensor: &StoredTensor) -> Option<Vec<f32>> {
    Some(tensor.precision()?.decode(&tensor.bytes))
}

/// The keys of the tensors that the fault has moved grossly.
fn gross_keys(got: &TensorFile, healthy: &TensorFile) -> BTreeSet<String> {
    let is_gross = |key: &&String| {
        let (Some(moved), Some(right)) = (values(&got.tensors[*key]), values(&healthy.tensors[*key])) else {
            return false;
        };
        let width = *got.tensors[*key].shape.last().unwrap();
        // A lone gate near zero moves by its own size through rounding alone, so the tap's size in all steps counts.
        let steps = healthy.tensors.iter().filter(|(other, _)| split(other).1 == split(key).1);
        let all = Vec::from_iter(steps.filter_map(|(_, tensor)| values(tensor)).flatten());
        let usual = all.iter().map(|x| x * x).sum::<f32>() * width as f32 / all.len() as f32;
        moved.chunks(width).zip(right.chunks(width)).any(|(moved, right)| {
            let error: f32 = moved.iter().zip(right).map(|(a, b)| (a - b) * (a - b)).sum();
            error.is_nan() || error > GROSS * GROSS * right.iter().map(|x| x * x).sum::<f32>().max(usual)
        })
    };
    // Two experts that nearly tie may come in either order.
    let is_ordered = |key: &&String| key.contains(".topk_") || key.contains("switch_mlp");
    got.tensors.keys().filter(|key| !is_ordered(key)).filter(is_gross).cloned().collect()
}

/// Saves the tensors in another type, and some under other names. Gives the keys that layerdiff cannot know.
fn resave(file: &mut TensorFile, rng: &mut Rng, story: &mut String) -> BTreeSet<String> {
    let saved_as = rng.bool().then(|| rng.choice(Precision::ALL).unwrap());
    let (prefix, share) =
        (rng.choice(["", "", "_orig_mod.", "thinker."]).unwrap(), rng.choice([0, 0, 8, 128]).unwrap());
    let (salt, mut renamed) = (rng.u64(..), BTreeSet::new());
    for (key, mut stored) in std::mem::take(&mut file.tensors) {
        let (step, tap) = split(&key);
        if let Some((precision, values)) =
            saved_as.zip(values(&stored)).filter(|_| !tap.ends_with("topk_ids"))
        {
            stored = StoredTensor { shape: stored.shape, ..tensor(&values, 1, precision) };
        }
        let hash = tap.bytes().fold(salt, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let name = match tap {
            _ if is_input(tap) => tap.to_owned(),
            _ if Rng::with_seed(hash).u8(..) < share => {
                renamed.insert(key.clone());
                format!("own_{}", tap.to_uppercase())
            }
            "logits" => tap.to_owned(),
            _ => format!("{prefix}{tap}"),
        };
        file.tensors.insert(format!("{step}/{name}"), stored);
    }
    *story += &format!(", saved as {saved_as:?} under {prefix:?}, {} renamed", renamed.len());
    renamed
}

/// The verdicts of `verify` and `diff` that break the rule, and whether `verify` passed and whether it failed.
fn try_case(seed: u64) -> (Vec<String>, [bool; 2]) {
    let mut rng = Rng::with_seed(seed);
    let Runs { model, mut got, healthy, trusted, is_faulty, mut story } = draw(&mut rng);
    story += &format!(", {}", thin_out(&mut got, &mut rng));
    // Rounding alone may send a token to other experts, so a fault must set it apart from both healthy runs.
    let gross = &gross_keys(&got, &healthy) & &gross_keys(&got, &trusted);
    let renamed = resave(&mut got, &mut rng, &mut story);
    let [trace, trusted] = [got, trusted].map(|file| Trace::from_tensors(Path::new("case"), file).unwrap());
    let verified =
        Verify::new(&model).drift(false).run(&trace).map(|report| (report.verdict, report.to_string()));
    let compared = Diff::new(&trusted).run(&trace).map(|report| (report.verdict, report.to_string()));
    let outcomes =
        [Verdict::Pass, Verdict::Fail].map(|it| verified.as_ref().is_ok_and(|(verdict, _)| *verdict == it));
    // `diff` makes no claim about a tap that only one run has.
    let checks = [("verify", verified, !gross.is_empty()), ("diff", compared, !gross.is_subset(&renamed))];
    let broken = checks.into_iter().filter_map(|(command, result, must_not_pass)| {
        let (verdict, text) = result.ok()?;
        let is_broken = verdict == Verdict::Fail && !is_faulty || verdict == Verdict::Pass && must_not_pass;
        let answer = text.split("\n\n").next().unwrap_or_default();
        is_broken.then(|| format!("case {seed}, {command}: {story}; gross in {:?}\n{answer}", gross.first()))
    });
    (broken.collect(), outcomes)
}

#[test]
fn healthy_runs_never_fail_and_gross_faults_never_pass() {
    let range = std::env::var("LAYERDIFF_CASES").unwrap_or("0..300".to_owned());
    let (first, end) = range.split_once("..").unwrap();
    let results = Vec::from_iter((first.parse().unwrap()..end.parse().unwrap()).map(try_case));
    let broken = Vec::from_iter(results.iter().flat_map(|(broken, _)| broken).map(String::as_str));
    assert!(broken.is_empty(), "{} verdicts break the rule:\n{}", broken.len(), broken.join("\n\n"));
    // Calling everything inconclusive would keep the rule too.
    let [passed, failed] = [0, 1].map(|index| results.iter().filter(|(_, outcomes)| outcomes[index]).count());
    println!("of {} cases, {passed} passed and {failed} failed", results.len());
    assert!(
        results.len() < 100 || 5 * passed.min(failed) > results.len(),
        "{passed} passed and {failed} failed"
    );
}
