//! Turns an op that is not right into a fault: where it is wrong, and which known mistakes reproduce that.
//!
//! `diagnoser` is the entry. It searches one op with `search`, or several unrecorded ones with `span_search`.

mod diagnoser;
mod experts;
mod fitter;
mod linearity;
mod mismatch;
mod pattern;
mod picture;
mod region;
mod reproducer;
mod search;
mod span_search;

pub(crate) use diagnoser::Diagnoser;
pub(crate) use linearity::LinearShare;
pub(crate) use pattern::locate;
