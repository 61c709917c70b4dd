//! What an extension module needs: its definition, arguments, results and exceptions.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use super::object::Owned;
use super::{Object, Python, RawObject, api};

const METH_VARARGS: c_int = 1;
const PYTHON_API_VERSION: c_int = 1013;

/// `PyMethodDef`.
#[repr(C)]
pub struct Method {
    name: *const c_char,
    function: Option<unsafe extern "C" fn(RawObject, RawObject) -> RawObject>,
    flags: c_int,
    doc: *const c_char,
}

impl Method {
    pub fn new(
        name: &'static CStr,
        function: unsafe extern "C" fn(RawObject, RawObject) -> RawObject,
    ) -> Self {
        Self { name: name.as_ptr(), function: Some(function), flags: METH_VARARGS, doc: null() }
    }
}

/// `PyModuleDef`.
#[repr(C)]
pub struct ModuleDefinition {
    base: [usize; 5],
    name: *const c_char,
    doc: *const c_char,
    size: isize,
    methods: *const Method,
    rest: [usize; 4],
}

impl ModuleDefinition {
    /// Makes the module. CPython keeps pointers to the definition for good, so it is leaked.
    pub fn create(py: Python, name: &'static CStr, mut methods: Vec<Method>) -> RawObject {
        methods.push(Method { name: null(), function: None, flags: 0, doc: null() });
        let methods = methods.leak().as_ptr();
        // The first word is the reference count.
        let definition = Self {
            base: [1, 0, 0, 0, 0],
            name: name.as_ptr(),
            doc: null(),
            size: 0,
            methods,
            rest: [0; 4],
        };
        // SAFETY: the definition is complete, and is never freed.
        unsafe {
            (py.api().PyModule_Create2)(
                Box::into_raw(Box::new(definition)).cast(),
                PYTHON_API_VERSION,
            )
        }
    }
}

/// Raises an exception, even on an interpreter that we do not support.
///
/// # Safety
/// The caller holds the GIL, and `class` is the symbol of an exception class.
pub unsafe fn raise(class: &CStr, message: String) {
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: both symbols have these types in every version.
    unsafe {
        let set = api::find::<unsafe extern "C" fn(RawObject, *const c_char)>(c"PyErr_SetString");
        if let (Some(set), Some(class)) = (set, api::find::<*const RawObject>(class)) {
            set(*class, message.as_ptr());
        }
    }
}

impl Object {
    /// Reads the arguments `(str, str or None, int[, str or None])`; `None` with an exception set if they
    /// are not.
    pub fn parse_options(&self) -> Option<(&str, Option<&str>, c_int, Option<&str>)> {
        let mut last = null::<c_char>();
        let (mut first, mut second, mut number) = (null::<c_char>(), null::<c_char>(), 0);
        // SAFETY: the variables match the format. The strings are UTF-8, and live as long as the tuple.
        unsafe {
            let parsed = (self.py.api().PyArg_ParseTuple)(
                self.raw(),
                c"szi|z".as_ptr(),
                &mut first,
                &mut second,
                &mut number,
                &mut last,
            );
            let text = |raw: *const c_char| {
                (!raw.is_null()).then(|| CStr::from_ptr(raw).to_str().unwrap_or_default())
            };
            (parsed != 0)
                .then(|| (text(first).unwrap_or_default(), text(second), number, text(last)))
        }
    }

    /// The items of an argument tuple, which keeps them alive during the call.
    pub fn arguments(self) -> impl Iterator<Item = Self> {
        self.items()
    }
}

/// A result that is to be returned to Python.
pub enum Value {
    None,
    Bool(bool),
    Count(usize),
    /// Text in the file system's encoding.
    Text(Vec<u8>),
    List(Vec<Value>),
    Dict(Vec<(&'static str, Value)>),
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into_bytes())
    }
}

impl From<PathBuf> for Value {
    fn from(path: PathBuf) -> Self {
        Self::Text(path.into_os_string().into_vec())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(values: Vec<T>) -> Self {
        Self::List(values.into_iter().map(Into::into).collect())
    }
}

impl Value {
    /// A new reference, or null with an exception set.
    pub fn into_raw(self, py: Python) -> RawObject {
        self.build(py).map_or(null_mut(), Owned::into_raw)
    }

    fn build(self, py: Python) -> Option<Owned> {
        let api = py.api();
        // SAFETY: each constructor returns a new reference or null, and the containers take their own.
        unsafe {
            let own = |raw| Owned::new(py, raw);
            match self {
                Self::None => {
                    (api.Py_IncRef)(api._Py_NoneStruct as RawObject);
                    own(api._Py_NoneStruct as RawObject)
                }
                Self::Bool(value) => own((api.PyBool_FromLong)(value.into())),
                Self::Count(value) => own((api.PyLong_FromSize_t)(value)),
                Self::Text(text) => own((api.PyUnicode_DecodeFSDefaultAndSize)(
                    text.as_ptr(),
                    text.len().cast_signed(),
                )),
                Self::List(values) => {
                    values.into_iter().try_fold(own((api.PyList_New)(0))?, |list, value| {
                        let value = value.build(py)?;
                        ((api.PyList_Append)(list.0.raw(), value.0.raw()) == 0).then_some(list)
                    })
                }
                Self::Dict(pairs) => {
                    pairs.into_iter().try_fold(own((api.PyDict_New)())?, |dict, (key, value)| {
                        let (key, value) =
                            (CString::new(key).unwrap_or_default(), value.build(py)?);
                        ((api.PyDict_SetItemString)(dict.0.raw(), key.as_ptr(), value.0.raw()) == 0)
                            .then_some(dict)
                    })
                }
            }
        }
    }
}
