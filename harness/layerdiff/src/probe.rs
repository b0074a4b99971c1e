//! Measures what WGSL leaves to each adapter: the accuracy of its functions, subnormals and NaN.

use std::f32::consts::PI;

use layerdiff_core::Precision;
use layerdiff_gpu::runner::{Argument, Dispatch, Program, Runner};
use layerdiff_wgpu::Adapter;
use serde::Serialize;

use crate::Error;

/// Evenly spaced arguments on which a function is measured.
const SAMPLES: usize = 4096;

/// One thing that an adapter was seen to do.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// What was computed.
    pub name: &'static str,
    /// The outcome in words.
    pub result: String,
    /// The largest error, where one was measured.
    pub error: Option<f64>,
}

/// The functions that `probe.wgsl` computes, in the order of its `switch`.
#[derive(Clone, Copy, PartialEq)]
enum Probed {
    Sin,
    Cos,
    Exp,
    Tanh,
    Double,
    UnpackF16,
    DiffersFromItself,
    TimesZero,
    MaxWithOne,
    Square,
}

/// Runs the adapter's own functions, which our kernels avoid or guard, and says how each behaves.
pub fn probe(adapter: &Adapter) -> Result<Vec<Measurement>, Error> {
    let failed = |cause| Error::of_backend(adapter.description(), "the probe", cause);
    let mut runner = adapter.runner().map_err(failed)?;
    let program = Program { prelude: include_str!("probe.wgsl").to_owned(), ..Program::default() };
    let (function, _) = runner.compile(&program).map_err(failed)?;
    let mut apply = |probed: Probed, arguments: &[f32]| {
        let mut buffers = [Precision::F32.encode(arguments)];
        let choice = Argument::Bytes([probed as u32, 0].map(u32::to_le_bytes).concat());
        let dispatch = Dispatch {
            function,
            arguments: vec![choice, Argument::Buffer { index: 0, offset: 0, bytes: 4 * arguments.len() }],
            grid: [arguments.len() as u64, 1, 1],
            threads: [1; 3],
            shared: Vec::new(),
        };
        runner.run(&mut buffers, &[dispatch]).map_err(failed).map(|()| Precision::F32.decode(&buffers[0]))
    };

    let mut found = Vec::new();
    let accuracies = [
        ("sin within ±π", Probed::Sin, f64::sin as fn(f64) -> f64, PI),
        ("cos within ±π", Probed::Cos, f64::cos, PI),
        ("sin within ±131,072", Probed::Sin, f64::sin, 131_072.0),
        ("cos within ±131,072", Probed::Cos, f64::cos, 131_072.0),
        ("exp within ±87", Probed::Exp, f64::exp, 87.0),
        ("tanh within ±10", Probed::Tanh, f64::tanh, 10.0),
    ];
    for (name, function, exact, limit) in accuracies {
        let shares = (0..SAMPLES).map(|index| 2.0 * index as f32 / (SAMPLES - 1) as f32 - 1.0);
        let arguments = Vec::from_iter(shares.map(|share| limit * share));
        let (is_relative, kind) =
            if function == Probed::Exp { (true, "relative") } else { (false, "absolute") };
        let errors = apply(function, &arguments)?.into_iter().zip(arguments).map(|(got, x)| {
            let exact = exact(x.into());
            ((f64::from(got) - exact) / if is_relative { exact } else { 1.0 }).abs()
        });
        let error = errors.max_by(f64::total_cmp);
        let result = format!("{kind} error up to {:.1e}", error.unwrap_or_default());
        found.push(Measurement { name, result, error });
    }

    let large = Vec::from_iter((10..SAMPLES).map(|step| step as f32 / 20.0).skip_while(|&x| x < 10.0));
    let mut results = apply(Probed::Tanh, &large)?.into_iter().zip(&large);
    let broken = results.find(|(y, _)| y.is_nan() || (y - 1.0).abs() > 1e-3);
    let result = broken.map_or("stays at 1".into(), |(y, x)| format!("gives {y} at {x}; clamp its argument"));
    found.push(Measurement { name: "tanh from 10 to 200", result, error: None });

    // Each has an argument, the result that IEEE 754 gives, and the words for that and for any other.
    let (nan, flushing) = (f32::NAN, ["kept", "flushed to zero"]);
    let behaviours = [
        ("f32 subnormals in a sum", Probed::Double, 1e-40, 2.0 * 1e-40, flushing),
        ("f16 subnormals in unpack2x16float", Probed::UnpackF16, 1.0, 2_f32.powi(-24), flushing),
        ("x != x for NaN", Probed::DiffersFromItself, nan, 1.0, ["true", "false, so test the bits"]),
        ("NaN · 0", Probed::TimesZero, nan, nan, ["NaN", "not NaN, so a stray read can hide"]),
        ("max(NaN, 1)", Probed::MaxWithOne, nan, 1.0, ["1", "NaN"]),
        ("pow(−2, 2)", Probed::Square, -2.0, 4.0, ["4", "not 4, so multiply instead"]),
    ];
    for (name, function, argument, standard, words) in behaviours {
        let got = apply(function, &[argument])?[0];
        let is_standard = got == standard || got.is_nan() && standard.is_nan();
        found.push(Measurement { name, result: words[usize::from(!is_standard)].to_owned(), error: None });
    }
    Ok(found)
}
