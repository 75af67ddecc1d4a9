//! Redirecting a function that a loaded library imports, by rewriting its global offset table.
//!
//! `LD_PRELOAD` would affect the whole process and its children, and cannot be applied to a Python
//! process that is already running.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::slice;

use libc::{Elf64_Phdr, Elf64_Sym, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD, dl_phdr_info};

/// `DT_STRTAB` and `DT_SYMTAB`, tags of the ELF dynamic section.
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
/// The tags of the two relocation tables and their sizes: `DT_RELA` with `DT_RELASZ`, and
/// `DT_JMPREL` with `DT_PLTRELSZ`.
const RELOCATIONS: [(usize, usize); 2] = [(7, 8), (23, 2)];

#[repr(C)]
struct Relocation {
    offset: usize,
    info: usize,
    addend: isize,
}

pub fn page_size() -> usize {
    // SAFETY: it takes a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A loaded ELF object: the program or a shared library.
pub struct Object {
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

impl Object {
    pub fn all() -> Vec<Self> {
        unsafe extern "C" fn add(info: *mut dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
            // SAFETY: the loader describes one object, and `all` is the list below.
            unsafe {
                let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                let object =
                    Object { base: (*info).dlpi_addr as usize, segments: segments.to_vec() };
                (*all.cast::<Vec<Object>>()).push(object);
            }
            0
        }
        let mut all = Vec::new();
        // SAFETY: the list outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
        all
    }

    fn spans(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.spans(PT_LOAD).any(|span| span.contains(&address))
    }

    /// Makes the object call `replacement` instead of the function `name`. Returns false if the
    /// object does not import that function, or cannot be patched.
    ///
    /// # Safety
    /// The object must still be loaded, and `replacement` must have the function's signature.
    pub unsafe fn redirect(&self, name: &CStr, replacement: *const ()) -> bool {
        // SAFETY: the caller vouches that the object is loaded.
        let slots = unsafe { self.slots(name) };
        // SAFETY: each is a word of the object's table, and the caller vouches for the signature.
        !slots.is_empty()
            && slots.into_iter().all(|slot| unsafe { self.overwrite(slot, replacement) })
    }

    /// The addresses of the global offset table entries for `name`.
    ///
    /// # Safety
    /// The object must still be loaded.
    unsafe fn slots(&self, name: &CStr) -> Vec<usize> {
        let Some(dynamic) = self.spans(PT_DYNAMIC).next() else { return Vec::new() };
        // SAFETY: the section is a list of tags and values.
        let entries = unsafe {
            slice::from_raw_parts(dynamic.start as *const [usize; 2], dynamic.len() / 16)
        };
        let value = |tag| {
            entries
                .iter()
                .take_while(|entry| entry[0] != 0)
                .find(|entry| entry[0] == tag)
                .map(|entry| entry[1])
        };
        // glibc makes these addresses absolute when it loads an object, and musl does not.
        let address = |tag| {
            value(tag).map(|value| if self.contains(value) { value } else { self.base + value })
        };
        let Some((strings, symbols)) = address(STRINGS).zip(address(SYMBOLS)) else {
            return Vec::new();
        };
        let lists = RELOCATIONS.iter().filter_map(|&(list, size)| address(list).zip(value(size)));
        // SAFETY: the loader has used these same lists, symbols and strings.
        unsafe {
            lists
                .flat_map(|(list, size)| {
                    slice::from_raw_parts(list as *const Relocation, size / size_of::<Relocation>())
                })
                .filter(|relocation| {
                    let symbol = &*(symbols as *const Elf64_Sym).add(relocation.info >> 32);
                    relocation.addend == 0
                        && CStr::from_ptr((strings as *const c_char).add(symbol.st_name as usize))
                            == name
                })
                .map(|relocation| self.base + relocation.offset)
                .collect()
        }
    }

    /// # Safety
    /// `slot` must be a word of this object that holds the address of a function like `replacement`.
    unsafe fn overwrite(&self, slot: usize, replacement: *const ()) -> bool {
        let size = page_size();
        // SAFETY: the loader has made whole pages of the table read-only, and such a page is writable
        // only for this one store. The store is of one aligned word, so callers see either function.
        unsafe {
            let page = slot / size * size;
            let is_sealed = self
                .spans(PT_GNU_RELRO)
                .any(|span| span.start < page + size && page + size <= span.end);
            let protect =
                |access| !is_sealed || libc::mprotect(page as *mut c_void, size, access) == 0;
            protect(libc::PROT_READ | libc::PROT_WRITE) && {
                (slot as *mut *const ()).write_volatile(replacement);
                protect(libc::PROT_READ)
            }
        }
    }
}
