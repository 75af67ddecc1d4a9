//! llama.cpp. A GPU takes the other weights, then the last layers' experts. The rest of the experts
//! are in host memory, or cached there by moeplace's plug-in. The CPU decodes with them, and they
//! are uploaded for a prompt.

use super::arguments::model_argument;
use super::{Engine, llama_batch};
use crate::model::{ModelProfile, Storage};
use crate::planner::headroom::Overhead;
use crate::planner::job::KvAllocation;
use crate::planner::search::with_job;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{
    Budgets, Content, EngineName, ExpertCache, Flags, Hardware, Job, Layout, Misses, Offload, Plan,
    Reason, Request, Residency, Tier, Usage,
};
use crate::size::{GIB, MIB, Size};

/// `llama-server`'s default.
const REQUESTS: u64 = 4;
/// The plug-in's copy of the routers takes about one part in this many of the other weights.
const STAGING_SHARE: u64 = 64;

pub(super) struct Llama;

/// The first layers that are wholly on the CPU of a machine with a GPU.
fn cpu_layers(layout: &Layout) -> usize {
    layout.offload.filter(|offload| !offload.experts_only).map_or(0, |offload| offload.layers)
}

/// The MoE layers whose experts the CPU computes with. They are the first.
fn cpu_moe_layers(profile: &ModelProfile, layout: &Layout, has_gpu: bool) -> usize {
    let all = profile.moe_layers.len();
    let is_resident = has_gpu && layout.residency == Residency::FullyResident;
    all.saturating_sub(if is_resident { all } else { layout.resident_layers })
}

fn has_gpu(job: &Job<'_>) -> bool {
    job.budgets.compute_tier() == Tier::Device
}

/// The tier whose budget host memory is charged to.
fn host_account(job: &Job<'_>) -> Tier {
    if job.budgets.has_two_tiers() { Tier::Host } else { job.budgets.compute_tier() }
}

/// A layout with no expert in memory.
fn bare() -> Layout {
    let expert_cache = Some(ExpertCache::default());
    Layout { residency: Residency::DenseDiskStream, expert_cache, ..Layout::default() }
}

/// What is left for experts on the device, and in host memory.
fn expert_room(job: &Job<'_>) -> [u64; 2] {
    let usage = Llama.usage(job, &bare());
    [Tier::Device, host_account(job)].map(|tier| usage.room(job.budgets, tier))
}

impl Engine for Llama {
    fn refusal(&self, profile: &ModelProfile, _: &Request) -> Option<String> {
        (profile.storage != Storage::Gguf).then(|| "it is not a GGUF file".into())
    }

    fn usable(&self, hardware: &Hardware) -> Hardware {
        hardware.clone()
    }

    fn overhead(&self, tier: Tier, _: bool) -> Overhead {
        match tier {
            Tier::Device => Overhead::new(GIB, 3),
            Tier::Host => Overhead::new(800 * MIB, 5),
        }
    }

    fn converted(&self, _: &ModelProfile, _: &Hardware) -> Option<ModelProfile> {
        None
    }

    fn can_draft(&self, _: &Request) -> bool {
        false
    }

    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64 {
        let windows = Some((REQUESTS, llama_batch::DEFAULT_TOKENS));
        job.kv_cache_bytes(
            draft_tokens,
            KvAllocation { spare_tokens: 256, windows, states: REQUESTS },
        )
    }

    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str> {
        let mut base = base;
        let is_open = job.request.memory.or(job.request.batch_tokens).is_none();
        if base.residency == Residency::DenseDiskStream && is_open {
            let [device, host] = expert_room(job);
            let allowed = [device / llama_batch::DEVICE_SHARE, host / llama_batch::HOST_SHARE];
            base.batch_tokens = llama_batch::largest(job, allowed);
        }
        let mut layout = if job.budgets.has_two_tiers() { fill_gpu(job, base) } else { base };
        let moe_layers = cpu_moe_layers(job.profile, &layout, true);
        if base.residency == Residency::DenseDiskStream {
            layout.expert_cache = Some(ExpertCache::default());
            let charged = host_account(job);
            let room = self.usage(job, &layout).room(job.budgets, charged);
            let due = if job.request.fill_spare { room } else { room.min(job.share(charged)) };
            let all = (moe_layers * job.profile.num_experts) as u64;
            let slots = (due / job.slot_bytes()).min(all).max(job.profile.top_k as u64);
            let (host_bytes, host_slots) = (job.bytes_of(slots), slots);
            layout.expert_cache =
                Some(ExpertCache { host_bytes, host_slots, ..ExpertCache::default() });
        } else if layout.offload.is_none() {
            // `--n-cpu-moe` counts dense layers too.
            let layers =
                moe_layers.checked_sub(1).map_or(0, |last| job.profile.moe_layers[last] + 1);
            let bytes = job.profile.routed_bytes_in(0..moe_layers);
            layout.offload = Some(Offload { layers, experts_only: true, bytes });
        }
        Ok(vec![layout])
    }

    /// Lookup tables stay on disk, and so do input embeddings that the CPU alone would hold.
    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage {
        let (profile, mut usage) = (job.profile, Usage::default());
        let (tier, rest) = (job.budgets.compute_tier(), profile.layer_bytes.iter());
        let mut outside = profile.outside_bytes();
        if job.budgets.has_two_tiers() {
            outside = outside.saturating_sub(profile.embedding_bytes).max(profile.head_bytes);
            if layout.residency != Residency::FullyResident {
                usage.add(Tier::Host, Content::Weights, profile.embedding_bytes);
            }
        }
        usage.add(tier, Content::Weights, outside + rest.clone().sum::<u64>());
        let kv_bytes = self.kv_bytes(job, 0);
        usage.add(tier, Content::KvCache, kv_bytes);
        usage.move_to_host(Content::Weights, rest.take(cpu_layers(layout)).sum());
        let kv_layer = kv_bytes / profile.num_layers as u64;
        usage.move_to_host(Content::KvCache, kv_layer.saturating_mul(cpu_layers(layout) as u64));

        for tier in [Tier::Device, Tier::Host] {
            usage.add(
                tier,
                Content::Batch,
                llama_batch::buffer_bytes(job, layout.batch_tokens, tier),
            );
        }

        let on_cpu = profile.routed_bytes_in(0..cpu_moe_layers(profile, layout, has_gpu(job)));
        usage.add(Tier::Device, Content::Experts, profile.routed_bytes() - on_cpu);
        usage.add(
            Tier::Host,
            Content::Experts,
            layout.expert_cache.map_or(on_cpu, |cache| cache.host_bytes),
        );
        if layout.expert_cache.is_some() {
            let others: u64 = profile.layer_bytes.iter().sum();
            usage.add(Tier::Host, Content::Staging, others / STAGING_SHARE + job.slot_bytes());
        }
        usage
    }

    fn notes(&self, job: &Job<'_>, layout: &Layout) -> Vec<Reason> {
        let mut notes = Vec::new();
        if job.profile.lookup_bytes > 0 {
            let size = Size(job.profile.lookup_bytes);
            let detail =
                format!("{size} of lookup tables stay on disk: a token reads a few rows of them");
            notes.push(Reason::decision("lookup_tables_on_disk", detail));
        }
        if let layers @ 1.. = cpu_layers(layout) {
            let detail = format!(
                "the GPU is too small for the other weights, so the CPU runs the first {layers} layers"
            );
            notes.push(Reason::warning("static_offload_selected", detail));
        }
        if let (tokens @ 1.., Some(_)) = (layout.batch_tokens, layout.expert_cache) {
            let detail =
                format!("a prompt reads the experts on disk once for every {tokens} tokens");
            notes.push(Reason::decision("prompt_batch_selected", detail));
        }
        // Only a Mac's GPU is detected without a name.
        let is_named = job.request.hardware.device_name.is_some();
        if layout.expert_cache.is_some() && matches!(job.budgets, Budgets::Unified(_)) && !is_named
        {
            let detail = "this command needs Linux; on a Mac, plan an MLX conversion of the model";
            notes.push(Reason::warning("engine_needs_linux", detail));
        }
        notes
    }

    fn settings(&self, job: &Job<'_>, layout: &Layout) -> Flags {
        let (profile, mut flags) = (job.profile, Flags::default());
        // It counts from the last layer, and takes the MTP layers and the head for layers.
        let layers = profile.num_layers.saturating_sub(cpu_layers(layout)) + profile.mtp_layers + 1;
        flags.set("--n-gpu-layers", if has_gpu(job) { layers } else { 0 });
        let last = cpu_moe_layers(profile, layout, has_gpu(job)).checked_sub(1);
        if let Some(last) = last.filter(|_| has_gpu(job)) {
            flags.set("--n-cpu-moe", profile.moe_layers[last] + 1);
        }
        flags
    }

    fn flags(&self, plan: &Plan) -> Option<Flags> {
        let mut flags = Flags::default();
        flags.set("--ctx-size", plan.context_tokens);
        if let tokens @ 1.. = plan.layout.batch_tokens {
            flags.set("--ubatch-size", tokens).set("--batch-size", tokens);
        }
        Some(flags)
    }

    fn command(&self, plan: &Plan) -> Vec<String> {
        let memory = Size(plan.host_weight_bytes()).as_argument();
        let ours = ["moeplace", "run", "--memory", &memory, "--"];
        let name = model_argument(plan);
        let model = match &plan.hub {
            None => vec!["--model".into(), name],
            Some(hub) => match &hub.revision {
                None => vec!["--hf-repo".into(), name, "--hf-file".into(), hub.path.clone()],
                Some(revision) => vec![
                    "--model-url".into(),
                    format!("https://huggingface.co/{name}/resolve/{revision}/{}", hub.path),
                ],
            },
        };
        let ours = ours.into_iter().filter(|_| plan.layout.expert_cache.is_some());
        ours.chain(["llama-server"]).map(String::from).chain(model).collect()
    }

    /// In decoding, nothing crosses the link to a GPU: each processor computes with the weights that it has.
    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic {
        let has_gpu = plan.compute_tier() == Tier::Device;
        let experts = profile.token_bytes_in(0..cpu_moe_layers(profile, &plan.layout, has_gpu));
        let layers: u64 = profile.layer_bytes.iter().take(cpu_layers(&plan.layout)).sum();
        let all = profile.token_bytes();
        let host = if has_gpu { experts + layers } else { all };
        let disk = experts as f64 * misses.disk;
        Traffic { device: all.saturating_sub(host) as f64, host: host as f64, link: 0.0, disk }
    }

    /// Measured on a CPU: see `docs/benchmarks.md`.
    fn performance(&self, plan: &Plan) -> Performance {
        let spread = if plan.compute_tier() == Tier::Device { 2.0 } else { 1.6 };
        // The plug-in decides and submits reads in each layer, on the cores that also compute.
        let layer_seconds = if plan.layout.expert_cache.is_some() { 0.5e-3 } else { 40e-6 };
        Performance { efficiency: 0.7, layer_seconds, overlap: 0.0, spread }
    }
}

/// With as much on the GPU as fits there.
fn fill_gpu(job: &Job<'_>, base: Layout) -> Layout {
    let (profile, moe_layers) = (job.profile, job.profile.moe_layers.len());
    let with_experts =
        (0..moe_layers).rev().map(|resident_layers| Layout { resident_layers, ..base });
    let with_fewer_layers = (1..=profile.num_layers).map(|layers| {
        let bytes = job.layers().take(layers).map(|(routed, rest)| routed + rest).sum();
        Layout { offload: Some(Offload { layers, experts_only: false, bytes }), ..base }
    });
    let mut last = base;
    let mut layouts = with_experts.chain(with_fewer_layers).inspect(|layout| last = *layout);
    let fitting =
        layouts.find(|layout| Llama.usage(job, layout).missing(job.budgets, Tier::Device) == 0);
    fitting.unwrap_or(last)
}

impl Plan {
    /// The tokens in a prompt's batch, if the plan is for llama.cpp.
    pub(in crate::planner) fn llama_batch_tokens(&self) -> Option<u64> {
        let tokens = self.layout.batch_tokens.max(llama_batch::DEFAULT_TOKENS);
        (self.engine == Some(EngineName::Llama)).then_some(tokens)
    }
}

/// What to tell a llama.cpp that places the weights on its GPUs by itself.
#[derive(Clone, Copy, Debug)]
pub struct LlamaLimits {
    /// The cap on weights in host memory.
    pub memory: u64,
    /// The capacity of the KV cache.
    pub context_tokens: u64,
    /// The tokens in a prompt's batch; 0 leaves that to the engine.
    pub batch_tokens: u64,
}

/// The limits for a `request` without `memory`, given the user's own `cap` on weights in host memory,
/// if any.
///
/// A larger batch's buffers come on top of a cap as far as memory is free, and otherwise out of it.
pub fn llama_limits(profile: &ModelProfile, request: &Request, cap: Option<u64>) -> LlamaLimits {
    with_job(EngineName::Llama, profile, request, |job| {
        let (account, [device, free_room]) = (host_account(job), expert_room(job));
        let counted = |layout: &Layout, content: &dyn Fn(Content) -> bool| {
            let parts = Llama.usage(job, layout).into_allocations().into_iter();
            let in_host = parts.filter(|part| part.tier == Tier::Host || account == Tier::Device);
            in_host.filter(|part| content(part.content)).map(|part| part.bytes).sum::<u64>()
        };
        let others = counted(&bare(), &|content| content != Content::KvCache);
        let memory = cap.unwrap_or(others + free_room);
        let room = memory.saturating_sub(others);
        // Half of what a cap leaves free is left to other programs.
        let spare = free_room.saturating_sub(room) / 2;
        let on_gpu = if job.budgets.has_two_tiers() { device } else { 0 };
        let allowed = [device / llama_batch::DEVICE_SHARE, spare + room / llama_batch::HOST_SHARE];
        let reads_disk = profile.routed_bytes() > room.saturating_add(on_gpu);
        let batch_tokens = request
            .batch_tokens
            .unwrap_or_else(|| if reads_disk { llama_batch::largest(job, allowed) } else { 0 });
        let buffers = counted(&Layout { batch_tokens, ..bare() }, &|own| own == Content::Batch);
        let memory = memory - buffers.saturating_sub(spare).min(room);
        LlamaLimits { memory, context_tokens: job.context_tokens, batch_tokens }
    })
}
