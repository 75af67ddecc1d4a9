//! The scans with AVX2. Ids are packed into bytes, so that a table look-up is one byte shuffle for
//! 32 of them. Gather instructions are no faster than scalar code on many processors.

#[allow(clippy::wildcard_imports, reason = "intrinsics")]
use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};
use fearless_simd::kernel;

use super::{Key, RUN, tally};

/// An id must fit in a byte.
pub const MAX_EXPERTS: usize = 256;

/// Each id's byte, and 0xFF for padding in a second vector. The order is [`unpack`]'s to undo.
#[inline]
#[target_feature(enable = "avx2")]
fn pack(run: &[i32; RUN]) -> (__m256i, __m256i) {
    let [a, b, c, d]: [__m256i; 4] = cast(*run);
    let (low, high) = (_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    let padding = _mm256_cmpgt_epi8(_mm256_setzero_si256(), _mm256_packs_epi16(low, high));
    (_mm256_packus_epi16(low, high), padding)
}

/// The numbers with these `low` and `high` bytes, less one.
#[inline]
#[target_feature(enable = "avx2")]
fn unpack(low: __m256i, high: __m256i) -> [i32; RUN] {
    let (zero, one) = (_mm256_setzero_si256(), _mm256_set1_epi32(1));
    let (first, second) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
    cast([
        _mm256_sub_epi32(_mm256_unpacklo_epi16(first, zero), one),
        _mm256_sub_epi32(_mm256_unpackhi_epi16(first, zero), one),
        _mm256_sub_epi32(_mm256_unpacklo_epi16(second, zero), one),
        _mm256_sub_epi32(_mm256_unpackhi_epi16(second, zero), one),
    ])
}

/// `table[index % 16]` for each byte, or zero where its top bit is set.
#[inline]
#[target_feature(enable = "avx2")]
fn shuffle(table: [u8; 16], index: __m256i) -> __m256i {
    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), index)
}

kernel! {
    /// See [`super::distinct`]. There must be at most [`MAX_EXPERTS`].
    pub fn distinct(_token: Avx2, ids: &[i32], counts: &mut [u32], base: Key, keys: &mut Vec<Key>) {
        find_distinct(ids, counts, base, keys);
    }
}

#[target_feature(enable = "avx2")]
fn find_distinct(ids: &[i32], counts: &mut [u32], base: Key, keys: &mut Vec<Key>) {
    const BITS: [u8; 16] = [1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128];
    // An id picks its half by its top bit, its byte by its low four, and its bit by the other three.
    let mut unseen = [[u8::MAX; 16]; 2];
    let all = keys.len() + counts.len();
    let (runs, rest) = ids.as_chunks();
    for run in runs {
        let (ids, padding) = pack(run);
        let upper = _mm256_xor_si256(ids, _mm256_set1_epi8(i8::MIN));
        let bytes = _mm256_or_si256(shuffle(unseen[0], ids), shuffle(unseen[1], upper));
        let bits =
            shuffle(BITS, _mm256_and_si256(_mm256_srli_epi16::<4>(ids), _mm256_set1_epi8(7)));
        if _mm256_testz_si256(bytes, _mm256_andnot_si256(padding, bits)) == 0 {
            let known = keys.len();
            tally(run, counts, base, keys);
            if keys.len() == all {
                return;
            }
            for id in keys[known..].iter().map(|key| (key - base) as usize) {
                unseen[id / 128][id % 16] &= !BITS[id / 16];
            }
        }
    }
    tally(rest, counts, base, keys);
}

kernel! {
    /// See [`super::look_up`]. Returns the ids that it left for scalar code: the last few, or all if
    /// the experts do not fit in a byte or the slots in two.
    pub fn look_up<'a>(_token: Avx2, slot_of: &[i32], ids: &'a mut [i32]) -> &'a mut [i32] {
        look_up_bytes(slot_of, ids)
    }
}

#[target_feature(enable = "avx2")]
fn look_up_bytes<'a>(slot_of: &[i32], ids: &'a mut [i32]) -> &'a mut [i32] {
    if slot_of.len() > MAX_EXPERTS {
        return ids;
    }
    // Slots are stored plus one, so that what is absent or padding comes out as zero bytes.
    let widest = slot_of.iter().fold(0, |bits, slot| bits | (slot + 1));
    let plane = |shift: u32| {
        let mut bytes = [0; MAX_EXPERTS];
        for (byte, slot) in bytes.iter_mut().zip(slot_of) {
            *byte = ((slot + 1) >> shift) as u8;
        }
        bytes
    };
    match widest {
        0..0x100 => look_up_planes(&[plane(0)], slot_of.len(), ids),
        0x100..0x1_0000 => look_up_planes(&[plane(0), plane(8)], slot_of.len(), ids),
        _ => ids,
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn look_up_planes<'a, const N: usize>(
    planes: &[[u8; MAX_EXPERTS]; N],
    experts: usize,
    ids: &'a mut [i32],
) -> &'a mut [i32] {
    let (runs, rest) = ids.as_chunks_mut();
    for run in runs {
        let (mut ids, padding) = pack(run);
        let mut found = [_mm256_setzero_si256(); 2];
        for part in 0..experts.div_ceil(16).min(16) {
            // This sets the top bit of every id but the 16 that this part of the table serves.
            let index = _mm256_adds_epu8(ids, _mm256_set1_epi8(0x70));
            for (found, plane) in found.iter_mut().zip(planes) {
                let table = cast_ref::<_, [[u8; 16]; 16]>(plane)[part];
                *found = _mm256_or_si256(*found, shuffle(table, index));
            }
            ids = _mm256_sub_epi8(ids, _mm256_set1_epi8(16));
        }
        *run =
            unpack(_mm256_andnot_si256(padding, found[0]), _mm256_andnot_si256(padding, found[1]));
    }
    rest
}
