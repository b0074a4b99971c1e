//! What the importers gather, before steps and tokens are known.

use std::collections::BTreeMap;
use std::path::PathBuf;

use layerdiff_core::Bytes;
use layerdiff_model::canonical_path;

use super::Import;
use crate::tensor::{ConvertedRun, EngineNodes, Tensor};
use crate::{ImportInfo, MAX_TOKENS, Metadata, TraceProblem};

/// The tensors and token ids that have been read so far from the files of one run.
#[derive(Default)]
pub(super) struct Dump {
    pub options: Import,
    /// The file that is being read.
    pub file: PathBuf,
    pub metadata: Metadata,
    /// By step and canonical name.
    pub tensors: BTreeMap<(usize, String), Tensor>,
    /// The file that each whole one came from.
    pub files: BTreeMap<(usize, String), PathBuf>,
    /// The nodes of an engine's graph, which become taps once the steps are known.
    pub nodes: EngineNodes,
    /// The tokens of each step, as most of those nodes show them.
    pub widths: BTreeMap<usize, usize>,
    /// The run without llama.cpp's table of names, if `tensors` were named from that.
    pub converted_run: Option<ConvertedRun>,
    /// Shapeless KV caches, by their tap and step.
    pub caches: BTreeMap<(String, usize), Bytes>,
    /// The ids that the first step, or the first few, were fed.
    pub prompt: Vec<u32>,
    /// The ids of the steps that follow, counted from 1. The last may never have been fed.
    pub later_ids: BTreeMap<usize, Vec<u32>>,
    /// For each step that has several sequences, the parent of each token, as the trace format gives it.
    pub parents: BTreeMap<usize, Vec<i64>>,
    pub text_file: Option<PathBuf>,
    /// What was left out, reordered and noted so far.
    pub import_info: ImportInfo,
}

impl Dump {
    /// A whole tensor replaces a printed one. Of two printed ones, the first stays.
    pub fn add(&mut self, step: usize, name: &str, tensor: Tensor) -> Result<(), TraceProblem> {
        check_step(step, name)?;
        let key = (step, canonical_path(name));
        if tensor.values.is_printed() {
            self.tensors.entry(key).or_insert(tensor);
        } else if let Some(other) = self.files.insert(key.clone(), self.file.clone()) {
            return Err(TraceProblem::Twice { what: format!("{name:?} of step {step}"), other });
        } else {
            self.tensors.insert(key, tensor);
        }
        Ok(())
    }

    pub fn leave_out(&mut self, reason: &'static str, name: &str) {
        self.import_info.leave_out(reason, name);
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.import_info.notes.push(note.into());
    }

    pub fn set_prompt(&mut self, ids: Vec<u32>) -> Result<(), TraceProblem> {
        if !self.prompt.is_empty() && self.prompt != ids {
            return Err(TraceProblem::OtherPrompt);
        }
        self.prompt = ids;
        Ok(())
    }

    /// How many tokens the run is said to start with, if anything says.
    pub fn known_tokens(&self) -> Option<usize> {
        let given = self.options.tokens.as_ref().map(Vec::len);
        if self.prompt.is_empty() { given } else { Some(self.prompt.len()) }
    }
}

/// A step's number comes from a name, and sizes a list.
pub(super) fn check_step(step: usize, name: &str) -> Result<(), TraceProblem> {
    if step < MAX_TOKENS { Ok(()) } else { Err(TraceProblem::Step(name.to_owned())) }
}
