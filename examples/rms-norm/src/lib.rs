//! One kernel, and all that it takes to test it.

/// `y = x / √(mean(x²) + eps) · weight`, over each run of `weight.len()` values.
pub fn rms_norm(x: &[f32], weight: &[f32], eps: f32, y: &mut [f32]) {
    for (x, y) in x.chunks(weight.len()).zip(y.chunks_mut(weight.len())) {
        let mean_square = x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32;
        let factor = (mean_square + eps).sqrt().recip();
        for ((y, x), w) in y.iter_mut().zip(x).zip(weight) {
            *y = x * factor * w;
        }
    }
}

#[cfg(test)]
mod tests {
    use layerdiff::{Backend, HostBackend, Model, Op, Snapshots, Suite};

    fn backend() -> impl Backend {
        HostBackend::new("mine", &["rms_norm"], |op, call| {
            let (Op::RmsNorm(norm), x, y) = (op, &call.inputs[0], call.output) else { unreachable!() };
            for token in 0..call.tokens.len() {
                let (x, y) = (&x.buffer[x.layout.row(token)], &mut y.buffer[y.layout.row(token)]);
                super::rms_norm(x, &norm.weight, norm.eps as f32, y);
            }
            Ok(())
        })
    }

    #[test]
    fn passes_the_op_suite() {
        Suite::default().only("rms_norm").run(backend()).unwrap().assert_passed();
    }

    /// The reference runs the model's other ops. In your own crate, give the snapshots a folder of their own.
    #[test]
    fn gives_the_layers_of_the_snapshots() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../snapshots");
        Snapshots::new(&Model::builtin(), folder, "builtin").assert_matches(backend());
    }
}
