//! Counts what a backend ran, declined and was spared in a model's run, so that a report can say so.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::NodeId;
use layerdiff_report::wording::{count, grouped, list};

use crate::executor::KernelRun;

/// The kernels that a backend has for a model's ops, by the names of their trials.
#[derive(Default)]
pub(crate) struct Usage {
    kernels: BTreeMap<String, KernelUsage>,
    /// The name of the kernel of each node that has one.
    by_node: BTreeMap<NodeId, String>,
}

#[derive(Default)]
struct KernelUsage {
    /// Its op, unless it is fused.
    op: Option<&'static str>,
    /// The calls that it took, and those that it declined.
    taken: usize,
    declined: usize,
    /// The tokens in each call that it declined.
    declined_widths: BTreeSet<usize>,
    /// The node at which it faulted, and those that the reference ran after that.
    faulted_at: Option<NodeId>,
    skipped: BTreeSet<NodeId>,
}

impl KernelUsage {
    fn has_run(&self) -> bool {
        self.taken > 0 || self.faulted_at.is_some()
    }
}

impl Usage {
    pub fn add(&mut self, id: NodeId, run: &KernelRun) {
        self.by_node.insert(id, run.name.clone());
        let kernel = self.kernels.entry(run.name.clone()).or_default();
        if let [stage] = &run.stages[..] {
            kernel.op = Some(stage.op.name());
        }
        kernel.taken += run.calls.taken.len();
        kernel.declined += run.calls.declined.len();
        kernel.declined_widths.extend(run.calls.declined.iter().map(|rows| rows.len()));
        // The second result of a kernel has no stages of its own.
        let is_skipped = kernel.faulted_at.is_some_and(|at| at != id) && !run.stages.is_empty();
        kernel.skipped.extend(is_skipped.then_some(id));
        kernel.faulted_at = kernel.faulted_at.or(run.fault.is_some().then_some(id));
    }

    /// The name of the kernel that the backend has for node `id`.
    pub fn kernel_of(&self, id: NodeId) -> Option<&str> {
        self.by_node.get(&id).map(String::as_str)
    }

    /// Whether any kernel has run.
    pub fn has_run(&self) -> bool {
        self.kernels.values().any(KernelUsage::has_run)
    }

    /// Whether the backend declined any call.
    pub fn has_declined(&self) -> bool {
        self.kernels.values().any(|kernel| kernel.declined > 0)
    }

    /// The kinds of op with a kernel that declined every call.
    pub fn idle_ops(&self) -> impl Iterator<Item = &'static str> {
        self.kernels.values().filter(|kernel| !kernel.has_run()).filter_map(|kernel| kernel.op)
    }

    /// A sentence for the kernels that never ran, and one for each that left some of its work to the reference.
    pub fn notes(&self) -> Vec<String> {
        let idle = self.kernels.iter().filter(|(_, kernel)| !kernel.has_run());
        let idle = Vec::from_iter(idle.map(|(name, _)| name.as_str())).join(", ");
        let mut notes = Vec::from_iter(
            (!idle.is_empty()).then(|| format!("{idle} never ran, as the backend declined every call")),
        );
        for (name, kernel) in self.kernels.iter().filter(|(_, kernel)| kernel.has_run()) {
            if kernel.declined > 0 {
                let (declined, all) =
                    (grouped(kernel.declined), count(kernel.declined + kernel.taken, "call"));
                let widths = list(&Vec::from_iter(kernel.declined_widths.iter().map(usize::to_string)));
                notes.push(format!(
                    "{name} declined {declined} of {all}, so the reference ran those and they are not judged; \
                     tokens in such a call: {widths}"
                ));
            }
            if !kernel.skipped.is_empty() {
                let later = count(kernel.skipped.len(), "later op");
                notes.push(format!("{name} was not run again after its fault, so the reference ran {later}"));
            }
        }
        notes
    }
}
