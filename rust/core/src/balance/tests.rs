//! The contract is tested from Python. These run the same code with overflow checks.

use super::*;

fn request(gpus: usize, slots: usize, nodes: usize, groups: usize) -> Request<'static> {
    Request {
        gpus,
        slots,
        nodes,
        groups,
        previous: None,
        max_moves: None,
        worker: WorkerType::Regular,
        mode: MoEExecMode::Refresh,
    }
}

#[test]
fn one_swap_evens_out_two_gpus() {
    let loads = Loads::new(&[4, 3, 2, 1], &[1, 4]).unwrap();
    let previous = Some(Previous { shape: &[1, 4], experts: &[0, 1, 2, 3] });
    let layout = balance_experts(loads, &Request { previous, ..request(2, 4, 1, 1) }).unwrap();
    assert_eq!(layout.physical_to_logical, [2, 1, 0, 3]);
    assert_eq!(layout.moves, [[0, 2, 0], [0, 0, 2]]);
    assert!(layout.balance[0] > 0.999_999);
}

#[test]
fn extreme_loads_overflow_nothing() {
    const VALUES: [f64; 8] = [0.0, 0.0, 1.0, 3.0, 5e-324, 1e9, 1e151, f64::MAX];
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes = random.usize(1..4);
        let (gpus, groups) = (nodes * random.usize(1..5), nodes * random.usize(1..4));
        let experts = groups * random.usize(1..5);
        let slots = (experts + random.usize(..experts)).next_multiple_of(gpus);
        let (steps, kinds) = (random.usize(1..20), random.usize(3..=VALUES.len()));
        let values: Vec<_> = (0..steps * experts).map(|_| VALUES[random.usize(..kinds)]).collect();
        let mut ids: Vec<_> = (0..slots).map(|slot| (slot % experts) as i64).collect();
        random.shuffle(&mut ids);

        let shape = [1, slots];
        let previous = random.bool().then_some(Previous { shape: &shape, experts: &ids });
        let max_moves = random.bool().then(|| random.usize(..slots));
        let request = Request { previous, max_moves, ..request(gpus, slots, nodes, groups) };
        let loads = Loads::new(&values, &[steps, 1, experts]).unwrap();
        let layout = balance_experts(loads, &request).unwrap();
        assert!(layout.replicas().iter().all(|&count| count > 0), "seed {seed}");
        assert!(layout.moves.len() <= max_moves.unwrap_or(slots), "seed {seed}");
        assert!(layout.balance[0] > 0.0 && layout.balance[0] <= 1.0, "seed {seed}");
    }
}
