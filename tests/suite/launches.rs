//! What a step of one token asks of a GPU's driver. On a fast GPU those calls take longer than the kernels.

use std::cell::RefCell;

use layerdiff::{Bench, TrialResult, Trials};
use layerdiff_gpu::Routine;

use crate::counting::{self, Request};
use crate::files::{self, BUILTIN};

pub fn add(trials: &mut Trials) {
    for name in [BUILTIN, "qwen3_5"] {
        trials.add(&format!("launches::{name}"), move || a_step_needs_few_calls(name));
    }
}

fn a_step_needs_few_calls(name: &str) -> TrialResult {
    let (model, calls) = (files::model(name)?, RefCell::default());
    let bench = Bench { prefill: 20, decode: 2, runs: 1, ..Bench::default() };
    bench.model(&model, counting::backend(&calls))?;

    // A step starts by uploading its token's embedding, and ends by fetching its logits. Between them it only launches.
    let calls = calls.into_inner();
    let step = calls.split_inclusive(|call| *call == Request::Fetch).next_back().ok_or("nothing ran")?;
    let launches =
        &step[step.iter().take_while(|call| matches!(call, Request::Store(_))).count()..step.len() - 1];
    assert!(launches.iter().all(|call| matches!(call, Request::Launch(_))), "{step:?}");
    let attentions = launches.iter().filter(|&&call| call == Request::Launch(Routine::Attention)).count();
    // Attention also appends to its caches and merges its splits. Any other op is one launch.
    assert_eq!(launches.len(), model.graph().nodes.len() + 2 * attentions, "{step:?}");
    Ok(())
}
