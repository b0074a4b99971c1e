//! Times a one-token matmul on one core in each weight format, which is mostly the time to decode it.

use std::time::Instant;

use layerdiff_core::{Affine, Bytes, Encoding, FloatMode, Fp8, Ggml, Microscaled, Precision, Weight};
use layerdiff_cpu::project;
use ndarray::Array2;

const ROWS: usize = 512;
const COLUMNS: usize = 2048;
const COUNT: usize = ROWS * COLUMNS;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global()?;
    // As scales, these bytes give no f32 subnormal, which some processors multiply slowly.
    let bytes = |length: usize| Bytes::from_iter((0..length).map(|i| 0x30 + (i * 37 % 67) as u8));
    let ggml = Ggml::ALL.map(|format| {
        Encoding::Ggml(format, bytes(COUNT / format.kind().block_values * format.kind().block_bytes))
    });
    let mlx = FloatMode::ALL.map(|mode| {
        let (codes, scales) = (bytes(COUNT * mode.bits() / 8), bytes(COUNT / mode.group()));
        Encoding::Microscaled(Microscaled { mode, codes, scales })
    });
    let (precision, factors) = (Precision::F16, bytes(COUNT / 32));
    let affine = Affine::BITS.map(|bits| {
        let (codes, scales, biases) = (bytes(COUNT * bits / 8), factors.clone(), factors.clone());
        Encoding::Affine(Affine { bits, group: 64, codes, scales, biases, precision })
    });
    let (codes, scales) = (bytes(COUNT), bytes(COUNT / 128 / 128 * 2));
    let fp8 = Fp8 { codes, tile_rows: 128, tile_columns: 128, rows_above: 0, scales, precision };

    let x = Array2::ones((1, COLUMNS));
    for encoding in ggml.into_iter().chain(mlx).chain(affine).chain([Encoding::Fp8(fp8)]) {
        let weight = Weight::new("timed", ROWS, COLUMNS, encoding)?;
        let time = |_| {
            let start = Instant::now();
            std::hint::black_box(project(&weight, x.view()));
            start.elapsed().as_secs_f64()
        };
        let best = (0..40).map(time).fold(f64::INFINITY, f64::min);
        println!("{:.3} ns a weight  {:?}", best * 1e9 / COUNT as f64, weight.encoding());
    }
    Ok(())
}
