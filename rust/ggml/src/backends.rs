//! Stepping in between ggml and its own back ends, by replacing entries of their function tables.
//!
//! Each device's `init_backend` is replaced, and so sees every back end that is made afterwards. A
//! call that does not concern a cached expert goes on to the original entry unchanged.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use crate::abi::word::{backend, device};
use crate::abi::{Compute, DEVICE_CPU, FAILED, Handle, Init, Plain, Tensor, Transfer};
use crate::api::ggml;
use crate::faults::{guarded, lock, stop};
use crate::gpus::Gpu;
use crate::graph::Graph;
use crate::uploads::{GpuEntries, Uploads};
use crate::{compute, downloads, gpus, loading};

enum Role {
    Cpu(Mutex<Graph>),
    Gpu(Arc<GpuEntries>, Mutex<Uploads>),
}

struct Wrapped {
    free: Plain,
    graph_compute: Compute,
    role: Role,
}

/// Each by its address.
static DEVICES: Mutex<Vec<(usize, Init)>> = Mutex::new(Vec::new());
static BACKENDS: RwLock<Vec<(usize, Arc<Wrapped>)>> = RwLock::new(Vec::new());

/// # Safety
/// `table` must be a ggml object whose word at `position` is a function of type `F`, or null. It must
/// be writable, as all devices and back ends are.
unsafe fn entry<F>(table: Handle, position: usize) -> *mut Option<F> {
    // SAFETY: the caller vouches that the word is within the object.
    unsafe { table.cast::<usize>().add(position).cast() }
}

/// Wraps the CPU, and the GPUs that have been registered by now.
pub fn wrap_devices() {
    let mut wrapped = lock(&DEVICES);
    for device in gpus::all().iter().map(Gpu::handle).chain([ggml().cpu_device()]) {
        if wrapped.iter().all(|&(address, _)| address != device.addr()) {
            // SAFETY: `probe` has checked the position. The store is of one aligned word, so another
            // thread calls either function.
            let own = unsafe { entry::<Init>(device, device::NEW_BACKEND).replace(Some(init)) };
            wrapped.extend(own.map(|own| (device.addr(), own)));
        }
    }
}

unsafe extern "C-unwind" fn init(device: Handle, parameters: *const c_char) -> Handle {
    let own = lock(&DEVICES).iter().find(|(address, _)| *address == device.addr()).copied();
    // SAFETY: it is ggml's own call.
    let backend = own.map_or(null_mut(), |(_, init)| unsafe { init(device, parameters) });
    // SAFETY: the back end is new, so nothing else uses it yet.
    if let Some(wrapped) = (!backend.is_null()).then(|| unsafe { wrap(device, backend) }).flatten()
    {
        let mut all = BACKENDS.write().unwrap_or_else(PoisonError::into_inner);
        all.push((backend.addr(), Arc::new(wrapped)));
    }
    backend
}

/// A GPU without asynchronous copies is left alone: llama.cpp uploads no experts to such a one.
///
/// # Safety
/// `backend` must be a back end of `device` that is not in use.
unsafe fn wrap(device: Handle, backend: Handle) -> Option<Wrapped> {
    // SAFETY: `probe` has checked the positions, and the types are those of ggml's header.
    unsafe {
        let own_free = entry::<Plain>(backend, backend::FREE);
        let own_compute = entry::<Compute>(backend, backend::COMPUTE);
        let (original_free, original_compute) = ((*own_free)?, (*own_compute)?);
        let role = if (ggml().api.device_kind)(device) == DEVICE_CPU {
            Role::Cpu(Mutex::default())
        } else {
            loading::note_gpu(Gpu::describe(device));
            let set = entry::<Transfer>(backend, backend::SET_TENSOR_ASYNC);
            let get = entry::<Transfer>(backend, backend::GET_TENSOR_ASYNC);
            let wait = entry::<Plain>(backend, backend::SYNCHRONIZE);
            let entries = GpuEntries {
                backend: backend.expose_provenance(),
                set_tensor_async: (*set)?,
                get_tensor_async: (*get)?,
                synchronize: (*wait)?,
            };
            *set = Some(set_tensor);
            *get = Some(get_tensor);
            *wait = Some(synchronize);
            Role::Gpu(Arc::new(entries), Mutex::default())
        };
        *own_free = Some(free);
        *own_compute = Some(graph_compute);
        Some(Wrapped { free: original_free, graph_compute: original_compute, role })
    }
}

fn find(backend: Handle) -> Arc<Wrapped> {
    let all = BACKENDS.read().unwrap_or_else(PoisonError::into_inner);
    match all.iter().find(|(address, _)| *address == backend.addr()) {
        Some((_, wrapped)) => Arc::clone(wrapped),
        None => stop("this llama.cpp is not supported: it copies or moves its back ends"),
    }
}

unsafe extern "C-unwind" fn free(backend: Handle) {
    let wrapped = find(backend);
    if let Role::Gpu(_, uploads) = &wrapped.role {
        guarded((), || lock(uploads).close());
    }
    let mut all = BACKENDS.write().unwrap_or_else(PoisonError::into_inner);
    all.retain(|(address, _)| *address != backend.addr());
    drop(all);
    // SAFETY: it is ggml's own call.
    unsafe { (wrapped.free)(backend) }
}

unsafe extern "C-unwind" fn graph_compute(backend: Handle, graph: Handle) -> c_int {
    let wrapped = find(backend);
    match &wrapped.role {
        // SAFETY: the CPU is given graphs whose tensors are in host memory.
        Role::Cpu(queue) => guarded(FAILED, || unsafe {
            compute::run(lock(queue).aim(backend, wrapped.graph_compute, graph))
        }),
        Role::Gpu(_, uploads) if !guarded(false, || lock(uploads).finish()) => FAILED,
        // SAFETY: it is ggml's own call.
        Role::Gpu(..) => unsafe { (wrapped.graph_compute)(backend, graph) },
    }
}

unsafe extern "C-unwind" fn set_tensor(
    backend: Handle,
    tensor: *mut Tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    let Role::Gpu(gpu, uploads) = &find(backend).role else { return };
    let source = data.addr()..data.addr() + size;
    // SAFETY: these are ggml's own arguments.
    unsafe {
        if !lock(uploads).serve(gpu, tensor, offset, source) {
            (gpu.set_tensor_async)(backend, tensor, data, offset, size);
        }
    }
}

unsafe extern "C-unwind" fn get_tensor(
    backend: Handle,
    tensor: *mut Tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    let Role::Gpu(gpu, _) = &find(backend).role else { return };
    // SAFETY: these are ggml's own arguments, and `data` stays valid until the copy has ended.
    unsafe {
        (gpu.get_tensor_async)(backend, tensor, data, offset, size);
        guarded((), || downloads::note(backend, &*tensor, data, offset..offset + size));
    }
}

unsafe extern "C-unwind" fn synchronize(backend: Handle) {
    let Role::Gpu(gpu, _) = &find(backend).role else { return };
    // SAFETY: it is ggml's own call, after which the download has ended.
    unsafe {
        (gpu.synchronize)(backend);
        guarded((), || downloads::complete(backend));
    }
}
