//! What every backend must pass, on each device that this machine has.
//!
//! The binary also runs on its own, on a machine with no Rust, from the root of a copy of the repository.

mod altered;
mod case;
mod counting;
mod dequant;
mod devices;
mod engines;
mod experts;
mod files;
mod formats;
mod kernels;
mod launches;
mod matmul;
mod models;
mod ops;
mod snapshots;
mod widths;

use std::process::ExitCode;

use layerdiff::{Trials, candidates, select};

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe {
        layerdiff::wgpu::quiet_headless_mesa();
        // Otherwise insta runs cargo in the folder where this binary was built.
        std::env::set_var("INSTA_WORKSPACE_ROOT", files::root());
    }
    if let Some(folder) = std::env::var_os(snapshots::NUDGED_RUN) {
        snapshots::assert_nudged_run_matches(folder.as_ref());
        return ExitCode::SUCCESS;
    }

    let mut backends = candidates();
    backends.extend(select("cuda-on-host"));
    let mut trials = Trials::default();
    for add in [ops::add, matmul::add, widths::add, dequant::add, formats::add, models::add, snapshots::add] {
        add(&mut trials, &backends);
    }
    engines::add(&mut trials, &backends);
    experts::add(&mut trials);
    kernels::add(&mut trials);
    devices::add(&mut trials);
    launches::add(&mut trials);
    trials.run()
}
