//! The `backends` command.

use clap::Args;
use layerdiff::{Error, candidates, probe, wgpu};
use serde_json::json;

use crate::answer::Answer;
use crate::terminal::entry;

#[derive(Args)]
pub struct Arguments {
    /// Measure each wgpu adapter's sin, exp, tanh, subnormals and NaN handling
    #[arg(long)]
    probe: bool,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let (found, mut text) = (candidates(), String::new());
        for (index, each) in found.chunk_by(|a, b| a.name == b.name).flat_map(|all| all.iter().enumerate()) {
            let name = if index == 0 { each.name.clone() } else { format!("{}:{index}", each.name) };
            let missing = || format!("not available: {}", each.unavailable.as_deref().unwrap_or_default());
            text += &entry(&name, 8, &each.device.clone().unwrap_or_else(missing));
        }
        let answer = Answer::done(text, json!({ "backends": found }));
        if self.probe { add_probes(answer) } else { Ok(answer) }
    }
}

/// Adds what each wgpu adapter was measured to do to the list of backends.
fn add_probes(mut answer: Answer) -> Result<Answer, Error> {
    let missing = |reason| Error::Unavailable { backend: "wgpu".to_owned(), reason: format!("{reason}") };
    let mut probes = Vec::new();
    for adapter in wgpu::adapters().map_err(missing)? {
        let (description, found) = (adapter.description(), probe::probe(&adapter)?);
        answer.text += &format!("\n{description}\n");
        answer.text.extend(found.iter().map(|each| format!("  {:35}{}\n", each.name, each.result)));
        probes.push(json!({ "device": description.device, "measurements": found }));
    }
    answer.json["probes"] = probes.into();
    Ok(answer)
}
