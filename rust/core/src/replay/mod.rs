//! Replay of recorded routing through the same pool that serves live calls, and the reading of
//! traces that come as tables.

mod batching;
mod class_lru;
mod counts;
mod npz;
mod optimal;
mod recorder;
mod recording;
mod simulate;
mod table;
#[cfg(test)]
mod tests;
mod trace;

pub use batching::{Batches, interleave};
pub use counts::ReplayResult;
pub use recorder::Recorder;
pub use recording::{Pass, Recorded, Recording};
pub use simulate::{Baseline, Replay};
pub use table::{CountTable, Table, TableError, TableOptions, known_columns, names_counts};
pub use trace::Trace;
