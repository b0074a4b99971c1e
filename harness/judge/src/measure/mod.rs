//! Solves for what a wrong op did, where the list of known mistakes does not say.

mod measurer;
mod sample;

pub(crate) use measurer::Measurer;
