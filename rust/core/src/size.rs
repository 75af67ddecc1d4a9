//! Formatting byte counts for people.

use std::fmt;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// A number of bytes, displayed in binary units to four digits.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl Size {
    /// The size as a command-line argument. It is rounded up, by at most 1% if it is 100 KiB or
    /// more.
    pub fn as_argument(self) -> String {
        let (unit, name) = if self.0 >= 100 << 20 { (1 << 20, "MiB") } else { (1 << 10, "KiB") };
        format!("{}{name}", self.0.div_ceil(unit))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let number = self.0 as f64 / f64::from(1 << (5 * power)).powi(2);
        let scale = 10_f64.powi(3 - (number as u64).clamp(1, 1000).ilog10() as i32);
        let unit = ["bytes", "KiB", "MiB", "GiB", "TiB"][power as usize];
        write!(f, "{} {unit}", (number * scale).round() / scale)
    }
}

/// The error message for a size argument `name` that is below `least`, the minimum that works.
pub fn too_small(name: &str, least: u64) -> String {
    format!(
        "{name} is too small: the least that works is {least} bytes ({})",
        Size(least).as_argument()
    )
}
