//! A token has the same bits in a step of any width from 1 to 8, and on every run.

use layerdiff::{Candidate, OpRun, Precision, Schedule, Step, Trials, run_op};

use crate::case::{same_bits, sampled, samples};
use crate::files::{self, BUILTIN, Outputs};

/// Each is held against a run at width 1, which is thereby also repeated.
const WIDTHS: std::ops::RangeInclusive<usize> = 1..=8;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for name in sampled() {
        trials.for_each(backends, &format!("widths::{name}"), move |backend| {
            for case in Precision::ALL
                .map(|precision| samples(&name, precision))
                .into_iter()
                .collect::<Result<Vec<_>, _>>()?
                .concat()
            {
                let whole = case.as_run().ok_or("it is one op")?;
                let alone = run_op(&mut *backend, &OpRun { schedule: &recut(whole.schedule, 1), ..whole })?;
                for width in WIDTHS {
                    let cut = OpRun { schedule: &recut(whole.schedule, width), ..whole };
                    same_bits(&run_op(&mut *backend, &cut)?, &alone, &format!("{case} at width {width}"))?;
                }
            }
            Ok(())
        });
    }
    for name in files::model_names() {
        // Enough tokens to pass each model's window.
        let (precisions, tokens) =
            if name == BUILTIN { (&Precision::ALL[..], "18") } else { (&[Precision::F32][..], "10") };
        trials.for_each(backends, &format!("widths::{name}"), move |backend| {
            let model = files::model(name)?;
            let schedule = files::steps(&model, tokens)?;
            for &precision in precisions {
                let mut run = |width| Outputs::of(&model, &mut *backend, recut(&schedule, width), precision);
                let alone = run(1)?;
                for width in WIDTHS {
                    run(width)?.same_bits_as(&alone, &format!("in {precision} at width {width}"))?;
                }
            }
            Ok(())
        });
    }
}

fn recut(schedule: &Schedule, width: usize) -> Schedule {
    let cut = |whole: Step| {
        let parts = whole.tokens.chunks(width).zip(whole.places.chunks(width));
        Vec::from_iter(
            parts.map(|(tokens, places)| Step { tokens: tokens.to_vec(), places: places.to_vec() }),
        )
    };
    Schedule { steps: schedule.joined().steps.into_iter().flat_map(cut).collect() }
}
