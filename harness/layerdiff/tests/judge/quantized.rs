//! Checkpoints of the quantization libraries, with traces that transformers recorded through those libraries.

use std::path::{Path, PathBuf};

use layerdiff::ndarray::Array2;
use layerdiff::suite::{WeightFormat, WeightRange};
use layerdiff::{
    Allow, Check, Cpu, Encoding, Model, Op, OpRun, Precision, Rounding, Run, Schedule, Suite, Trace, Verdict,
    Verify, Weight, WeightsReport, assert_case,
};
use layerdiff_model::{StoredTensor, TensorFile};
use serde_json::json;
use tempfile::TempDir;

use crate::healthy::{matmul, random};

const LLAMAS: [&str; 5] = ["gptq", "nf4", "w4a16", "w8a8", "w4a4"];
const UP: &str = "model.layers.0.mlp.up_proj";

/// The mistakes that need these formats, each with a trial and a fixture that it can be made in.
pub const MISTAKES: [(&str, &str, Option<&str>); 11] = [
    ("dequant-zero-point-off-by-one", "matmul::gptq3", Some("gptq")),
    ("dequant-zero-point-ignored", "matmul::int8", Some("w4a16")),
    ("dequant-zero-point-missing", "embed::packed8", Some("w4a16")),
    // The suite draws no zero point of 0, as engines disagree about it.
    ("dequant-zero-point-overflow", "", None),
    ("dequant-twos-complement", "matmul::packed4", None),
    ("dequant-awq-order", "expert_matmul::awq4", None),
    ("dequant-group-index-ignored", "matmul::gptq4", Some("gptq")),
    ("dequant-global-scale-ignored", "embed::global_nvfp4", Some("w4a4")),
    ("dequant-global-scale-inverted", "expert_matmul::global_nvfp4", Some("w4a4")),
    ("dequant-nested-offset-ignored", "matmul::bnb4", Some("nf4")),
    ("dequant-nf4-fp4-mixed-up", "embed::bnb4", Some("nf4")),
];

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/quantized").join(path)
}

fn llama(name: &str) -> PathBuf {
    fixture("llama").join(name)
}

fn open(folder: &Path) -> Model {
    Model::open(folder.to_str().unwrap()).unwrap()
}

/// Holds the trace of the fixture `name` against the checkpoint in `folder`.
fn verify(folder: &Path, name: &str, allow: &[Rounding]) -> Run {
    let (model, trace) = (open(folder), Trace::open(&llama(name).join("trace.safetensors")).unwrap());
    allow.iter().copied().fold(Verify::new(&model), Verify::allow).run(&trace).unwrap().runs.remove(0)
}

/// A copy of a fixture in which `change` has been made to each tensor whose name ends with one of `endings`.
fn changed(name: &str, endings: &[&str], change: impl Fn(&str, &StoredTensor) -> Vec<u8>) -> TempDir {
    let (copy, file) = (TempDir::new().unwrap(), llama(name).join("model.safetensors"));
    std::fs::copy(llama(name).join("config.json"), copy.path().join("config.json")).unwrap();
    let mut bytes = std::fs::read(&file).unwrap();
    let tensors = TensorFile::open(&file).unwrap().tensors;
    for (name, tensor) in tensors.iter().filter(|(name, _)| endings.iter().any(|end| name.ends_with(end))) {
        let header = 8 + usize::from_le_bytes(*bytes.first_chunk().unwrap());
        let places: serde_json::Value = serde_json::from_slice(&bytes[8..header]).unwrap();
        let start = header + places[name]["data_offsets"][0].as_u64().unwrap() as usize;
        bytes[start..start + tensor.bytes.len()].copy_from_slice(&change(name, tensor));
    }
    std::fs::write(copy.path().join("model.safetensors"), bytes).unwrap();
    copy
}

fn with_floats(tensor: &StoredTensor, change: impl Fn(usize, f32) -> f32) -> Vec<u8> {
    let precision = tensor.precision().unwrap();
    let values = precision.decode(&tensor.bytes).into_iter().enumerate();
    precision.encode(&Vec::from_iter(values.map(|(index, value)| change(index, value))))
}

fn with_words(tensor: &StoredTensor, change: fn(u32) -> u32) -> Vec<u8> {
    tensor
        .bytes
        .as_chunks()
        .0
        .iter()
        .flat_map(|&word| change(u32::from_le_bytes(word)).to_le_bytes())
        .collect()
}

fn first_fault(run: &Run<impl std::fmt::Debug>) -> (&str, &str) {
    let fault = run.faults.first().unwrap_or_else(|| panic!("{run:#?}"));
    (&fault.tap, fault.causes.first().map_or("", |cause| &cause.id))
}

#[test]
fn the_libraries_own_runs_pass() {
    for name in ["gptq", "nf4", "w4a16"] {
        let run = verify(&llama(name), name, &[]);
        assert!(run.verdict == Verdict::Pass && run.allow.is_empty() && run.unjudged.is_empty(), "{run:#?}");
    }
    for name in LLAMAS {
        Check::new(&open(&llama(name))).activations(Precision::Bf16).run(Cpu).unwrap().assert_passed();
    }
}

#[test]
fn rounded_activations_that_the_config_asks_for_are_no_fault() {
    for (name, rounding) in [("w8a8", Rounding::Fp8Activations), ("w4a4", Rounding::Fp4Activations)] {
        let run = verify(&llama(name), name, &[]);
        let said = run.reason.iter().chain(&run.warnings).any(|text| text.contains(rounding.name()));
        assert!(run.verdict != Verdict::Fail && said, "{run:#?}");
        let declared = verify(&llama(name), name, &[rounding]);
        assert_eq!(declared.verdict, Verdict::Pass, "{declared:#?}");
    }
}

#[test]
fn an_unexplained_error_is_a_doubt_only_where_calibrated_scales_may_clip() {
    for (name, tensor, rounding, verdict) in [
        ("w4a4", "weight_packed", Rounding::Fp4Activations, Verdict::Inconclusive),
        ("w8a8", "weight", Rounding::Fp8Activations, Verdict::Fail),
    ] {
        let reversed = changed(name, &[&format!("{UP}.{tensor}")], |_, codes| {
            codes.bytes.iter().rev().copied().collect()
        });
        let run = verify(reversed.path(), name, &[rounding]);
        let taps = Vec::from_iter(run.faults.iter().chain(&run.doubts).map(|fault| &*fault.tap));
        assert_eq!((run.verdict, taps), (verdict, vec![UP]), "{run:#?}");
    }
}

/// The trace is the library's, and the checkpoint is changed so that the library seems to have misread it.
#[test]
fn a_library_that_misreads_one_matrix_is_named() {
    type Change = fn(&str, &StoredTensor) -> Vec<u8>;
    let swap: Change = |_, codes| codes.bytes.iter().map(|byte| byte.rotate_left(4)).collect();
    let cases: [(&str, &str, Change, &str); 5] = [
        (
            "gptq",
            "qzeros",
            |_, zeros| with_words(zeros, |word| word - 0x1111_1111),
            "dequant-zero-point-off-by-one",
        ),
        ("nf4", "weight", swap, "dequant-nibble-order"),
        ("w4a16", "weight_packed", |_, codes| with_words(codes, reversed_nibbles), "dequant-word-order"),
        ("w4a4", "weight_packed", swap, "dequant-nibble-order"),
        (
            "w4a4",
            "weight_global_scale",
            |_, scale| with_floats(scale, |_, x| x.recip()),
            "dequant-global-scale-inverted",
        ),
    ];
    for (name, tensor, change, expected) in cases {
        let run = verify(changed(name, &[&format!("{UP}.{tensor}")], change).path(), name, &[]);
        let causes =
            Vec::from_iter(run.faults.iter().flat_map(|fault| &fault.causes).map(|cause| &*cause.id));
        assert!(
            run.faults.len() == 1 && run.faults[0].tap == UP && causes.contains(&expected),
            "{expected}: {run:#?}"
        );
    }
}

fn reversed_nibbles(word: u32) -> u32 {
    u32::from_be_bytes(word.to_le_bytes().map(|byte| byte.rotate_left(4)))
}

#[test]
fn each_mistake_is_named_in_the_suite_and_in_a_model() {
    let saved = TempDir::new().unwrap();
    for (id, trial, model) in MISTAKES {
        if !trial.is_empty() {
            let suite = Suite::default().only(trial).save_in(Some(saved.path().into()));
            let fault = suite
                .inject(layerdiff::Mistake::named(id).unwrap())
                .run(Cpu)
                .unwrap()
                .runs
                .remove(0)
                .faults
                .remove(0);
            assert!(fault.causes.iter().any(|cause| cause.id == id), "{id}: {fault:#?}");
            assert_case(fault.case.unwrap(), Cpu);
        }
        let Some(model) = model.map(|name| open(&llama(name))) else { continue };
        let check = Check::new(&model).inject(format!("{id}@0.mlp.up_proj").parse().unwrap());
        assert_eq!(first_fault(&check.run(Cpu).unwrap().runs[0]), (UP, id));
    }
}

/// The causes that are named if a kernel takes `weight` to hold `value` at each row and column, or `None` if it passes.
fn causes(weight: &Weight, precision: Precision, value: impl Fn(usize, usize) -> f32) -> Option<Vec<String>> {
    let x = random(48, weight.columns(), 1.0, precision, 3);
    let y =
        x.dot(&Array2::from_shape_fn((weight.columns(), weight.rows()), |(column, row)| value(row, column)));
    let schedule = Schedule::consecutive([&Vec::from_iter(0..48)[..]]);
    let run = OpRun { op: &matmul(weight), schedule: &schedule, inputs: &[x.to_shared()], precision };
    let fault = run.judge(&y.mapv(|y| precision.round(y)).to_shared(), Allow::default()).unwrap()?;
    Some(fault.causes.into_iter().map(|cause| cause.id).collect())
}

fn nibble(bytes: &[u8], index: usize) -> f32 {
    f32::from(bytes[index / 2] >> (index % 2 * 4) & 15)
}

#[test]
fn kernels_that_misread_awq_and_gptq_are_named() {
    let weight = WeightFormat::Awq.draw((32, 128), 1, WeightRange::Moderate, 1);
    let Encoding::Integers(w) = weight.encoding() else { unreachable!() };
    let awq = |place: fn(usize) -> usize| {
        causes(&weight, Precision::F32, |row, column| {
            let zero_point = nibble(w.zero_points.as_ref().unwrap(), column / 32 * 32 + place(row));
            (nibble(&w.codes, column * 32 + place(row)) - zero_point) * w.scale(row, column / 32)
        })
    };
    assert_eq!(awq(|row| row / 8 * 8 + [0, 4, 1, 5, 2, 6, 3, 7][row % 8]), None);
    assert_eq!(awq(|row| row).unwrap(), ["dequant-awq-order"]);
    assert_eq!(awq(|row| row / 8 * 8 + [0, 2, 4, 6, 1, 3, 5, 7][row % 8]).unwrap(), ["dequant-awq-order"]);

    // The 1 is added to each stored zero point, as ExLlama does it, and some are 15.
    let weight = WeightFormat::Gptq { bits: 4 }.draw((32, 256), 0, WeightRange::Any, 1);
    let Encoding::Integers(w) = weight.encoding() else { unreachable!() };
    let value = |row: usize, column: usize| {
        let zero_point = nibble(w.zero_points.as_ref().unwrap(), column / 128 * 32 + row) + 1.0;
        (nibble(&w.codes, (column / 8 * 32 + row) * 8 + column % 8) - zero_point) * w.scale(row, column / 128)
    };
    assert_eq!(causes(&weight, Precision::F32, value).unwrap(), ["dequant-zero-point-overflow"]);
}

#[test]
fn kernels_that_dequantize_in_16_bits_pass() {
    for (seed, precision) in (0..12).zip([Precision::F16, Precision::Bf16].into_iter().cycle()) {
        let round = |x: f32| precision.round(x);
        // Scales in f32 for whole rows, whose products with the code and the zero point are rounded apart.
        let weight = WeightFormat::Gptq { bits: 4 }.draw((64, 256), 8, WeightRange::Moderate, seed);
        let Encoding::Integers(w) = weight.encoding() else { unreachable!() };
        let term = |number: i32, row| round(number as f32 * round(w.scale(row, 0)));
        let apart = |row, column| round(term(w.code(row, column), row) - term(w.zero_point(row, 0), row));
        assert_eq!(causes(&weight, precision, apart), None);

        // The level and the scale are both rounded, as in bitsandbytes' kernel for one token.
        let weight = WeightFormat::Bnb4.draw((64, 256), 1, WeightRange::Moderate, seed);
        let Encoding::Bnb4(w) = weight.encoding() else { unreachable!() };
        let level = |index: usize| round(layerdiff::Bnb4::NF4[usize::from(w.code(index))]);
        assert_eq!(
            causes(&weight, precision, |row, i| round(level(256 * row + i) * round(w.scale(256 * row + i)))),
            None
        );

        // The global scale is rounded, which moves every result alike.
        let weight = WeightFormat::GlobalNvfp4.draw((64, 256), 0, WeightRange::Moderate, seed);
        let Encoding::Nvfp4(w) = weight.encoding() else { unreachable!() };
        let values = layerdiff::dequantize(&weight);
        let factor = round(w.global * 1024.0) / (w.global * 1024.0);
        assert_eq!(causes(&weight, precision, |row, column| round(values[[row, column]] * factor)), None);
        assert_eq!(
            causes(&weight, precision, |row, column| values[[row, column]] * 1.03).unwrap(),
            ["scaled"]
        );
    }
}

#[test]
fn conversions_are_held_against_their_original() {
    let compare = |folder: &Path| {
        let [original, other] = [&llama("original"), folder].map(|path| path.to_str().unwrap().to_owned());
        WeightsReport::compare(&original, &other, &|_, _| {}).unwrap().runs.remove(0)
    };
    for name in LLAMAS {
        let run = compare(&llama(name));
        assert_eq!(run.verdict, Verdict::Pass, "{run:#?}");
        WeightsReport::audit(llama(name).to_str().unwrap(), &|_, _| {}).unwrap().assert_passed();
    }
    let as_v2 = changed("gptq", &["up_proj.qzeros"], |_, zeros| with_words(zeros, |word| word + 0x1111_1111));
    assert_eq!(first_fault(&compare(as_v2.path())), (UP, "zero-point-off-by-one"));
    let doubled =
        changed("w4a4", &["up_proj.weight_global_scale"], |_, scale| with_floats(scale, |_, x| 2.0 * x));
    assert_eq!(first_fault(&compare(doubled.path())), (UP, "scaled"));

    // As AWQ does it, a factor for each group of channels moves from a norm to the matrices that read it.
    let moved = ["post_attention_layernorm.weight", "gate_proj.weight_scale", "up_proj.weight_scale"];
    let smoothed = changed("w4a16", &moved, |name, tensor| match name.contains("norm") {
        true => with_floats(tensor, |column, w| w / [0.5, 2.0][column / 32]),
        false => with_floats(tensor, |index, scale| scale * [0.5, 2.0][index % 2]),
    });
    let run = compare(smoothed.path());
    assert!(run.verdict == Verdict::Inconclusive && run.reason.as_ref().unwrap().contains("AWQ"), "{run:#?}");
}

#[test]
fn without_a_graph_a_matrix_that_was_packed_transposed_is_a_gap() {
    let turned = changed("original", &["up_proj.weight"], |_, tensor| {
        let values = Precision::Bf16.decode(&tensor.bytes);
        with_floats(tensor, |index, _| values[index % 64 * 64 + index / 64])
    });
    let packed = changed("nf4", &[], |_, _| Vec::new());
    let [a, b] = [&turned, &packed].map(|copy| copy.path().to_str().unwrap());
    let compare = || WeightsReport::compare(a, b, &|_, _| {}).unwrap().runs.remove(0);
    assert_eq!(first_fault(&compare()), (UP, "transposed"));
    for config in [&turned, &packed].map(|copy| copy.path().join("config.json")) {
        let text = std::fs::read_to_string(&config).unwrap();
        std::fs::write(config, text.replace("\"llama\"", "\"unheard_of\"")).unwrap();
    }
    let run = compare();
    assert_eq!(
        (run.verdict, &run.unjudged[..]),
        (Verdict::Inconclusive, &[format!("{UP}.weight")][..]),
        "{run:#?}"
    );
}

#[test]
fn a_graph_file_picks_rows_of_gpt_oss_experts_where_they_are_packed() {
    let stack = json!({"tensor": "experts.gate_up_proj", "shape": [3, 64, 8], "transposed": true});
    let with = |key: &str, value| {
        let mut matrix = stack.clone();
        matrix[key] = value;
        matrix
    };
    let nodes = json!([
        {"name": "table", "op": "embed", "weight": with("index", json!(0))},
        {"name": "ids", "op": "expert_ids", "ids": [2, 1]},
        {"name": "up", "op": "expert_matmul", "inputs": ["table", "ids"], "experts": 3,
         "expert": with("rows", json!([{"start": 1, "shape": [4], "strides": [2]}]))},
    ]);
    let blocks = [json!({"layer": null, "nodes": nodes})];
    let graph = json!({"format": "layerdiff-graph", "version": 1, "family": "vectors", "source": "a test", "vocabulary": 8, "blocks": blocks});
    let (file, folder) = (tempfile::NamedTempFile::new().unwrap(), fixture("vectors/mxfp4"));
    std::fs::write(&file, graph.to_string()).unwrap();
    let model = Model::with_graph(folder.to_str().unwrap(), file.path()).unwrap();

    let expected =
        &TensorFile::open(&folder.join("values.safetensors")).unwrap().tensors["experts.gate_up_proj"];
    let Op::ExpertMatmul(experts) = &model.graph().nodes[2].op else { unreachable!() };
    for (expert, values) in experts.iter().zip(Precision::F32.decode(&expected.bytes).chunks(8 * 64)) {
        assert!(!expert.is_transposed() && matches!(expert.format(), Encoding::Microscaled(_)));
        assert_eq!(expert.decode(), Vec::from_iter(values.chunks(64).skip(1).step_by(2)).concat());
    }
    Check::new(&model).run(Cpu).unwrap().assert_passed();
}
