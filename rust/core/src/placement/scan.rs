//! The passes over a call's checked ids: find the distinct ones, and replace each by its slot.
//!
//! Each vector kernel stands beside a portable one that gives the same results.

use super::Isa;
use super::routing::VECTOR_THRESHOLD;
use super::table::{ABSENT, Key};

/// Counts `ids`, and writes `base + id` to `keys` for each id whose count was zero. Returns how
/// many it wrote; `keys` needs room for one more.
#[inline]
pub(super) fn tally(ids: &[i32], counts: &mut [u32], base: Key, keys: &mut [Key]) -> usize {
    let mut found = 0;
    for &id in ids {
        // Padding falls outside `counts`.
        if let Some(count) = counts.get_mut(id as usize) {
            keys[found] = base + id as Key;
            found += usize::from(*count == 0);
            *count = count.saturating_add(1);
        }
    }
    found
}

/// Like [`tally`], but skips runs of ids that bring nothing new, so counts are only non-zero.
pub(super) fn distinct(
    isa: Isa,
    ids: &[i32],
    counts: &mut [u32],
    base: Key,
    keys: &mut [Key],
) -> usize {
    #[cfg(target_arch = "x86_64")]
    if isa.has_avx2() && counts.len() <= avx2::MOST_EXPERTS {
        // SAFETY: `isa` vouches for AVX2.
        return unsafe { avx2::distinct(ids, counts, base, keys) };
    }
    let _ = isa;
    let mut found = 0;
    for run in ids.chunks(RUN) {
        if run.iter().any(|&id| counts.get(id as usize) == Some(&0)) {
            found += tally(run, counts, base, &mut keys[found..]);
            if found == counts.len() {
                break;
            }
        }
    }
    found
}

/// Ids that [`distinct`] tests at once.
const RUN: usize = 32;

/// Replaces each id by its entry in `slot_of`, and padding by [`ABSENT`].
#[inline]
pub(super) fn look_up(isa: Isa, slot_of: &[i32], mut ids: &mut [i32]) {
    #[cfg(target_arch = "x86_64")]
    if ids.len() >= VECTOR_THRESHOLD && isa.has_avx2() {
        // SAFETY: `isa` vouches for AVX2.
        ids = unsafe { avx2::look_up(slot_of, ids) };
    }
    let _ = isa;
    for id in ids {
        *id = slot_of.get(*id as usize).copied().unwrap_or(ABSENT);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _mm256_and_si256, _mm256_andnot_si256, _mm256_cmpgt_epi32,
        _mm256_mask_i32gather_epi32, _mm256_or_si256, _mm256_permutevar8x32_epi32,
        _mm256_set1_epi32, _mm256_setzero_si256, _mm256_srai_epi32, _mm256_srli_epi32,
        _mm256_srlv_epi32, _mm256_testz_si256,
    };

    use bytemuck::cast;

    use super::{ABSENT, Key, RUN, tally};

    /// The experts not seen yet are a bit set that fits in one register.
    pub const MOST_EXPERTS: usize = 256;

    #[target_feature(enable = "avx2")]
    pub fn distinct(ids: &[i32], counts: &mut [u32], base: Key, keys: &mut [Key]) -> usize {
        let mut unseen = [u32::MAX; MOST_EXPERTS / 32];
        let mut found = 0;
        let (runs, rest) = ids.as_chunks::<RUN>();
        for run in runs {
            let mut new = _mm256_setzero_si256();
            for ids in cast::<_, [__m256i; RUN / 8]>(*run) {
                let words = _mm256_permutevar8x32_epi32(cast(unseen), _mm256_srli_epi32::<5>(ids));
                // Padding keeps its sign bit in the shift count, and so shifts every bit out.
                let bit = _mm256_and_si256(ids, _mm256_set1_epi32(i32::MIN | 31));
                new = _mm256_or_si256(new, _mm256_srlv_epi32(words, bit));
            }
            if _mm256_testz_si256(new, _mm256_set1_epi32(1)) == 0 {
                let added = tally(run, counts, base, &mut keys[found..]);
                for expert in keys[found..][..added].iter().map(|key| key - base) {
                    unseen[expert as usize / 32] &= !(1 << (expert % 32));
                }
                found += added;
                if found == counts.len() {
                    return found;
                }
            }
        }
        found + tally(rest, counts, base, &mut keys[found..])
    }

    /// Does whole vectors, and returns the ids that are left.
    #[target_feature(enable = "avx2")]
    pub fn look_up<'a>(slot_of: &[i32], ids: &'a mut [i32]) -> &'a mut [i32] {
        let len = _mm256_set1_epi32(i32::try_from(slot_of.len()).unwrap_or(i32::MAX));
        let absent = _mm256_set1_epi32(ABSENT);
        let (vectors, rest) = ids.as_chunks_mut::<8>();
        for vector in vectors {
            let ids = cast(*vector);
            let inside =
                _mm256_andnot_si256(_mm256_srai_epi32::<31>(ids), _mm256_cmpgt_epi32(len, ids));
            // SAFETY: only the lanes of `inside` are read, and their ids index `slot_of`.
            *vector = cast(unsafe {
                _mm256_mask_i32gather_epi32::<4>(absent, slot_of.as_ptr(), ids, inside)
            });
        }
        rest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_ids(rng: &mut fastrand::Rng, experts: usize) -> Vec<i32> {
        let common = rng.i32(0..experts as i32);
        let id = |rng: &mut fastrand::Rng| match rng.u8(..) {
            0..4 => rng.i32(0..experts as i32),
            4..40 => -1,
            _ => rng.i32(0..=common.min(9)),
        };
        (0..rng.usize(0..3000)).map(|_| id(rng)).collect()
    }

    #[test]
    fn every_kernel_agrees_with_plain_code() {
        let mut rng = fastrand::Rng::with_seed(1);
        for experts in [1, 7, 32, 33, 255, 256, 257, 1024].repeat(20) {
            let ids = random_ids(&mut rng, experts);
            let mut first_seen = Vec::new();
            for key in ids.iter().filter(|&&id| id >= 0).map(|&id| 100 + id as Key) {
                if !first_seen.contains(&key) {
                    first_seen.push(key);
                }
            }
            let slot_of: Vec<_> = (0..experts).map(|_| rng.i32(-1..100_000)).collect();
            let slots: Vec<_> =
                ids.iter().map(|&id| if id < 0 { -1 } else { slot_of[id as usize] }).collect();

            for isa in [Isa::PORTABLE, Isa::detect()] {
                let (mut counts, mut keys) = (vec![0; experts], vec![0; experts + 1]);
                let found = distinct(isa, &ids, &mut counts, 100, &mut keys);
                assert_eq!(keys[..found], first_seen);
                assert_eq!(counts.iter().filter(|&&count| count > 0).count(), found);
                let mut out = ids.clone();
                look_up(isa, &slot_of, &mut out);
                assert_eq!(out, slots);
            }
        }
    }
}
