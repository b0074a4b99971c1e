//! A user's CUDA program as one text, for NVRTC and for a host's compiler.

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::Program;

/// The name under which a compiler reports an error in the lines that name the entry point.
const ENTRY_FILE: &str = "<entry point>";

/// `header`, the prelude, the program's file, and then `ending`, which names the entry point.
pub fn program_source(program: &Program, header: &str, ending: &str) -> Result<String, BackendError> {
    let Program { path, prelude, constants, .. } = program;
    let refuse = |why: String| BackendError::Kernel(format!("{}: {why}", path.display()));
    if let Some((name, _)) = constants.first() {
        return Err(refuse(format!("CUDA has no function constants; give `{name}` as a define")));
    }
    let text = std::fs::read(path).map_err(|cause| refuse(cause.to_string()))?;
    let text = String::from_utf8_lossy(&text);
    let (text, path) = (text.trim_start_matches('\u{feff}'), path.to_string_lossy());
    Ok(format!(
        "#include \"{header}\"\n#line 1 \"prelude\"\n{prelude}\n#line 1 {path:?}\n{text}\n\n\
         #line 1 \"{ENTRY_FILE}\"\n{ending}\n"
    ))
}

/// The folders in which to look for the program's headers, with its own first.
pub fn include_folders(program: &Program) -> Vec<std::path::PathBuf> {
    let own = std::path::Path::new(".").join(program.path.parent().unwrap_or("".as_ref()));
    [own].into_iter().chain(program.includes.iter().cloned()).collect()
}

/// Says so if a compiler's first error is that the entry point is missing or ambiguous.
pub fn explain_entry(program: &Program, error: BackendError) -> BackendError {
    let BackendError::Kernel(log) = &error else { return error };
    let Some((_, why)) = log.strip_prefix(ENTRY_FILE).and_then(|rest| rest.split_once("error: ")) else {
        return error;
    };
    let why = why.split(&format!("; {ENTRY_FILE}")).next().unwrap_or(why);
    BackendError::Kernel(format!(
        "{}: `{}` is not one kernel of this file ({why}); name a template with its arguments, as in `norm<float, 4>`",
        program.path.display(),
        program.entry
    ))
}
