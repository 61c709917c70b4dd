//! Making one profile of the kernel's samples and of what the polls find.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use profile::{Builder, Profile, Sample, State, Waiting};

use crate::callers::{Awaiters, NativePools};
use crate::polling::{PollDiagnostic, Poller, Settings};
use crate::scope::Scope;

/// A sample that may have [callers elsewhere](crate::callers) waits this long for the polls and samples after it.
const HOLDING_TIME: Duration = Duration::from_millis(300);
/// How often the poll of native calls is told that a process still has a busy pool.
const REQUEST_INTERVAL: Duration = Duration::from_millis(500);
const SHORTEST_CALL_INTERVAL: Duration = Duration::from_millis(2);
const CLEANING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Merger {
    pub builder: Builder,
    pub scope: Scope,
    /// `None` until polling starts.
    settings: Option<Settings>,
    pollers: Vec<Poller>,
    /// It starts with the first sample of a native pool.
    call_poller: Option<Poller>,
    requested_at: HashMap<u32, Instant>,
    awaiters: Awaiters,
    pools: NativePools,
    call_interval: Duration,
    /// With the time at which each has arrived.
    held: VecDeque<(Instant, Sample)>,
    cleaned_at: Instant,
    /// The samples from this time on are for the next part of the recording, and wait in `after_cut`.
    cut: u64,
    after_cut: Vec<Sample>,
}

impl Merger {
    pub fn new(builder: Builder) -> Self {
        let sampling_interval = Duration::from_nanos(builder.profile.about.interval.unwrap_or(0));
        let call_interval = sampling_interval.max(SHORTEST_CALL_INTERVAL);
        Self {
            builder,
            scope: Scope::default(),
            settings: None,
            pollers: Vec::new(),
            call_poller: None,
            requested_at: HashMap::new(),
            awaiters: Awaiters::default(),
            pools: NativePools::new(call_interval.as_nanos() as u64),
            call_interval,
            held: VecDeque::new(),
            cleaned_at: Instant::now(),
            cut: u64::MAX,
            after_cut: Vec::new(),
        }
    }

    /// Call this once the program runs.
    pub fn start_polling(&mut self, settings: Settings) {
        self.settings = Some(settings);
        self.pollers = Poller::start_all(settings, &self.builder.profile.about.folder);
    }

    /// Whether every wait from now on will be seen.
    pub fn is_ready(&self) -> bool {
        self.pollers.iter().all(Poller::has_polled)
    }

    /// Tells the polls of a new descendant.
    pub fn add_process(&self, pid: u32) {
        for poller in &self.pollers {
            poller.add_process(pid);
        }
    }

    /// For one of the kernel's samples, whose frames are in the builder's table.
    pub fn add(&mut self, sample: &mut Sample) {
        let Some(settings) = self.settings else { return self.add_complete(sample) };

        let frames = &self.builder.profile.frames;
        self.pools.add_sighting(sample, frames);
        let is_in_pool = settings.native_pools && NativePools::is_in_pool(sample, frames);
        if is_in_pool {
            self.watch_native_calls(sample.thread.pid, settings);
        }

        if is_in_pool || settings.waits {
            self.held.push_back((Instant::now(), sample.clone()));
        } else {
            self.add_complete(sample);
        }
    }

    fn add_complete(&mut self, sample: &mut Sample) {
        if self.scope.admit(sample, &mut self.builder.profile.frames) {
            self.add_admitted(sample);
        }
    }

    fn add_admitted(&mut self, sample: &mut Sample) {
        if sample.time < self.cut {
            self.builder.add(sample);
        } else {
            self.after_cut.push(sample.clone());
        }
    }

    /// From now on, the profile gets only the samples before `time`. Those that an earlier cut has kept out of it
    /// are added if they are before this one.
    pub fn cut_at(&mut self, time: u64) {
        self.cut = time;
        for mut sample in std::mem::take(&mut self.after_cut) {
            self.add_admitted(&mut sample);
        }
    }

    fn watch_native_calls(&mut self, pid: u32, settings: Settings) {
        if self.requested_at.get(&pid).is_some_and(|time| time.elapsed() < REQUEST_INTERVAL) {
            return;
        }
        self.requested_at.insert(pid, Instant::now());
        self.pools.watch(pid);

        let settings = Settings { interval: self.call_interval, ..settings };
        let poller = self.call_poller.get_or_insert_with(|| Poller::for_native_calls(settings));
        poller.add_process(pid);
    }

    /// Takes what the polls have found, and adds the samples that have waited long enough. Call it often.
    pub fn advance(&mut self) {
        self.add_held_for(HOLDING_TIME);
    }

    /// Brings the builder's profile up to date.
    pub fn flush(&mut self) {
        self.add_held_for(Duration::ZERO);
    }

    fn add_held_for(&mut self, time: Duration) {
        self.receive();
        while self.held.front().is_some_and(|(arrival, _)| arrival.elapsed() >= time) {
            let Some((_, mut sample)) = self.held.pop_front() else { break };
            let frames = &mut self.builder.profile.frames;
            if sample.state == State::Running && NativePools::is_in_pool(&sample, frames) {
                self.pools.apply(&mut sample, frames);
            }
            if !sample.thread.is_for_tasks() && sample.state != State::Waiting(Waiting::Idle) {
                self.awaiters.apply(&mut sample, frames);
            }
            self.add_complete(&mut sample);
        }

        if self.cleaned_at.elapsed() >= CLEANING_INTERVAL {
            self.cleaned_at = Instant::now();
            let now = perf_records::now();
            self.requested_at.retain(|_, time| time.elapsed() < CLEANING_INTERVAL);
            self.pools.forget_old(now, |pid| self.requested_at.contains_key(&pid));
            self.awaiters.forget_old(now);
        }
    }

    fn receive(&mut self) {
        let frames = &mut self.builder.profile.frames;
        for poller in self.pollers.iter_mut().chain(&mut self.call_poller) {
            let found = poller.take(frames);
            for sighting in found.sightings {
                self.awaiters.add(sighting, frames);
            }
            for (pid, time) in found.without_tasks {
                self.awaiters.add_time_without_tasks(pid, time);
            }
            for call in &found.calls {
                self.pools.add_sighting(call, frames);
            }
            self.held.extend(found.samples.into_iter().map(|sample| (Instant::now(), sample)));
        }
    }

    pub fn stop_polling(&mut self) {
        for poller in self.pollers.iter_mut().chain(&mut self.call_poller) {
            poller.stop();
        }
    }

    /// Adds what is not a sample to `profile`, which is the builder's or a copy of that. Returns what the polls have
    /// noticed.
    pub fn complete(&self, profile: &mut Profile) -> Vec<PollDiagnostic> {
        let mut diagnostics = Vec::new();
        for poller in &self.pollers {
            poller.add_totals_to(profile);
            diagnostics.extend(poller.diagnostics());
        }
        profile.about.has_tasks = profile.threads.iter().any(|thread| thread.is_for_tasks());
        if let Some(timeline) = &mut profile.timeline {
            timeline.sort_by_key(|sample| sample.time);
        }
        diagnostics
    }

    /// Forgets the samples and totals that are in the profile so far.
    pub fn clear(&mut self) {
        self.builder.clear();
        for poller in &self.pollers {
            poller.clear_totals();
        }
    }
}
