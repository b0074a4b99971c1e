//! A vocabulary so large that the head is run and judged a batch of rows at a time.

use std::collections::HashMap;
use std::path::Path;

use layerdiff::{Check, Cpu, Input, Model, Precision, Verdict};
use layerdiff_model::TensorFile;
use layerdiff_trace::TensorWriter;

use crate::edited::{Edited, causes, fixture, taps};

const VOCABULARY: usize = 1 << 17;

/// The Gemma 2 fixture with a longer table.
fn widen(folder: &Path) -> Model {
    let config = std::fs::read(fixture("gemma2").join("config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["vocab_size"] = VOCABULARY.into();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let mut tensors = TensorFile::open(&fixture("gemma2").join("model.safetensors")).unwrap().tensors;
    let (table, mut rng) =
        (tensors.get_mut("model.embed_tokens.weight").unwrap(), fastrand::Rng::with_seed(1));
    table.shape[0] = VOCABULARY;
    let values = Vec::from_iter((0..VOCABULARY * table.shape[1]).map(|_| rng.f32() - 0.5));
    table.bytes = table.precision().unwrap().encode(&values).into();
    let layout = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dtype, tensor.shape.clone()));
    let path = folder.join("model.safetensors");
    let mut file = TensorWriter::create(&path, HashMap::new(), layout.collect(), |_| false).unwrap();
    tensors.values().for_each(|tensor| file.write(&tensor.bytes).unwrap());
    file.finish().unwrap();
    Model::open(folder.to_str().unwrap()).unwrap()
}

#[test]
fn batches_of_the_head_give_one_verdict() {
    let folder = tempfile::tempdir().unwrap();
    let (model, path) = (widen(folder.path()), folder.path().join("trace"));
    // A batch has 128 rows, so the first step is cut.
    let input = Input { steps: Some("140,1,3".parse().unwrap()), ..Input::default() };
    let check = Check::new(&model).schedule(input.schedule(&model).unwrap());
    let run = check.run(Cpu).unwrap().runs.remove(0);
    assert_eq!((run.verdict, run.judged), (Verdict::Pass, 3 * model.graph().nodes.len()));
    assert_eq!(run.layers.len(), model.graph().blocks.len());
    let prediction = run.details.prediction.unwrap();
    assert_eq!((prediction.position, prediction.agreement), (143, Some((144, 144))));

    check.activations(Precision::Bf16).record(Cpu, &path).unwrap();
    let trace = Edited { model, file: TensorFile::open(&path).unwrap() };
    let from_row = |row: usize| move |values: &mut Vec<f32>| values[row * VOCABULARY..].fill(0.0);
    let run = trace.change("0/logits", from_row(100)).change("1/logits", from_row(0)).run();
    assert_eq!((taps(&run), causes(&run).len(), run.unjudged.len()), (vec!["logits"], 0, 0), "{run:#?}");
    let fault = &run.faults[0];
    assert!(fault.observed[0].text.contains("the result is zero"));
    assert_eq!((fault.step, fault.position, fault.steps), (0, 100, 2));
    assert_eq!(fault.pattern, "positions 100-140");
}
