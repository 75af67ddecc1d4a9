//! What a call says of each token.

use moeplace_core::placement::{Call, Prefill, Routing};
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::arguments::{check_flat, labels, mask};

/// A call's `prefill` and `requests`.
pub struct Tokens {
    all_prefill: bool,
    prefill: Option<Vec<bool>>,
    requests: Option<Vec<i64>>,
}

impl Tokens {
    #[inline(always)]
    pub fn read(
        prefill: Option<&Bound<'_, PyAny>>,
        requests: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let requests = requests.map(|ids| labels("requests", ids)).transpose()?;
        let mut tokens = Self { all_prefill: false, prefill: None, requests };
        if let Some(prefill) = prefill {
            tokens.read_prefill(prefill)?;
        }
        Ok(tokens)
    }

    fn read_prefill(&mut self, prefill: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Ok(flag) = prefill.cast::<PyBool>() {
            self.all_prefill = flag.is_true();
            return Ok(());
        }
        let flags = mask("prefill", prefill)?;
        if flags.shape.is_empty() {
            self.all_prefill = flags.values == [true];
        } else {
            check_flat("prefill", &flags.shape)?;
            self.prefill = Some(flags.values);
        }
        Ok(())
    }

    #[inline]
    pub fn prefill(&self) -> Prefill<'_> {
        self.prefill.as_deref().map_or(Prefill::All(self.all_prefill), Prefill::Each)
    }

    #[inline]
    pub fn with<'a>(&'a self, routing: Routing<'a>) -> Call<'a> {
        Call { routing, prefill: self.prefill(), requests: self.requests.as_deref() }
    }
}
