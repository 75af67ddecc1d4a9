//! Access to numpy's memory.
//!
//! rust-numpy's checked borrows cost more than a whole decode call, and its constructors panic when
//! memory runs out.

mod buffer;
mod raw;
mod read;
mod view;
mod write;

pub use buffer::{SlotBuffer, lend};
pub use read::{is_plain_integers, with_routing};
pub use view::{MappedFile, slots_view, view};
pub use write::{is_only_reference, new_from, new_with, overwrite, prepare};
