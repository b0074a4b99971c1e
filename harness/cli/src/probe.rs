//! `backends --probe`.

use layerdiff::{Error, probe, wgpu};
use serde_json::json;

use crate::commands::Answer;

/// Adds what each wgpu adapter was measured to do to the list of backends.
pub fn add_probes(mut answer: Answer) -> Result<Answer, Error> {
    let missing = |reason| Error::Unavailable { backend: "wgpu".to_owned(), reason: format!("{reason}") };
    let mut probes = Vec::new();
    for adapter in wgpu::adapters().map_err(missing)? {
        let (description, found) = (adapter.description(), probe(&adapter)?);
        answer.text += &format!("\n{description}\n");
        answer.text.extend(found.iter().map(|each| format!("  {:35}{}\n", each.name, each.result)));
        probes.push(json!({ "device": description.device, "measurements": found }));
    }
    answer.json["probes"] = probes.into();
    Ok(answer)
}
