//! Walks a graph block by block, and judges every tensor that was recorded.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::{Allow, Precision, Schedule, Timeline};
use layerdiff_cpu::parallel;
use layerdiff_model::{Block, Graph, NodeId};
use ndarray::ArcArray2;

use crate::arrays::finite_rows;
use crate::budget::SearchBudget;
use crate::collector::Collector;
use crate::findings::{BlockError, Findings};
use crate::replay::{Assessment, PlainRows, Source, TensorStore};
use crate::taps::{Observation, Observer, Precisions};

/// How an engine computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The type of its activations.
    pub precision: Precision,
    /// The roundings that it declares.
    pub allow: Allow,
}

/// Judges one run of a graph. It takes the blocks in order, and keeps only what later blocks need.
pub struct Judge<'a> {
    store: TensorStore<'a>,
    collector: Collector,
    plain: PlainRows,
    /// How many blocks a screen has settled, less those that it has not.
    screen_balance: isize,
}

/// A screen that fails is wasted work, so there are no more once the failures outnumber the passes by this many.
const MAX_FAILED_SCREENS: isize = 3;

impl<'a> Judge<'a> {
    /// For a run on a backend, in which every node is observed. Every token of `schedule` must be in the graph's vocabulary.
    ///
    /// Any backend may run the cpu backend's tuned code, so this holds a [sample](PlainRows::Sample) of each op against
    /// the plain reference.
    pub fn new(graph: &'a Graph, schedule: &Schedule, Settings { precision, allow }: Settings) -> Self {
        let store =
            TensorStore::new(graph, Timeline::new(schedule).into(), Precisions::uniform(precision), allow);
        Self { store, collector: Collector::default(), plain: PlainRows::Sample, screen_balance: 0 }
    }

    /// For a trace, which may lack any taps. No step is held to a finer type than that of `settings`.
    pub fn of_trace(observer: &Observer<'a>, settings: Settings) -> Self {
        let store = TensorStore::of_trace(observer, settings.precision, settings.allow);
        Self { store, collector: Collector::default(), plain: PlainRows::OnlyFailures, screen_balance: 0 }
    }

    /// Also looks for the cause of a fault that lies behind many unrecorded ops, as far as `budget` reaches. `observer` is
    /// that of the trace which is judged.
    #[must_use]
    pub fn searching(mut self, observer: &'a Observer<'a>, budget: &'a SearchBudget) -> Self {
        self.store.source = Some(Source { observer, budget, first_row: 0 });
        self
    }

    /// Holds these rows of every op against the plain reference.
    #[must_use]
    pub fn plain_rows(self, plain: PlainRows) -> Self {
        Self { plain, ..self }
    }

    /// Judges the next block on `rows` of the run, given one observation of those rows for each of its nodes.
    ///
    /// Only the last block may come in several batches of rows, in order. Its ops must look at no other row.
    pub fn block(
        &mut self,
        block: &Block,
        rows: &Range<usize>,
        observations: &[Observation],
    ) -> Option<BlockError> {
        let (all, may_screen) = (self.store.timeline.rows.len(), self.screen_balance > -MAX_FAILED_SCREENS);
        // A fault in one batch says nothing about the rows of the next.
        let tainted = (rows.end < all).then(|| self.collector.tainted.clone());
        self.store.sampling = self.store.screen();
        if !(may_screen && self.judge_rows(block, rows, observations)) {
            self.screen_balance -= 1;
            self.store.sample_in_full(block.nodes.start);
            self.judge_rows(block, rows, observations);
        }
        if let Some(tainted) = tainted {
            self.collector.tainted = tainted;
            return None;
        }
        self.store.leave(block);
        self.collector.finish_block(all)
    }

    /// Replays a block with the store's sampling, and assesses its ops. If that is a screen and does not pass them, this
    /// keeps no finding and gives `false`.
    fn judge_rows(&mut self, block: &Block, rows: &Range<usize>, observations: &[Observation]) -> bool {
        let mut batch = (rows.len() < self.store.timeline.rows.len()).then(|| self.store.of_rows(rows));
        let store = batch.as_mut().unwrap_or(&mut self.store);
        let nodes = || block.nodes.clone().zip(observations);
        nodes().for_each(|(id, observation)| store.insert(id, observation));
        let (store, plain) = (&*store, self.plain);
        let is_screen = store.sampling.is_screen();
        let settled =
            if is_screen { screen(store, block, observations, plain) } else { Some(BTreeMap::new()) };
        let Some(mut settled) = settled else { return false };
        self.screen_balance += isize::from(!settled.is_empty());
        let tasks = nodes().map(|(id, observation)| (id, observation, settled.remove(&id)));
        let assessed = parallel::map(tasks, |(id, observation, settled)| {
            settled.or_else(|| Some(store.observed(id, observation)?.assess(plain)))
        });
        self.collector.add_block(store, block, rows.start, observations, assessed);
        true
    }

    /// The replay of node `id`, which a later block reads, if it is known and finite in every row.
    ///
    /// Where nothing before the node was recorded, that is the reference's own run.
    pub fn replay(&self, id: NodeId) -> Option<ArcArray2<f32>> {
        let values = &self.store.estimate(id).filter(|_| self.store.needs_replay[id])?.values;
        (!finite_rows(values).contains(&false)).then(|| values.clone())
    }

    /// What was found in all blocks.
    pub fn finish(self) -> Findings {
        self.collector.finish(self.store.graph)
    }
}

/// The assessment of each op of `block` whose inputs were only screened, if all of them are right in every recorded row.
fn screen<'s>(
    store: &'s TensorStore,
    block: &Block,
    observations: &[Observation],
    plain: PlainRows,
) -> Option<BTreeMap<NodeId, Assessment<'s>>> {
    let has_screened_state = |observation: &Observation| {
        observation.state.as_ref().is_some_and(|state| store.is_screened(state.node, observation))
    };
    if !store.can_screen(block) || observations.iter().any(has_screened_state) {
        return None;
    }
    let nodes = block.nodes.clone().zip(observations);
    let screened =
        nodes.filter(|&(id, observation)| observation.output.is_some() && store.is_screened(id, observation));
    let assess = |(id, observation): (NodeId, &Observation)| {
        let (observed, present) = (store.observed(id, observation)?, &observation.output.as_ref()?.present);
        (observed.rows.len() == present.iter().filter(|&&is_there| is_there).count()).then_some(())?;
        Some((id, observed.assess_screened(store.sampling, plain)?))
    };
    parallel::map(screened, assess).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Allow, Precision, Schedule, Timeline};
    use layerdiff_model::{Graph, Model, NodeId};
    use layerdiff_trace::Recorded;
    use ndarray::ArcArray2;

    use super::{Judge, MAX_FAILED_SCREENS, Settings};
    use crate::replay::Operands;
    use crate::taps::Observation;

    const SETTINGS: fn(Precision) -> Settings = |precision| Settings { precision, allow: Allow::default() };

    /// Gemma 4 has unrecorded tensors that many layers read.
    fn model(family: &str) -> Model {
        Model::open(&format!("{}/../../fixtures/models/{family}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    fn schedule() -> Schedule {
        Schedule::consecutive([&Vec::from_iter(1..40)[..], &[41], &[42]])
    }

    /// The outputs of the `recorded` nodes in a run that rounds every result, after it has multiplied one by a factor.
    fn run(
        graph: &Graph,
        precision: Precision,
        recorded: &[NodeId],
        (wrong, factor): (NodeId, f32),
    ) -> Vec<Observation> {
        let (timeline, mut outputs) = (Timeline::new(&schedule()), Vec::<ArcArray2<f32>>::new());
        for (id, node) in graph.nodes.iter().enumerate() {
            let inputs = node.inputs.iter().map(|&input| outputs[input].clone()).collect();
            let (op, width, allow) = (&node.op, node.width, Allow::default());
            let operands =
                Operands { op, inputs, width, timeline: &timeline, precision, by_step: &[], allow };
            let factor = if id == wrong { factor } else { 1.0 };
            outputs.push(operands.replay_fast(&timeline.rows).mapv(|y| precision.round(factor * y)).into());
        }
        let observation = |(id, values): (NodeId, ArcArray2<f32>)| {
            let (name, present) = (graph.nodes[id].name().to_owned(), vec![true; values.nrows()]);
            if recorded.contains(&id) {
                Recorded { name, precision, values, present }.into()
            } else {
                Observation::fused()
            }
        };
        outputs.into_iter().enumerate().map(observation).collect()
    }

    /// The faults and the gaps in words, and the balance of screens at the end.
    fn judged(
        graph: &Graph,
        precision: Precision,
        observations: &[Observation],
        screen_balance: isize,
    ) -> (Vec<String>, isize) {
        let mut judge = Judge { screen_balance, ..Judge::new(graph, &schedule(), SETTINGS(precision)) };
        for block in &graph.blocks {
            judge.block(block, &(0..schedule().rows()), &observations[block.nodes.clone()]);
        }
        let balance = judge.screen_balance;
        let findings = judge.finish();
        let faults = findings.faults.iter().map(|it| format!("{} {:?} {:?}", it.tap, it.worst, it.causes));
        (faults.chain(findings.gaps.iter().map(|gap| format!("{gap:?}"))).collect(), balance)
    }

    /// A screen that never passed would only cost time, so no verdict would show it.
    #[test]
    fn a_screen_settles_healthy_layers() {
        let model = model("llama");
        let (graph, layers) = (model.graph(), model.graph().layers() as isize);
        let outputs = Vec::from_iter(graph.blocks.iter().map(|block| block.output()));
        let (faults, balance) =
            judged(graph, Precision::F32, &run(graph, Precision::F32, &outputs, (0, 1.0)), 0);
        assert_eq!((faults.len(), balance), (0, layers + 1));
    }

    /// The factors go from within rounding to far past it, in the last layer, so that earlier screens must be undone.
    #[test]
    fn screens_change_no_fault_and_no_gap() {
        for (family, precision) in
            [("llama", Precision::Bf16), ("gemma4", Precision::F16), ("qwen3_moe", Precision::Bf16)]
        {
            let model = model(family);
            let graph = model.graph();
            let outputs = Vec::from_iter(graph.blocks.iter().map(|block| block.output()));
            let wrong = outputs[outputs.len() - 2];
            for recorded in [&outputs[..], &outputs[outputs.len() - 2..]] {
                let mut by_size = Vec::new();
                for ulps in [0.0, 1.0, 3.0, 9.0, 200.0] {
                    let run = run(
                        graph,
                        precision,
                        recorded,
                        (wrong, 1.0 + ulps * precision.unit_roundoff() as f32),
                    );
                    let [screened, sampled] =
                        [0, -MAX_FAILED_SCREENS].map(|start| judged(graph, precision, &run, start).0);
                    assert_eq!(screened, sampled, "{family}, {ulps}");
                    by_size.push(sampled);
                }
                assert!(by_size[0].is_empty() || family == "qwen3_moe", "{family}: {by_size:?}");
                assert_ne!(by_size[0], by_size[4], "{family}");
            }
        }
    }
}
