//! The choice of instruction set, made at run time.

use std::sync::LazyLock;

/// An instruction set that this processor has. Results never depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    /// True only if the processor has every feature that `with_avx2` enables.
    avx2: bool,
}

impl Isa {
    /// The baseline of the build target.
    pub const PORTABLE: Self = Self { avx2: false };

    /// The best that the processor has, or [`Self::PORTABLE`] if `MOEPLACE_PORTABLE=1` is set.
    pub fn detect() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            let portable = std::env::var_os("MOEPLACE_PORTABLE").is_some_and(|value| value == "1");
            Isa { avx2: !portable && processor_has_avx2() }
        });
        *BEST
    }

    /// `"avx2"` or `"portable"`.
    pub fn name(self) -> &'static str {
        if self.avx2 { "avx2" } else { "portable" }
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn has_avx2(self) -> bool {
        self.avx2
    }

    /// Runs `kernel` compiled for this instruction set. Mark it `#[inline(always)]`, with all that
    /// it calls: code that is not inlined here stays portable.
    #[inline(always)]
    pub(crate) fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `avx2` is set only after the features were detected.
            return unsafe { with_avx2(kernel) };
        }
        kernel()
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,popcnt")]
fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[cfg(target_arch = "x86_64")]
fn processor_has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt")
}

#[cfg(not(target_arch = "x86_64"))]
fn processor_has_avx2() -> bool {
    false
}
