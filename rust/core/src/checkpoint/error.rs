//! The error for a checkpoint that cannot be read.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::model::{Dense, Fault};

/// A file that cannot serve as part of a checkpoint, and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct CheckpointError {
    path: PathBuf,
    cause: String,
    is_dense: bool,
    is_changed: bool,
}

impl CheckpointError {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string(), is_dense: false, is_changed: false }
    }

    pub(super) fn changed(self) -> Self {
        Self { is_changed: true, ..self }
    }

    /// Whether a file no longer holds the bytes that were read from it: it has others, or was cut.
    /// Unlike with an I/O error, trying again does not help, and the model must be loaded again.
    pub fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// Whether the files are valid, but hold a dense model, which has no routed experts.
    pub fn is_dense(&self) -> bool {
        self.is_dense
    }
}

/// Adds the file's name to an error.
pub(super) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T, CheckpointError>;
}

impl<T, E: Into<Fault>> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T, CheckpointError> {
        self.map_err(E::into).map_err(|cause| CheckpointError {
            is_dense: cause.is::<Dense>(),
            ..CheckpointError::new(path, cause)
        })
    }
}
