//! What the importers gather, before steps and tokens are known.

use std::collections::BTreeMap;
use std::path::PathBuf;

use layerdiff_core::Bytes;
use layerdiff_model::canonical_path;

use super::Import;
use crate::tensor::Tensor;
use crate::{ImportInfo, ImportProblem, MAX_TOKENS, Metadata};

/// The tensors and token ids that have been read so far from the files of one run.
pub(super) struct Dump<'a> {
    pub options: &'a Import,
    /// The file that is being read.
    pub file: PathBuf,
    pub metadata: Metadata,
    /// By step and canonical name, each with the file that it came from.
    pub tensors: BTreeMap<(usize, String), (Tensor, PathBuf)>,
    /// Shapeless KV caches, by their tap and step.
    pub caches: BTreeMap<(String, usize), Bytes>,
    /// The ids that the first step, or the first few, were fed.
    pub prompt: Vec<u32>,
    /// The ids of the steps that follow, counted from 1. The last may never have been fed.
    pub later_ids: BTreeMap<usize, Vec<u32>>,
    pub text_file: Option<PathBuf>,
    /// What was left out, reordered and noted so far.
    pub import_info: ImportInfo,
}

impl<'a> Dump<'a> {
    pub fn new(options: &'a Import) -> Self {
        Self {
            options,
            file: PathBuf::new(),
            metadata: Metadata::default(),
            tensors: BTreeMap::new(),
            caches: BTreeMap::new(),
            prompt: Vec::new(),
            later_ids: BTreeMap::new(),
            text_file: None,
            import_info: ImportInfo::default(),
        }
    }

    /// A whole tensor replaces a printed one. Of two printed ones, the first stays.
    pub fn add(&mut self, step: usize, name: &str, tensor: Tensor) -> Result<(), ImportProblem> {
        check_step(step, name)?;
        let key = (step, canonical_path(name));
        match self.tensors.get(&key) {
            Some(_) if tensor.values.is_printed() => {}
            Some((held, file)) if !held.values.is_printed() => {
                return Err(ImportProblem::Twice {
                    what: format!("{name:?} of step {step}"),
                    other: file.clone(),
                });
            }
            _ => drop(self.tensors.insert(key, (tensor, self.file.clone()))),
        }
        Ok(())
    }

    pub fn leave_out(&mut self, reason: &'static str, name: &str) {
        self.import_info.leave_out(reason, name);
    }

    pub fn set_prompt(&mut self, ids: Vec<u32>) -> Result<(), ImportProblem> {
        if !self.prompt.is_empty() && self.prompt != ids {
            return Err(ImportProblem::OtherPrompt);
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
pub(super) fn check_step(step: usize, name: &str) -> Result<(), ImportProblem> {
    if step < MAX_TOKENS { Ok(()) } else { Err(ImportProblem::Step(name.to_owned())) }
}
