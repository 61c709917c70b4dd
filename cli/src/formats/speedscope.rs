//! speedscope's own format: one sampled profile for each thread, in time order.

use std::io::{self, Write};

use serde::Serialize;

use crate::profile::{FrameId, Kind, Profile, Thread};

/// speedscope recognises its own files by this URL.
const SCHEMA: &str = "https://www.speedscope.app/file-format-schema.json";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    #[serde(rename = "$schema")]
    schema: &'a str,
    name: &'a str,
    exporter: &'a str,
    active_profile_index: usize,
    shared: Shared<'a>,
    profiles: Vec<Sampled<'a>>,
}

#[derive(Serialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", tag = "type", rename = "sampled")]
struct Sampled<'a> {
    name: String,
    unit: &'a str,
    start_value: u64,
    end_value: u64,
    samples: Vec<&'a [FrameId]>,
    weights: Vec<u64>,
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let frames = profile.frames.iter().map(|labelled| Frame {
        name: labelled.label(),
        file: (!matches!(labelled.frame.kind, Kind::Thread | Kind::Category))
            .then_some(&labelled.frame.file),
        line: labelled.frame.line,
    });
    let profiles: Vec<_> = profile.threads.iter().map(|thread| sampled(profile, thread)).collect();
    let busiest = (0..profiles.len()).max_by_key(|&index| profiles[index].end_value);
    let file = File {
        schema: SCHEMA,
        name: &profile.title,
        exporter: concat!("perftramp@", env!("CARGO_PKG_VERSION")),
        active_profile_index: busiest.unwrap_or(0),
        shared: Shared { frames: frames.collect() },
        profiles,
    };
    Ok(serde_json::to_writer(out, &file)?)
}

fn sampled<'a>(profile: &'a Profile, thread: &Thread) -> Sampled<'a> {
    let runs = || thread.samples.chunk_by(|one, next| one.stack == next.stack);
    let weights: Vec<u64> = runs().map(|run| run.iter().map(|it| it.weight).sum()).collect();
    Sampled {
        name: format!("{} (process {}, thread {})", thread.name, thread.pid, thread.tid),
        unit: if profile.is_time() { "nanoseconds" } else { "none" },
        start_value: 0,
        end_value: weights.iter().sum(),
        samples: runs().map(|run| &*profile.stacks[run[0].stack].frames).collect(),
        weights,
    }
}
