//! The base types through serde, as another Rust program would use them.

use moeplace_core::config::{AutomaticPlannerPolicy, RuntimeType};
use serde_json::{from_str, to_string};

#[test]
fn json_is_stricter_than_parsing() {
    assert_eq!("TensorRT-LLM".parse(), Ok(RuntimeType::Trtllm));
    assert_eq!(to_string(&RuntimeType::Trtllm).unwrap(), r#""trtllm""#);
    assert!(from_str::<RuntimeType>(r#""tensorrt-llm""#).is_err());
}

#[test]
fn a_policy_is_checked_when_it_is_deserialised() {
    let policy: AutomaticPlannerPolicy = from_str(r#"{"max_cached_shards": 9}"#).unwrap();
    assert_eq!((policy.max_cached_shards, policy.memory_headroom_percent), (9, 30));
    assert_eq!(from_str::<AutomaticPlannerPolicy>(&to_string(&policy).unwrap()).unwrap(), policy);

    let error = from_str::<AutomaticPlannerPolicy>(r#"{"max_cached_shards": 0}"#).unwrap_err();
    assert!(error.to_string().starts_with("max_cached_shards must be"));
}
