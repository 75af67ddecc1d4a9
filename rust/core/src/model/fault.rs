//! What is wrong with a description of a model.

/// A cause that does not name its file yet.
pub(crate) type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Returns a [`Fault`] made like `format!`.
macro_rules! fail {
    ($($message:tt)+) => { return Err(format!($($message)+).into()) };
}
pub(crate) use fail;

/// The fault of a model that is sound, but has no routed experts.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Dense(String);

pub(crate) fn dense(cause: impl Into<String>) -> Fault {
    Box::new(Dense(cause.into()))
}
