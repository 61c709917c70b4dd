//! Whether the process has loaded native code that would break on an extra stack.
//!
//! greenlet copies the stack between two addresses, a garbage collector may scan it up to its end, a
//! JVM or V8 compares the stack pointer with the stack's bounds, and some code runs on the stack. We
//! know such a library by the symbols that it defines or uses, and by its program headers.
//!
//! This is asked at every move to an extra stack, with the GIL held. `dl_iterate_phdr` takes a lock
//! that a thread may hold while it waits for the GIL, so we read the loader's list as a debugger does.

use std::ffi::{CStr, c_int};
use std::mem::offset_of;
use std::sync::OnceLock;

use libc::{Elf64_Ehdr, Elf64_Phdr};
use parking_lot::Mutex;

use crate::memory::CheckedReader;
use crate::problem::{Kind, Problem, Topic};

const TELLTALE_SYMBOLS: &[&CStr] = &[
    // Whatever cares for the stack's bounds must ask for them: a JVM, V8, .NET, Julia, R, Boehm's
    // collector, the sanitizers.
    c"pthread_getattr_np",
    c"__libc_stack_end",
    // These take the stack's place from the stack pointer: greenlet, Go, QuickJS and PostgreSQL.
    c"PyInit__greenlet",
    c"PyInit_greenlet",
    c"crosscall2",
    c"JS_NewRuntime",
    c"stack_is_too_deep",
];
/// Every copy of this library has both. It asks for the stack's bounds too.
const OUR_SYMBOLS: [&CStr; 2] = [c"perftramp_activate", c"PyInit__native"];
/// The starts of the names of the files that define those symbols, and of the kernel's own library.
const SYSTEM_FILES: &[&str] = &["libc.so", "libc-", "libpthread", "ld-", "linux-vdso"];

const CHUNK_BYTES: usize = 4096;
/// More than any of the symbols above, so that each lies whole in some chunk.
const CHUNK_OVERLAP: usize = 32;
const RT_DELETE: c_int = 2;
const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_STRSZ: usize = 10;

/// The start of the loader's `struct r_debug`.
#[repr(C)]
struct LoaderState {
    version: c_int,
    first: *const Library,
    breakpoint: usize,
    activity: c_int,
}

/// The start of the loader's `struct link_map`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Library {
    bias: usize,
    path: usize,
    dynamic_section: usize,
    next: *const Library,
    previous: *const Library,
}

struct Survey {
    /// The dynamic section and the path of each library that has been found harmless, in load order.
    harmless: Vec<(usize, usize)>,
    /// It is never cleared, since a greenlet may outlive its library's place in the list.
    has_found_one: bool,
}

static SURVEY: Mutex<Survey> = Mutex::new(Survey { harmless: Vec::new(), has_found_one: false });

/// Also true when that cannot be told.
pub fn some_need_the_threads_own_stack() -> bool {
    SURVEY.try_lock().is_none_or(|mut survey| survey.has_found_one || survey.update().is_none())
}

impl Survey {
    /// Examines the libraries that are new. `None` unless all are harmless.
    fn update(&mut self) -> Option<()> {
        for (index, library) in loaded_libraries()?.enumerate() {
            let identity = (library.dynamic_section, library.path);
            if self.harmless.get(index) == Some(&identity) {
                continue;
            }
            self.harmless.truncate(index);
            self.harmless.try_reserve(1).ok()?;
            let memory = CheckedReader::new()?;
            let path = library.path(&memory);
            let file_name = path.rsplit('/').next().unwrap_or_default();
            if !SYSTEM_FILES.iter().any(|start| file_name.starts_with(start))
                && (library.has_telltale_symbol(&memory) == Some(true)
                    || library.needs_executable_stack(index == 0, &memory) == Some(true))
            {
                self.has_found_one = true;
                let name = if path.is_empty() { "the program" } else { &path };
                let text = format!("{name} needs each thread's own stack, so no extra one is used");
                Problem::new(Kind::System, text).about(Topic::Unannounced).note();
                return None;
            }
            self.harmless.push(identity);
        }
        Some(())
    }
}

/// The list ends early if another thread begins to unload a library.
fn loaded_libraries() -> Option<impl Iterator<Item = Library>> {
    static LOADER_STATE: OnceLock<usize> = OnceLock::new();
    let state = *LOADER_STATE.get_or_init(|| {
        // SAFETY: the name is a C string. An error is cleared, since it is not the host's to find.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, c"_r_debug".as_ptr());
            if address.is_null() {
                libc::dlerror();
            }
            address.expose_provenance()
        }
    }) as *const LoaderState;
    if state.is_null() {
        return None;
    }
    // SAFETY: the loader's state lasts for ever. The loader announces there that it is about to free
    // entries, and we look just before each read. An entry that has been freed all the same is still
    // the C library's heap, and we follow no link from it unless it points back to where we came from.
    unsafe {
        let (mut previous, mut next) =
            (std::ptr::null(), (&raw const (*state).first).read_volatile());
        Some(std::iter::from_fn(move || {
            if next.is_null() || (&raw const (*state).activity).read_volatile() == RT_DELETE {
                return None;
            }
            let library = Some(next.read_volatile()).filter(|it| it.previous == previous)?;
            (previous, next) = (next, library.next);
            Some(library)
        }))
    }
}

/// A library may be unloaded at any moment, so these read through `memory`.
impl Library {
    fn path(&self, memory: &CheckedReader) -> String {
        let addresses = self.path..self.path.saturating_add(libc::PATH_MAX as usize);
        let pieces = addresses.step_by(8).map_while(|address| memory.bytes::<8>(address));
        let bytes: Vec<_> = pieces.flatten().take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn dynamic_entry(&self, wanted: usize, memory: &CheckedReader) -> Option<usize> {
        let entries = (self.dynamic_section..).step_by(16);
        let tags = entries.map_while(|entry| Some((memory.word(entry)?, entry)));
        let (_, entry) = tags.take_while(|it| it.0 != DT_NULL).find(|it| it.0 == wanted)?;
        memory.word(entry + 8)
    }

    fn has_telltale_symbol(&self, memory: &CheckedReader) -> Option<bool> {
        // glibc adds the bias in place, unless the section is read-only.
        let table = self.dynamic_entry(DT_STRTAB, memory)?;
        let start = if table < self.bias { table.wrapping_add(self.bias) } else { table };
        let end = start.checked_add(self.dynamic_entry(DT_STRSZ, memory)?)?;
        let (mut has_telltale, mut has_ours) = (false, [false; OUR_SYMBOLS.len()]);
        let mut buffer = vec![0; CHUNK_BYTES];
        for address in (start..end).step_by(CHUNK_BYTES - CHUNK_OVERLAP) {
            let chunk = buffer.get_mut(..CHUNK_BYTES.min(end - address))?;
            memory.read(address, chunk)?;
            has_telltale |= TELLTALE_SYMBOLS.iter().any(|name| contains(chunk, name));
            for (seen, name) in has_ours.iter_mut().zip(OUR_SYMBOLS) {
                *seen |= contains(chunk, name);
            }
        }
        Some(has_telltale && has_ours.contains(&false))
    }

    /// The loader makes every stack executable for a library that does not say that it needs none.
    fn needs_executable_stack(&self, is_program: bool, memory: &CheckedReader) -> Option<bool> {
        let (headers, count) = if is_program {
            // SAFETY: getauxval has no preconditions.
            unsafe {
                (libc::getauxval(libc::AT_PHDR) as usize, libc::getauxval(libc::AT_PHNUM) as usize)
            }
        } else {
            memory.bytes(self.bias).filter(|magic| magic == b"\x7fELF")?;
            let offset = memory.word(self.bias + offset_of!(Elf64_Ehdr, e_phoff))?;
            let count = memory.bytes(self.bias + offset_of!(Elf64_Ehdr, e_phnum))?;
            (self.bias.checked_add(offset)?, u16::from_ne_bytes(count).into())
        };
        for header in (headers..).step_by(size_of::<Elf64_Phdr>()).take(count) {
            let field = |offset| memory.bytes(header + offset).map(u32::from_ne_bytes);
            if field(offset_of!(Elf64_Phdr, p_type))? == libc::PT_GNU_STACK {
                return Some(field(offset_of!(Elf64_Phdr, p_flags))? & libc::PF_X != 0);
            }
        }
        Some(true)
    }
}

fn contains(text: &[u8], name: &CStr) -> bool {
    let name = name.to_bytes_with_nul();
    // SAFETY: both pointers come with the lengths of their slices.
    !unsafe { libc::memmem(text.as_ptr().cast(), text.len(), name.as_ptr().cast(), name.len()) }
        .is_null()
}
