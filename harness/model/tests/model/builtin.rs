//! The built-in model must stay as it is, and must be one that exposes faults.

use layerdiff_core::{Encoding, Matmul, Op, Precision, Weight};
use layerdiff_model::Model;

use crate::graphs::{rms, run, windows};

fn packed(weight: &Weight) -> Vec<u8> {
    let Encoding::Affine(affine) = weight.encoding() else { panic!("{} is not packed", weight.name()) };
    assert_eq!((affine.bits, affine.group), (4, 64));
    let scales = affine.precision.decode(&affine.scales);
    assert!(scales.iter().any(|&scale| scale < 0.0) && scales.iter().any(|&scale| scale > 0.0));
    [&affine.codes[..], &affine.scales, &affine.biases].concat()
}

#[test]
fn its_bytes_never_change() {
    let model = Model::builtin();
    let bytes = model.graph().nodes.iter().flat_map(|node| match &node.op {
        Op::Embed(table) => packed(table),
        Op::Matmul(Matmul { weight, bias }) => {
            [packed(weight), Precision::F32.encode(bias.as_deref().unwrap_or_default())].concat()
        }
        Op::RmsNorm(norm) => Precision::F32.encode(&norm.weight),
        _ => Vec::new(),
    });
    let fnv = bytes
        .fold(0xCBF2_9CE4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3));
    assert_eq!(fnv, 0xEABF_0A81_9AC8_262C, "the snapshots depend on these weights");
    assert_eq!(windows(&model), [None, Some(16), None, Some(16)]);
}

#[test]
fn every_op_moves_the_result_and_stays_far_from_the_ends_of_f16() {
    let model = Model::builtin();
    let graph = model.graph();
    let tokens: Vec<u32> = (0..96).map(|i| (i * i * 7 + 3 * i) % graph.vocabulary as u32).collect();
    let outputs = run(graph, &tokens);
    for (node, output) in graph.nodes.iter().zip(&outputs) {
        let largest = output.abs().fold(0.0, |a: f64, &b| a.max(b));
        assert!(rms(output) > 0.1 && largest < 64.0, "{}: {} RMS, up to {largest}", node.name(), rms(output));
        for input in node.inputs.iter().map(|&input| &outputs[input]).filter(|x| x.dim() == output.dim()) {
            assert!(rms(&(output - input)) > 0.1 * rms(output), "{} barely changes an input", node.name());
        }
    }
}
