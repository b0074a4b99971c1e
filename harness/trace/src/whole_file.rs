//! Writes a file under a hidden name, and moves it into place only when it is whole.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tempfile::NamedTempFile;

use crate::TraceError;
use crate::protected::{self, Replaceable};

/// The hidden files of this process, each for as long as its [`WholeFile`] lives. A signal ends the process without
/// running any destructor.
static UNFINISHED: Mutex<Vec<Weak<Path>>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<Weak<Path>>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file being written. It appears at its path only in [`WholeFile::finish`], and until then an older one stays.
#[derive(Debug)]
pub struct WholeFile {
    pub(crate) path: PathBuf,
    /// Where `path` leads, if it is a link.
    target: PathBuf,
    file: BufWriter<NamedTempFile>,
    /// Keeps the file in [`UNFINISHED`].
    _hidden: Arc<Path>,
}

impl WholeFile {
    /// Refuses a `path` that holds tensors, or that is a part of a checkpoint or would be taken for one.
    pub fn create(path: &Path) -> Result<Self, TraceError> {
        Self::replacing(path, |_| false)
    }

    pub(crate) fn replacing(path: &Path, is_replaceable: Replaceable) -> Result<Self, TraceError> {
        protected::check_target(path, is_replaceable).map_err(|problem| problem.at(path))?;
        let start = || {
            let target = protected::target(path);
            let mut unfinished = unfinished();
            // Unlike tempfile's own way of opening, this gives the file the permissions of any other.
            let file = tempfile::Builder::new()
                .prefix(".layerdiff-")
                .make_in(target.parent().unwrap_or(&target), |path| File::create_new(path))?;
            let hidden = Arc::from(file.path());
            unfinished.retain(|path| path.strong_count() > 0);
            unfinished.push(Arc::downgrade(&hidden));
            Ok(Self { path: path.to_owned(), target, file: BufWriter::new(file), _hidden: hidden })
        };
        start().map_err(failed(path))
    }

    /// Writes the next bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), TraceError> {
        self.file.write_all(bytes).map_err(failed(&self.path))
    }

    /// Makes the next write start this many bytes later, or earlier.
    pub(crate) fn skip(&mut self, bytes: i64) -> Result<(), TraceError> {
        let moved = if bytes == 0 { Ok(0) } else { self.file.seek(SeekFrom::Current(bytes)) };
        moved.map(drop).map_err(failed(&self.path))
    }

    /// Moves the file into place.
    pub fn finish(self) -> Result<(), TraceError> {
        let file = self.file.into_inner().map_err(io::Error::from);
        file.and_then(|file| Ok(file.persist(&self.target)?)).map(drop).map_err(failed(&self.path))
    }

    /// Removes every unfinished file of this process, and calls `end` before another can be started.
    ///
    /// It is for the thread that waits for Ctrl-C.
    pub fn discard_all(end: impl FnOnce()) {
        let unfinished = unfinished();
        for path in unfinished.iter().filter_map(Weak::upgrade) {
            // One that was just finished is gone already.
            let _ = fs::remove_file(path);
        }
        end();
    }
}

pub(crate) fn failed(path: &Path) -> impl FnOnce(io::Error) -> TraceError {
    move |cause| TraceError::Write { path: path.to_owned(), cause }
}
