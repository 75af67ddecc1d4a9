//! What is wrong with a description of a model.

/// A cause that does not name its file yet.
pub(crate) type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Returns a [`Fault`] made like `format!`.
macro_rules! fail {
    ($($message:tt)+) => { return Err(format!($($message)+).into()) };
}
pub(crate) use fail;
