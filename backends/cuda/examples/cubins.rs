//! Writes the sm_90 machine code that a matmul of 4,096 by 4,096 launches, for `ci/machine_code.py`. It needs no GPU.
//!
//! The argument is a folder. Each line of the output has a file's name, and the warps of that kernel's launch.

use std::error::Error;
use std::path::Path;

use layerdiff_core::{
    Affine, Backend, BackendError, Call, Description, Encoding, Ggml, Layout, Matmul, Op, Precision, View,
    ViewMut, Weight,
};
use layerdiff_gpu::{Driver, GpuBackend, Launch, Routine};

const SIDE: usize = 4096;

/// A device that only notes the routine and the warps of its last launch.
#[derive(Default)]
struct LastLaunch(Option<(Routine, u32)>);

// SAFETY: no kernel runs.
unsafe impl Driver for LastLaunch {
    type Memory = ();
    type Function = Routine;

    fn store(&mut self, _: &[u8]) -> Result<(), BackendError> {
        Ok(())
    }

    fn reserve(&mut self, _: usize) -> Result<(), BackendError> {
        Ok(())
    }

    fn fetch(&mut self, _: &(), _: &mut [u8]) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }

    fn has_tensor_cores(&self) -> bool {
        true
    }

    fn compile(&mut self, routine: Routine) -> Result<Routine, BackendError> {
        Ok(routine)
    }

    unsafe fn launch(&mut self, routine: &Routine, launch: Launch<()>) -> Result<(), BackendError> {
        self.0 = Some((*routine, launch.grid.iter().product::<u32>() * launch.threads / 32));
        Ok(())
    }
}

fn last_launch(
    encoding: Encoding,
    tokens: usize,
    precision: Precision,
) -> Result<(Routine, u32), Box<dyn Error>> {
    let description = Description { name: String::new(), device: String::new() };
    let mut backend = GpuBackend::new(LastLaunch::default(), description, false);
    let weight = Weight::new("zeros", SIDE, SIDE, encoding)?;
    let kernel = backend.prepare(&Op::Matmul(Matmul { weight, bias: None }), precision)?;
    let (x, mut y) =
        (backend.allocate(tokens * SIDE, precision)?, backend.allocate(tokens * SIDE, precision)?);
    let layout = Layout::of_rows(0..tokens, SIDE);
    let (inputs, output) = (vec![View { buffer: &x, layout }], ViewMut { buffer: &mut y, layout });
    backend.run(
        &kernel,
        Call { tokens: &vec![0; tokens], start: 0, segments: &[], inputs, state: vec![], output },
    )?;
    Ok(backend.driver().0.ok_or("nothing was launched")?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args_os().nth(1).ok_or("give a folder for the cubins")?;
    let zeros = |values: usize, bytes: usize| vec![0; SIDE * SIDE / values * bytes].into();
    let ggml = [Ggml::Q4_0, Ggml::Q4_K, Ggml::Q6_K, Ggml::Q8_0].map(|format| {
        let kind = format.kind();
        (kind.name.to_owned(), Encoding::Ggml(format, zeros(kind.block_values, kind.block_bytes)))
    });
    let of_each_type = [Precision::F16, Precision::Bf16].into_iter().flat_map(|precision| {
        let (codes, scales, biases) = (zeros(2, 1), zeros(64, 2), zeros(64, 2));
        let affine = Encoding::Affine(Affine { bits: 4, group: 64, codes, scales, biases, precision });
        [
            (format!("affine4_{precision}"), affine),
            (precision.to_string(), Encoding::Dense(precision, zeros(1, 2))),
        ]
    });
    for (format, encoding) in ggml.into_iter().chain(of_each_type) {
        for (tokens, precision) in [(1, Precision::F32), (512, Precision::F16), (512, Precision::Bf16)] {
            let (routine, warps) = last_launch(encoding.clone(), tokens, precision)?;
            let name = format!("{format}-{tokens}-{precision}.cubin");
            std::fs::write(Path::new(&folder).join(&name), layerdiff_cuda::machine_code(routine, (9, 0))?)?;
            println!("{name} {warps}");
        }
    }
    Ok(())
}
