//! Which expert sits in which slot.
//!
//! A [`Pool`] keeps the rules that hold for every policy: what a call protects, which slot a load
//! takes, and what is counted. A policy only orders the experts that may be evicted.
//!
//! ```
//! use moeplace_core::placement::{Call, Pool, PoolSettings, Routing, Slots};
//!
//! let mut pool = Pool::new(PoolSettings::new(1, 8, Slots::Shared(2)))?;
//! let mut slots = [0; 2];
//! let call = Call::decode(Routing::new(&[5, 3][..], &[2]));
//! let placement = pool.place(0, &call, None, &mut slots)?;
//! assert_eq!(placement.loads, [[0, 5, 0], [0, 3, 1]]);
//! assert_eq!(slots, [0, 1]);
//! # Ok::<(), moeplace_core::placement::PlacementError>(())
//! ```

mod call;
mod demand;
mod error;
pub(crate) mod isa;
mod limits;
mod memory;
pub(crate) mod policy;
mod pool;
mod routing;
mod scan;
mod settings;
mod snapshot;
mod sort;
mod stats;
pub(crate) mod table;

pub(crate) use call::one_per_token;
pub use call::{Call, Placement, Prefill, Row, Ticket};
pub use error::PlacementError;
pub use isa::Isa;
pub use limits::{MAX_EXPERTS, MAX_HIDDEN_TOKENS, MAX_IN_FLIGHT, MAX_SLOTS};
pub(crate) use memory::filled;
pub use pool::Pool;
pub(crate) use pool::gpu_copies::GpuCopies;
pub use pool::gpu_copies::GpuSlot;
pub(crate) use pool::streaming::{Passes, Streamed};
pub use pool::waves::{SeveralWaves, Waves};
pub use routing::{Ids, Routing};
pub use settings::{Mask, OnMiss, PolicyKind, PoolSettings, Slots};
pub(crate) use snapshot::Learned;
pub use snapshot::Snapshot;
pub use stats::{Counters, LayerStats, Stats};
