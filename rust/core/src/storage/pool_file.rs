//! A saved pool: a [`Snapshot`] in a container.

use std::io::Read;

use super::container::{Container, FileError};
use super::kind::POOL_MAGIC;
use crate::placement::{Pool, Snapshot};

const POOL_FILE: Container = Container { name: "saved pool", magic: POOL_MAGIC, version: 1 };

/// The bytes of a saved pool.
pub fn encode_pool(snapshot: &Snapshot) -> Result<Vec<u8>, FileError> {
    POOL_FILE.encode(snapshot)
}

/// Reads a saved pool. Of any other file, only the first bytes are read.
pub fn decode_pool(source: impl Read) -> Result<Pool, FileError> {
    Ok(Pool::from_snapshot(POOL_FILE.decode(source)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::WireEnum;
    use crate::placement::{Call, PolicyKind, PoolSettings, Routing, Slots};

    #[test]
    fn every_policy_keeps_its_residents_and_counters() {
        for &policy in PolicyKind::MEMBERS {
            let settings = PoolSettings { policy, ..PoolSettings::new(2, 9, Slots::EachLayer(3)) };
            let (mut pool, mut rng) = (Pool::new(settings).unwrap(), fastrand::Rng::with_seed(0));
            for call in 0..80 {
                let (ids, hidden) = ([rng.i32(0..9), rng.i32(0..9)], [rng.f32(), rng.f32()]);
                let routing = Routing::new(&ids[..], &[2]).with_hidden(&hidden);
                pool.place(call % 2, &Call::decode(routing), None, &mut [0; 2]).unwrap();
            }
            for history in [false, true] {
                let bytes = encode_pool(&pool.snapshot(history)).unwrap();
                let loaded = decode_pool(&bytes[..]).unwrap();
                assert_eq!((loaded.residents(), loaded.stats()), (pool.residents(), pool.stats()));
                assert_eq!(encode_pool(&loaded.snapshot(history)).unwrap(), bytes, "{policy}");
            }
        }
    }

    #[test]
    fn a_sound_file_that_contradicts_itself_is_refused() {
        let pool = Pool::new(PoolSettings::new(2, 9, Slots::Shared(3))).unwrap();
        let mut body = serde_json::to_value(pool.snapshot(false)).unwrap();
        body["pinned"] = serde_json::json!([18]);
        let error = decode_pool(&POOL_FILE.encode(&body).unwrap()[..]).err().unwrap();
        assert!(error.to_string().contains("pinned"), "{error}");
    }
}
