//! The options that choose a model and what it is fed.

use clap::Args;
use layerdiff::{Check, Error, Injection, Input, Model, Precision, StepWidths};

use super::{Declared, GraphOptions, Prompt};

#[derive(Args)]
pub struct RunOptions {
    /// A checkpoint folder, a GGUF file, a Hugging Face id, or `builtin` for a small 4-bit model
    #[arg(default_value = "builtin")]
    model: String,
    #[command(flatten)]
    graph: GraphOptions,
    #[command(flatten)]
    pub prompt: Prompt,
    /// Tokens in each step: 128,1x16 is one step of 128 and 16 steps of 1
    #[arg(long, value_name = "WIDTHS")]
    pub steps: Option<StepWidths>,
    /// Add N steps of the reference's most likely token
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub generate: usize,
    /// The type of the activations: f32, f16 or bf16
    #[arg(long, value_name = "TYPE", default_value_t)]
    pub activations: Precision,
    /// Plant a known mistake, as in rope-adjacent-pairs@2 or scaled@1.mlp.down_proj
    #[arg(long, value_name = "FAULT@LAYER")]
    pub inject: Option<Injection>,
    #[command(flatten)]
    pub declared: Declared,
}

impl RunOptions {
    pub fn open(&self) -> Result<Model, Error> {
        self.graph.open(&self.model)
    }

    pub fn check<'a>(&self, model: &'a Model) -> Result<Check<'a>, Error> {
        let tokens = self.prompt.tokens(|| model.tokenizer())?;
        let is_default = tokens.is_none() && self.steps.is_none() && self.generate == 0;
        let input = Input { tokens, steps: self.steps.clone(), generate: self.generate };
        let check = Check::new(model).activations(self.activations);
        let check = if is_default { check } else { check.schedule(input.schedule(model)?) };
        Ok(self.inject.iter().cloned().fold(self.declared.apply(check, Check::allow), Check::inject))
    }
}
