//! Why a checkpoint cannot be read.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A file that cannot serve as part of a checkpoint, and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct CheckpointError {
    path: PathBuf,
    cause: String,
}

impl CheckpointError {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Adds the file's name to an error.
pub(super) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T, CheckpointError>;
}

impl<T, E: Display> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T, CheckpointError> {
        self.map_err(|cause| CheckpointError::new(path, cause))
    }
}
