//! One frame of a stack: what perf's symbol and file say it is.

use crate::leftovers;
use crate::text::printable;

/// The file of the frames that the runtime makes up when it reaches a limit.
const MARKER_FILE: &str = "<perftramp>";
pub const UNKNOWN: &str = "[unknown]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Python,
    Native,
    Kernel,
    /// Not code: the thread's name, at the root of a stack that has no Python frame.
    Thread,
}

/// Its text is printable: see [`printable`].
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
        if let Some(name) = symbol.strip_prefix("py::").filter(|_| holds_trampolines(&binary)) {
            let (name, place) = name.split_once(':').unwrap_or((name, ""));
            let numbered = place.rsplit_once(':').and_then(|(file, line)| {
                Some((file, line.parse().ok().filter(|it: &u32| it.to_string() == line)?))
            });
            let (file, line) = numbered.map_or((place, None), |(file, line)| (file, Some(line)));
            return Self { kind: Kind::Python, name: name.into(), file: file.into(), line };
        }
        let kind = if in_kernel { Kind::Kernel } else { Kind::Native };
        // Such as memcpy@@GLIBC_2.14.
        let name = symbol.split("@@").next().filter(|name| !name.is_empty()).unwrap_or(UNKNOWN);
        Self { kind, name: name.into(), file: binary, line: None }
    }

    pub fn thread(name: &[u8]) -> Self {
        Self { kind: Kind::Thread, name: printable(name), file: String::new(), line: None }
    }

    pub fn is_python(&self) -> bool {
        self.kind == Kind::Python
    }

    pub fn is_marker(&self, name: &str) -> bool {
        self.is_python() && self.file == MARKER_FILE && self.name == name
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
    leftovers::parse(file_name(binary)).is_some()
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
