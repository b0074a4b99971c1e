//! Maps a file into memory.

use std::fs::File;
use std::io;
use std::path::Path;

use layerdiff_core::Bytes;
use memmap2::Mmap;

/// A file's bytes, which are read from the disk only when they are used.
pub fn map_file(path: &Path) -> io::Result<Bytes> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    } else if !path.metadata()?.is_file() {
        // Opening a pipe would wait for a writer.
        return Err(io::Error::other("it is not a regular file"));
    }
    // SAFETY: the mapping is read-only, and its bytes are only ever read as numbers or parsed
    // once. Like every loader of large checkpoints, we rely on nobody shrinking the file meanwhile.
    let mapped = unsafe { Mmap::map(&File::open(path)?) }?;
    refuse_lfs_pointer(&mapped)?;
    Ok(Bytes::from_owner(mapped))
}

/// Fails if `contents` are the few lines that a clone without Git LFS has in place of a large file.
pub fn refuse_lfs_pointer(contents: &[u8]) -> io::Result<()> {
    // The specification keeps a pointer under 1,024 bytes.
    if contents.len() < 1024 && contents.starts_with(b"version https://git-lfs.github.com/spec/") {
        return Err(io::Error::other("it is only a Git LFS pointer; run `git lfs pull` to get the file"));
    }
    Ok(())
}
