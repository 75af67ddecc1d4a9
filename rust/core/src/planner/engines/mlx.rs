//! Plans for mlx-lm, which `moeplace.mlx` runs.

use super::{Engine, pooled};
use crate::model::{ModelProfile, Quantization, Storage};
use crate::planner::headroom::Overhead;
use crate::planner::job::KvAllocation;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{
    Content, Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Tier, Usage,
};
use crate::size::GIB;

pub(super) struct Mlx;

impl Engine for Mlx {
    fn refusal(&self, profile: &ModelProfile, _: &Request) -> Option<String> {
        match profile.quantization {
            _ if profile.storage == Storage::Gguf => Some("it is a GGUF file".into()),
            None | Some(Quantization::Mlx) => None,
            Some(Quantization::Mxfp4) if profile.is_of_type("gpt_oss") => None,
            Some(format) => Some(format!("it is quantised ({format}), but not for MLX")),
        }
    }

    /// Experts are read straight into MLX's arrays, so a GPU with memory of its own is not used.
    fn usable(&self, hardware: &Hardware) -> Hardware {
        if hardware.unified { hardware.clone() } else { Hardware::cpu(hardware.host_free_bytes) }
    }

    /// Metal does not let one process use all of the memory.
    fn overhead(&self, tier: Tier, _: bool) -> Overhead {
        Overhead::new(GIB, if tier == Tier::Device { 10 } else { 5 })
    }

    fn converted(&self, _: &ModelProfile, _: &Hardware) -> Option<ModelProfile> {
        None
    }

    fn can_draft(&self, _: &Request) -> bool {
        false
    }

    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64 {
        job.kv_cache_bytes(
            draft_tokens,
            KvAllocation { spare_tokens: 256, ..KvAllocation::ONE_REQUEST },
        )
    }

    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str> {
        Ok(vec![pooled::preferred(self, job, base)])
    }

    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage {
        let mut usage = Usage::of(job, layout, self.kv_bytes(job, layout.draft_tokens));
        usage.add(job.budgets.compute_tier(), Content::LookupTables, job.profile.lookup_bytes);
        usage
    }

    fn notes(&self, job: &Job<'_>, _: &Layout) -> Vec<Reason> {
        vec![if job.budgets.compute_tier() == Tier::Device {
            Reason::warning(
                "engine_experimental",
                "moeplace's MLX back end is experimental on Metal",
            )
        } else {
            Reason::warning(
                "engine_slow",
                "MLX is far slower on a CPU than llama.cpp with a GGUF file",
            )
        }]
    }

    fn settings(&self, _: &Job<'_>, _: &Layout) -> Flags {
        Flags::default()
    }

    fn flags(&self, _: &Plan) -> Option<Flags> {
        None
    }

    fn command(&self, plan: &Plan) -> Vec<String> {
        [pooled::generate_command(plan), vec!["--engine".into(), "mlx".into()]].concat()
    }

    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic {
        Traffic::with_copies(plan, profile, misses)
    }

    /// Each layer synchronises to read its routing. MLX's kernels for Linux CPUs use one core, and
    /// no SIMD.
    fn performance(&self, plan: &Plan) -> Performance {
        let efficiency = if plan.compute_tier() == Tier::Device { 0.7 } else { 0.01 };
        Performance { efficiency, layer_seconds: 0.5e-3, overlap: 0.3, spread: 2.0 }
    }
}
