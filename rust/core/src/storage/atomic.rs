//! Writing a file so that a failure never damages the one that was there.

use std::io::{self, Write};
use std::iter::successors;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

const MOST_LINKS: usize = 40;

/// Makes `path` hold `bytes`, once they are whole and on disk. A symbolic link is followed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A device or a pipe must not be replaced, and a folder gives its usual error.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return std::fs::write(path, bytes);
    }
    // Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let target = successors(Some(path.to_owned()), follow).take(MOST_LINKS).last();
    let mut draft = AtomicWriteFile::open(target.as_deref().unwrap_or(path))?;
    draft.write_all(bytes)?;
    draft.commit()
}
