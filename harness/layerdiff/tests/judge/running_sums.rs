//! Sums whose terms keep one sign and then cancel, so that the running sum is far larger than the result.

use layerdiff::Precision::F32;
use layerdiff::ndarray::Array2;
use layerdiff::{Allow, Attention, Check, Cpu, Encoding, Model, Op, OpRun, Schedule, Verdict, Weight};
use layerdiff_model::TensorFile;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::edited::Edited;
use crate::healthy::{OUTPUTS, dot, matmul, product, random, rounded_attention};

const LENGTH: usize = 1024;

/// About 1 in the first half of the rows, and −1 in the rest.
fn turning(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    let sign = |(row, _)| if row < rows / 2 { 1.0 } else { -1.0 };
    Array2::from_shape_fn((rows, columns), sign) + random(rows, columns, 0.02, F32, seed)
}

/// Values that drift along a text, under nearly even attention; and weights whose sign turns halfway along a row.
#[test]
fn one_serial_accumulator_passes_in_matmul_and_attention() {
    let w = turning(LENGTH, OUTPUTS, 1).reversed_axes().as_standard_layout().into_owned();
    let weight =
        Weight::new("w", OUTPUTS, LENGTH, Encoding::Dense(F32, F32.encode(w.as_slice().unwrap()).into()));
    let x = random(LENGTH, LENGTH, 0.02, F32, 2) + 1.0;
    let [q, k, v] =
        [random(LENGTH, 32, 0.1, F32, 3), random(LENGTH, 32, 0.1, F32, 4), turning(LENGTH, 32, 5)];
    let attention =
        Attention { heads: 1, kv_heads: 1, head_dim: 32, scale: 0.18, window: None, soft_cap: None };
    let cases = [
        (matmul(&weight.unwrap()), product(&x, &w, dot), vec![x]),
        (Op::Attention(attention), rounded_attention([&q, &k, &v], F32, F32), vec![q, k, v]),
    ];
    let schedule = Schedule::consecutive([&Vec::from_iter(0..LENGTH as u32)[..]]);
    for (op, y, inputs) in cases {
        let inputs = Vec::from_iter(inputs.into_iter().map(Array2::into_shared));
        let run = OpRun { op: &op, schedule: &schedule, inputs: &inputs, precision: F32 };
        let judge = |factor: f32| run.judge(&(&y * factor).into_shared(), Allow::default()).unwrap();
        assert_eq!(judge(1.0), None, "{}", op.name());
        assert!(judge(1.01).is_some(), "{}", op.name());
    }
}

#[test]
fn it_passes_where_the_matmul_was_not_recorded() {
    const HIDDEN: usize = 64;
    const WIDE: usize = 4 * LENGTH;
    const TOKENS: usize = 48;
    let (folder, layer) = (tempfile::tempdir().unwrap(), |name: &str| format!("model.layers.0.{name}"));
    let down = turning(WIDE, HIDDEN, 1).reversed_axes().as_standard_layout().into_owned();
    let mut matrices = vec![("model.embed_tokens".to_owned(), random(TOKENS, HIDDEN, 0.02, F32, 2) + 1.0)];
    matrices.extend(
        ["q", "k", "v", "o"]
            .map(|x| (layer(&format!("self_attn.{x}_proj")), Array2::zeros((HIDDEN, HIDDEN)))),
    );
    matrices.extend(
        ["gate", "up"].map(|x| (layer(&format!("mlp.{x}_proj")), random(WIDE, HIDDEN, 1e-3, F32, 3) + 0.016)),
    );
    matrices.push((layer("mlp.down_proj"), down.clone()));
    let norms = ["model.norm".to_owned(), layer("input_layernorm"), layer("post_attention_layernorm")];
    let tensors = matrices
        .iter()
        .map(|(name, values)| (name, values.shape().to_vec(), F32.encode(values.as_slice().unwrap())));
    let tensors = Vec::from_iter(
        tensors.chain(norms.iter().map(|name| (name, vec![HIDDEN], F32.encode(&[1.0; HIDDEN])))),
    );
    let views = tensors.iter().map(|(name, shape, bytes)| {
        (format!("{name}.weight"), TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": 1,
        "num_attention_heads": 2, "vocab_size": TOKENS, "tie_word_embeddings": true,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();

    let (model, path) = (Model::open(folder.path().to_str().unwrap()).unwrap(), folder.path().join("trace"));
    let schedule = Schedule::consecutive([&Vec::from_iter(0..TOKENS as u32)[..]]);
    Check::new(&model).schedule(schedule).record(Cpu, &path).unwrap();
    let trace = Edited { file: TensorFile::open(&path).unwrap(), model };
    let rows = |key: &str, width| Array2::from_shape_vec((TOKENS, width), trace.values(key)).unwrap();
    let y = rows("0/model.embed_tokens", HIDDEN)
        + product(&rows("0/model.layers.0.mlp.down_proj:in", WIDE), &down, dot);
    let trace =
        trace.keep(|tap| tap.starts_with("model.") && !tap.ends_with("down_proj") && tap != "model.norm");
    let run = trace.change("0/model.layers.0", |values| *values = y.into_iter().collect()).run();
    assert_eq!((run.verdict, run.unjudged.len()), (Verdict::Pass, 0), "{run:#?}");
}
