//! Sending `__getitem__` through the hook on 3.11.0 to 3.11.3, which includes Debian 12.
//!
//! Those versions speed up a hot `object[key]` by running the Python method inline, even with a hook
//! set. They do so only if the function's version number fits 16 bits. That number is only ever compared
//! for equality, and zero means "not yet given". So while the hook is installed, we give each such
//! method a large number of its own. When the hook is uninstalled, we set that to zero again.
//!
//! Methods are found in the classes that exist at activation, and in each class body that runs later.

use parking_lot::Mutex;
use protocol::names::Text;

use super::layout::{SubscriptBypass, TYPE_DICT};
use super::object::Owned;
use super::{Code, Frame, Object, Python, RawObject};

/// The interpreter counts its own numbers up from 1; ours count down to here.
const LOWEST_VERSION: u32 = 1 << 31;

struct Methods {
    /// Weak references, by address.
    references: Vec<usize>,
    next_version: u32,
}

/// The versions that need this always have a GIL, so the lock is never waited for.
static METHODS: Mutex<Methods> =
    Mutex::new(Methods { references: Vec::new(), next_version: u32::MAX });

impl Python {
    /// `None` unless this very release needs what is here.
    pub(super) fn subscript_bypass(self) -> Option<SubscriptBypass> {
        self.layout().subscript_bypass.filter(|_| self.interpreter.getitem_bypasses_hook)
    }

    /// Finds the methods of all existing classes.
    pub fn find_getitem_methods(self) {
        if self.subscript_bypass().is_some() {
            self.for_each_class(|class| {
                // SAFETY: a class has a dict or null at that offset.
                unsafe { class.field(self.object_field(TYPE_DICT)) }.and_then(add_method_in);
            });
        }
    }

    /// Sets whether the known methods must go through the hook.
    pub fn send_getitem_through_hook(self, is_required: bool) {
        if let Some(mut methods) = METHODS.try_lock() {
            let Methods { references, next_version } = &mut *methods;
            for function in references.iter().filter_map(|&reference| referent(self, reference)) {
                set_version(function, is_required.then_some(&mut *next_version));
            }
        }
    }
}

impl Code {
    /// Whether this is a class body whose frame should go to [`Frame::find_new_getitem_method`].
    pub fn may_define_getitem(self) -> bool {
        let Some(bypass) = self.0.py.subscript_bypass() else { return false };
        // SAFETY: the layout gives this field of a code object.
        let names = unsafe { self.0.field(bypass.code_names) };
        let uses = |wanted: &[u8]| {
            let mut names = names.into_iter().flat_map(Object::items);
            names.any(|name| matches!(name.as_text(), Some(Text::Ascii(it)) if it == wanted))
        };
        !self.is_function() && uses(b"__getitem__") && uses(b"__qualname__")
    }
}

impl Frame {
    /// Call this when the frame has run.
    pub fn find_new_getitem_method(self) {
        let py = self.py;
        // SAFETY: the layout gives this field of a frame, which keeps the namespace alive.
        let namespace = py
            .subscript_bypass()
            .and_then(|it| unsafe { Object::borrow(py, self.read(it.frame_locals)) });
        py.without_side_effects(|| add_method_in(namespace?));
    }
}

fn add_method_in(namespace: Object) -> Option<()> {
    let (py, api) = (namespace.py, namespace.py.api());
    // SAFETY: the lookup returns a borrowed reference, or null also for what is not a dict. The
    // weak reference is a new reference or null.
    let (function, reference) = unsafe {
        let function = Object::borrow(
            py,
            (api.PyDict_GetItemString)(namespace.raw(), c"__getitem__".as_ptr()),
        )?;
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
        // SAFETY: `METHODS` owns the reference, and now drops it. It has no callback, so freeing it runs no Python code.
        drop(unsafe { Owned::new(py, reference as RawObject) });
    }
    alive
}

fn referent(py: Python, reference: usize) -> Option<Object> {
    // SAFETY: `METHODS` owns the weak reference. It gives a borrowed function, or `None` once that is gone.
    let object =
        unsafe { Object::borrow(py, (py.api().PyWeakref_GetObject)(reference as RawObject)) };
    object.filter(|object| object.is_exactly(py.api().PyFunction_Type))
}

fn set_version(function: Object, counter: Option<&mut u32>) {
    let version = counter.filter(|next| **next > LOWEST_VERSION).map_or(0, |next| {
        *next -= 1;
        *next
    });
    if let Some(bypass) = function.py.subscript_bypass() {
        // SAFETY: both callers have checked that it is a function, and the layout gives this field.
        unsafe { function.field_pointer::<u32>(bypass.function_version).write(version) }
    }
}
