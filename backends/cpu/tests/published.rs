//! The plain decoders against the values that gguf, MLX and torch give for the same bytes.

use layerdiff_core::{Affine, Bytes, Encoding, FloatMode, Fp8, Ggml, Microscaled, Precision, Weight};
use layerdiff_cpu::reference::dequantize;
use safetensors::SafeTensors;

fn read(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../fixtures/dequant/{name}.safetensors", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn part(file: &SafeTensors, name: &str, part: &str) -> Bytes {
    Bytes::copy_from_slice(file.tensor(&format!("{name}.{part}")).unwrap().data())
}

fn assert_same_bits(file: &SafeTensors, name: &str, encoding: Encoding) {
    let values = file.tensor(&format!("{name}.values")).unwrap();
    let weight = Weight::new(name, values.shape()[0], values.shape()[1], encoding).unwrap();
    for ((at, got), expected) in dequantize(&weight).indexed_iter().zip(Precision::F32.decode(values.data()))
    {
        let agrees = got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan();
        assert!(agrees, "{name} gives {got:e} at {at:?}, not {expected:e}");
    }
}

#[test]
fn blocks_and_small_floats_have_their_publishers_bits() {
    let bytes = read("blocks");
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for format in Ggml::ALL {
        let name = format.kind().name;
        assert_same_bits(&file, name, Encoding::Ggml(format, part(&file, name, "codes")));
    }
    for mode in FloatMode::ALL {
        let [codes, scales] = ["codes", "scales"].map(|each| part(&file, mode.name(), each));
        assert_same_bits(&file, mode.name(), Encoding::Microscaled(Microscaled { mode, codes, scales }));
    }
    let [codes, scales] = ["codes", "scales"].map(|each| part(&file, "fp8", each));
    let fp8 = Fp8 { codes, tile_rows: 4, tile_columns: 16, rows_above: 0, scales, precision: Precision::F32 };
    assert_same_bits(&file, "fp8", Encoding::Fp8(fp8));
}

#[test]
fn affine_weights_have_the_bits_of_mlx() {
    let bytes = read("mlx-affine");
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for (bits, group) in Affine::BITS.into_iter().flat_map(|bits| Affine::GROUPS.map(|group| (bits, group))) {
        for precision in Precision::ALL {
            let name = format!("b{bits}-g{group}-{precision}");
            let [codes, scales, biases] = ["weight", "scales", "biases"].map(|each| part(&file, &name, each));
            assert_same_bits(
                &file,
                &name,
                Encoding::Affine(Affine { bits, group, codes, scales, biases, precision }),
            );
        }
    }
}

/// Core converts with the `half` crate.
#[test]
fn every_16_bit_float_has_the_value_that_half_gives() {
    let bytes = Bytes::from_iter((0..=u16::MAX).flat_map(u16::to_le_bytes));
    for precision in [Precision::F16, Precision::Bf16] {
        let weight = Weight::new("all", 256, 256, Encoding::Dense(precision, bytes.clone())).unwrap();
        for (got, expected) in dequantize(&weight).into_iter().zip(precision.decode(&bytes)) {
            assert!(
                got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan(),
                "{got:e} {expected:e}"
            );
        }
    }
}
