//! The report on weights in words.

use std::fmt::{self, Formatter};

use layerdiff_report::Details;
use layerdiff_report::summary::Section;
use layerdiff_report::wording::{count, figure};

use super::{WeightsInput, WeightsRun};
use crate::Run;

impl fmt::Display for WeightsInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "the weights of {}", self.models.join(" and "))
    }
}

impl Details for WeightsRun {
    type Subject = WeightsInput;

    fn outcome(run: &Run<Self>) -> String {
        let faults =
            if run.faults.is_empty() { "no fault".to_owned() } else { count(run.faults.len(), "fault") };
        format!("{faults} in {}", count(run.judged, "tensor"))
    }

    fn add_to(section: &mut Section, run: &Run<Self>, _: &WeightsInput) {
        if let Some((noise, tensor)) = &run.largest_noise {
            let what = "the largest difference that is only rounding or quantization";
            section.remarks.push(format!("{what} is {}, in {tensor}", figure(*noise)));
        }
        section.remarks.extend(run.formats.iter().map(|(format, &(tensors, values))| {
            format!("{format}: {}, {}", count(tensors, "tensor"), count(values, "value"))
        }));
    }
}
