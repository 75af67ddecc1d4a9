//! An engine's command-line flags.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Flags in order, each with its value if it takes one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flags(Vec<(String, Option<String>)>);

impl Flags {
    pub(super) fn set(&mut self, flag: &str, value: impl Display) -> &mut Self {
        self.0.push((flag.into(), Some(value.to_string())));
        self
    }

    pub(super) fn switch(&mut self, flag: &str) -> &mut Self {
        self.0.push((flag.into(), None));
        self
    }

    /// Returns the `first` flags, followed by those of `self` that `first` does not set.
    pub(super) fn after(mut self, first: &Self) -> Self {
        self.0.retain(|(flag, _)| first.0.iter().all(|(other, _)| other != flag));
        Self([first.0.clone(), self.0].concat())
    }

    pub(super) fn words(self) -> Vec<String> {
        self.0.into_iter().flat_map(|(flag, value)| [Some(flag), value]).flatten().collect()
    }
}
