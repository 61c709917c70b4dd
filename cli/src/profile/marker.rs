//! The frames that the runtime makes up where it cannot give real ones.

pub struct Marker {
    pub name: &'static str,
    /// Why a stack has it, and what to do about that.
    pub explanation: &'static str,
}

pub const MARKERS: [Marker; 7] = [
    Marker { name: "<more callers>", explanation: "record with a higher PERFTRAMP_MAX_NODES" },
    Marker { name: "<too many names>", explanation: "record with a higher PERFTRAMP_MAX_NAMES" },
    Marker {
        name: "<unknown callers>",
        explanation: "the interpreter hid the code that threw an exception into a generator, and \
                      perftramp could not find it; enable names when the program starts, and leave \
                      it two free file descriptors",
    },
    Marker {
        name: "<calls past the extra stack>",
        explanation: "those calls were too deep for all the stack that perftramp may use; recurse \
                      less, or for a small stack raise threading.stack_size() or ulimit -s",
    },
    Marker {
        name: "<calls with no extra stack>",
        explanation: "those calls were past the first eighth of their thread's stack, and a library \
                      such as greenlet or a JVM rules out an extra one (perftramp.status() names \
                      it); raise threading.stack_size() or ulimit -s",
    },
    Marker {
        name: "<calls with no memory for stack>",
        explanation: "those calls were past the first eighth of their thread's stack, and an extra \
                      one could not be mapped; raise the memory limit (ulimit -v)",
    },
    Marker {
        name: "<calls on a foreign stack>",
        explanation: "native code ran those calls on a stack that is not their thread's own, where \
                      perftramp cannot tell how much room is left",
    },
];
