//! Makes one text of a program, since Apple's run-time compiler takes no folders of headers.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::Program;

/// Far more than any library of kernels. Headers are repeated, so a few small files could otherwise fill the memory.
const MAX_BYTES: usize = 256 << 20;

/// The source with its defines and headers, and the name that Metal knows its entry point by.
pub(crate) fn flatten(program: &Program) -> Result<(String, &str), BackendError> {
    let defines = program.defines.iter().map(|(name, text)| format!("#define {name} {text}\n")).collect();
    let mut inliner =
        Inliner { folders: &program.includes, text: defines, seen: Vec::new(), open: Vec::new() };
    inliner.lines(&program.prelude, Path::new("prelude"), 0)?;
    inliner.file(&program.path)?;
    let (text, entry) = (inliner.text, &program.entry);
    Ok(match entry.contains('<') {
        true => {
            let instance =
                format!("template [[host_name(\"layerdiff\")]] [[kernel]] decltype({entry}) {entry};\n");
            (text + &instance, "layerdiff")
        }
        false => (text, entry),
    })
}

struct Inliner<'a> {
    folders: &'a [PathBuf],
    text: String,
    /// Every file so far. Its index names the macro that stands for its `#pragma once`.
    seen: Vec<PathBuf>,
    /// The indices of the files that are being read.
    open: Vec<usize>,
}

impl Inliner<'_> {
    fn file(&mut self, path: &Path) -> Result<(), BackendError> {
        let unreadable = |cause| BackendError::Kernel(format!("cannot read {}: {cause}", path.display()));
        let (real, bytes) =
            (path.canonicalize().map_err(unreadable)?, std::fs::read(path).map_err(unreadable)?);
        let index = self.seen.iter().position(|seen| *seen == real).unwrap_or(self.seen.len());
        if index == self.seen.len() {
            self.seen.push(real);
        }
        if self.text.len() > MAX_BYTES {
            return Err(BackendError::Kernel(format!("with {}, the source is over 256 MiB", path.display())));
        }
        // A file that comes to include itself has a guard, which would leave nothing of it.
        if !self.open.contains(&index) {
            self.open.push(index);
            let _ = writeln!(self.text, "#ifndef LAYERDIFF_ONCE_{index}");
            self.lines(&String::from_utf8_lossy(&bytes), path, index)?;
            self.text += "#endif\n";
            self.open.pop();
        }
        Ok(())
    }

    /// An `#include` of a file that is not found stays, since it is Apple's or an `#if` may skip it.
    fn lines(&mut self, source: &str, path: &Path, index: usize) -> Result<(), BackendError> {
        let marker = |line: usize| format!("#line {line} {:?}\n", path.display().to_string());
        self.text += &marker(1);
        for (number, line) in source.lines().enumerate() {
            let directive = line.trim_start().strip_prefix('#').unwrap_or_default().trim_start();
            let header = directive.strip_prefix("include").map(str::trim_start).and_then(|rest| {
                let (name, beside) =
                    (rest.split(['"', '<', '>']).nth(1)?, path.parent().filter(|_| rest.starts_with('"')));
                let folders = beside.into_iter().chain(self.folders.iter().map(PathBuf::as_path));
                folders.map(|folder| folder.join(name)).find(|header| header.is_file())
            });
            if let Some(header) = header {
                self.file(&header)?;
                self.text += &marker(number + 2);
            } else if directive.split_whitespace().take(2).eq(["pragma", "once"]) {
                let _ = writeln!(self.text, "#define LAYERDIFF_ONCE_{index}");
            } else {
                self.text.extend([line, "\n"]);
                // The markers of a header in a branch that was skipped were skipped too.
                if ["else", "elif", "endif"].iter().any(|word| directive.starts_with(word))
                    && !line.ends_with('\\')
                {
                    self.text += &marker(number + 2);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_headers_are_inlined_with_their_lines_and_guards() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        std::fs::create_dir(at("include")).unwrap();
        std::fs::write(at("k.metal"), "#include <metal_stdlib>\n#include \"a.h\"\nlast").unwrap();
        std::fs::write(at("include/a.h"), "#pragma once\n#include \"a.h\"\nheader").unwrap();
        let (path, includes, defines) = (at("k.metal"), vec![at("include")], vec![("N".into(), "4".into())]);
        let program = Program { path, includes, defines, entry: "k<half>".into(), ..Program::default() };
        let (text, name) = flatten(&program).unwrap();
        let expected = r#"#define N 4
#line 1 "prelude"
#ifndef LAYERDIFF_ONCE_0
#line 1 "k.metal"
#include <metal_stdlib>
#ifndef LAYERDIFF_ONCE_1
#line 1 "include/a.h"
#define LAYERDIFF_ONCE_1
#line 3 "include/a.h"
header
#endif
#line 3 "k.metal"
last
#endif
template [[host_name("layerdiff")]] [[kernel]] decltype(k<half>) k<half>;
"#;
        assert_eq!((&*text.replace(at("").to_str().unwrap(), ""), name), (expected, "layerdiff"));
    }
}
