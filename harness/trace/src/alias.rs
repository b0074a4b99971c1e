//! Reads a tap under another name, or in another form.

use layerdiff_model::StoredTensor;

use crate::tensor::Values;
use crate::trace::StoredTap;
use crate::{Form, Rescaling, Trace};

/// Says that the tap `source`, whose rows have `width` values, is the tap `name` in some form. Both names are canonical.
#[derive(Clone, Debug)]
pub struct Alias {
    /// The name under which it is to be read.
    pub name: String,
    /// The name that it has.
    pub source: String,
    /// Values in one of its rows.
    pub width: usize,
    /// How it differs from the reference's tensor.
    pub form: Form,
}

impl Trace {
    /// This trace without the taps `dropped`, and with each of `aliases` in place of its source.
    ///
    /// Columns are moved at once, into memory. The values stay those that the engine had, so that they still show its
    /// precision and can be compared with their copies. Whoever reads a tap applies its [`Trace::rescaling`].
    #[must_use]
    pub fn with_aliases(&self, aliases: &[Alias], dropped: &[&str]) -> Self {
        let mut trace = self.clone();
        for name in aliases.iter().map(|alias| &*alias.source).chain(dropped.iter().copied()) {
            trace.taps.remove(name);
        }
        for Alias { name, source, width, form } in aliases {
            let Some(tap) = self.taps.get(source) else { continue };
            let moved = |(&step, tensor): (&usize, &StoredTensor)| {
                let picked = form.columns.as_ref().and_then(|columns| with_columns(tensor, *width, columns));
                (step, picked.unwrap_or_else(|| tensor.clone()))
            };
            let tap = StoredTap {
                name: if name == source { tap.name.clone() } else { name.clone() },
                by_step: tap.by_step.iter().map(moved).collect(),
                rescaling: form.rescaling.clone(),
            };
            trace.taps.insert(name.clone(), tap);
        }
        trace
    }

    /// What turns the values of a tap into the reference's, if they are not those already.
    pub fn rescaling(&self, name: &str) -> Option<&Rescaling> {
        self.taps.get(name)?.rescaling.as_deref()
    }
}

/// These `columns` of each row of `tensor`, if its rows have this `width`.
fn with_columns(tensor: &StoredTensor, width: usize, columns: &[usize]) -> Option<StoredTensor> {
    let Values::Whole(precision, bytes) = Values::of(tensor)? else { return None };
    let (size, mut picked) = (precision.size(), Vec::new());
    bytes.len().is_multiple_of(width * size).then_some(())?;
    for row in bytes.chunks(width * size) {
        columns.iter().for_each(|column| picked.extend_from_slice(&row[column * size..][..size]));
    }
    Values::Whole(precision, picked.into()).stored(&[bytes.len() / (width * size), columns.len()])
}
