//! Names for gdb, through its JIT interface: a list of small ELF files in memory, and a function on
//! which gdb keeps a breakpoint. With no debugger attached, that function is a bare `ret`.
//!
//! gdb reads a whole file again whenever it changes, so each holds a few dozen names. The files are
//! never freed, and are also where the registry keeps its one copy of each name.

use std::ops::Range;
use std::ptr::{null, null_mut};

use elf_image::{Capacity, Storage, SymbolFile, Symbols, UnwindRules};

use crate::arch::MACHINE;
use crate::memory::Slot;

const JIT_REGISTER: u32 = 1;
const JIT_UNREGISTER: u32 = 2;

/// `struct jit_code_entry`.
#[repr(C)]
struct Entry {
    next: *mut Entry,
    previous: *mut Entry,
    file: *mut u8,
    size: u64,
}

/// `struct jit_descriptor`.
#[repr(C)]
struct Descriptor {
    version: u32,
    action: u32,
    relevant: *const Entry,
    first: *mut Entry,
}

// Hidden, so that they are ours alone, whatever other JIT the process holds. gdb finds them in the
// library's symbol table.
std::arch::global_asm!(
    ".pushsection .text",
    ".globl __jit_debug_register_code",
    ".hidden __jit_debug_register_code",
    ".type __jit_debug_register_code, @function",
    "__jit_debug_register_code:",
    ".cfi_startproc",
    "ret",
    ".cfi_endproc",
    ".size __jit_debug_register_code, . - __jit_debug_register_code",
    ".popsection",
    ".pushsection .data",
    ".globl __jit_debug_descriptor",
    ".hidden __jit_debug_descriptor",
    ".type __jit_debug_descriptor, @object",
    ".balign 8",
    "__jit_debug_descriptor: .long 1, 0; .quad 0, 0",
    ".size __jit_debug_descriptor, . - __jit_debug_descriptor",
    ".popsection",
);

unsafe extern "C" {
    /// Changed only with the registry locked.
    static mut __jit_debug_descriptor: Descriptor;
    fn __jit_debug_register_code();
}

#[derive(Default)]
pub struct DebuggerNames {
    open: Option<OpenFile>,
    count: usize,
    total_bytes: usize,
    /// For a run of slots that keep no frame pointer, which gdb could not otherwise step over.
    rules: Option<UnwindRules>,
}

/// The file that takes the next names.
struct OpenFile {
    entry: Listed,
    symbols: Symbols,
    capacity: Capacity,
    code: Range<u64>,
}

/// An entry in gdb's list, with its file.
struct Listed(*mut Entry);

// SAFETY: the entry is reached only through the registry's lock.
unsafe impl Send for Listed {}

impl DebuggerNames {
    pub const PER_FILE: usize = 64;

    pub fn with_rules(rules: UnwindRules) -> Self {
        Self { rules: Some(rules), ..Self::default() }
    }

    /// Names the `size` bytes of `slot`, and returns the lasting copy of `name`; `None` without memory.
    pub fn add(&mut self, slot: &Slot, size: usize, name: &[u8]) -> Option<&'static [u8]> {
        let (start, size) = (u64::from(slot.address), size as u64);
        self.count += 1;
        self.total_bytes += name.len() + 1;

        let fits = |open: &OpenFile| open.code.contains(&start) && open.symbols.has_room_for(name);
        if !self.open.as_ref().is_some_and(fits) {
            if let Some(full) = self.open.take() {
                full.end_before(start, self.rules.as_ref());
            }
            let name_bytes = (self.total_bytes / self.count * Self::PER_FILE).max(name.len() + 1);
            let capacity = Capacity {
                symbols: Self::PER_FILE as u32,
                name_bytes: name_bytes.try_into().ok()?,
            };
            let end = u64::from(slot.chunk_end).min(start + size * Self::PER_FILE as u64);
            self.open = Some(OpenFile::new(start..end, capacity, self.rules.as_ref())?);
        }
        let open = self.open.as_mut()?;
        let offset = start - open.code.start;
        let at = open.symbols.add(&mut open.entry, offset..offset + size, name).ok()?;
        open.entry.reload();
        // SAFETY: the name has just been written there, is never written again, and is never freed.
        Some(unsafe {
            std::slice::from_raw_parts((*open.entry.0).file.add(at as usize), name.len())
        })
    }
}

impl OpenFile {
    fn new(code: Range<u64>, capacity: Capacity, rules: Option<&UnwindRules>) -> Option<Self> {
        let layout = lay_out(code.clone(), capacity, rules)?;
        let mut entry = Listed::new(layout.file_size())?;
        entry.store(0, layout.head()).ok()?;
        entry.tell(JIT_REGISTER);
        Some(Self { entry, symbols: layout.symbols(), capacity, code })
    }

    /// Gives up the addresses from `next` on, so that the next file does not overlap this one.
    fn end_before(mut self, next: u64, rules: Option<&UnwindRules>) {
        if self.code.contains(&next)
            && let Some(shorter) = lay_out(self.code.start..next, self.capacity, rules)
        {
            let _ = self.entry.store(0, shorter.head());
            self.entry.reload();
        }
    }
}

fn lay_out(
    code: Range<u64>,
    capacity: Capacity,
    rules: Option<&UnwindRules>,
) -> Option<SymbolFile> {
    match rules {
        Some(rules) => SymbolFile::with_rules(MACHINE, code, capacity, rules).ok(),
        None => Some(SymbolFile::new(MACHINE, code, capacity)),
    }
}

impl Listed {
    /// Puts a file of `size` zeros at the head of the list.
    fn new(size: u64) -> Option<Self> {
        // SAFETY: one zeroed block holds the entry and then the file, and is never freed. The list
        // holds only such blocks.
        unsafe {
            let entry = libc::calloc(1, size_of::<Entry>() + size as usize).cast::<Entry>();
            if entry.is_null() {
                return None;
            }
            let next = __jit_debug_descriptor.first;
            entry.write(Entry { next, previous: null_mut(), file: entry.add(1).cast(), size });
            if !next.is_null() {
                (*next).previous = entry;
            }
            __jit_debug_descriptor.first = entry;
            Some(Self(entry))
        }
    }

    fn reload(&self) {
        self.tell(JIT_UNREGISTER);
        self.tell(JIT_REGISTER);
    }

    fn tell(&self, action: u32) {
        // SAFETY: the registry is locked, and the function only returns.
        unsafe {
            (__jit_debug_descriptor.action, __jit_debug_descriptor.relevant) = (action, self.0);
            __jit_debug_register_code();
            (__jit_debug_descriptor.action, __jit_debug_descriptor.relevant) = (0, null());
        }
    }
}

impl Storage for Listed {
    /// Touches only the given bytes: names that were stored earlier are borrowed.
    fn store(&mut self, offset: u64, bytes: &[u8]) -> std::io::Result<()> {
        // SAFETY: the range is checked against the file's size, and `bytes` is not part of it.
        unsafe {
            if offset.saturating_add(bytes.len() as u64) > (*self.0).size {
                return Err(std::io::ErrorKind::WriteZero.into());
            }
            (*self.0)
                .file
                .add(offset as usize)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Ok(())
    }
}
