//! Plans for transformers, which `moeplace.hf` runs.

use super::{Engine, pooled};
use crate::model::{ModelProfile, Storage, is_in_transformers};
use crate::planner::headroom::Overhead;
use crate::planner::job::KvAllocation;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Tier, Usage};
use crate::size::{GIB, MIB};

/// The MoE types of transformers that `moeplace.hf.load` refuses. A test keeps the two in step.
const REFUSED: &str = "
    dbrx diffusion_gemma doge ergo ernie4_5_vl_moe glm4v_moe_text glm5_next_text hy_v4_vl_text
    inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model jetmoe llama4
    llama4_text mistral_large4_text muse_spark muse_spark_text nemo_speechlm nllb-moe
    openai_privacy_filter qwen3_omni_moe qwen3_vl_moe qwen3_vl_moe_text step3p7
    switch_transformers";

pub(super) struct Transformers;

impl Engine for Transformers {
    fn refusal(&self, profile: &ModelProfile, _: &Request) -> Option<String> {
        let kind = profile.model_type.as_deref();
        Some(if profile.storage == Storage::Gguf {
            "it is a GGUF file".into()
        } else if profile.is_for_mlx {
            "it is converted for MLX".into()
        } else if let Some(format) = profile.quantization {
            format!(
                "it is quantised ({format}), and moeplace runs transformers on floating-point weights only"
            )
        } else if let Some(kind) = kind.filter(|kind| !is_in_transformers(kind)) {
            format!("transformers 5.27 has no model of the type {kind:?}")
        } else if let Some(kind) =
            kind.filter(|kind| REFUSED.split_whitespace().any(|no| no == *kind))
        {
            format!("transformers does not let moeplace serve the experts of the type {kind:?}")
        } else if profile.lookup_bytes > 0 {
            "transformers would hold all of its lookup tables in memory".into()
        } else {
            return None;
        })
    }

    fn usable(&self, hardware: &Hardware) -> Hardware {
        hardware.clone()
    }

    fn overhead(&self, tier: Tier, computes: bool) -> Overhead {
        match (tier, computes) {
            (Tier::Device, _) => Overhead::new(1536 * MIB, 3),
            (Tier::Host, true) => Overhead::new(GIB, 5),
            (Tier::Host, false) => Overhead::new(2 * GIB, 5),
        }
    }

    fn converted(&self, _: &ModelProfile, _: &Hardware) -> Option<ModelProfile> {
        None
    }

    /// `moeplace.hf` has no speculative decoding. An explicit policy may still ask for it, for a
    /// serving loop of the user's own.
    fn can_draft(&self, request: &Request) -> bool {
        request.policy.is_some()
    }

    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64 {
        job.kv_cache_bytes(draft_tokens, KvAllocation::ONE_REQUEST)
    }

    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str> {
        let mut layouts = vec![pooled::preferred(self, job, base)];
        layouts.extend(pooled::split(self, job, base));
        layouts.extend(pooled::streamed(self, job, base));
        Ok(layouts)
    }

    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage {
        Usage::of(job, layout, self.kv_bytes(job, layout.draft_tokens))
    }

    fn notes(&self, _: &Job<'_>, layout: &Layout) -> Vec<Reason> {
        let detail = "the policy sets memory aside for multi-token prediction (MTP) layers, which only \
            a serving loop of your own can use: set its embedded_mtp_draft_tokens to 0 otherwise";
        Vec::from_iter(
            (layout.draft_tokens > 0).then(|| Reason::warning("embedded_mtp_unused", detail)),
        )
    }

    fn settings(&self, _: &Job<'_>, _: &Layout) -> Flags {
        Flags::default()
    }

    fn flags(&self, _: &Plan) -> Option<Flags> {
        None
    }

    fn command(&self, plan: &Plan) -> Vec<String> {
        pooled::generate_command(plan)
    }

    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic {
        Traffic::with_copies(plan, profile, misses)
    }

    /// Python calls each expert in turn.
    fn performance(&self, plan: &Plan) -> Performance {
        let layer_seconds = 0.6e-3 + 0.12e-3 * plan.shape.top_k as f64;
        Performance { efficiency: 0.5, layer_seconds, overlap: 0.6, spread: 2.0 }
    }
}
