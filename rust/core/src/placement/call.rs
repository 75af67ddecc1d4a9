//! What a call brings, and what it gets back.

use super::{PlacementError, Routing};
use crate::config::MoEExecMode;

/// Which of a call's tokens belong to a prompt.
#[derive(Clone, Copy, Debug)]
pub enum Prefill<'a> {
    /// All, or none.
    All(bool),
    /// One flag per token.
    Each(&'a [bool]),
}

impl Prefill<'_> {
    /// A call with any decode token is a decode call.
    #[inline]
    pub(crate) fn is_all(self) -> bool {
        match self {
            Self::All(prefill) => prefill,
            Self::Each(flags) => !flags.contains(&false),
        }
    }

    #[inline]
    pub(crate) fn is_any(self) -> bool {
        match self {
            Self::All(prefill) => prefill,
            Self::Each(flags) => flags.contains(&true),
        }
    }

    #[inline]
    pub(crate) fn at(self, token: usize) -> bool {
        match self {
            Self::All(prefill) => prefill,
            Self::Each(flags) => flags[token],
        }
    }
}

/// A batch of tokens and their routing.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The routed ids.
    pub routing: Routing<'a>,
    /// Which tokens belong to a prompt.
    pub prefill: Prefill<'a>,
    /// Each token's request. Without it, row i continues row i.
    pub requests: Option<&'a [i64]>,
}

impl<'a> Call<'a> {
    /// Decode tokens whose rows keep their places.
    pub fn decode(routing: Routing<'a>) -> Self {
        Self { routing, prefill: Prefill::All(false), requests: None }
    }

    /// Checks that whatever is given per token is given for just this many.
    #[inline(always)]
    pub(super) fn check_tokens(&self, tokens: usize) -> Result<(), PlacementError> {
        if let Prefill::Each(flags) = self.prefill {
            one_per_token("prefill", flags.len(), tokens)?;
        }
        self.requests.map_or(Ok(()), |ids| one_per_token("requests", ids.len(), tokens))
    }
}

pub(crate) fn one_per_token(
    name: &'static str,
    len: usize,
    tokens: usize,
) -> Result<(), PlacementError> {
    if len == tokens {
        return Ok(());
    }
    let expected = format!("({tokens},), one value per token");
    Err(PlacementError::Shape { name, expected, got: vec![len] })
}

/// `[layer, expert, slot]`.
pub type Row = [i32; 3];

/// Identifies a placement to [`Pool::cancel`](super::Pool::cancel).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(super) pool: u64,
    pub(super) serial: u64,
    /// The waves that follow it, whose serials come next.
    pub(super) later_waves: u64,
}

/// The answer to one call, apart from the slot of each routed id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Copies to make before computing, most urgent first.
    pub loads: Vec<Row>,
    /// Experts that lost their slots to those loads.
    pub evicted: Vec<Row>,
    /// Routed experts left without a slot.
    pub unplaced: Vec<i32>,
    /// Routed experts that had a slot before the call, and keep it.
    pub hits: usize,
    /// Whether the call was free to move experts.
    pub mode: MoEExecMode,
    /// What cancels the loads.
    pub ticket: Ticket,
}
