//! Turning one process's raw graph into one of Python and C functions.
//!
//! Every Python call goes through the same few C functions, which join all callers and callees into one
//! cycle. callgrind skips those that we know by name. It also keeps functions apart by their nearest
//! callers, as `function'caller'caller...`, which tells us on whose behalf each of the rest ran.
//!
//! A *bridge* is a C function on the way from one Python function, its *owner*, to another. One that is
//! mere plumbing becomes part of its owner. Any other stays, once for each owner: `builtin_sum'total`.
//! One whose owner is out of sight is still kept apart from the calls of it that lead to no Python
//! function: `object_vacall'...`. All other functions lose their callers' names again. No cost is lost or counted twice.

use std::collections::{HashMap, HashSet};

use super::graph::{Function, Graph, Place, Use};
use super::trampolines::{PythonFunction, Trampolines};

/// How many callers callgrind tells functions apart by. Its time and memory grow with this.
pub const CALLERS: usize = 5;

/// How the names start of the evaluator, our hook, and the functions that only pass a call on.
pub const PLUMBING: &[&str] = &[
    "PyCFunction_Call",
    "PyEval_CallObjectWithKeywords",
    "PyEval_EvalCode",
    "PyEval_EvalFrame",
    "PyObject_Call",
    "PyObject_Vectorcall",
    "PyVectorcall_Call",
    "_PyCFunction_FastCall",
    "_PyEval_EvalCode",
    "_PyEval_EvalFrame",
    "_PyEval_Vector",
    "_PyFunction_FastCall",
    "_PyFunction_Vectorcall",
    "_PyMethodDef_RawFastCall",
    "_PyMethodDescr_FastCall",
    "_PyObject_Call",
    "_PyObject_FastCall",
    "_PyObject_MakeTpCall",
    "_PyObject_Vectorcall",
    "_PyVectorcall_Call",
    "call_function",
    "cfunction_call",
    "cfunction_vectorcall",
    "do_call_core",
    "fast_function",
    "function_call",
    "function_code_fastcall",
    "gen_iternext",
    "gen_send_ex",
    "method_call",
    "method_vectorcall",
    "perftramp::arch::",
];

/// Where KCachegrind groups Python functions by object.
const PYTHON_OBJECT: &[u8] = b"Python";

enum Role<'a> {
    Python(&'a PythonFunction),
    PartOf(&'a PythonFunction),
    BridgeOf(&'a PythonFunction),
    /// It leads to Python, and none of the callers that we know is a Python function.
    Bridge,
    Native,
}

/// Adds `raw` to `result`, and returns the number of Python functions that ran.
pub fn fold(raw: &Graph, trampolines: &Trampolines, result: &mut Graph) -> usize {
    let roles = roles(raw, trampolines);
    let own_name = |function| frames(raw, function).next().unwrap_or_default();
    let natives = roles.iter().filter(|(_, role)| matches!(role, Role::Native));
    let natives: HashSet<_> = natives.map(|(&it, _)| (it.object, own_name(it))).collect();
    let mut renamed = HashMap::new();
    for (&function, role) in &roles {
        let own = own_name(function);
        let [object, file] = [function.object, function.file].map(|text| raw.texts.get(text));
        let (object, file, name, line) = match role {
            Role::Python(it) | Role::PartOf(it) => {
                (PYTHON_OBJECT, &*it.file, it.name.clone(), Some(it.line))
            }
            Role::BridgeOf(owner) => (object, file, [own, owner.qualname()].join(&b'\''), None),
            Role::Bridge if natives.contains(&(function.object, own)) => {
                (object, file, [own, b"'..."].concat(), None)
            }
            Role::Bridge | Role::Native => (object, file, own.to_vec(), None),
        };
        let [object, file, name] = [object, file, &name].map(|text| result.texts.add(text));
        renamed.insert(function, (Function { object, file, name }, line));
    }
    for (&(place, spent), cost) in &raw.costs {
        let place = match renamed[&place.function] {
            (function, Some(line)) => Place { function, file: function.file, line },
            (function, None) => {
                Place { function, file: result.texts.add(raw.texts.get(place.file)), ..place }
            }
        };
        let spent = match spent {
            Use::Calls(callee, _) if matches!(roles[&callee], Role::PartOf(_)) => continue,
            Use::Calls(callee, entry) => {
                let (callee, line) = renamed[&callee];
                Use::Calls(callee, line.unwrap_or(entry))
            }
            Use::Own => Use::Own,
        };
        result.add(place, spent, cost.calls, &cost.events);
    }
    result.events.clone_from(&raw.events);
    roles.values().filter(|role| matches!(role, Role::Python(_))).count()
}

fn roles<'a>(raw: &Graph, trampolines: &'a Trampolines) -> HashMap<Function, Role<'a>> {
    let mut callers = HashMap::<Function, HashSet<Function>>::new();
    for &(place, spent) in raw.costs.keys() {
        callers.entry(place.function).or_default();
        if let Use::Calls(callee, _) = spent {
            callers.entry(callee).or_default().insert(place.function);
        }
    }
    // The nearest Python function, and how many calls away it is.
    let owner = |function| {
        let named = |frame| trampolines.get(&address(frame)?);
        frames(raw, function).enumerate().find_map(|(steps, frame)| Some((steps, named(frame)?)))
    };

    let mut waiting: Vec<_> =
        callers.keys().copied().filter(|&it| matches!(owner(it), Some((0, _)))).collect();
    let mut leading_to_python: HashSet<_> = waiting.iter().copied().collect();
    while let Some(function) = waiting.pop() {
        waiting.extend(callers[&function].iter().filter(|&&it| leading_to_python.insert(it)));
    }

    let interpreters: HashSet<_> = (callers.keys())
        .filter(|function| raw.texts.get(function.name).starts_with(b"PyObject_"))
        .map(|function| function.object)
        .collect();
    let is_plumbing = |function: Function| {
        let name = frames(raw, function).next().unwrap_or_default();
        // A stripped interpreter has names only for the functions that it exports.
        PLUMBING.iter().any(|start| name.starts_with(start.as_bytes()))
            || (address(name).is_some() && interpreters.contains(&function.object))
    };

    let mut roles: HashMap<_, _> = callers.keys().map(|&it| (it, Role::Native)).collect();
    roles.extend(leading_to_python.iter().map(|&it| (it, Role::Bridge)));
    let mut owned: Vec<_> =
        leading_to_python.into_iter().filter_map(|it| Some((owner(it)?, it))).collect();
    // Callers first, since only what its owner calls directly can be made a part of it.
    owned.sort_by_key(|&((steps, _), _)| steps);
    for ((steps, owner), function) in owned {
        let is_owner = |caller: &Function| {
            *caller == function || matches!(roles[caller], Role::Python(_) | Role::PartOf(_))
        };
        let role = match steps {
            0 => Role::Python(owner),
            _ if is_plumbing(function) && callers[&function].iter().all(is_owner) => {
                Role::PartOf(owner)
            }
            _ => Role::BridgeOf(owner),
        };
        roles.insert(function, role);
    }
    roles
}

/// The function's own name, and then its callers'.
fn frames(raw: &Graph, function: Function) -> impl Iterator<Item = &[u8]> {
    raw.texts.get(function.name).split(|&byte| byte == b'\'')
}

/// callgrind calls a function that has no name by its address.
fn address(name: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(name.strip_prefix(b"0x")?).ok()?, 16).ok()
}
