//! The `static` policy.

use super::{Key, Policy, Seen, Table};

/// Never has a victim. The pool also keeps it from filling free slots.
pub(super) struct Fixed;

impl Policy for Fixed {
    fn withdraw(&mut self, _: &Table, _: usize, _: &[Key]) {}

    fn observe(&mut self, _: &Table, _: &Seen<'_>) {}

    fn take_victim(&mut self, _: &Table, _: usize) -> Option<Key> {
        None
    }

    fn offer(&mut self, _: &Table, _: usize, _: &[Key]) {}
}
