//! The Firefox Profiler's processed format, with processes, threads and the time of each sample.

use std::io::{self, Write};
use std::time::SystemTime;

use fxprof_processed_profile as fx;
use hashbrown::HashMap;

use crate::profile::{Kind, Profile};

/// The nanoseconds between samples that the timeline assumes for an event that is not a clock.
const DEFAULT_INTERVAL: u64 = 1_000_000;

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let interval = fx::SamplingInterval::from_nanos(profile.interval.unwrap_or(DEFAULT_INTERVAL));
    let mut file = fx::Profile::new(&profile.title, SystemTime::now().into(), interval);
    file.set_symbolicated(true);
    let frames = frames(profile, &mut file);

    let first_times =
        profile.threads.iter().filter_map(|thread| Some(thread.samples.first()?.time));
    let start = first_times.min().unwrap_or(0);
    let at = |time: u64| fx::Timestamp::from_nanos_since_reference(time.saturating_sub(start));
    let mut processes = HashMap::new();
    for thread in &profile.threads {
        let began = at(thread.samples.first().map_or(0, |sample| sample.time));
        let process = *(processes.entry(thread.pid))
            .or_insert_with(|| file.add_process(&thread.name, thread.pid, began));
        let is_main = thread.pid == thread.tid;
        if is_main {
            file.set_process_name(process, &thread.name);
        }
        let handle = file.add_thread(process, thread.tid, began, is_main);
        file.set_thread_name(handle, &thread.name);
        let mut stacks = HashMap::new();
        for sample in &thread.samples {
            let stack = *stacks.entry(sample.stack).or_insert_with(|| {
                let ids = profile.stacks[sample.stack].frames.iter();
                file.intern_stack_frames(handle, ids.map(|&id| frames[id].clone()))
            });
            let cpu = fx::CpuDelta::from_nanos(if profile.is_time() { sample.weight } else { 0 });
            let weight = profile.count(sample.weight).try_into().unwrap_or(i32::MAX);
            file.add_sample(handle, at(sample.time), stack, cpu, weight);
        }
    }
    Ok(serde_json::to_writer(out, &file)?)
}

fn frames(profile: &Profile, file: &mut fx::Profile) -> Vec<fx::FrameInfo> {
    let python = file.add_category("Python", fx::CategoryColor::Blue);
    let native = file.add_category("Native", fx::CategoryColor::Yellow);
    let kernel = file.add_category("Kernel", fx::CategoryColor::Red);
    let frames = profile.frames.iter().map(|shown| {
        // With this flag, the profiler's filter for JavaScript frames shows only the Python ones.
        let (category, flags) = match shown.frame.kind {
            Kind::Python => (python, fx::FrameFlags::IS_JS),
            Kind::Native => (native, fx::FrameFlags::empty()),
            Kind::Kernel => (kernel, fx::FrameFlags::empty()),
            Kind::Thread | Kind::Category => (fx::CategoryHandle::OTHER, fx::FrameFlags::empty()),
        };
        let frame = fx::Frame::Label(file.intern_string(&shown.label()));
        fx::FrameInfo { frame, category_pair: category.into(), flags }
    });
    frames.collect()
}
