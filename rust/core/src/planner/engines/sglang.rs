//! Plans for SGLang. Its paged experts are a cache with the same number of slots in each layer.
//! Where paging is not supported, it offloads whole layers, in steps of 1 GiB.

use super::arguments::{budget_and_free, fraction, gibibytes, model_argument, revision};
use super::refusals::foreign_files;
use super::{Engine, offload};
use crate::config::WorkerType;
use crate::model::{ModelProfile, Quantization, Storage};
use crate::planner::headroom::Overhead;
use crate::planner::job::KvAllocation;
use crate::planner::plan::NO_DRAFTS;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{
    Content, ExpertCache, Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Residency,
    Tier, Usage,
};
use crate::size::{GIB, MIB, Size};

/// The port on which a prefill worker accepts connections from decode workers.
pub const BOOTSTRAP_PORT: u16 = 8998;
/// The most device slots that a layer may have when SGLang's disk tier is on.
const MAX_TIERED_SLOTS: u64 = 1024;
/// The memory that the CUDA context has taken by the time SGLang measures what is free.
const CONTEXT_BYTES: u64 = 600 * MIB;
/// An allowance for memory left over from loading, and for the tables that index the KV cache.
const MARGIN_BYTES: u64 = 256 * MIB;
const PAGE_TOKENS: u64 = 256;

pub(super) struct Sglang;

/// Whether a GPU is a Hopper or later; `None` if its name does not say.
fn is_hopper_or_later(hardware: &Hardware) -> Option<bool> {
    const LATER: &[&str] =
        &["H100", "H20", "H800", "B100", "B200", "B300", "GB10", "BLACKWELL", "RTX 50"];
    const EARLIER: &[&str] =
        &["ADA", "A10", "A30", "A40", "A800", "L2", "L4", "RTX 30", "RTX 40", "RTX A"];
    let name = hardware.device_name.as_ref()?.to_uppercase();
    let is_among = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    is_among(EARLIER).then_some(false).or(is_among(LATER).then_some(true))
}

/// Whether MXFP4 experts stay in 4 bits. Earlier GPUs get them as bf16.
fn keeps_mxfp4(hardware: &Hardware) -> bool {
    is_hopper_or_later(hardware).unwrap_or(hardware.has_large_device())
}

fn is_mxfp4_gpt_oss(profile: &ModelProfile) -> bool {
    profile.is_of_type("gpt_oss") && profile.quantization == Some(Quantization::Mxfp4)
}

/// The number of recurrent states for each request. SGLang's prefix cache keeps some, and a decode
/// worker also receives those of waiting requests.
fn states_per_request(job: &Job<'_>) -> u64 {
    if job.request.worker == WorkerType::Decode { 9 } else { 5 }
}

impl Engine for Sglang {
    fn refusal(&self, profile: &ModelProfile, request: &Request) -> Option<String> {
        foreign_files(profile, request)
    }

    fn usable(&self, hardware: &Hardware) -> Hardware {
        hardware.clone()
    }

    fn overhead(&self, _: Tier, computes: bool) -> Overhead {
        if computes { Overhead::new(4 * GIB, 4) } else { Overhead::new(6 * GIB, 2) }
    }

    fn converted(&self, profile: &ModelProfile, hardware: &Hardware) -> Option<ModelProfile> {
        // The Marlin kernels pad the matrices. Without them, 4.25 bits a value become 16.
        let scale = if keeps_mxfp4(hardware) { 1.09 } else { 16.0 / 4.25 };
        is_mxfp4_gpt_oss(profile).then(|| profile.with_experts_scaled(scale))
    }

    fn can_draft(&self, _: &Request) -> bool {
        true
    }

    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64 {
        let drafted = if draft_tokens > 0 { (draft_tokens as u64).saturating_add(1) } else { 0 };
        let each = states_per_request(job).saturating_add(drafted);
        let states = each.saturating_mul(job.recurrent_requests()).saturating_add(1);
        job.kv_cache_bytes(
            draft_tokens,
            KvAllocation { spare_tokens: PAGE_TOKENS, windows: None, states },
        )
    }

    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str> {
        let is_host = base.residency == Residency::LayerwiseHost;
        let obstacle = match job.profile.quantization {
            _ if !job.budgets.has_two_tiers() => {
                Some("sglang's disk tier needs a GPU with its own memory")
            }
            Some(Quantization::Fp8PerTensor | Quantization::Mxfp8 | Quantization::Bitsandbytes) => {
                Some("sglang does not page experts in per-tensor FP8, MXFP8 or bitsandbytes")
            }
            _ if job.profile.storage == Storage::Stacked && !is_host => {
                Some("sglang's disk tier needs safetensors with a tensor for each expert")
            }
            _ => None,
        };
        // SGLang cannot combine paging with speculative decoding, and paging is worth more.
        let paging =
            obstacle.map_or_else(|| Ok(paged(job, Layout { draft_tokens: 0, ..base })), Err);
        if is_host {
            return Ok(paging
                .into_iter()
                .chain([offload::minimal(self, job, base, false, GIB)])
                .collect());
        }
        paging.map(|layout| vec![layout])
    }

    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage {
        let mut usage = Usage::of(job, layout, self.kv_bytes(job, layout.draft_tokens));
        usage.add(Tier::Host, Content::LookupTables, job.profile.lookup_bytes);
        if let Some(offload) = layout.offload {
            offload::apply(&mut usage, job, offload);
            // SGLang copies each offloaded layer to the device before it runs it.
            let largest = job.layers().map(|(routed, rest)| routed + rest).max();
            usage.add(Tier::Device, Content::Staging, largest.unwrap_or(0));
        }
        usage
    }

    fn notes(&self, job: &Job<'_>, layout: &Layout) -> Vec<Reason> {
        let mut notes =
            Vec::from_iter(offload::note(layout, "sglang cannot page these experts here"));
        if layout.residency == Residency::DenseDiskStream {
            let size = Size(job.profile.routed_bytes());
            let detail = format!("sglang writes its own copy of the experts to disk: {size}");
            notes.push(Reason::warning("disk_copy_needed", detail));
        }
        if layout.expert_cache.is_some() && job.wanted_draft_tokens() > 0 {
            let detail = "nothing is drafted: sglang does not draft with paged experts";
            notes.push(Reason::warning(NO_DRAFTS, detail));
        }
        let hardware = &job.request.hardware;
        if is_mxfp4_gpt_oss(job.profile) {
            let mut detail = String::from(if keeps_mxfp4(hardware) {
                "on a Hopper GPU or later, sglang pads these experts by 9%; earlier GPUs need 3.5 times that"
            } else {
                "on a GPU before Hopper, sglang converts these experts to bf16, which is 3.8 times their size"
            });
            if is_hopper_or_later(hardware).is_none() {
                detail += ". This GPU's kind is a guess from its memory: give its name";
            }
            notes.push(Reason::warning("experts_converted", detail));
        }
        notes
    }

    fn settings(&self, job: &Job<'_>, layout: &Layout) -> Flags {
        let (request, tier) = (job.request, job.budgets.compute_tier());
        let mut flags = revision("--revision", request);
        // On a large GPU, SGLang's default chunk needs more memory for activations than the
        // headroom has.
        flags.set("--chunked-prefill-size", 2048);
        if tier == Tier::Device {
            let free = request.hardware.free_bytes(tier).unwrap_or(job.budgets.of(tier));
            let fixed = job.budgets.of(tier).saturating_add(MARGIN_BYTES);
            flags.set("--mem-fraction-static", fraction(fixed, free.saturating_sub(CONTEXT_BYTES)));
        }
        if job.is_recurrent() {
            flags.set("--max-running-requests", job.recurrent_requests());
            flags.set("--max-mamba-cache-size", states_per_request(job) * job.recurrent_requests());
        }
        // Sliding windows get a pool of 80% of the tokens, which must hold one whole window.
        let widest = job.profile.kv_layers.iter().filter_map(|layer| layer.window).max();
        if widest
            .is_some_and(|tokens| tokens.saturating_add(PAGE_TOKENS) >= job.context_tokens / 5 * 4)
        {
            flags.switch("--disable-hybrid-swa-memory");
        }
        if layout.expert_cache.is_none() {
            return flags;
        }
        // If the slots should fill the memory, let SGLang count them from the sizes that it really
        // holds.
        if request.policy.is_none() && request.fill_spare && request.worker != WorkerType::Prefill {
            flags.set("--paged-experts-num-resident", "auto");
        }
        // On Blackwell, SGLang's default MoE kernels do not support paging.
        match job.profile.quantization {
            None | Some(Quantization::OtherWeightsOnly | Quantization::Fp8) => {
                flags.set("--moe-runner-backend", "triton");
            }
            Some(Quantization::Mxfp4) if !keeps_mxfp4(&request.hardware) => {}
            Some(Quantization::Mxfp4 | Quantization::Nvfp4) => {
                flags.set("--moe-runner-backend", "marlin");
            }
            Some(_) => {}
        }
        flags
    }

    fn flags(&self, plan: &Plan) -> Option<Flags> {
        let (mut flags, (budget, free)) = (Flags::default(), budget_and_free(plan));
        flags.set("--context-length", plan.request_tokens);
        flags.set("--max-total-tokens", plan.context_tokens);
        flags.set("--mem-fraction-static", fraction(budget, free));
        if plan.compute_tier() == Tier::Host {
            flags.set("--device", "cpu");
        }
        if let Some(cache) = plan.layout.expert_cache {
            flags.switch("--enable-paged-experts").switch("--disable-shared-experts-fusion");
            let slots = cache.device_slots / plan.cached_layers.max(1) as u64;
            flags.set("--paged-experts-num-resident", slots);
            if plan.layout.residency == Residency::DenseDiskStream {
                flags.switch("--paged-experts-enable-disk");
                flags.set("--paged-experts-host-memory-gb", gibibytes(cache.host_bytes, f64::ceil));
            }
        }
        if let Some(offload) = plan.layout.offload {
            flags.set("--cpu-offload-gb", offload.bytes.div_ceil(GIB));
        }
        if plan.worker != WorkerType::Regular {
            flags.set("--disaggregation-mode", plan.worker);
        }
        if plan.worker == WorkerType::Prefill {
            flags.set("--disaggregation-bootstrap-port", BOOTSTRAP_PORT);
        }
        if let tokens @ 1.. = plan.layout.draft_tokens {
            flags.set("--speculative-algorithm", "NEXTN").set("--speculative-eagle-topk", 1);
            flags.set("--speculative-num-steps", tokens);
            // SGLang's count of draft tokens includes the accepted token that they follow.
            flags.set("--speculative-num-draft-tokens", tokens.saturating_add(1));
        }
        Some(flags)
    }

    fn command(&self, plan: &Plan) -> Vec<String> {
        let start = ["python", "-m", "sglang.launch_server", "--model-path"].map(String::from);
        start.into_iter().chain([model_argument(plan)]).collect()
    }

    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic {
        let mut traffic = Traffic::with_copies(plan, profile, misses);
        // An offloaded layer is copied whole, whichever experts are routed.
        if let Some(offload) = plan.layout.offload {
            traffic.link = offload.bytes as f64;
        }
        traffic
    }

    fn performance(&self, _: &Plan) -> Performance {
        Performance::GPU_SERVER
    }
}

/// The layout with paged experts.
fn paged(job: &Job<'_>, base: Layout) -> Layout {
    let mut cache = ExpertCache::default();
    let mut rest = Usage::beside_cache(
        job,
        &Layout { expert_cache: Some(cache), ..base },
        Sglang.kv_bytes(job, 0),
    );
    rest.add(Tier::Host, Content::LookupTables, job.profile.lookup_bytes);
    let allowance = |tier| {
        let room = rest.room(job.budgets, tier);
        if job.request.fill_spare { room } else { room.min(job.share(tier)) }
    };
    let layers = job.profile.moe_layers.len() as u64;
    let (top_k, experts) = (job.profile.top_k as u64, job.profile.num_experts as u64);

    let mut max_per_layer = experts;
    if base.residency == Residency::LayerwiseHost {
        cache.set(Tier::Host, job.bytes_of(layers * experts), layers * experts);
    } else {
        // SGLang divides the host's memory among all layers, dense ones too.
        let row_bytes = job.bytes_of(job.profile.num_layers as u64);
        let rows = (allowance(Tier::Host) / row_bytes).clamp(top_k, experts);
        cache.set(Tier::Host, rows.saturating_mul(row_bytes), rows * layers);
        max_per_layer = rows.min(MAX_TIERED_SLOTS);
    }
    if job.request.fill_spare {
        max_per_layer = max_per_layer.min(job.useful_slots(0).div_ceil(layers));
    }
    let slots =
        layers * (allowance(Tier::Device) / job.bytes_of(layers)).min(max_per_layer).max(top_k);
    let min_bytes = if job.request.fill_spare { 0 } else { allowance(Tier::Device) };
    cache.set(Tier::Device, job.bytes_of(slots).max(min_bytes), slots);
    Layout { expert_cache: Some(cache), ..base }
}
