//! Keeping `__getitem__` in sight on 3.11.0 to 3.11.3, which includes Debian 12.
//!
//! Those versions speed up a hot `object[key]` by running the Python method inline, even with a hook
//! set. They do so only if the function's version number fits 16 bits. That number is only ever compared
//! for equality, and zero means "not yet given". So while the hook is in, we give each such method a
//! large number of its own, and when the hook is out we set it to zero again.
//!
//! Methods are found in the classes that exist at activation, and in each class body that runs later.

use std::ffi::c_void;

use hashbrown::HashSet;
use parking_lot::Mutex;

use super::object::Owned;
use super::{Code, Frame, Object, Python, RawObject};
use protocol::names::Text;

/// The interpreter counts its own numbers up from 1; ours count down to here.
const LOWEST_VERSION: u32 = 1 << 31;

struct Methods {
    /// Weak references, by address.
    references: Vec<usize>,
    next_version: u32,
}

static METHODS: Mutex<Methods> =
    Mutex::new(Methods { references: Vec::new(), next_version: u32::MAX });

impl Python {
    /// Finds the methods of all existing classes.
    pub fn find_subscripts(self) {
        if self.loaded.bypasses_subscripts {
            self.without_side_effects(|| walk_classes(self));
        }
    }

    /// Says whether the hook is in, and so whether known methods must go through it.
    pub fn hook_subscripts(self, hooked: bool) {
        if let Some(mut methods) = METHODS.try_lock() {
            let Methods { references, next_version } = &mut *methods;
            for function in references.iter().filter_map(|&reference| referent(self, reference)) {
                set_version(function, hooked.then_some(&mut *next_version));
            }
        }
    }
}

impl Code {
    /// Whether this is a class body whose frame should go to [`Frame::hook_new_subscript`].
    pub fn may_define_subscript(self) -> bool {
        let Some(inlining) =
            self.0.py.layout().inlining.filter(|_| self.0.py.loaded.bypasses_subscripts)
        else {
            return false;
        };
        // SAFETY: the layout says so.
        let names = unsafe { self.0.field(inlining.code_names) };
        let uses = |wanted: &[u8]| {
            let mut names = names.into_iter().flat_map(Object::items);
            names.any(|name| matches!(name.as_text(), Some(Text::Ascii(it)) if it == wanted))
        };
        !self.is_function() && uses(b"__getitem__") && uses(b"__qualname__")
    }
}

impl Frame {
    /// Call this when the frame has run.
    pub fn hook_new_subscript(self) {
        let py = self.py;
        // SAFETY: the layout says so, and the frame's caller has not cleared it yet.
        let names =
            py.layout().inlining.map(|it| unsafe { self.read::<RawObject>(it.frame_locals) });
        if let Some(names) = names.filter(|names| !names.is_null()) {
            py.without_side_effects(|| watch_method_in(py, names));
        }
    }
}

fn walk_classes(py: Python) -> Option<()> {
    let (api, inlining) = (py.api(), py.layout().inlining?);
    // SAFETY: `waiting` owns its classes, each of which has a dict or null at that offset. The call
    // returns a new list of classes, or null.
    unsafe {
        let mut waiting = vec![Object::borrow(py, api.PyBaseObject_Type as RawObject)?.to_owned()];
        let mut seen = HashSet::<*mut c_void>::new();
        while let Some(class) = waiting.pop() {
            if let Some(names) = class.0.field(inlining.type_dict) {
                watch_method_in(py, names.raw());
            }
            let (type_, method) = (api.PyType_Type as RawObject, c"__subclasses__".as_ptr());
            let list = Owned::new(
                py,
                (api.PyObject_CallMethod)(type_, method, c"O".as_ptr(), class.0.raw()),
            )?;
            waiting.extend(
                list.0.list_items().filter(|it| seen.insert(it.raw())).map(Object::to_owned),
            );
        }
    }
    Some(())
}

/// `names` is a class's namespace, which its owner keeps alive.
fn watch_method_in(py: Python, names: RawObject) -> Option<()> {
    let api = py.api();
    // SAFETY: the lookup returns a borrowed reference, or null also for what is not a dict. The
    // weak reference is a new reference or null.
    let (function, reference) = unsafe {
        let function =
            Object::borrow(py, (api.PyDict_GetItemString)(names, c"__getitem__".as_ptr()))?;
        let function = function.is_exactly(api.PyFunction_Type).then(|| function.to_owned())?;
        let reference =
            Owned::new(py, (api.PyWeakref_NewRef)(function.0.raw(), std::ptr::null_mut()))?;
        (function, reference)
    };
    let mut methods = METHODS.try_lock()?;
    let Methods { references, next_version } = &mut *methods;
    // A function has one plain weak reference, so a known function gives a known address.
    if let Err(place) = references.binary_search(&reference.0.raw().addr()) {
        references.try_reserve(1).ok()?;
        references.insert(place, reference.into_raw().expose_provenance());
        if references.len().is_power_of_two() {
            references.retain(|&reference| keep_or_release(py, reference));
        }
    }
    set_version(function.0, Some(next_version));
    Some(())
}

fn keep_or_release(py: Python, reference: usize) -> bool {
    let alive = referent(py, reference).is_some();
    if !alive {
        // SAFETY: the reference is ours. It has no callback, so freeing it runs no Python code.
        drop(unsafe { Owned::new(py, reference as RawObject) });
    }
    alive
}

fn referent(py: Python, reference: usize) -> Option<Object> {
    // SAFETY: we own the weak reference. It gives a borrowed function, or `None` once that is gone.
    let object =
        unsafe { Object::borrow(py, (py.api().PyWeakref_GetObject)(reference as RawObject)) };
    object.filter(|object| object.is_exactly(py.api().PyFunction_Type))
}

fn set_version(function: Object, counter: Option<&mut u32>) {
    let version = counter.filter(|next| **next > LOWEST_VERSION).map_or(0, |next| {
        *next -= 1;
        *next
    });
    if let Some(inlining) = function.py.layout().inlining {
        // SAFETY: it is a function, and the layout says so.
        unsafe { function.place::<u32>(inlining.function_version).write(version) }
    }
}
