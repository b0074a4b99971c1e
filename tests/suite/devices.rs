//! What only wgpu and CUDA have: a compiler, a limit on bindings, and a device that can be lost.

use layerdiff::{
    Backend, BackendError, Check, Error, Model, Precision, TrialResult, Trials, cuda, run_op, wgpu,
};
use layerdiff_gpu::{Decoder, Routine};

use crate::case::{same_bits, sampled, samples};
use crate::files::{self, Outputs};

/// In bytes. It cuts the weights and steps below, and holds any one row.
const BINDING_LIMIT: usize = 8192;
/// It cuts the caches below, and holds one tile of their keys.
const ATTENTION_LIMIT: usize = 17 << 10;

/// A backend that is missing has been listed as such already.
pub fn add(trials: &mut Trials) {
    match cuda::find_nvrtc() {
        Ok(()) => trials.add("nvrtc::compiles_every_kernel", || {
            assert_eq!(cuda::compile_all()?, Routine::all().count());
            // The matmul on tensor cores is slow to compile, and reads no more of a decoder than the others do.
            let dense = Decoder::Dense(Precision::F16);
            for routine in [
                Routine::Narrow,
                Routine::TensorMatmul(dense, Precision::F16),
                Routine::TensorMatmul(dense, Precision::Bf16),
            ] {
                cuda::machine_code(routine, (8, 0))?;
            }
            let attention = [(Precision::F16, 64), (Precision::Bf16, 128)]
                .map(|(of, head)| Routine::TensorAttention(of, head));
            for routine in attention.into_iter().chain([Routine::PackKeys]) {
                cuda::machine_code(routine, (8, 0))?;
            }
            Ok(())
        }),
        Err(reason) => trials.add_missing("nvrtc", &reason.to_string()),
    }
    for adapter in wgpu::adapters().into_iter().flatten() {
        let (name, to_lose, to_probe) = (adapter.description(), adapter.clone(), adapter.clone());
        trials.add(&format!("{name}::probe"), move || {
            let error = layerdiff::probe::probe(&to_probe)?
                .into_iter()
                .find(|each| each.name == "sin within ±π")
                .and_then(|each| each.error);
            // No f32 sine is exact, and WGSL promises 11 bits.
            assert!(error.is_some_and(|error| (1e-8..=1.0 / 2048.0).contains(&error)), "{error:?}");
            Ok(())
        });
        trials.add(&format!("{name}::lost_device"), move || lost_device(to_lose.open()?));
        trials.add(&format!("{name}::binding_limit"), move || {
            cuts_keep_the_bits(adapter.open()?, |bytes| adapter.open_with_binding_limit(bytes))
        });
    }
    for device in cuda::devices().into_iter().flatten().filter(|device| device.unavailable().is_none()) {
        trials.add(&format!("{}::binding_limit", device.description()), move || {
            cuts_keep_the_bits(device.open()?, |bytes| Ok(device.open()?.with_binding_limit(bytes)))
        });
    }
    if let Ok(host) = layerdiff_host::open() {
        trials.add(&format!("{}::binding_limit", host.describe()), || {
            let open = layerdiff_host::open;
            cuts_keep_the_bits(open()?, |bytes| Ok(open()?.with_binding_limit(bytes)))
        });
    }
}

fn cuts_keep_the_bits<B: Backend>(
    mut whole: B,
    open_cut: impl Fn(usize) -> Result<B, BackendError>,
) -> TrialResult {
    let (mut for_others, mut for_attention) = (open_cut(BINDING_LIMIT)?, open_cut(ATTENTION_LIMIT)?);
    let context = "with small bindings";
    for name in sampled() {
        let cut = if name.contains("attention") { &mut for_attention } else { &mut for_others };
        for case in samples(&name, Precision::Bf16)? {
            let run = case.as_run().ok_or("it is one op")?;
            same_bits(&run_op(&mut *cut, &run)?, &run_op(&mut whole, &run)?, &format!("{case} {context}"))?;
        }
    }
    crate::matmul::stacked_experts(&mut for_others)?;
    let model = Model::builtin();
    let schedule = files::steps(&model, "37,1,9")?;
    let run = |backend| Outputs::of(&model, backend, schedule.clone(), Precision::F32);
    run(for_attention)?.same_bits_as(&run(whole)?, context)
}

fn lost_device(mut backend: wgpu::Wgpu) -> TrialResult {
    let (model, folder) = (Model::builtin(), tempfile::tempdir()?);
    let check = Check::new(&model).schedule(files::steps(&model, "2,1")?);
    check.run(&mut backend)?.assert_passed();
    backend.driver().destroy();
    for result in [check.run(&mut backend).map(drop), check.record(backend, &folder.path().join("trace"))] {
        let error = result.expect_err("a lost device gives no verdict");
        assert!(matches!(error, Error::Backend { cause: BackendError::DeviceLost(_), .. }), "{error}");
        assert_eq!(error.to_string().lines().count(), 1, "{error}");
    }
    assert_eq!(folder.path().read_dir()?.count(), 0, "the failed recording left a file");
    Ok(())
}
