//! Writing a file so that a failure never damages the one that was there.

use std::io::{self, Write};
use std::iter::successors;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

const MAX_LINKS: usize = 40;

/// Makes `path` hold `bytes`, once they are whole and on disk. A symbolic link is followed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A device or a pipe must not be replaced, and a folder gives its usual error.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return std::fs::write(path, bytes);
    }
    // Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let target = successors(Some(path.to_owned()), follow).take(MAX_LINKS).last();
    let mut draft = AtomicWriteFile::open(target.as_deref().unwrap_or(path))?;
    draft.write_all(bytes)?;
    draft.commit()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{FileTypeExt, symlink};

    use super::*;

    #[test]
    fn a_reader_of_the_old_file_keeps_it_and_no_draft_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, b"old and long").unwrap();
        let reader = fs::File::open(&path).unwrap();
        write_atomically(&path, b"new").unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "old and long");
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_chain_of_links_to_a_missing_file_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second, target] = ["first", "second", "target"].map(|n| folder.path().join(n));
        symlink("second", &first).unwrap();
        symlink(&target, &second).unwrap();
        write_atomically(&first, b"bytes").unwrap();
        assert_eq!(fs::read(target).unwrap(), b"bytes");
        assert!(first.is_symlink() && second.is_symlink());
    }

    #[test]
    fn a_pipe_is_written_to_and_a_folder_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| write_atomically(&pipe, b"bytes").unwrap());
            assert_eq!(fs::read(&pipe).unwrap(), b"bytes");
        });
        assert!(pipe.metadata().unwrap().file_type().is_fifo());
        let error = write_atomically(folder.path(), b"").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::IsADirectory);
    }
}
