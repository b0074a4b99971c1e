//! The judge's verdicts: on healthy kernels of many kinds, on planted faults, and on partial traces.

mod caches;
mod causes;
mod edited;
mod families;
mod formats;
mod head;
mod healthy;
mod overflow;
mod partial;
mod planted;
mod public_bugs;
mod suite;
