//! How far ahead the policy looks.

use super::math::LANES;

/// How many steps ahead a use still counts.
pub const HORIZON: usize = LANES;

/// What a step of waiting leaves of a use's worth, when a slot's content lasts `turnover` steps.
/// A pool that turns over fast should look only a little ahead.
#[inline]
pub fn discount(turnover: f32) -> f32 {
    1.0 - (1.0 / (1.0 + 0.7 * turnover.sqrt())).max(0.07)
}
