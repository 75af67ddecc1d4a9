//! Checks that the loaded ggml has the struct layouts that `abi` declares, without relying on them.
//!
//! ggml's version number does not change with every layout. So each public wrapper function is
//! called on a fake table, whose entries only record their own index. That shows which entry ggml
//! really uses.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use crate::abi::word::{BufferType, backend, device, registry};
use crate::abi::{
    ContextSettings, DEVICE_CPU, DeviceProperties, FLAG_COMPUTE, GraphStart, Handle, TYPE_F32,
    TYPE_I32, Table, Tensor,
};
use crate::api::{Api, Ggml, Library};

/// The size of the object header that ggml allocates with each tensor struct.
const OBJECT_BYTES: usize = 32;

thread_local! {
    static CALLED: Cell<Option<usize>> = const { Cell::new(None) };
}

extern "C" fn entry<const POSITION: usize>() -> usize {
    CALLED.set(Some(POSITION));
    0
}

/// Installs the ggml of a `library`, and returns its back-end version and buffer type's layout.
pub fn check(library: Library) -> Result<(i32, BufferType), String> {
    let api = Api::find(library)?;
    // SAFETY: it takes a number, and may return null.
    let cpu = unsafe { (api.device_of_kind)(DEVICE_CPU) };
    if cpu.is_null() {
        return Err("this llama.cpp has no CPU back end".into());
    }
    // SAFETY: every version's registry starts with the number that ggml compares with a plug-in's.
    let version = unsafe { (api.device_registry)(cpu).cast::<i32>().read() };
    let unknown = |cause: &str| {
        format!(
            "this llama.cpp is not supported: {cause} (back-end API {version}); the builds that were \
            tested are 9222 (API 2), and 11669 and f5e6915c2 (API 3)"
        )
    };
    let layout =
        BufferType::of_version(version).ok_or_else(|| unknown("its version is unknown"))?;
    let mul_mat_id =
        mul_mat_id(&api).ok_or_else(|| unknown("its tensors or graphs have another layout"))?;
    for (wrapper, expected) in wrappers(layout) {
        if position(library.find(wrapper)?) != Some(expected) {
            return Err(unknown(&format!("{} uses another layout", wrapper.to_string_lossy())));
        }
    }
    if !has_known_properties(&api, cpu) {
        return Err(unknown("its devices' properties have another layout"));
    }
    Ggml::install(api, mul_mat_id, cpu);
    Ok((version, layout))
}

fn wrappers(buffer_type: BufferType) -> [(&'static CStr, usize); 26] {
    [
        (c"ggml_backend_reg_name", registry::NAME),
        (c"ggml_backend_reg_dev_count", registry::DEVICE_COUNT),
        (c"ggml_backend_reg_dev_get", registry::DEVICE),
        (c"ggml_backend_dev_name", device::NAME),
        (c"ggml_backend_dev_description", device::DESCRIPTION),
        (c"ggml_backend_dev_memory", device::MEMORY),
        (c"ggml_backend_dev_type", device::KIND),
        (c"ggml_backend_dev_get_props", device::PROPERTIES),
        (c"ggml_backend_dev_init", device::NEW_BACKEND),
        (c"ggml_backend_dev_buffer_type", device::BUFFER_TYPE),
        (c"ggml_backend_dev_buffer_from_host_ptr", device::BUFFER_OVER),
        (c"ggml_backend_dev_supports_op", device::SUPPORTS_OP),
        (c"ggml_backend_dev_supports_buft", device::SUPPORTS_BUFFER_TYPE),
        (c"ggml_backend_dev_backend_reg", device::REGISTRY),
        (c"ggml_backend_name", backend::NAME),
        (c"ggml_backend_free", backend::FREE),
        (c"ggml_backend_tensor_set_async", backend::SET_TENSOR_ASYNC),
        (c"ggml_backend_tensor_get_async", backend::GET_TENSOR_ASYNC),
        (c"ggml_backend_synchronize", backend::SYNCHRONIZE),
        (c"ggml_backend_graph_compute_async", backend::COMPUTE),
        (c"ggml_backend_get_device", backend::DEVICE),
        (c"ggml_backend_buft_name", buffer_type.name),
        (c"ggml_backend_buft_alloc_buffer", buffer_type.allocate),
        (c"ggml_backend_buft_get_alignment", buffer_type.alignment),
        (c"ggml_backend_buft_is_host", buffer_type.is_host),
        (c"ggml_backend_buft_get_device", buffer_type.device),
    ]
}

/// The index of the table entry that a `wrapper` calls, or of the field that it returns.
fn position(wrapper: *mut c_void) -> Option<usize> {
    macro_rules! entries {
        ($($position:literal)+) => { [$(entry::<$position> as *const () as usize),+] };
    }
    let table: Table = entries!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    let mut scratch = [0_usize; 128];
    // That makes it an empty tensor which is allocated, too.
    scratch[std::mem::offset_of!(Tensor, data) / 8] = 1;
    let room = scratch.as_mut_ptr();
    CALLED.set(None);
    // SAFETY: each wrapper takes its object and up to four integers or pointers, which the calling
    // convention passes in registers. It clears or passes on what they point to, and calls an entry
    // or returns a field. The entries ignore their arguments.
    let returned = unsafe {
        type Wrapper =
            unsafe extern "C" fn(*const Table, *mut usize, *mut usize, usize, usize) -> usize;
        std::mem::transmute::<*mut c_void, Wrapper>(wrapper)(&raw const table, room, room, 0, 0)
    };
    CALLED.get().or_else(|| table.iter().position(|&word| word == returned))
}

/// Checks the layout of `DeviceProperties` against the CPU device's known values: it can make
/// buffers over host memory, and has no id.
fn has_known_properties(api: &Api, cpu: Handle) -> bool {
    const UNTOUCHED: u64 = u64::MAX;
    let mut room = [UNTOUCHED; 64];
    // SAFETY: the room is far larger than the struct has been in any version.
    unsafe { (api.device_properties)(cpu, room.as_mut_ptr().cast()) };
    let words = size_of::<DeviceProperties>() / 8;
    let [kind, id, capabilities] = [4, 5, 6].map(|word| room[word]);
    room.iter().rposition(|&word| word != UNTOUCHED) == Some(words - 1)
        && (kind as i32, id, capabilities.to_ne_bytes()[..4] == [0, 0, 1, 0])
            == (DEVICE_CPU, 0, true)
}

/// Builds a `MUL_MAT_ID` through ggml's public functions, and checks that [`Tensor`] and
/// [`GraphStart`] read it back correctly. Returns its enum value, or `None` if a layout differs.
fn mul_mat_id(api: &Api) -> Option<c_int> {
    // SAFETY: the calls are as ggml documents them, in a context that has room for all. Its tensors
    // are read as `Tensor` only once they are known to be of that size.
    unsafe {
        if (api.tensor_overhead)() != size_of::<Tensor>() + OBJECT_BYTES {
            return None;
        }
        let context = (api.new_context)(ContextSettings {
            bytes: 1 << 16,
            memory: null_mut(),
            no_alloc: false,
        });
        let new = |kind, [a, b, c]: [i64; 3]| (api.new_tensor)(context, kind, a, b, c);
        let sources =
            [new(TYPE_F32, [4, 3, 5]), new(TYPE_F32, [4, 1, 7]), new(TYPE_I32, [2, 7, 1])];
        let product = (api.mul_mat_id)(context, sources[0], sources[1], sources[2]);
        let graph = (api.new_graph)(context, 16, false);
        (api.expand_graph)(graph, (api.set_name)(product, c"probe".as_ptr()));

        let (node, start) = (&*product, &*graph.cast::<GraphStart>());
        let is_known = (node.kind, (*sources[2]).kind) == (TYPE_F32, TYPE_I32)
            && (node.lengths, node.strides) == ([3, 2, 7, 1], [4, 12, 24, 168])
            && node.sources[..3] == sources
            && (node.data, node.name(), node.flags)
                == ((api.tensor_data)(product), "probe", FLAG_COMPUTE)
            && node.buffer.is_null()
            && (start.n_nodes, start.nodes) == (1, (api.nodes)(graph))
            && CStr::from_ptr((api.op_name)(node.op)) == c"MUL_MAT_ID";
        let op = node.op;
        (api.free_context)(context);
        is_known.then_some(op)
    }
}
