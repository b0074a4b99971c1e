//! A token has the same bits in a step of any width from 1 to 8, and on every run.

use layerdiff::{Candidate, Precision, Schedule, Trials};

use crate::case::{Case, OP_NAMES, same_bits, samples};
use crate::files::{self, BUILTIN, Outputs};

/// Each is held against a run at width 1, which is thereby also repeated.
const WIDTHS: std::ops::RangeInclusive<usize> = 1..=8;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for name in OP_NAMES {
        trials.for_each(backends, &format!("widths::{name}"), move |backend| {
            for case in Precision::ALL.into_iter().flat_map(|precision| samples(name, precision)) {
                let mut run = |width| {
                    Case { schedule: recut(&case.schedule, width), ..case.clone() }.run(&mut *backend)
                };
                let alone = run(1)?;
                for width in WIDTHS {
                    same_bits(&run(width)?, &alone, &format!("{case} at width {width}"))?;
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
    Schedule::consecutive(schedule.joined().steps[0].tokens.chunks(width))
}
