//! One frame of a stack, classified from the symbol and the binary that perf reports for it.

use protocol::files::FileKind;
use protocol::names::{self, MARKER_FILE, Marker};

use crate::text::printable;

/// The interpreter's function that runs bytecode.
pub const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
/// What perf prints for a symbol or a binary that it does not know.
pub const UNKNOWN: &str = "[unknown]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Python,
    Native,
    Kernel,
    /// The thread's name, which is put at the root of a stack that has no Python frame.
    Thread,
    /// A label such as `[native code]`, which stands for all the hidden frames of one kind.
    Category,
}

/// Its strings have been made safe to show by [`printable`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub kind: Kind,
    pub name: String,
    /// The source file of a Python frame, or the binary of a native one.
    pub file: String,
    pub line: Option<u32>,
}

impl Frame {
    pub fn new(symbol: &[u8], binary: &[u8], in_kernel: bool) -> Self {
        let (symbol, binary) = (printable(symbol), printable(binary));
        // A C++ namespace can be called `py` too.
        if let Some((name, file, line)) =
            names::parse(&symbol).filter(|_| holds_trampolines(&binary))
        {
            return Self { kind: Kind::Python, name: name.into(), file: file.into(), line };
        }
        let kind = if in_kernel { Kind::Kernel } else { Kind::Native };
        // Remove the version from a symbol such as memcpy@@GLIBC_2.14.
        let name = symbol.split("@@").next().filter(|name| !name.is_empty()).unwrap_or(UNKNOWN);
        Self { kind, name: name.into(), file: binary, line: None }
    }

    pub fn thread(name: &[u8]) -> Self {
        Self { kind: Kind::Thread, name: printable(name), file: String::new(), line: None }
    }

    /// The label for a sample that has only this frame, when only Python frames are shown.
    pub fn category(&self) -> Self {
        let name = match self.kind {
            Kind::Kernel => "[kernel code]",
            _ if self.is_evaluator() => "[bytecode with no Python name]",
            _ => "[native code]",
        };
        Self { kind: Kind::Category, name: name.into(), file: String::new(), line: None }
    }

    /// Whether this is the interpreter's own evaluator, or a part that the compiler has split from it.
    pub fn is_evaluator(&self) -> bool {
        self.name.starts_with(EVALUATOR)
    }

    pub fn is_python(&self) -> bool {
        self.kind == Kind::Python
    }

    pub fn is_marker(&self, marker: Marker) -> bool {
        self.is_python() && self.file == MARKER_FILE && self.name == marker.qualname()
    }

    /// Whether this is a trampoline whose name perf could not read.
    pub fn is_nameless_trampoline(&self) -> bool {
        self.kind == Kind::Native && self.name == UNKNOWN && holds_trampolines(&self.file)
    }

    pub fn file_name(&self) -> &str {
        file_name(&self.file)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(" (deleted)")
}

fn holds_trampolines(binary: &str) -> bool {
    FileKind::parse(file_name(binary)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(symbol: &str, binary: &str) -> (Kind, String, String, Option<u32>) {
        let frame = Frame::new(symbol.as_bytes(), binary.as_bytes(), false);
        (frame.kind, frame.name, frame.file, frame.line)
    }

    #[test]
    fn a_python_name_has_a_file_and_perhaps_a_line() {
        let python = |file: &str, line| (Kind::Python, "A.b".into(), file.into(), line);
        assert_eq!(parts("py::A.b:/x:y/z.py", "/tmp/perf-1.map"), python("/x:y/z.py", None));
        assert_eq!(parts("py::A.b:z.py:12", "/t/perftramp-1-aB.so"), python("z.py", Some(12)));
        assert_eq!(parts("py::A.b:z:+1", "/tmp/jitted-1-2.so"), python("z:+1", None));
    }

    #[test]
    fn a_namespace_called_py_is_native() {
        assert_eq!(parts("py::cast::load", "/lib/binding.so").0, Kind::Native);
    }
}
