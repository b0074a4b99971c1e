//! The judge's verdicts: on healthy kernels of many kinds, on planted faults, and on partial traces.

mod bisections;
mod caches;
mod causes;
mod chains;
mod declined;
mod edited;
mod evidence;
mod families;
mod faulty_engine;
mod formats;
mod general;
mod head;
mod healthy;
mod layer_norm;
mod layouts;
mod overflow;
mod partial;
mod pass_rule;
mod planted;
mod precisions;
mod protocol;
mod public_bugs;
mod rounded_weights;
mod running_sums;
mod states;
mod suite;
