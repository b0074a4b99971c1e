//! The rows of images and audio, whose embeddings come from a tower that the graph does not have.

use std::ops::Range;

use layerdiff_model::NodeId;
use layerdiff_report::Gap;
use layerdiff_trace::{Recorded, TraceError};
use ndarray::ArcArray2;

use crate::taps::{Observation, Observer};

impl Observer<'_> {
    /// `observation` of node `id`, where later ops get the given rows as the node's readers recorded them.
    ///
    /// The embedding is not judged on those rows. A layer to whose output a tower adds features is, if the trace has that
    /// output from before the addition.
    pub(super) fn with_given_rows(
        &self,
        id: NodeId,
        rows: &Range<usize>,
        mut observation: Observation,
    ) -> Result<Observation, TraceError> {
        let (outside, node) = (&self.graph.fed_from_outside, &self.graph.nodes[id]);
        let is_embedding =
            outside.first().is_some_and(|&first| first == id || self.graph.nodes[first].inputs == [id]);
        if !is_embedding && !outside.contains(&id) {
            return Ok(observation);
        }
        let nothing = || Recorded {
            name: node.name().to_owned(),
            precision: self.precisions().finest(),
            values: ArcArray2::from_elem((rows.len(), node.width), f32::NAN),
            present: vec![false; rows.len()],
        };
        let mut passed_on =
            observation.returned.clone().or(observation.output.clone()).unwrap_or_else(nothing);
        let mut has_own_rows = false;
        if outside.contains(&id) {
            let mut given = nothing();
            let readers = self.graph.readers(id).iter().map(|&reader| &self.graph.nodes[reader]);
            for name in readers.filter(|reader| reader.inputs[0] == id).flat_map(|reader| &reader.fed) {
                self.trace.read_rows(name, node.width, rows)?.iter().for_each(|copy| given.supplement(copy));
            }
            for row in self.given_rows(rows) {
                has_own_rows |= given.present[row]
                    && passed_on.present[row]
                    && given.values.row(row) != passed_on.values.row(row);
                passed_on.values.row_mut(row).assign(&given.values.row(row));
                passed_on.present[row] = true;
            }
        }
        let has_image = self.timeline.schedule.places().any(|place| place.options.image_cell.is_some());
        if let Some(output) = observation.output.as_mut().filter(|_| is_embedding || !has_own_rows) {
            self.leave_out_given_rows(output, rows);
            let reason = "nothing shows that the vision tower's features were added to it; record it before that, and the \
                          next layer's input";
            observation.gaps.extend((!is_embedding && has_image).then(|| Gap::at(&output.name, reason)));
        }
        Ok(Observation { returned: Some(passed_on), ..observation })
    }

    /// Marks the given ones among these `rows` of the run as not recorded.
    pub(super) fn leave_out_given_rows(&self, recorded: &mut Recorded, rows: &Range<usize>) {
        self.given_rows(rows).for_each(|row| recorded.present[row] = false);
    }

    /// The index of each among `rows`.
    fn given_rows(&self, rows: &Range<usize>) -> impl Iterator<Item = usize> {
        let first = rows.start;
        self.timeline.rows[rows.clone()].iter().filter(|row| row.is_given).map(move |row| row.index - first)
    }
}
