//! Qualified names in versions that have none, worked out from which code defines which.
//!
//! A definition runs before the function does, so we name a code object's children whenever we name it. Code
//! that was defined while names were disabled is found by one walk over the heap, when a name is first missing.
//! By then the class bodies have been freed, so a method gets the name of a class that holds it.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use cpython_layout::layout::{MODULE_DICT, Nesting, TYPE_DICT, TYPE_NAME};
use protocol::names::{NameBuilder, text_of_bytes};

use super::code_table::{self, KnownName};
use super::collector::Collector;
use super::{Code, Object, Python, RawObject, api, qualname};

/// More than a name keeps.
const MAX_NAME_BYTES: usize = 1100;
/// Deeper nesting than the parser allows occurs only in code objects that a program has constructed.
const MAX_NESTING: u32 = 100;
/// How many decorators around a method are looked through.
const MAX_WRAPPERS: u32 = 3;
const CO_NEWLOCALS: c_int = 2;
/// `__module__ = __name__`, with which every class body starts: `LOAD_NAME 0` and `STORE_NAME 1`.
const START_OF_CLASS_BODY: &[u8] = &[101, 0, 0, 90, 1, 0];
/// As in Python 3, these scopes add no `<locals>` to the names of their children.
const COMPREHENSIONS: [&[u8]; 3] = [b"<genexpr>", b"<setcomp>", b"<dictcomp>"];

/// Appends the qualified name of `code` to `name`, and learns those of its children.
pub fn push(code: Code, fields: Nesting, name: &mut NameBuilder) -> Option<()> {
    if !is_module(code) && !is_known(code) && qualname::take_heap_scan_request() {
        walk_heap(code.0.py, fields);
    }
    learn_children(code, 0);
    name.push(text_of_bytes(&qualified_name(code)?));
    Some(())
}

fn is_module(code: Code) -> bool {
    code.flags() & CO_NEWLOCALS == 0
}

fn is_known(code: Code) -> bool {
    code_table::get(code, |_, name| !matches!(name, KnownName::Unknown)) == Some(true)
}

/// `None` if there is no memory.
fn join(parts: &[&[u8]]) -> Option<Vec<u8>> {
    let mut joined = Vec::new();
    let length = parts.iter().map(|it| it.len()).sum::<usize>().min(MAX_NAME_BYTES);
    joined.try_reserve_exact(length).ok()?;
    joined.extend(parts.iter().copied().flatten().take(length));
    Some(joined)
}

fn qualified_name(code: Code) -> Option<Vec<u8>> {
    let known = code_table::get(code, |_, name| match name {
        KnownName::Qualified(name) => join(&[name]),
        KnownName::Unknown | KnownName::Bare => None,
    });
    known.flatten().or_else(|| join(&[code.bare_name()?.as_bytes()?]))
}

/// `scope` is empty, or ends in a dot.
fn set_scope(code: Code, scope: &[u8]) -> Option<()> {
    let known = match scope {
        [] => KnownName::Bare,
        _ => KnownName::Qualified(join(&[scope, code.bare_name()?.as_bytes()?])?.into()),
    };
    code_table::update(code, |_, name| *name = known)
}

/// Learns the names of the code that `parent` defines, and so on for `levels` more levels.
fn learn_children(parent: Code, levels: u32) -> Option<()> {
    parent.children().next()?;
    let has_no_locals = parent.with_bytecode(|it| it.starts_with(START_OF_CLASS_BODY))
        || COMPREHENSIONS.contains(&parent.bare_name()?.as_bytes()?);
    let separator: &[u8] = if has_no_locals { b"." } else { b".<locals>." };
    let scope =
        if is_module(parent) { Vec::new() } else { join(&[&qualified_name(parent)?, separator])? };
    for child in parent.children() {
        set_scope(child, &scope);
        if levels > 0 {
            learn_children(child, levels - 1);
        }
    }
    Some(())
}

/// Reads the objects in which a definition leaves its function.
struct Heap {
    py: Python,
    fields: Nesting,
    old_style_class: usize,
    /// The types that wrap a function, and how many references follow the header of each.
    wrappers: [(usize, usize); 4],
    next_item: unsafe extern "C" fn(RawObject, &mut isize, &mut RawObject, &mut RawObject) -> c_int,
}

fn walk_heap(py: Python, fields: Nesting) -> Option<()> {
    // SAFETY: the types are those of CPython's headers.
    let heap = unsafe {
        Heap {
            py,
            fields,
            old_style_class: api::find(c"PyClass_Type")?,
            wrappers: [
                (api::find(c"PyCell_Type")?, 1),
                (api::find(c"PyStaticMethod_Type")?, 1),
                (api::find(c"PyClassMethod_Type")?, 1),
                (api::find(c"PyProperty_Type")?, 3),
            ],
            next_item: api::find(c"PyDict_Next")?,
        }
    };
    let collector = py.with_exception_saved(|| Collector::find(py))?;
    // SAFETY: nothing below allocates or frees a Python object.
    let objects = || unsafe { collector.objects() };
    // Modules come first, because a class can also hold a function that was defined outside it.
    objects().for_each(|it| _ = heap.learn_module(it));
    objects().for_each(|it| _ = heap.learn_class(it));
    objects().filter_map(|it| heap.code_of(it)).for_each(|it| _ = learn_children(it, MAX_NESTING));
    Some(())
}

impl Heap {
    fn code_of(&self, function: Object) -> Option<Code> {
        function.is_exactly(self.py.api().PyFunction_Type).then_some(())?;
        // SAFETY: the layout gives this field of a function.
        Code::from_object(unsafe { function.field(self.fields.function_code) }?)
    }

    fn learn_module(&self, module: Object) -> Option<()> {
        module.is_exactly(self.py.api().PyModule_Type).then_some(())?;
        // SAFETY: a module has this field.
        self.learn_namespace(unsafe { module.field(MODULE_DICT) }?, b"");
        Some(())
    }

    fn learn_class(&self, class: Object) -> Option<()> {
        // SAFETY: the layout gives these fields of the two kinds of class. A type's name is a C string.
        let (dict, scope) = unsafe {
            if class.is_exactly(self.old_style_class) {
                let name = class.field(self.fields.class_name)?;
                (class.field(self.fields.class_dict)?, join(&[name.as_bytes()?, b"."])?)
            } else if class.is_a(self.py.api().PyType_Type) {
                let name = CStr::from_ptr(class.read::<*const c_char>(TYPE_NAME).as_ref()?);
                (class.field(TYPE_DICT)?, join(&[name.to_bytes(), b"."])?)
            } else {
                return None;
            }
        };
        self.learn_namespace(dict, &scope);
        Some(())
    }

    fn learn_namespace(&self, dict: Object, scope: &[u8]) {
        let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
        // SAFETY: the function only reads, returns borrowed references, and returns zero for other objects.
        unsafe {
            while (self.next_item)(dict.raw(), &mut position, &mut key, &mut value) != 0 {
                let (key, value) = (Object::borrow(self.py, key), Object::borrow(self.py, value));
                if let Some((key, value)) = key.as_ref().and_then(Object::as_bytes).zip(value) {
                    self.learn_member(value, key, scope, 2 * MAX_WRAPPERS);
                }
            }
        }
    }

    /// Looks in `object` for the function that was defined as `key`. A decorator's closure takes two `steps`.
    fn learn_member(&self, object: Object, key: &[u8], scope: &[u8], steps: u32) -> Option<()> {
        let look_in =
            |inner| _ = steps.checked_sub(1).map(|it| self.learn_member(inner, key, scope, it));
        if let Some(code) = self.code_of(object) {
            let name = code.bare_name()?;
            // The compiler puts the class's name before a private one.
            let is_key =
                |name: &[u8]| name == key || name.starts_with(b"__") && key.ends_with(name);
            if is_key(name.as_bytes()?) && !is_known(code) {
                return set_scope(code, scope);
            }
            // SAFETY: the layout gives this field of a function.
            unsafe { object.field(self.fields.function_closure) }?.items().for_each(look_in);
        } else {
            let &(_, count) = self.wrappers.iter().find(|it| object.is_exactly(it.0))?;
            let first = self.py.layout().objects.header_size;
            let offsets = (first..).step_by(size_of::<RawObject>()).take(count);
            // SAFETY: `wrappers` has the number of references with which an object of this type starts.
            offsets.filter_map(|offset| unsafe { object.field(offset) }).for_each(look_in);
        }
        Some(())
    }
}
