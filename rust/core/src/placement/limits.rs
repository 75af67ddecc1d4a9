//! How large a pool can be.

/// The most experts, over all layers, that a pool tracks.
pub const MAX_EXPERTS: usize = 1 << 22;
/// The most slots, over all layers.
pub const MAX_SLOTS: usize = 1 << 22;
/// The most calls that may overlap.
pub const MAX_IN_FLIGHT: usize = 1 << 10;
/// The router's input is ignored in a call of more tokens: their mean says little about any one.
pub const MAX_HIDDEN_TOKENS: usize = 8;
