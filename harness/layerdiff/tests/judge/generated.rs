//! The least evidence: logits alone, log-probabilities, and generated tokens.

use std::time::Duration;

use layerdiff::{Check, Cpu, Model, Precision, Run, Trace, Verdict, Verify};
use layerdiff_model::TensorFile;

use crate::edited::{Edited, causes, taps, tensor};

const VOCABULARY: usize = 320;
const STEPS: std::ops::Range<usize> = 0..4;

fn logits_alone() -> Edited {
    Edited::open("qwen3", Precision::F32).keep(|tap| tap == "logits")
}

/// The trace with a tap `logprobs`, which is the log-softmax of its logits over `temperature`.
fn with_logprobs(mut trace: Edited, temperature: f32) -> Edited {
    for step in STEPS {
        let of_row = |row: &[f32]| {
            let total = row.iter().map(|&x| f64::from(x / temperature).exp()).sum::<f64>().ln();
            Vec::from_iter(row.iter().map(|&x| (f64::from(x / temperature) - total) as f32))
        };
        let values =
            Vec::from_iter(trace.values(&format!("{step}/logits")).chunks(VOCABULARY).flat_map(of_row));
        trace.file.tensors.insert(format!("{step}/logprobs"), tensor(&values, VOCABULARY, Precision::F32));
    }
    trace
}

#[test]
fn log_probabilities_are_judged_with_and_without_their_logits() {
    for has_logits in [true, false] {
        let trace = |temperature| {
            with_logprobs(logits_alone(), temperature).keep(|tap| has_logits || tap == "logprobs")
        };
        assert_eq!(trace(1.0).run().verdict, Verdict::Pass);
        let run = trace(1.0).change("0/logprobs", |all| all.rotate_right(VOCABULARY)).run();
        assert_eq!(taps(&run), ["logprobs"]);
        // Only the user knows whether a temperature is meant.
        let run = trace(0.7).run();
        assert!(
            run.verdict == Verdict::Inconclusive && run.gaps[0].reason.contains("temperature of 0.700"),
            "{:?}",
            run.gaps
        );
    }
}

#[test]
fn probabilities_must_sum_to_one_even_where_no_logits_are_recorded() {
    let trace = with_logprobs(logits_alone(), 1.0).keep(|tap| tap == "logprobs");
    let trace = trace.change("0/logprobs", |all| all.iter_mut().for_each(|y| *y += 0.01));
    let run = trace.verify_with(|verify| verify.activations(Precision::Bf16)).unwrap().runs.remove(0);
    assert!(run.faults[0].observed[0].text.contains("sum to 1.01"), "{:?}", run.faults);
}

#[test]
fn a_temperature_on_the_first_rows_excuses_no_later_one() {
    let trace = with_logprobs(logits_alone(), 0.7).keep(|tap| tap == "logprobs");
    assert_eq!(taps(&trace.change("2/logprobs", |all| all.reverse()).run()), ["logprobs"]);
}

#[test]
fn tokens_are_held_against_the_engines_logits_under_any_name() {
    let by_own_logits = |trace: Edited| {
        let run = trace.verify_with(|verify| verify.generated_from(13)).unwrap().runs.remove(0);
        run.greedy.as_ref().unwrap().by_own_logits
    };
    let mut renamed = logits_alone();
    for step in STEPS {
        let logits = renamed.file.tensors.remove(&format!("{step}/logits")).unwrap();
        renamed.file.tensors.insert(format!("{step}/scores"), logits);
    }
    let usual = by_own_logits(logits_alone());
    assert!(usual > 0 && by_own_logits(renamed) == usual);
}

/// The tokens of transformers' first step, and the ids of its last row of logits from the best down.
fn prompt_and_ranking() -> (Model, Vec<u32>, Vec<u32>) {
    let trace = logits_alone();
    let logits = trace.values("0/logits").split_off(12 * VOCABULARY);
    let mut ids = Vec::from_iter(0..VOCABULARY as u32);
    ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let steps = Trace::from_tensors("run".as_ref(), trace.file).unwrap().schedule().steps.clone();
    (trace.model, steps[0].tokens.clone(), ids)
}

#[test]
fn a_token_is_greedy_only_within_a_near_tie() {
    let (model, prompt, ranking) = prompt_and_ranking();
    let judge =
        |verify: Verify, rank: usize| verify.run_tokens(&prompt, &[ranking[rank]]).unwrap().runs.remove(0);
    let exact = || Verify::new(&model).activations(Precision::F32);
    assert_eq!(judge(exact(), 0).verdict, Verdict::Pass);
    let run = judge(exact(), 1);
    assert_eq!((taps(&run), run.faults[0].position), (vec!["tokens"], 13));
    assert!(run.faults[0].observed[0].text.contains("rank 2 "));
    assert_eq!(judge(Verify::new(&model), 200).verdict, Verdict::Fail);
    assert!(exact().run_tokens(&prompt, &[]).is_err() && exact().run_tokens(&prompt, &[320]).is_err());
}

#[test]
fn a_run_with_no_generated_token_is_no_greedy_pass() {
    let report = logits_alone().verify_with(|verify| verify.generated_from(500)).unwrap();
    assert_eq!(report.verdict, Verdict::Inconclusive);
}

/// transformers' logits, held against a config that says otherwise, give back transformers' settings.
fn against_config(setting: &str, wrong: &str, time: Duration) -> Run {
    let (folder, trace) = (tempfile::tempdir().unwrap(), logits_alone());
    let source = crate::edited::fixture("qwen3");
    std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let config = std::fs::read_to_string(source.join("config.json")).unwrap();
    assert!(config.contains(setting));
    std::fs::write(folder.path().join("config.json"), config.replace(setting, wrong)).unwrap();
    let model = Model::open(folder.path().to_str().unwrap()).unwrap();
    Edited { model, ..trace }.verify_with(|verify| verify.search_time(time)).unwrap().runs.remove(0)
}

#[test]
fn logits_alone_name_a_mistake_that_every_layer_makes() {
    for (setting, wrong, id, value) in
        [("30000.0", "500.0", "rope-theta", 3e4), ("0.0001", "0.01", "norm-eps", 1e-4)]
    {
        let run = against_config(setting, wrong, Duration::from_secs(20));
        assert_eq!(causes(&run)[0], id);
        assert!((run.faults[0].causes[0].value.unwrap() / value - 1.0).abs() < 0.02);
    }
}

#[test]
fn a_search_that_has_no_time_says_so_and_still_fails() {
    let (model, folder) = (Model::builtin(), tempfile::tempdir().unwrap());
    let path = folder.path().join("run.safetensors");
    Check::new(&model).inject("rope-reversed@1".parse().unwrap()).record(Cpu, &path).unwrap();
    let trace = Edited { file: TensorFile::open(&path).unwrap(), model }.keep(|tap| tap == "logits");
    let report = trace.verify_with(|verify| verify.search_time(Duration::ZERO)).unwrap();
    let run = &report.runs[0];
    let fault = run.faults.iter().chain(&run.doubts).next().unwrap();
    assert!(
        report.verdict != Verdict::Pass && fault.search.as_ref().unwrap().contains("--search-seconds"),
        "{report}"
    );
}

#[test]
fn a_bos_that_is_missing_or_doubled_is_pointed_out() {
    let (folder, source) = (tempfile::tempdir().unwrap(), crate::edited::fixture("qwen3"));
    std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let config = std::fs::read_to_string(source.join("config.json")).unwrap();
    std::fs::write(
        folder.path().join("config.json"),
        config.replace("\"bos_token_id\": null", "\"bos_token_id\": 1"),
    )
    .unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), "{\"add_bos_token\": true}").unwrap();
    let model = Model::open(folder.path().to_str().unwrap()).unwrap();
    for (prompt, note) in
        [([1, 7, 8], None), ([6, 7, 8], Some("not with the BOS")), ([1, 1, 8], Some("twice"))]
    {
        let warnings = Verify::new(&model).run_tokens(&prompt, &[9]).unwrap().warnings;
        let found = warnings.iter().find(|warning| warning.contains("BOS"));
        assert!(
            found.is_some() == note.is_some()
                && found.iter().zip(note).all(|(found, note)| found.contains(note)),
            "{warnings:?}"
        );
    }
}
