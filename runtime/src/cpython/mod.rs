//! The only place that knows CPython's versions, symbols and offsets. Everything here needs the GIL,
//! for which a [`Python`] stands.

mod api;
mod bytecode;
mod code;
mod collector;
mod exports;
mod frame;
mod generator;
pub mod host;
mod interpreter;
mod loops;
mod module;
mod note;
mod object;
mod qualname;
mod subscripts;
mod trial_frame;

use std::marker::PhantomData;
use std::sync::OnceLock;

pub use api::RawObject;
pub use code::Code;
pub use cpython_layout::{LAYOUTS, Layout};
use cpython_layout::{Support, Version, layout};
pub use frame::Frame;
pub use generator::Awaiter;
pub use interpreter::Evaluator;
pub use module::{Method, ModuleDefinition, Value};
pub use note::Note;
pub use object::Object;
pub use qualname::expect_unseen_code;

use crate::problem::Problem;

struct Loaded {
    api: api::Api,
    layout: &'static Layout,
    /// See `subscripts`.
    bypasses_subscripts: bool,
}

static LOADED: OnceLock<Loaded> = OnceLock::new();

/// A supported interpreter, whose GIL this thread holds.
#[derive(Clone, Copy)]
pub struct Python {
    loaded: &'static Loaded,
    not_send: PhantomData<*const ()>,
}

impl Python {
    /// Finds the interpreter in this process, and checks that we know its layout.
    ///
    /// # Safety
    /// The thread holds the GIL for as long as it uses the result.
    pub unsafe fn load() -> Result<Self, Problem> {
        let loaded = match LOADED.get() {
            Some(loaded) => loaded,
            None => {
                let (layout, version) = identify()?;
                let api = api::Api::load().map_err(|name| {
                    Problem::unsupported(format_args!("this interpreter does not export {name:?}"))
                })?;
                // We keep its addresses, so the host's `dlclose` must not unload it.
                crate::loaded::pin(api._PyEval_EvalFrameDefault as usize);
                let bypasses_subscripts = version.subscript_bypass_fixed_in().is_some();
                LOADED.get_or_init(|| Loaded { api, layout, bypasses_subscripts })
            }
        };
        Ok(Self { loaded, not_send: PhantomData })
    }

    /// The interpreter that [`Python::load`] found.
    ///
    /// # Safety
    /// As for `load`.
    pub unsafe fn loaded() -> Option<Self> {
        LOADED.get().map(|loaded| Self { loaded, not_send: PhantomData })
    }

    pub fn layout(self) -> &'static Layout {
        self.loaded.layout
    }

    fn api(self) -> &'static api::Api {
        &self.loaded.api
    }
}

fn identify() -> Result<(&'static Layout, Version), Problem> {
    let version = api::version().and_then(|text| Version::parse(&text.to_string_lossy()));
    let version = version.ok_or_else(|| Problem::unsupported("this process holds no CPython"))?;
    let Support::Hook(layout) = version.support() else {
        return Err(Problem::unsupported(format_args!("this is Python {version}")));
    };
    // Such a build has a longer object header, which moves every field.
    if api::exports(c"_Py_ForgetReference") {
        return Err(Problem::unsupported("this interpreter was built with Py_TRACE_REFS"));
    }
    Ok((layout, version))
}
