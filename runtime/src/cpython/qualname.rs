//! Qualified names before 3.11, where a code object knows only its bare name and a frame does not know
//! its function.
//!
//! The compiler leaves each function's qualified name in the bytecode that defines it. A definition
//! runs before the function does, so we read the children's names whenever we name their parent. Code
//! that was defined while names were disabled is found by one walk over the heap's function objects, when
//! a name is first missing. If that fails too, the bare name is used.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hashbrown::HashMap;
use parking_lot::Mutex;
use protocol::names::{NameBuilder, escaped};

use super::bytecode::{Instruction, instructions};
use super::collector::Collector;
use super::layout::Qualname;
use super::object::Owned;
use super::{Code, Object, Python};

const LOAD_CONST: u8 = 100;
const MAKE_FUNCTION: u8 = 132;

/// Entries for dead code are dropped when the table has doubled, and has at least this many.
const MIN_ENTRIES_TO_PRUNE: usize = 1 << 10;
/// Deeper nesting than the parser allows occurs only in code objects that a program has constructed.
const MAX_NESTING: u32 = 100;

/// The address of a code object's bytecode, and its first line. Unlike the object's own address, these
/// survive `code.replace()`, which decorators such as `types.coroutine` use.
type Key = (usize, u32);

struct QualnameEntry {
    /// Held so that no other code can get its address. Freeing bytes runs no Python code.
    bytecode: Owned,
    /// A hash of the addresses of the bare name and the file name, since functions can share bytecode.
    name_fingerprint: usize,
    /// Escaped; `None` if it is the bare name.
    qualname: Option<Box<[u8]>>,
}

#[derive(Default)]
struct Table {
    known: HashMap<Key, QualnameEntry>,
    prune_at: usize,
}

// SAFETY: only functions that take a `Code` or a `Python` use the table, so the GIL is held.
unsafe impl Send for Table {}

/// The versions that need this always have a GIL, so the lock is never waited for.
static TABLE: Mutex<Option<Table>> = Mutex::new(None);
/// Whether the heap may hold functions that are not in the table.
static HAS_UNSEEN_CODE: AtomicBool = AtomicBool::new(false);

/// Says that functions may have been defined without our seeing it.
pub fn request_heap_scan() {
    HAS_UNSEEN_CODE.store(true, Relaxed);
}

pub fn take_heap_scan_request() -> bool {
    HAS_UNSEEN_CODE.swap(false, Relaxed)
}

/// Appends the qualified name of `code` to `name`, and learns those of its children.
pub fn push(code: Code, name: &mut NameBuilder) -> Option<()> {
    let is_unknown = || with_table(|table| table.get(code).is_none()) == Some(true);
    if code.is_function() && is_unknown() && take_heap_scan_request() {
        walk_heap(code.0.py);
    }
    let found = with_table(|table| {
        table.learn_children(code, 0);
        table.get(code)?.qualname.as_deref().map(|qualname| name.push_escaped(qualname))
    });
    if found.flatten().is_none() {
        name.push(class_qualname(code).or(code.bare_name())?.as_text()?);
    }
    Some(())
}

fn with_table<T>(work: impl FnOnce(&mut Table) -> T) -> Option<T> {
    Some(work(TABLE.try_lock()?.get_or_insert_default()))
}

/// A class body's first constant is its qualified name.
fn class_qualname(code: Code) -> Option<Object> {
    let first = code.constants()?.item(0).filter(|_| !code.is_function())?;
    qualifies(first, code).then_some(first)
}

/// Whether `qualname` is a string that ends in the bare name of `code`.
fn qualifies(qualname: Object, code: Code) -> bool {
    let text = |object: Object| escaped(object.as_text()?);
    let (Some(qualname), Some(name)) = (text(qualname), code.bare_name().and_then(text)) else {
        return false;
    };
    let scope = qualname.strip_suffix(name.as_slice());
    name != b"<module>" && scope.is_some_and(|scope| scope.is_empty() || scope.ends_with(b"."))
}

fn walk_heap(py: Python) -> Option<()> {
    let Qualname::Derived { function_code, function_qualname } = py.layout().qualname else {
        return None;
    };
    let api = py.api();
    let collector = py.with_exception_saved(|| Collector::find(py))?;
    // SAFETY: the layout gives both fields of a function. The table holds only bytes objects, which the
    // collector does not track, so its lists do not change during the walk.
    let functions = || unsafe {
        collector.objects().filter(|object| object.is_exactly(api.PyFunction_Type)).filter_map(
            |it| Some((Code::from_object(it.field(function_code)?)?, it.field(function_qualname)?)),
        )
    };
    with_table(|table| {
        // Bytecode first: `functools.wraps` gives a function another's `__qualname__`.
        functions().for_each(|(code, _)| table.learn_children(code, MAX_NESTING));
        for (code, qualname) in functions() {
            if table.get(code).is_none() && qualifies(qualname, code) {
                table.insert(code, qualname);
            }
        }
    })
}

impl Table {
    fn get(&self, code: Code) -> Option<&QualnameEntry> {
        let (key, name_fingerprint) = identify(code)?;
        self.known.get(&key).filter(|known| known.name_fingerprint == name_fingerprint)
    }

    fn insert(&mut self, code: Code, qualname: Object) -> Option<()> {
        let (key, name_fingerprint) = identify(code)?;
        let is_bare = code.bare_name()?.raw() == qualname.raw();
        let qualname = if is_bare { None } else { Some(escaped(qualname.as_text()?)?.into()) };
        if self.known.len() >= self.prune_at {
            self.known.retain(|_, known| known.bytecode.is_shared());
            self.prune_at = (self.known.len() * 2).max(MIN_ENTRIES_TO_PRUNE);
        }
        self.known.try_reserve(1).ok()?;
        let bytecode = code
            .bytecode_object()
            .filter(|it| it.is_exactly(code.0.py.api().PyBytes_Type))?
            .to_owned();
        self.known.insert(key, QualnameEntry { bytecode, name_fingerprint, qualname });
        Some(())
    }

    /// Learns the names of the functions that `parent` defines, and so on for `levels` more levels.
    fn learn_children(&mut self, parent: Code, levels: u32) {
        let (Some(_), Some(constants), Some(bytecode)) =
            (parent.children().next(), parent.constants(), parent.bytecode_object())
        else {
            return;
        };
        for (code, qualname) in definitions(bytecode.as_bytes().unwrap_or_default()) {
            let child = constants.item(code).and_then(Code::from_object);
            if let (Some(child), Some(qualname)) = (child, constants.item(qualname)) {
                if child.is_function() {
                    self.insert(child, qualname);
                }
                if levels > 0 {
                    self.learn_children(child, levels - 1);
                }
            }
        }
    }
}

fn identify(code: Code) -> Option<(Key, usize)> {
    let name_fingerprint =
        code.bare_name()?.raw().addr() ^ code.filename()?.raw().addr().rotate_left(32);
    Some(((code.bytecode_object()?.raw().addr(), code.first_line()), name_fingerprint))
}

/// The indexes of the two constants, code and qualified name, loaded before each `MAKE_FUNCTION`.
fn definitions(bytecode: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let mut loaded = [None; 2];
    instructions(bytecode).filter_map(move |Instruction { opcode, argument, .. }| {
        let [code, qualname] = loaded;
        loaded = [qualname, (opcode == LOAD_CONST).then_some(argument)];
        code.zip(qualname).filter(|_| opcode == MAKE_FUNCTION)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpython::bytecode::EXTENDED_ARG;

    #[test]
    fn definitions_follow_extended_arguments_and_skip_other_constants() {
        let bytecode = [
            [LOAD_CONST, 9],
            [LOAD_CONST, 0],
            [LOAD_CONST, 7],
            [MAKE_FUNCTION, 0],
            [EXTENDED_ARG, 1],
            [LOAD_CONST, 2],
            [EXTENDED_ARG, 1],
            [LOAD_CONST, 3],
            [MAKE_FUNCTION, 8],
            [LOAD_CONST, 4],
            [MAKE_FUNCTION, 0],
        ];
        assert_eq!(definitions(bytecode.as_flattened()).collect::<Vec<_>>(), [(0, 7), (258, 259)]);
    }
}
