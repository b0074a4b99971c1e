//! Writes a [`Summary`](crate::Summary) for a terminal, a browser and CI.
//!
//! Names and token text come from files that anyone may have written, so each form escapes all that it is given.

mod cells;
mod fault_text;
mod junit;
mod markdown;
mod markup;
mod page;
mod terminal;
