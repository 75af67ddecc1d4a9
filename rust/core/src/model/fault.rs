//! The internal error type for an invalid header or configuration.

/// An error that does not name its file yet. The caller adds the path.
pub(crate) type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Returns early with a [`Fault`], whose message is formatted as by `format!`.
macro_rules! fail {
    ($($message:tt)+) => { return Err(format!($($message)+).into()) };
}
pub(crate) use fail;

/// The error for a valid model that has no routed experts.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Dense(String);

pub(crate) fn dense(cause: impl Into<String>) -> Fault {
    Box::new(Dense(cause.into()))
}
