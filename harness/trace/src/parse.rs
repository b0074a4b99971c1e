//! Makes a trace of tensors that have the keys of the trace format.

use std::collections::BTreeMap;
use std::path::Path;

use layerdiff_model::TensorFile;
use safetensors::Dtype;

use crate::format::{ALLOW_KEY, ENGINE_KEY, FORMAT_VERSION, RANK_KEY, UNMODELLED_KEY, VERSION_KEY};
use crate::heads::put_tokens_first;
use crate::integers::INTEGERS;
use crate::non_finite::in_tensor;
use crate::steps::take_steps;
use crate::{Metadata, Trace, TraceError, TraceProblem, Values};

impl Trace {
    /// Reads tensors that have the keys of the trace format. `path` names them in errors.
    pub fn from_tensors(path: &Path, file: TensorFile) -> Result<Self, TraceError> {
        Self::parse(path, file).map_err(|problem| problem.at(path))
    }

    fn parse(path: &Path, mut file: TensorFile) -> Result<Self, TraceProblem> {
        let version = read_version(&file)?;
        let metadata = read_metadata(&file.metadata, version)?;
        let (schedule, step_rows) = take_steps(&mut file.tensors, version)?;
        let mut trace = Self::empty(path, schedule);
        trace.step_rows = step_rows;
        (trace.metadata, trace.import_info.unmodelled) = (metadata, file.metadata.remove(UNMODELLED_KEY));
        for (key, tensor) in file.tensors {
            let Some((step, name)) =
                key.split_once('/').and_then(|(step, name)| Some((step.parse().ok()?, name)))
            else {
                let non_finite = in_tensor(&tensor);
                if tensor.precision().is_some() || tensor.dtype == Dtype::F64 || non_finite.is_some() {
                    trace.import_info.set_aside("its key has no step; name it STEP/TAP", &key, non_finite);
                }
                continue;
            };
            if step >= trace.spans.len() {
                return Err(TraceProblem::NoTokens(trace.spans.len()));
            }
            let narrowed = (tensor.dtype == Dtype::F64).then(|| Values::of(&tensor)?.stored(&tensor.shape));
            if let Some(first) = trace.insert(step, name, narrowed.flatten().unwrap_or(tensor)) {
                return Err(TraceProblem::Duplicate { first: format!("{step}/{first}"), second: key });
            }
        }
        // A wrong guess at the order of the heads would make a healthy op look wrong, so such a tap is set aside.
        trace.taps.retain(|name, tap| {
            let ordered = put_tokens_first(name, &mut tap.by_step, &trace.schedule, &trace.step_rows);
            if let Err(reason) = ordered {
                trace.import_info.set_aside(reason, &tap.name, tap.by_step.values().find_map(in_tensor));
            }
            ordered.is_ok()
        });
        Ok(trace)
    }
}

/// A file that names no version is of the first, unless it has parents or a rank in the form of the second.
fn read_version(file: &TensorFile) -> Result<u32, TraceProblem> {
    let Some(text) = file.metadata.get(VERSION_KEY) else {
        let has_parents = file
            .tensors
            .iter()
            .any(|(key, tensor)| key.ends_with("/parents") && INTEGERS.contains(&tensor.dtype));
        let has_rank = file.metadata.get(RANK_KEY).is_some_and(|rank| rank.contains('/'));
        return Ok(if has_parents || has_rank { 2 } else { 1 });
    };
    text.parse()
        .ok()
        .filter(|version| (1..=FORMAT_VERSION).contains(version))
        .ok_or_else(|| TraceProblem::Version(text.clone()))
}

fn read_metadata(header: &BTreeMap<String, String>, version: u32) -> Result<Metadata, TraceProblem> {
    let allow = header.get(ALLOW_KEY).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    let allow = allow.filter(|name| !name.is_empty()).map(str::to_owned).collect();
    let rank = |text: &String| {
        let numbers =
            text.split_once('/').and_then(|(rank, ranks)| Some((rank.parse().ok()?, ranks.parse().ok()?)));
        numbers.filter(|(rank, ranks)| rank < ranks).ok_or_else(|| TraceProblem::Rank(text.clone()))
    };
    Ok(Metadata {
        engine: header.get(ENGINE_KEY).cloned(),
        allow,
        rank: header.get(RANK_KEY).filter(|_| version > 1).map(rank).transpose()?,
    })
}
