//! The layouts of ggml's structs, as far as the plug-in uses them.

use std::ffi::{CStr, c_char, c_int, c_void};

/// An opaque pointer to a ggml object.
pub type Handle = *mut c_void;

/// The types of a device's `init_backend`, and of a back end's entries. They may throw.
pub type Init = unsafe extern "C-unwind" fn(Handle, *const c_char) -> Handle;
pub type Compute = unsafe extern "C-unwind" fn(Handle, Handle) -> c_int;
/// `free` or `synchronize`.
pub type Plain = unsafe extern "C-unwind" fn(Handle);
/// `set_tensor_async` or `get_tensor_async`.
pub type Transfer = unsafe extern "C-unwind" fn(Handle, *mut Tensor, *mut c_void, usize, usize);

pub const SUCCESS: c_int = 0;
pub const FAILED: c_int = -1;
pub const TYPE_F32: c_int = 0;
pub const TYPE_I32: c_int = 26;
pub const DEVICE_CPU: c_int = 0;
pub const DEVICE_GPU: c_int = 1;
pub const DEVICE_INTEGRATED_GPU: c_int = 2;
pub const DEVICE_ACCELERATOR: c_int = 3;
pub const USAGE_WEIGHTS: c_int = 1;
/// A node without this flag belongs to a branch of the graph that is not taken.
pub const FLAG_COMPUTE: i32 = 16;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    pub kind: c_int,
    pub buffer: Handle,
    /// ggml's `ne`: the length of each axis, innermost first.
    pub lengths: [i64; 4],
    /// ggml's `nb`: the stride of each axis, in bytes.
    pub strides: [usize; 4],
    pub op: c_int,
    op_params: [i32; 16],
    pub flags: i32,
    pub sources: [*mut Tensor; 10],
    pub view_of: *mut Tensor,
    view_offset: usize,
    pub data: *mut u8,
    name: [u8; 64],
    extra: Handle,
    padding: [u8; 8],
}

impl Tensor {
    pub fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name)
            .ok()
            .and_then(|name| name.to_str().ok())
            .unwrap_or("")
    }

    pub fn len(&self, axis: usize) -> usize {
        self.lengths[axis] as usize
    }

    /// The address of a row, by its indices on the second and third axes.
    pub fn row(&self, second: usize, third: usize) -> *mut u8 {
        self.data.wrapping_add(second * self.strides[1] + third * self.strides[2])
    }

    /// A row of a tensor of floats.
    ///
    /// # Safety
    /// The row must be in host memory, without gaps, and nothing may write to it meanwhile.
    #[allow(clippy::cast_ptr_alignment, reason = "ggml aligns a tensor to its type")]
    pub unsafe fn floats(&self, second: usize, third: usize) -> &[f32] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts(self.row(second, third).cast(), self.len(0)) }
    }

    /// The values of a matrix of ids, row by row.
    ///
    /// # Safety
    /// They must be in host memory, and nothing may write to them meanwhile.
    pub unsafe fn ids(&self) -> impl Iterator<Item = i32> {
        let row = move |row| {
            (0..self.len(0)).map(move |at| self.row(row, 0).wrapping_add(at * self.strides[0]))
        };
        // SAFETY: the caller vouches for them.
        (0..self.len(1)).flat_map(row).map(|id| unsafe { id.cast::<i32>().read_unaligned() })
    }

    /// A copy of this tensor that points at other `data`.
    pub fn at(&self, data: *mut u8) -> Self {
        Self { data, ..*self }
    }

    /// Like [`Self::at`], with another shape. `rows` gives the length and stride of its
    /// second and third axes.
    pub fn over(&self, data: *mut u8, rows: [(usize, usize); 2]) -> Self {
        let [(second, second_stride), (third, third_stride)] = rows;
        Self {
            data,
            lengths: [self.lengths[0], second as i64, third as i64, 1],
            strides: [self.strides[0], second_stride, third_stride, third * third_stride],
            view_of: std::ptr::null_mut(),
            view_offset: 0,
            ..*self
        }
    }
}

/// The first fields of `ggml_cgraph`.
#[repr(C)]
pub struct GraphStart {
    size: c_int,
    pub n_nodes: c_int,
    n_leafs: c_int,
    pub nodes: *mut *mut Tensor,
}

#[repr(C)]
pub struct ContextSettings {
    pub bytes: usize,
    pub memory: Handle,
    pub no_alloc: bool,
}

#[repr(C)]
pub struct DeviceProperties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory: [usize; 2],
    pub kind: c_int,
    pub id: *const c_char,
    /// In order: asynchronous, pinned buffers, buffers over host memory, events, and mapped files.
    /// Before back-end API 3, the fifth is only padding.
    pub capabilities: [bool; 5],
}

/// The index of each pointer-sized word in ggml's private structs, which are tables of function
/// pointers with a few data fields. An entry that is not named here is optional, and stays null.
pub mod word {
    pub mod registry {
        pub const VERSION: usize = 0;
        pub const NAME: usize = 1;
        pub const DEVICE_COUNT: usize = 2;
        pub const DEVICE: usize = 3;
    }

    pub mod device {
        pub const NAME: usize = 0;
        pub const DESCRIPTION: usize = 1;
        pub const MEMORY: usize = 2;
        pub const KIND: usize = 3;
        pub const PROPERTIES: usize = 4;
        pub const NEW_BACKEND: usize = 5;
        pub const BUFFER_TYPE: usize = 6;
        pub const BUFFER_OVER: usize = 8;
        pub const SUPPORTS_OP: usize = 9;
        pub const SUPPORTS_BUFFER_TYPE: usize = 10;
        pub const REGISTRY: usize = 15;
    }

    pub mod backend {
        pub const GUID: usize = 0;
        pub const NAME: usize = 1;
        pub const FREE: usize = 2;
        pub const SET_TENSOR_ASYNC: usize = 3;
        pub const GET_TENSOR_ASYNC: usize = 4;
        pub const SYNCHRONIZE: usize = 8;
        pub const COMPUTE: usize = 13;
        pub const DEVICE: usize = 17;
    }

    /// The only table whose layout differs between back-end API versions 2 and 3.
    #[derive(Clone, Copy)]
    pub struct BufferType {
        pub name: usize,
        pub allocate: usize,
        pub alignment: usize,
        pub is_host: usize,
        pub device: usize,
    }

    impl BufferType {
        pub fn of_version(version: i32) -> Option<Self> {
            match version {
                2 => Some(Self { name: 0, allocate: 1, alignment: 2, is_host: 5, device: 6 }),
                3 => Some(Self { name: 0, allocate: 1, alignment: 3, is_host: 7, device: 8 }),
                _ => None,
            }
        }
    }
}

/// Storage large enough for any of those structs. Words that are not set are null.
pub type Table = [usize; 32];
