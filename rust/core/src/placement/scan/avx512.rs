//! The scans with AVX-512, whose permutes look 16 ids up at once in a table held in vectors.

#[allow(clippy::wildcard_imports, reason = "intrinsics")]
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, i32x16, kernel};

use super::{ABSENT, Key, tally};

/// One vector has a bit for each expert.
pub const MAX_EXPERTS: usize = 512;

kernel! {
    /// See [`super::distinct`]. There must be at most [`MAX_EXPERTS`].
    pub fn distinct(token: Avx512, ids: &[i32], counts: &mut [u32], base: Key, keys: &mut Vec<Key>) {
        let (mut unseen, one) = (_mm512_set1_epi32(-1), _mm512_set1_epi32(1));
        let all = keys.len() + counts.len();
        let (runs, rest) = ids.as_chunks::<16>();
        for run in runs {
            let ids = load(token, run);
            let words = _mm512_permutexvar_epi32(_mm512_srli_epi32::<5>(ids), unseen);
            let is_expert = _mm512_cmpge_epi32_mask(ids, _mm512_setzero_si512());
            let mut new = _mm512_mask_test_epi32_mask(is_expert, _mm512_rorv_epi32(words, ids), one);
            while new != 0 {
                let id = run[new.trailing_zeros() as usize];
                counts[id as usize] = 1;
                keys.push(base + id as Key);
                if keys.len() == all {
                    return;
                }
                let bit = _mm512_set1_epi32(1 << (id % 32));
                unseen = _mm512_mask_andnot_epi32(unseen, 1 << (id / 32), bit, unseen);
                new &= _mm512_cmpneq_epi32_mask(ids, _mm512_set1_epi32(id));
            }
        }
        tally(rest, counts, base, keys);
    }
}

kernel! {
    /// See [`super::look_up`]. Returns the ids that it left for scalar code: the last few, or all if
    /// there are more than [`MAX_EXPERTS`].
    pub fn look_up<'a>(token: Avx512, slot_of: &[i32], ids: &'a mut [i32]) -> &'a mut [i32] {
        match slot_of.len().div_ceil(32) {
            1 => look_up_in_parts::<1>(token, slot_of, ids),
            2 => look_up_in_parts::<2>(token, slot_of, ids),
            3..=4 => look_up_in_parts::<4>(token, slot_of, ids),
            5..=8 => look_up_in_parts::<8>(token, slot_of, ids),
            9..=16 => look_up_in_parts::<16>(token, slot_of, ids),
            _ => ids,
        }
    }
}

/// A permute covers 32 experts, so the table is in `N` parts of that size.
#[inline]
#[target_feature(enable = "avx512f")]
fn look_up_in_parts<'a, const N: usize>(
    token: Avx512,
    slot_of: &[i32],
    ids: &'a mut [i32],
) -> &'a mut [i32] {
    let mut table = [[[ABSENT; 16]; 2]; N];
    table.as_flattened_mut().as_flattened_mut()[..slot_of.len()].copy_from_slice(slot_of);
    let (runs, rest) = ids.as_chunks_mut::<16>();
    for run in runs {
        let (ids, mut slots) = (load(token, run), _mm512_set1_epi32(ABSENT));
        for (part, first) in table.iter().zip((0..).step_by(32)) {
            let (low, high) = (load(token, &part[0]), load(token, &part[1]));
            let reaches = _mm512_cmpge_epi32_mask(ids, _mm512_set1_epi32(first));
            slots =
                _mm512_mask_mov_epi32(slots, reaches, _mm512_permutex2var_epi32(low, ids, high));
        }
        i32x16::simd_from(token, slots).store_array(run);
    }
    rest
}

#[inline(always)]
fn load(token: Avx512, values: &[i32; 16]) -> __m512i {
    i32x16::load_array_ref(token, values).into()
}
