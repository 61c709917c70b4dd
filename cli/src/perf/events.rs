//! The events of a recording, as `perf evlist -v` describes them.

use std::path::Path;

use anyhow::{Result, ensure};

use super::Perf;
use super::data::damaged;
use crate::text::last_lines;

pub struct Event {
    pub name: String,
    /// What one sample stands for, unless it says otherwise.
    pub period: u64,
    /// The bytes of user stack in each sample, with `--call-graph dwarf`.
    pub stack_copy: Option<u64>,
    /// Whether it was recorded with `-k`, as a jitdump requires.
    pub has_clock: bool,
    /// Whether it is a tracepoint or a probe.
    is_traced: bool,
    sample_type: String,
}

impl Event {
    pub fn parse(line: &str) -> Option<Self> {
        let (name, attributes) = line.split_once(": ")?;
        let value = |key: &str| {
            let mut pairs = attributes.split(", ").filter_map(|pair| pair.split_once(": "));
            pairs.find(|(name, _)| *name == key).map(|(_, value)| value)
        };
        let number = |key| value(key)?.parse().ok();
        let period = match (number("sample_freq }"), value("freq")) {
            (Some(rate), Some(_)) if is_clock(name) => 1_000_000_000_u64.checked_div(rate),
            (_, Some(_)) => None,
            (period, None) => period,
        };
        Some(Self {
            name: name.to_owned(),
            period: period.unwrap_or(1).max(1),
            stack_copy: number("sample_stack_user"),
            has_clock: value("use_clockid").is_some(),
            is_traced: value("type").is_some_and(|it| it.split(' ').next() == Some("2")),
            sample_type: value("sample_type")?.to_owned(),
        })
    }

    /// Whether samples have `field`, such as `TIME`.
    pub fn has(&self, field: &str) -> bool {
        self.sample_type.split('|').any(|it| it == field)
    }

    /// Whether it counts things that a program does, and not time or the processor's work.
    pub fn is_trace_or_fault(&self) -> bool {
        self.is_traced || is_page_fault(&self.name)
    }

    /// perf adds such an event to collect mappings. It has no samples.
    pub fn is_dummy(&self) -> bool {
        self.name.starts_with("dummy")
    }

    /// Whether `name` means this event. A hybrid CPU has one of each event for each kind of core.
    pub fn is_called(&self, name: &str) -> bool {
        let own = without_core(&self.name);
        let rest = own.strip_prefix(without_core(name));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '/']))
    }
}

/// Each kind of core has its own PMU, such as `cpu_core`, `cpu_atom` and `cpu_lowpower`.
fn without_core(name: &str) -> &str {
    match name.split_once('/') {
        Some((pmu, event)) if pmu.starts_with("cpu_") => event,
        _ => name,
    }
}

/// Whether the event called `name` counts nanoseconds.
pub fn is_clock(name: &str) -> bool {
    name.starts_with("cpu-clock") || name.starts_with("task-clock")
}

pub fn is_page_fault(name: &str) -> bool {
    ["page-faults", "faults", "minor-faults"].iter().any(|it| name.starts_with(it))
}

pub fn list(perf: &Perf, data: &Path) -> Result<Vec<Event>> {
    let output = perf.command().args(["evlist", "-v", "--force", "-i"]).arg(data).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let events: Vec<_> = text.lines().filter_map(Event::parse).collect();
    ensure!(
        output.status.success() && !events.is_empty(),
        damaged(data, format_args!("perf cannot read it: {}", last_lines(&output.stderr)))
    );
    Ok(events)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_the_same_on_every_kind_of_core() {
        for pmu in ["cpu_core", "cpu_atom", "cpu_lowpower"] {
            let event =
                Event::parse(&format!("{pmu}/cycles/P: size: 136, sample_type: IP")).unwrap();
            assert!(event.is_called("cycles") && event.is_called("cpu_atom/cycles/P"), "{pmu}");
            assert!(!event.is_called("instructions"), "{pmu}");
        }
    }
}
