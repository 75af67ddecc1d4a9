//! The choice of instruction set, made at run time.

use std::sync::LazyLock;

/// An instruction set that this processor has. Results never depend on it.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// What every processor of the build's target has, such as SSE2 or NEON.
    Portable,
    /// AVX2.
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
}

impl Isa {
    /// The best that the processor has, or [`Self::Portable`] if `MOEPLACE_PORTABLE=1` is set.
    pub fn detect() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            if std::env::var_os("MOEPLACE_PORTABLE").is_some_and(|value| value == "1") {
                return Isa::Portable;
            }
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = fearless_simd::Level::new().as_avx2() {
                return Isa::Avx2(avx2);
            }
            Isa::Portable
        });
        *BEST
    }

    /// `"avx2"` or `"portable"`.
    pub fn name(self) -> &'static str {
        if matches!(self, Self::Portable) { "portable" } else { "avx2" }
    }
}

/// Evaluates `$call`, a call of a `#[simd]` function, with `$simd` as the token of `$isa`.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $call:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::placement::Isa::Avx2($simd) => $call,
            $crate::placement::Isa::Portable => {
                fearless_simd::dispatch!(const { fearless_simd::Level::baseline() }, $simd => $call)
            }
        }
    };
}
pub(crate) use with_simd;

/// Starts to fetch the cache line of `items[at]`, if there is such an item and `simd` can.
#[inline(always)]
pub(super) fn prefetch<S: fearless_simd::Simd, T>(simd: S, items: &[T], at: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = simd.level().as_avx2() {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        fearless_simd::kernel! {
            #[inline(always)]
            fn fetch(_token: Avx2, line: *const i8) {
                _mm_prefetch::<_MM_HINT_T0>(line);
            }
        }
        fetch(token, items.as_ptr().wrapping_add(at).cast());
    }
    let _ = (simd, items, at);
}
