//! Each command, as calls into the library.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use layerdiff::{
    Check, Details, Error, Input, KernelFile, Mistake, Model, Modules, Progress, Report, Schedule, Summary,
    Verdict, Verify, candidates, check_kernels_run, escaped, select,
};
use serde_json::{Value, json};

use crate::arguments::{Arguments, Command, Ignored, Run, Verification};
use crate::engines::{Child, Chosen};
use crate::progress::with_bar;
use crate::saving::Saving;
use crate::terminal::entry;

/// What a command prints, in both forms.
pub struct Answer {
    pub verdict: Verdict,
    pub text: String,
    pub json: Value,
    /// What stopped an engine part of the way. The rest has the results until then.
    pub error: Option<String>,
    /// For the commands that write reports to files.
    pub summary: Option<Summary>,
}

impl Answer {
    pub fn done(text: String, json: Value) -> Self {
        Self { verdict: Verdict::Pass, text, json, error: None, summary: None }
    }
}

impl<D: Details> From<Report<D>> for Answer {
    fn from(report: Report<D>) -> Self {
        let (mut json, error) = (json!(report), report.error().map(str::to_owned));
        if let Some(error) = &error {
            json["error"] = error.as_str().into();
        }
        Self {
            verdict: report.verdict,
            text: report.to_string(),
            json,
            error,
            summary: Some((&report).into()),
        }
    }
}

pub fn run(command: Command) -> Result<Answer, Error> {
    match command {
        Command::Check { list_faults: true, .. } => Ok(list_faults()),
        Command::Check { run, child, no_drift, saving, ignored, .. } if child.is_given() => {
            check_engine(&run, &child, !no_drift, &saving, &ignored)
        }
        Command::Check { run, backend, no_drift, kernels, saving, .. } => {
            check(&run, &backend, !no_drift, &kernels.read()?, &saving)
        }
        Command::Verify(arguments) => verify(&arguments),
        Command::Diff(arguments) => arguments.run(),
        Command::Show(arguments) => arguments.run(),
        Command::Record { run, backend, output } => record(&run, &backend, &output),
        Command::Bisect(bisection) => bisection.run(),
        Command::Weights(arguments) => arguments.run(),
        Command::Ops(arguments) => arguments.run(),
        Command::Backends { probe: true } => crate::probe::add_probes(backends()),
        Command::Backends { .. } => Ok(backends()),
        Command::Bench(arguments) => arguments.run(),
        Command::Completions { shell } => Ok(completions(shell)),
    }
}

pub fn open(name: &str) -> Result<Model, Error> {
    Ok(if name == "builtin" { Model::builtin() } else { Model::open(name)? })
}

fn schedule(run: &Run, model: &Model) -> Result<Schedule, Error> {
    let tokens = run.prompt.tokens(|| model.tokenizer())?;
    Input { tokens, steps: run.steps.clone(), generate: run.generate }.schedule(model)
}

fn configure<'a>(run: &Run, model: &'a Model) -> Result<Check<'a>, Error> {
    let check = Check::new(model).schedule(schedule(run, model)?).activations(run.activations);
    let check = run.declared.allow.iter().copied().fold(check, Check::allow);
    Ok(run.inject.iter().cloned().fold(check, Check::inject))
}

/// Does `work` while the tokenizer loads. Tokens keep their ids if the model has none.
fn reported(model: &Model, work: impl FnOnce() -> Result<Report, Error>) -> Result<Answer, Error> {
    std::thread::scope(|scope| {
        let tokenizer = scope.spawn(|| model.tokenizer());
        let mut report = work()?;
        if let Ok(Ok(tokenizer)) = tokenizer.join() {
            report.name_tokens(|id| tokenizer.token_text(id));
        }
        Ok(report.into())
    })
}

fn check(
    run: &Run,
    names: &[String],
    has_drift: bool,
    kernels: &[KernelFile],
    saving: &Saving,
) -> Result<Answer, Error> {
    let Chosen { candidates: chosen, backends, skipped } = Chosen::open(names, kernels)?;
    let backends = backends.into_iter().map(|(_, backend)| backend).collect();
    let model = open(&run.model)?;
    check_kernels_run(kernels, &model)?;
    let check = configure(run, &model)?;
    reported(&model, || {
        let mut report = with_bar(|progress| check.drift(has_drift).progress(progress).run_all(backends))?;
        skipped.iter().for_each(|(backend, reason)| report.add_skipped(backend, reason));
        Ok(saving.save(report, &chosen))
    })
}

fn check_engine(
    run: &Run,
    child: &Child,
    has_drift: bool,
    saving: &Saving,
    ignored: &Ignored,
) -> Result<Answer, Error> {
    let model = open(&run.model)?;
    let (check, mut engine) = (ignored.apply(configure(run, &model)?, Check::ignore), child.start()?);
    reported(&model, || {
        match with_bar(|progress| check.drift(has_drift).progress(progress).run_engine(&mut engine)) {
            Err(Error::CutShort { report, .. }) => Ok(saving.save(*report, &[])),
            result => Ok(saving.save(result?, &[])),
        }
    })
}

fn verify(arguments: &Verification) -> Result<Answer, Error> {
    fn configure<'a, M>(arguments: &Verification, model: &'a M, progress: Progress<'a>) -> Verify<'a, M> {
        let verify = arguments.ignored.apply(Verify::new(model).progress(progress), Verify::ignore);
        let verify = arguments.activations.into_iter().fold(verify, Verify::activations);
        arguments.declared.allow.iter().copied().fold(verify, Verify::allow)
    }
    let trace = arguments.lacking.open(&arguments.trace)?;
    match open(&arguments.model) {
        Err(Error::Model(refusal)) if refusal.is_unknown_family() && arguments.layers.is_none() => {
            let modules = Modules::open(&arguments.model)?;
            let report = with_bar(|progress| configure(arguments, &modules, progress).run(&trace))?;
            Ok(arguments.saving.save(report, &[]).into())
        }
        opened => {
            let model = opened?;
            let run = |progress: Progress| {
                arguments
                    .layers
                    .into_iter()
                    .fold(configure(arguments, &model, progress).drift(!arguments.no_drift), Verify::layers)
                    .run(&trace)
            };
            reported(&model, || Ok(arguments.saving.save(with_bar(run)?, &[])))
        }
    }
}

fn record(run: &Run, backend: &str, output: &Path) -> Result<Answer, Error> {
    let (backend, model) = (select(backend)?.open()?, open(&run.model)?);
    let check = configure(run, &model)?;
    with_bar(|progress| check.progress(progress).record(backend, output))?;
    Ok(Answer::done(
        format!("wrote {}\n", escaped(&output.to_string_lossy())),
        json!({ "trace": output.to_string_lossy() }),
    ))
}

fn backends() -> Answer {
    let (found, mut text) = (candidates(), String::new());
    for devices in found.chunk_by(|a, b| a.name == b.name) {
        for (index, each) in devices.iter().enumerate() {
            let name = if index == 0 { each.name.clone() } else { format!("{}:{index}", each.name) };
            let missing = || format!("not available: {}", each.unavailable.as_deref().unwrap_or_default());
            text += &entry(&name, 8, &each.device.clone().unwrap_or_else(missing));
        }
    }
    Answer::done(text, json!({ "backends": found }))
}

fn list_faults() -> Answer {
    let text = Mistake::all().map(|mistake| entry(mistake.id, 30, &mistake.description())).collect();
    let faults = Mistake::all().map(|mistake| json!({ "id": mistake.id, "text": mistake.description() }));
    Answer::done(text, json!({ "faults": faults.collect::<Value>() }))
}

fn completions(shell: Shell) -> Answer {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "layerdiff", &mut script);
    let script = String::from_utf8_lossy(&script);
    Answer::done(script.to_string(), json!({ "script": script }))
}
