//! pprof's format: a gzipped protocol buffer. The messages are the part of its `profile.proto` that
//! we fill in.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use crate::profile::Profile;

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, repeated, tag = "13")]
    comment: Vec<u64>,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut strings = IndexSet::from([String::new()]);
    let mut string = |text: &str| strings.insert_full(text.to_owned()).0 as u64;
    // Ids count from 1.
    let id = |index: usize| index as u64 + 1;

    let weight =
        if profile.is_time() { ("cpu", "nanoseconds") } else { (&*profile.event, "count") };
    let sample_type = [("samples", "count"), weight]
        .map(|(kind, unit)| ValueType { kind: string(kind), unit: string(unit) });
    let sample = profile.stacks.iter().map(|stack| Sample {
        location_id: stack.frames.iter().rev().map(|&frame| id(frame)).collect(),
        value: vec![stack.counts.samples, stack.counts.weight],
    });
    // pprof merges functions that have the same name, so the name includes the file.
    let mut functions = IndexSet::new();
    let location = profile.frames.iter().enumerate().map(|(index, shown)| {
        let function =
            functions.insert_full((string(&shown.function()), string(&shown.frame.file))).0;
        let line = Line { function_id: id(function), line: shown.frame.line.unwrap_or(0).into() };
        Location { id: id(index), mapping_id: 1, line: vec![line] }
    });
    let location = location.collect();
    let function = (functions.into_iter().enumerate()).map(|(index, (name, filename))| Function {
        id: id(index),
        name,
        filename,
    });
    let file = File {
        sample_type: sample_type.into(),
        sample: sample.collect(),
        // This keeps pprof from looking for a binary to read names from.
        mapping: vec![Mapping { id: 1, has_functions: true }],
        location,
        function: function.collect(),
        comment: vec![string(&profile.title)],
        string_table: strings.into_iter().collect(),
    };
    let mut zipped = GzEncoder::new(out, Compression::default());
    zipped.write_all(&file.encode_to_vec())?;
    zipped.finish().map(drop)
}
