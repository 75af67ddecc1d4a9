//! Writing a file so that a failure never damages the one that was there.

use std::io::{self, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;

/// Makes `path` hold `bytes`, once they are whole and on disk. A symbolic link is followed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A device or a pipe must not be replaced, and a folder gives its usual error.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return std::fs::write(path, bytes);
    }
    let target = path.canonicalize();
    let mut draft = AtomicWriteFile::open(target.as_deref().unwrap_or(path))?;
    draft.write_all(bytes)?;
    draft.commit()
}
