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
    /// AVX-512 as in Ice Lake and Zen 4, which do not lower their clocks much for it.
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
}

impl Isa {
    /// The best that the processor has. `MOEPLACE_PORTABLE=1` rules out all but [`Self::Portable`],
    /// and `MOEPLACE_NO_AVX512=1` rules out AVX-512.
    pub fn detect() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            let is_set = |name| std::env::var_os(name).is_some_and(|value| value == "1");
            let is_ruled_out = |isa: &Isa| {
                is_set("MOEPLACE_PORTABLE")
                    || (isa.name() == "avx512" && is_set("MOEPLACE_NO_AVX512"))
            };
            Isa::available().into_iter().rfind(|isa| !is_ruled_out(isa)).unwrap_or(Isa::Portable)
        });
        *BEST
    }

    /// All that the processor has, slowest first.
    pub(crate) fn available() -> Vec<Self> {
        let all = [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::new().as_avx512().map(Self::Avx512),
        ];
        all.into_iter().flatten().collect()
    }

    /// `"avx512"`, `"avx2"` or `"portable"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
        }
    }
}

/// Evaluates `$call`, a call of a `#[simd]` function, with `$simd` as the token of `$isa`.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $call:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::placement::Isa::Avx2($simd) => $call,
            #[cfg(target_arch = "x86_64")]
            $crate::placement::Isa::Avx512($simd) => $call,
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
                #[allow(unsafe_code, unused_unsafe, reason = "the call is unsafe in Rust 1.89")]
                // SAFETY: a prefetch reads nothing, and never faults, whatever the address.
                unsafe {
                    _mm_prefetch::<_MM_HINT_T0>(line);
                }
            }
        }
        fetch(token, items.as_ptr().wrapping_add(at).cast());
    }
    let _ = (simd, items, at);
}
