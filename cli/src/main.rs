//! The `perftramp` command. It never links the runtime.

use clap::Parser;

/// Python names in Linux perf, for CPython 3.6-3.11
#[derive(Parser)]
#[command(name = "perftramp", version, arg_required_else_help = true)]
struct Arguments {}

fn main() {
    Arguments::parse();
}
