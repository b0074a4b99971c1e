//! How far long work has come.

/// Called with the units of work that are done, and with their total.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

pub(crate) const SILENT: Progress<'static> = &|_, _| {};
