//! What a step of one token asks of a GPU's driver. On a fast GPU those calls take longer than the kernels.

use std::cell::RefCell;

use layerdiff::{BackendError, Bench, Description, TrialResult, Trials};
use layerdiff_gpu::{Driver, GpuBackend, Launch, Routine};

use crate::files::{self, BUILTIN};

/// A driver that computes nothing, and notes each call.
struct Counting<'a>(&'a RefCell<Vec<String>>);

impl Counting<'_> {
    fn note(&self, call: &str) -> Result<(), BackendError> {
        self.0.borrow_mut().push(call.to_owned());
        Ok(())
    }
}

// SAFETY: it runs no kernel, so nothing touches its buffers.
unsafe impl Driver for Counting<'_> {
    type Memory = ();
    type Function = String;

    fn store(&mut self, _: &[u8]) -> Result<(), BackendError> {
        self.note("store")
    }

    fn reserve(&mut self, _: usize) -> Result<(), BackendError> {
        self.note("reserve")
    }

    fn fetch(&mut self, (): &(), _: &mut [u8]) -> Result<(), BackendError> {
        self.note("fetch")
    }

    fn compile(&mut self, routine: Routine) -> Result<String, BackendError> {
        Ok(format!("{routine:?}"))
    }

    unsafe fn launch(&mut self, name: &String, _: Launch<()>) -> Result<(), BackendError> {
        self.note(name)
    }
}

pub fn add(trials: &mut Trials) {
    for name in [BUILTIN, "qwen3_5"] {
        trials.add(&format!("launches::{name}"), move || a_step_needs_few_calls(name));
    }
}

fn a_step_needs_few_calls(name: &str) -> TrialResult {
    let (model, calls) = (files::model(name)?, RefCell::default());
    let description = Description { name: "counting".into(), device: "none".into() };
    let bench = Bench { prefill: 20, decode: 2, runs: 1, ..Bench::default() };
    bench.model(&model, GpuBackend::new(Counting(&calls), description, false))?;

    // A step starts by uploading its token's embedding, and ends by fetching its logits. Between them it only launches.
    let calls = calls.into_inner();
    let step = calls.split_inclusive(|call| call == "fetch").next_back().ok_or("nothing ran")?;
    let launches = &step[step.iter().take_while(|call| *call == "store").count()..step.len() - 1];
    let count = |name: &str| launches.iter().filter(|call| *call == name).count();
    assert_eq!((count("store"), count("reserve")), (0, 0), "{step:?}");
    // Attention also appends to its caches and merges its splits. Any other op is one launch.
    assert_eq!(launches.len(), model.graph().nodes.len() + 2 * count("Attention"), "{step:?}");
    Ok(())
}
