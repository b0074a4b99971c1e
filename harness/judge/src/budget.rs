//! How much work the searches for causes may take in one run, where they replay many unrecorded ops.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use layerdiff_model::NodeId;
use layerdiff_report::Cause;

/// The cores of the machine whose time a budget states.
const CORES: f64 = 2.0;

/// What a search among unrecorded ops gives.
#[derive(Clone, Debug, Default)]
pub(crate) struct SpanDiagnosis {
    /// The causes, with the best first.
    pub causes: Vec<Cause>,
    /// If there are none, what was tried and what is still open.
    pub remark: Option<String>,
}

/// The time that one run may spend on replaying long spans under known mistakes.
///
/// No clock is read. Each replay is charged what it would take on two cores of a usual processor, so that a trace gets
/// the same report on every machine and under any load. A trace may be judged several times, and the budget remembers
/// each search so that it is made only once.
#[derive(Debug)]
pub struct SearchBudget {
    time: Duration,
    /// In nanoseconds of one core, as is all work.
    spent: AtomicU64,
    /// By the node, and by the bits of the sum of its errors.
    searches: Mutex<BTreeMap<(NodeId, u64), SpanDiagnosis>>,
}

impl SearchBudget {
    /// The time that a run has unless the user says otherwise.
    pub const USUAL: Duration = Duration::from_secs(20);

    /// A budget of which nothing is spent.
    pub fn new(time: Duration) -> Self {
        Self { time, spent: AtomicU64::new(0), searches: Mutex::default() }
    }

    /// The time that it started with.
    pub fn time(&self) -> Duration {
        self.time
    }

    pub(crate) fn seconds_of(work: f64) -> f64 {
        work / CORES / 1e9
    }

    pub(crate) fn total(&self) -> f64 {
        self.time.as_secs_f64() * CORES * 1e9
    }

    pub(crate) fn left(&self) -> f64 {
        self.total() - self.spent.load(Ordering::Relaxed) as f64
    }

    pub(crate) fn spend(&self, work: f64) {
        self.spent.fetch_add(work as u64, Ordering::Relaxed);
    }

    /// What `search` gives, unless the same errors of the same node have been searched before.
    pub(crate) fn once(&self, key: (NodeId, u64), search: impl FnOnce() -> SpanDiagnosis) -> SpanDiagnosis {
        let searches = || self.searches.lock().unwrap_or_else(PoisonError::into_inner);
        let known = searches().get(&key).cloned();
        let found = known.unwrap_or_else(search);
        searches().insert(key, found.clone());
        found
    }
}
