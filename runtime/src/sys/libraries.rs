//! Searching the loaded libraries without taking the dynamic loader's lock.
//!
//! A thread may hold that lock while it waits for the GIL, and we search with the GIL held. So this
//! reads the loader's list as a debugger does.

use std::ffi::{CStr, c_int};
use std::mem::offset_of;

use libc::{Elf64_Ehdr, Elf64_Phdr};

use super::{CheckedReader, auxiliary_value};

const CHUNK_BYTES: usize = 4096;
/// Longer than any symbol that is looked for, so that each lies whole in some chunk.
const CHUNK_OVERLAP: usize = 64;
const RT_DELETE: c_int = 2;
const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_STRSZ: usize = 10;
const DT_DEBUG: usize = 21;

/// The start of the loader's `struct r_debug`.
#[repr(C)]
struct LoaderState {
    version: c_int,
    first: *const LinkMap,
    breakpoint: usize,
    activity: c_int,
}

/// The start of the loader's `struct link_map`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct LinkMap {
    pub bias: usize,
    pub path: usize,
    dynamic_section: usize,
    next: *const LinkMap,
    previous: *const LinkMap,
}

/// A search for a library that matches a predicate. It remembers those that it has examined.
pub struct LibrarySearch {
    /// The address of the [`LoaderState`], once it is known.
    loader_state: Option<usize>,
    /// The dynamic section and the path of each library that does not match, in the order of loading.
    examined: Vec<(usize, usize)>,
    /// It is never cleared, because a library's effects can outlast it.
    has_found_one: bool,
}

/// A library that may be unloaded at any moment, and so is read through `memory`.
pub struct Library {
    /// Empty for the program itself.
    pub path: String,
    entry: LinkMap,
    memory: CheckedReader,
}

impl LibrarySearch {
    pub const NEW: Self = Self { loader_state: None, examined: Vec::new(), has_found_one: false };

    /// Whether any library has ever matched. `None` if the list of libraries cannot be read now.
    pub fn any(&mut self, matches: impl Fn(&Library) -> bool) -> Option<bool> {
        if self.has_found_one {
            return Some(true);
        }
        self.loader_state = self.loader_state.or_else(find_loader_state);
        let state = self.loader_state? as *const LoaderState;
        // SAFETY: the loader keeps its state for the life of the process.
        let (first, is_unloading) = unsafe {
            let is_unloading = move || (&raw const (*state).activity).read_volatile() == RT_DELETE;
            ((&raw const (*state).first).read_volatile(), is_unloading)
        };
        let (mut index, mut previous, mut next) = (0, std::ptr::null(), first);
        while !next.is_null() {
            // SAFETY: the loader sets RT_DELETE, and unmaps the library, before it frees an entry. A risk
            // remains: a whole unload can fall between these two reads. The entry is then freed memory,
            // which is still mapped unless the heap has also shrunk. Its links are checked below.
            let entry = (!is_unloading()).then(|| unsafe { next.read_volatile() });
            let entry = entry.filter(|it| it.previous == previous)?;
            if self.examined.get(index) != Some(&(entry.dynamic_section, entry.path)) {
                self.examined.truncate(index);
                self.examined.try_reserve(1).ok()?;
                let library = Library::read(entry)?;
                // Apart from the program, only our placeholder libraries have no path.
                self.has_found_one = (index == 0 || !library.path.is_empty()) && matches(&library);
                if self.has_found_one {
                    return Some(true);
                }
                self.examined.push((entry.dynamic_section, entry.path));
            }
            (index, previous, next) = (index + 1, next, entry.next);
        }
        Some(false)
    }
}

/// The symbol `_r_debug` may name a stale copy, so this reads the program's `DT_DEBUG` entry.
fn find_loader_state() -> Option<usize> {
    let (memory, headers) = (CheckedReader::new()?, program_headers());
    let address_of =
        |kind| memory.word(find_header(headers, kind, &memory)? + offset_of!(Elf64_Phdr, p_vaddr));
    let bias = address_of(libc::PT_PHDR).map_or(0, |unbiased| headers.0.wrapping_sub(unbiased));
    dynamic_entry(bias.wrapping_add(address_of(libc::PT_DYNAMIC)?), DT_DEBUG, &memory)
        .filter(|&it| it != 0)
}

/// The address and the number of the program's own headers.
fn program_headers() -> (usize, usize) {
    (auxiliary_value(libc::AT_PHDR), auxiliary_value(libc::AT_PHNUM))
}

fn find_header((start, count): (usize, usize), kind: u32, memory: &CheckedReader) -> Option<usize> {
    let mut headers = (start..).step_by(size_of::<Elf64_Phdr>()).take(count);
    headers.find(|it| memory.bytes(it + offset_of!(Elf64_Phdr, p_type)) == Some(kind.to_ne_bytes()))
}

fn dynamic_entry(section: usize, wanted: usize, memory: &CheckedReader) -> Option<usize> {
    let tags = (section..).step_by(16).map_while(|entry| Some((memory.word(entry)?, entry)));
    let (_, entry) = tags.take_while(|it| it.0 != DT_NULL).find(|it| it.0 == wanted)?;
    memory.word(entry + 8)
}

impl Library {
    fn read(entry: LinkMap) -> Option<Self> {
        let memory = CheckedReader::new()?;
        let mut bytes = Vec::new();
        while !bytes.contains(&0) {
            // An aligned piece does not cross into the next page, which may not be mapped.
            let address = entry.path + bytes.len();
            bytes.extend(memory.bytes::<64>(address / 64 * 64)?.iter().skip(address % 64));
        }
        let path = CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into_owned();
        Some(Self { path, entry, memory })
    }

    /// Whether this is the library that is loaded at these addresses.
    pub fn lies_in(&self, addresses: std::ops::Range<u64>) -> bool {
        addresses.contains(&(self.entry.dynamic_section as u64))
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Those of `names` that the library defines or uses. `None` if its symbols cannot be read.
    pub fn symbols_among<'a>(&self, names: &[&'a CStr]) -> Option<Vec<&'a CStr>> {
        let entry = |tag| dynamic_entry(self.entry.dynamic_section, tag, &self.memory);
        // glibc adds the bias in place, unless the section is read-only.
        let (table, bias) = (entry(DT_STRTAB)?, self.entry.bias);
        let start = if table < bias { table.wrapping_add(bias) } else { table };
        let end = start.checked_add(entry(DT_STRSZ)?)?;
        let (mut buffer, mut missing, mut found) =
            (vec![0; CHUNK_BYTES], names.to_vec(), Vec::new());
        for address in (start..end).step_by(CHUNK_BYTES - CHUNK_OVERLAP) {
            let chunk = buffer.get_mut(..CHUNK_BYTES.min(end - address))?;
            self.memory.read(address, chunk)?;
            found.extend(missing.extract_if(.., |name| contains(chunk, name.to_bytes_with_nul())));
        }
        Some(found)
    }

    /// The loader makes every stack executable unless all libraries have a `PT_GNU_STACK` header
    /// without `PF_X`.
    /// `None` if this one has no such header, or its headers cannot be read.
    pub fn needs_executable_stack(&self) -> Option<bool> {
        let (memory, start) = (&self.memory, self.entry.bias);
        let headers = if self.path.is_empty() {
            program_headers()
        } else {
            memory.bytes(start).filter(|magic| magic == b"\x7fELF")?;
            let offset = memory.word(start + offset_of!(Elf64_Ehdr, e_phoff))?;
            let count = memory.bytes(start + offset_of!(Elf64_Ehdr, e_phnum))?;
            (start.checked_add(offset)?, u16::from_ne_bytes(count).into())
        };
        let header = find_header(headers, libc::PT_GNU_STACK, memory)?;
        let flags = u32::from_ne_bytes(memory.bytes(header + offset_of!(Elf64_Phdr, p_flags))?);
        Some(flags & libc::PF_X != 0)
    }
}

fn contains(text: &[u8], part: &[u8]) -> bool {
    // SAFETY: both pointers come with the lengths of their slices.
    !unsafe { libc::memmem(text.as_ptr().cast(), text.len(), part.as_ptr().cast(), part.len()) }
        .is_null()
}
