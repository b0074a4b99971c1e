//! Judges the text model of a run that has images or audio, and says what that leaves out.

use layerdiff_core::{Place, Schedule};
use layerdiff_model::Graph;
use layerdiff_report::wording::count;
use layerdiff_report::{Evidence, Gap, ModelRun};
use layerdiff_trace::Trace;

use crate::{Error, Model};

/// What `judge` makes of a `trace` that has given embeddings.
pub(super) fn judge_with_media(
    model: &Model,
    trace: &Trace,
    judge: impl Fn(&Graph) -> Result<(Evidence, ModelRun), Error>,
) -> Result<(Evidence, ModelRun), Error> {
    let ((graphs, is_known), schedule) = (model.graph_for_media(), trace.schedule());
    let (mut evidence, mut figures) = judge(&graphs[0])?;
    for other in &graphs[1..] {
        let judged = (!evidence.faults.is_empty()).then(|| judge(other)).transpose()?;
        if let Some(better) = judged.filter(|(own, _)| own.faults.len() < evidence.faults.len()) {
            (evidence, figures) = better;
        }
    }
    let given = count(schedule.places().filter(|place| place.options.is_given).count(), "embedding");
    evidence.warnings.push(format!(
        "no vision or audio tower was judged: the {given} from outside the text model were taken as recorded"
    ));
    if !is_known && schedule.places().any(|place| place.options.image_cell.is_some()) {
        let doubt = "layerdiff does not know which positions and which mask this family gives an image, and took those of text";
        let depends = |op: &str| ["rope", "attention", "position"].iter().any(|kind| op.contains(kind));
        for fault in
            evidence.faults.iter_mut().filter(|fault| depends(&fault.op) || !fault.missing_taps.is_empty())
        {
            (fault.doubt, fault.reproducer) = (Some(doubt.to_owned()), None);
        }
    }
    if graphs[0].nodes.iter().any(|node| node.op.as_attention().is_some_and(|op| op.two_way)) {
        evidence.gaps.extend(cut_image(schedule).map(|step| {
            let reason = format!("step {step} goes on with an image, whose earlier tokens could not see these, as this family's do; feed each image in one step");
            Gap { can_be_ignored: false, ..Gap::new(reason) }
        }));
    }
    Ok((evidence, figures))
}

/// The first step with a segment that starts inside an image.
fn cut_image(schedule: &Schedule) -> Option<usize> {
    let is_inside = |place: &Place| place.options.image_cell.is_some_and(|cell| cell != [0; 3]);
    schedule.steps.iter().position(|step| step.segments().any(|rows| is_inside(&step.places[rows.start])))
}
