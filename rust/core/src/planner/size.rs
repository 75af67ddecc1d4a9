//! Numbers of bytes, for people.

use std::fmt;

/// Shows itself in binary units, to four digits.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let number = self.0 as f64 / f64::from(1 << (5 * power)).powi(2);
        let scale = 10_f64.powi(3 - (number as u64).clamp(1, 1000).ilog10() as i32);
        let unit = ["bytes", "KiB", "MiB", "GiB", "TiB"][power as usize];
        write!(f, "{} {unit}", (number * scale).round() / scale)
    }
}
