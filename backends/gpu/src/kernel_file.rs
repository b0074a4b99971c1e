//! The source files that a user puts in the place of a backend's own.

use std::collections::BTreeSet;

use layerdiff_core::Op;

use crate::ops::lower;
use crate::parameters::Operation;
use crate::routine::{Routine, Variant};

/// The operations of the file `elementwise` that are whole ops. A file may replace one of them on its own.
const ELEMENTWISE_OPS: [Operation; 9] = {
    use Operation::*;
    [Add, Mul, Silu, Gelu, GeluTanh, Sigmoid, Scale, SoftCap, Select]
};

/// Source code that takes the place of one of a backend's own files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelFile {
    /// What it replaces: one of [`KernelFile::names`].
    pub name: String,
    /// What compile errors call it.
    pub path: String,
    /// The source.
    pub text: String,
}

impl KernelFile {
    /// Everything that can be replaced.
    pub fn names() -> BTreeSet<&'static str> {
        Routine::all().flat_map(Routine::files).chain(ELEMENTWISE_OPS.map(Into::into)).collect()
    }

    /// Whether running `op` runs this file.
    pub fn is_used_by(&self, op: &Op) -> bool {
        let lowering = lower::<()>(op);
        lowering.routines.iter().any(|&routine| self.is_in(Variant { routine, only_for: lowering.operation }))
    }

    /// The variants that hold this file.
    pub fn variants(&self) -> Vec<Variant> {
        let only_for = self.operation();
        Routine::all().map(|routine| Variant { routine, only_for }).filter(|&each| self.is_in(each)).collect()
    }

    /// The one operation that it replaces, if it is not a whole file of ours.
    fn operation(&self) -> Option<Operation> {
        ELEMENTWISE_OPS.into_iter().find(|operation| self.name == <&str>::from(operation))
    }

    fn is_in(&self, variant: Variant) -> bool {
        variant.routine.files().iter().any(|file| self.replaces(file, variant))
    }

    fn replaces(&self, file: &str, variant: Variant) -> bool {
        match self.operation() {
            None => self.name == file,
            own => own == variant.only_for && file == "elementwise",
        }
    }
}

impl Variant {
    /// The variant to compile for this one: that of all ops, unless a replacement is for its op alone.
    pub(crate) fn given(self, replacements: &[KernelFile]) -> Self {
        let is_own = replacements.iter().any(|file| file.operation() == self.only_for);
        if is_own { self } else { self.routine.into() }
    }

    /// The names of its files, each with its replacement if there is one.
    pub fn files(self, replacements: &[KernelFile]) -> Vec<(&'static str, Option<&KernelFile>)> {
        let replacement = |name: &str| {
            let fitting = replacements.iter().filter(|file| file.replaces(name, self));
            fitting.max_by_key(|file| file.operation().is_some())
        };
        self.routine.files().into_iter().map(|name| (name, replacement(name))).collect()
    }
}
