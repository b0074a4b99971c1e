//! Expands the `#include`, `#define` and `#if` that engines add to WGSL, which has none of its own.

use std::path::Path;
use std::process::Command;

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::Program;

use crate::failure::one_line;

/// Plain WGSL, in which each line knows where it came from.
#[derive(Default)]
pub(super) struct Source {
    pub text: String,
    /// The file and the line of each line of the text.
    origins: Vec<(String, usize)>,
}

impl Source {
    /// A file with no directive and no define is taken as it is, so that it needs no C compiler.
    pub fn of(program: &Program) -> Result<Self, BackendError> {
        if program.path.as_os_str().is_empty() {
            return Ok(Self::default());
        }
        let mut file = program.path.display().to_string();
        let text = std::fs::read_to_string(&program.path);
        let mut text = text.map_err(|cause| BackendError::Kernel(format!("cannot read {file}: {cause}")))?;
        text = text.trim_start_matches('\u{FEFF}').to_owned();
        if !program.defines.is_empty() || text.lines().any(|line| line.trim_start().starts_with('#')) {
            text = preprocessed(program)?;
        }
        let (mut source, mut number) = (Self::default(), 1);
        for line in text.lines() {
            // The preprocessor says where it is in lines such as `# 12 "common.wgsl"`.
            let marker = line.strip_prefix("# ").and_then(|rest| rest.split_once(" \""));
            if let Some((Ok(next), rest)) = marker.map(|(next, rest)| (next.parse(), rest)) {
                (number, file) = (
                    next,
                    rest.rsplit_once('"').map_or(rest, |(name, _)| name).trim_start_matches("./").to_owned(),
                );
                continue;
            }
            // naga has subgroups, but refuses the directive by which the standard asks for them.
            source.text += &line.replace("enable subgroups;", "");
            source.text.push('\n');
            source.origins.push((file.clone(), number));
            number += 1;
        }
        Ok(source)
    }

    /// The file, line and column of a place in the text, unless that lies in what was appended to it.
    pub fn locate(&self, span: naga::Span) -> Option<String> {
        span.is_defined().then_some(())?;
        let at = span.location(&self.text);
        let (file, line) = self.origins.get(at.line_number as usize - 1)?;
        Some(format!("{file}:{line}:{}", at.line_position))
    }
}

fn preprocessed(program: &Program) -> Result<String, BackendError> {
    let mut command = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    command.args(["-E", "-x", "c", "-undef", "-nostdinc", "-w"]);
    command.args(program.defines.iter().map(|(name, text)| format!("-D{name}={text}")));
    command.args(program.includes.iter().flat_map(|folder| ["-I".as_ref(), folder.as_os_str()]));
    // A leading dot keeps the name of a file from being taken for an option.
    let output = command.arg(Path::new(".").join(&program.path)).output().map_err(|cause| {
        let remedy = "install g++ or clang++, or set CXX";
        BackendError::Unavailable(format!(
            "WGSL with # directives needs a C preprocessor ({cause}); {remedy}"
        ))
    })?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        let first = log.lines().find(|line| line.contains("error")).unwrap_or(&log);
        return Err(BackendError::Kernel(one_line(first)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
