//! A whole model on a device, as an inference engine keeps it: a step uploads nothing, and reads back one row of logits.

use layerdiff_core::{Backend, BackendError, Call, Layout, Precision, View, ViewMut};
use layerdiff_model::Graph;

pub(super) struct Resident<'a, B: Backend> {
    graph: &'a Graph,
    backend: B,
    kernels: Vec<B::Kernel>,
    states: Vec<Vec<B::Buffer>>,
    /// Nodes share a buffer once nothing reads it any more. One is `None` only while it is being written.
    buffers: Vec<Option<B::Buffer>>,
    /// For each node, its place in `buffers`.
    places: Vec<usize>,
    /// The first node of the head, which runs on a step's last token alone.
    head: usize,
}

impl<'a, B: Backend> Resident<'a, B> {
    /// With room for steps of `widest` tokens, and for `positions` positions.
    pub fn new(
        graph: &'a Graph,
        mut backend: B,
        precision: Precision,
        (widest, positions): (usize, usize),
    ) -> Result<Self, BackendError> {
        let head = graph.blocks.last().map_or(0, |block| block.nodes.start);
        let (mut kernels, mut states, mut buffers, mut places) =
            (vec![], vec![], vec![], Vec::<usize>::new());
        // Each buffer's length and precision, and the last node that reads it.
        let mut uses: Vec<((usize, Precision), usize)> = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            kernels.push(backend.prepare(&node.op, precision)?);
            let lengths = node.op.state_lengths(positions).into_iter();
            let state =
                lengths.map(|length| backend.upload(&vec![0.0; length], node.op.state_precision(precision)));
            states.push(state.collect::<Result<_, _>>()?);

            let kind = (if id < head { widest } else { 1 } * node.width, node.op.output_precision(precision));
            let place = uses.iter().position(|&(held, last)| held == kind && last < id).unwrap_or(uses.len());
            if place == uses.len() {
                buffers.push(Some(backend.upload(&vec![0.0; kind.0], kind.1)?));
                uses.push((kind, id));
            }
            uses[place].1 = graph.last_reader(id).unwrap_or(id);
            places.push(place);
        }
        Ok(Self { graph, backend, kernels, states, buffers, places, head })
    }

    /// The logits of the last of `tokens`, which are at the positions from `start` on.
    pub fn step(&mut self, tokens: &[u32], start: usize) -> Result<Vec<f32>, BackendError> {
        const HELD: &str = "no node reads the buffer that it writes";
        for (id, node) in self.graph.nodes.iter().enumerate() {
            let first = if id < self.head { 0 } else { tokens.len() - 1 };
            let layout = |of: usize| {
                let rows = if of < self.head { first..tokens.len() } else { 0..1 };
                Layout::of_rows(rows, self.graph.nodes[of].width)
            };
            let mut output = self.buffers[self.places[id]].take().expect(HELD);
            let view = |&input: &usize| View {
                buffer: self.buffers[self.places[input]].as_ref().expect(HELD),
                layout: layout(input),
            };
            let call = Call {
                tokens: &tokens[first..],
                start: start + first,
                inputs: node.inputs.iter().map(view).collect(),
                state: self.states[id].iter_mut().collect(),
                output: ViewMut { buffer: &mut output, layout: layout(id) },
            };
            let result = self.backend.run(&self.kernels[id], call);
            self.buffers[self.places[id]] = Some(output);
            result?;
        }
        self.backend.download(self.buffers[self.places[self.graph.nodes.len() - 1]].as_ref().expect(HELD))
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Precision;
    use layerdiff_cpu::Cpu;
    use layerdiff_model::Model;

    use super::Resident;
    use crate::{Engine, GraphEngine, StepPath, StepRequest};

    #[test]
    fn what_is_timed_gives_the_logits_of_the_engine_that_is_judged() {
        for family in ["llama", "gemma4", "qwen3_next"] {
            let model =
                Model::open(&format!("{}/../../fixtures/models/{family}", env!("CARGO_MANIFEST_DIR")))
                    .unwrap();
            let mut timed = Resident::new(model.graph(), Cpu, Precision::F32, (5, 7)).unwrap();
            let mut judged = GraphEngine::new(&model, Cpu, Precision::F32).unwrap();
            for (tokens, start) in [(&[3, 1, 4, 1, 5][..], 0), (&[9], 5), (&[2], 6)] {
                let request = StepRequest { tokens, start, path: StepPath::Prefill, taps: 0 };
                assert_eq!(
                    timed.step(tokens, start).unwrap(),
                    judged.step(&request).unwrap()[0].values(),
                    "{family}"
                );
            }
        }
    }
}
