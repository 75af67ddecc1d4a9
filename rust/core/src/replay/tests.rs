use std::io::{Cursor, Read};
use std::num::NonZeroUsize;

use super::batching::interleave;
use super::counts::ReplayResult;
use super::recording::{Pass, Recording};
use super::simulate::{Baseline, Replay};
use super::trace::Trace;
use crate::placement::{PolicyKind, PoolSettings, Slots};

/// The arrays of a trace of one layer with top-1 routing.
struct Arrays {
    experts: Vec<i32>,
    step: Vec<i64>,
    request: Vec<i64>,
    prefill: Vec<bool>,
}

/// A token to a step.
fn decoded(ids: &[i32]) -> Arrays {
    let (step, request) = ((0..ids.len() as i64).collect(), vec![0; ids.len()]);
    let prefill = vec![false; ids.len()];
    Arrays { experts: ids.to_vec(), step, request, prefill }
}

/// Replays through an LRU pool, unless there is a `baseline`.
fn start(recording: &Arrays, slots: usize, baseline: Option<Baseline>) -> Replay<'_> {
    let Arrays { experts, step, request, prefill } = recording;
    let trace = Trace::new(experts, [step.len(), 1, 1], step, request, prefill).unwrap();
    let settings = PoolSettings::new(1, 16, Slots::Shared(slots));
    Replay::new(trace, PoolSettings { policy: PolicyKind::Lru, ..settings }, baseline).unwrap()
}

fn finish(mut replay: Replay<'_>) -> ReplayResult {
    replay.advance(usize::MAX).unwrap().unwrap()
}

fn random_ids(seed: u64, count: usize, experts: i32) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.i32(0..experts)).collect()
}

#[test]
fn prompts_and_decode_steps_are_counted_apart() {
    let mut recording = decoded(&[0, 1, 0, 2, 1, 3, 3]);
    recording.prefill = vec![true, true, false, false, false, true, false];
    let expected = ReplayResult {
        tokens: 4,
        steps: 4,
        hits: 2,
        loads: 2,
        stall_free: 2,
        p99_step_misses: 1,
        prompts: 2,
        prompt_tokens: 3,
        prompt_misses: 3,
        ..ReplayResult::default()
    };
    assert_eq!(finish(start(&recording, 2, None)), expected);
}

#[test]
fn a_warmup_fills_the_pool_and_is_not_counted() {
    let recording = decoded(&[0, 1, 2, 0, 1, 3]);
    let counts = |warmup| {
        let result = finish(start(&recording, 3, None).after_warmup(warmup));
        (result.tokens, result.loads, result.cold_loads)
    };
    assert_eq!([0, 2, 3, 9].map(counts), [(6, 4, 3), (4, 2, 1), (3, 1, 0), (0, 0, 0)]);
}

#[test]
fn the_99th_percentile_leaves_out_one_step_in_a_hundred() {
    let p99 = |steps| finish(start(&decoded(&vec![0; steps]), 1, None)).p99_step_misses;
    assert_eq!((p99(99), p99(100)), (1, 0));
}

#[test]
fn a_lower_tier_sees_only_the_misses() {
    let recording = decoded(&[0, 0, 1, 0, 2, 1]);
    let result = finish(start(&recording, 1, None).above(2).unwrap());
    assert_eq!((result.loads, result.lower_misses), (5, 4));
}

#[test]
fn pauses_do_not_change_the_result() {
    let recording = decoded(&random_ids(1, 500, 16));
    let mut replay = start(&recording, 5, Some(Baseline::ClassLru));
    let (pauses, result) = (0..).find_map(|n| Some((n, replay.advance(7).unwrap()?))).unwrap();
    assert!(pauses > 50);
    assert_eq!(result, finish(start(&recording, 5, Some(Baseline::ClassLru))));
}

/// The fewest possible loads, found by trying every victim.
fn fewest_loads(ids: &[i32], held: u16, slots: u32) -> u64 {
    let Some((&id, rest)) = ids.split_first() else { return 0 };
    let with = held | 1 << id;
    if with.count_ones() <= slots {
        return u64::from(with != held) + fewest_loads(rest, with, slots);
    }
    let victims = (0..16).filter(|victim| held >> victim & 1 == 1);
    1 + victims.map(|victim| fewest_loads(rest, with ^ 1 << victim, slots)).min().unwrap()
}

#[test]
fn the_optimum_equals_an_exhaustive_search() {
    for seed in 0..50 {
        let ids = random_ids(seed, 14, 6);
        let loads = finish(start(&decoded(&ids), 3, Some(Baseline::Optimal))).loads;
        assert_eq!(loads, fewest_loads(&ids, 0, 3), "{ids:?}");
    }
}

#[test]
fn class_lru_keeps_a_much_used_expert_that_lru_evicts() {
    let recording = decoded(&[0, 0, 0, 0, 1, 2, 0]);
    let loads = |baseline| finish(start(&recording, 2, baseline)).loads;
    assert_eq!((loads(None), loads(Some(Baseline::ClassLru))), (4, 3));
}

#[test]
fn a_request_takes_the_place_of_one_that_ends() {
    // All have one label. Their prompts are tokens 0 and 1, token 5, and token 7.
    let step = [0, 0, 1, 2, 3, 4, 5, 6, 7];
    let prefill = [1, 1, 0, 0, 0, 1, 0, 1, 0].map(|flag| flag == 1);
    let run = |at_once| interleave(&step, &[7; 9], &prefill, NonZeroUsize::new(at_once).unwrap());
    let two = run(2);
    assert_eq!(two.token, [0, 1, 5, 2, 6, 7, 3, 8, 4]);
    assert_eq!(two.step, [0, 0, 1, 2, 2, 3, 4, 4, 5]);
    assert_eq!(two.request, [0, 0, 1, 0, 1, 2, 0, 2, 0]);
    assert_eq!((run(1).token, run(1).step), ((0..9).collect(), step.to_vec()));
}

#[test]
fn recorded_batches_come_apart() {
    let alone = interleave(&[0, 0, 1, 1, 1], &[5, 9, 5, 9, 9], &[false; 5], NonZeroUsize::MIN);
    assert_eq!((alone.token, alone.step), (vec![0, 2, 1, 3, 4], vec![0, 1, 2, 3, 3]));
}

#[test]
fn a_recording_pads_narrow_and_unseen_layers_and_is_saved_whole() {
    let mut recording = Recording::new(2, 8, std::env::temp_dir());
    for routing in [vec![vec![1], vec![]], vec![vec![2, 3], vec![4]]] {
        recording.push(&Pass { routing, requests: vec![0], prefill: vec![false] });
    }
    let ids = [1, -1, -1, -1, 2, 3, 4, -1];
    let mut file = Cursor::new(Vec::new());
    recording.recorded().write_npz(&mut file).unwrap();

    let mut archive = zip::ZipArchive::new(file).unwrap();
    let mut array = Vec::new();
    archive.by_name("experts.npy").unwrap().read_to_end(&mut array).unwrap();
    assert!(String::from_utf8_lossy(&array[..128]).contains("'shape': (2, 2, 2)"));
    assert_eq!(array[128..], ids.map(|id| (id as i16).to_le_bytes()).concat());
}
