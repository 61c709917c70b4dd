//! Making each moment of a thread's CPU time count exactly once.
//!
//! A thread has an event on each CPU, and each takes its first sample only after a whole interval. So a short
//! thread may get none, and every thread ends with some time that no sample covers. On the other hand, a thread
//! that starts while the events are being opened can both inherit an event and get its own.
//!
//! A thread's time is added up from its context switches. The kernel could report it at the thread's end
//! (`inherit_stat`), but kernels without commit c418d8b4d7a4 can leave that record out, and those with it write it from
//! any CPU, which can stall a ring.

use hashbrown::HashMap;
use perf_records::{Entry, Record, Switch, TimedEntry};

use super::Observation;

/// How far below zero the balance may go. The switches leave out a little of each thread's time, and without a limit,
/// threads that switch often would cancel the time of all later short ones.
const MOST_INTERVALS_BELOW_ZERO: i64 = 16;

pub struct Coverage {
    /// `None` unless the event is a clock.
    period: Option<u64>,
    threads: HashMap<u32, Thread>,
    /// The time of ended threads that is in no observation yet. It can be negative, because an old kernel
    /// lets related threads swap their events, and so one can get a sample for the other's time.
    balance: i64,
    total: u64,
}

#[derive(Default)]
struct Thread {
    /// Only then is all its time known.
    was_seen_to_start: bool,
    running_since: Option<u64>,
    on_cpus: HashMap<usize, OnCpu>,
}

/// What a thread has done on one CPU.
#[derive(Default)]
struct OnCpu {
    /// The event whose samples count, which is that of the first sample.
    event: Option<u64>,
    sampled: u64,
    ran: u64,
}

impl Thread {
    fn leave(&mut self, cpu: usize, time: u64) {
        if let Some(since) = self.running_since.take() {
            self.on_cpus.entry(cpu).or_default().ran += time.saturating_sub(since);
        }
    }
}

impl OnCpu {
    /// It is negative, by at most one interval, if the thread got a sample for another's time. It is at most the time
    /// after the last whole interval: whole intervals without a sample are lost, or in a kernel that may not be sampled.
    fn unsampled_time(&self, period: u64) -> i64 {
        let missing = self.ran as i64 - self.sampled as i64;
        missing.clamp(-(period as i64), (self.ran % period) as i64)
    }
}

impl Coverage {
    pub fn new(period: Option<u64>) -> Self {
        Self { period, threads: HashMap::new(), balance: 0, total: 0 }
    }

    /// The weight of all samples, duplicates included, and of all that [`follow`](Self::follow) has returned.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns false for a duplicate.
    pub fn add_sample(&mut self, tid: u32, cpu: usize, event: Option<u64>, weight: u64) -> bool {
        self.total += weight;
        let on_cpu = self.threads.entry(tid).or_default().on_cpus.entry(cpu).or_default();
        on_cpu.event = on_cpu.event.or(event);
        if on_cpu.event != event {
            return false;
        }
        on_cpu.sampled += weight;
        true
    }

    /// Returns the time of ended threads that no sample covers, whenever it has added up to whole intervals.
    pub fn follow(&mut self, timed: &TimedEntry) -> Vec<Observation> {
        let TimedEntry { time, cpu, .. } = *timed;
        match timed.entry {
            Entry::Record(Record::Fork { tid, .. }) => {
                self.threads.insert(tid, Thread { was_seen_to_start: true, ..Thread::default() });
            }
            Entry::Switch { tid, switch } => match (self.threads.get_mut(&tid), switch) {
                (Some(thread), Switch::In) => thread.running_since = Some(time),
                (Some(thread), Switch::Preempted | Switch::Blocked) => thread.leave(cpu, time),
                (None, _) => {}
            },
            Entry::Record(Record::Exit { pid, tid }) => {
                if let Some(mut thread) = self.threads.remove(&tid)
                    && thread.was_seen_to_start
                {
                    thread.leave(cpu, time);
                    return self.end(&thread, pid, time);
                }
            }
            Entry::Record(_) | Entry::LostSwitches(_) => {}
        }
        Vec::new()
    }

    fn end(&mut self, thread: &Thread, pid: u32, time: u64) -> Vec<Observation> {
        let Some(period) = self.period else { return Vec::new() };
        for on_cpu in thread.on_cpus.values() {
            self.balance += on_cpu.unsampled_time(period);
        }
        self.balance = self.balance.max(-MOST_INTERVALS_BELOW_ZERO * period as i64);

        let mut unsampled = Vec::new();
        while self.balance >= period as i64 {
            self.balance -= period as i64;
            self.total += period;
            unsampled.push(Observation::Unsampled { time, pid, weight: period });
        }
        unsampled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 1000;
    const EVENT: Option<u64> = Some(1);

    /// A recording in which one thread runs at a time.
    struct Recording {
        coverage: Coverage,
        time: u64,
        /// How many events each thread has on each CPU. Each of them writes every record.
        events: usize,
        unsampled: u64,
    }

    impl Recording {
        fn new() -> Self {
            Self { coverage: Coverage::new(Some(PERIOD)), time: 0, events: 1, unsampled: 0 }
        }

        fn write(&mut self, cpu: usize, entry: Entry) {
            let timed = TimedEntry { time: self.time, cpu, event: EVENT, entry };
            for _ in 0..self.events {
                self.unsampled += self.coverage.follow(&timed).len() as u64 * PERIOD;
            }
        }

        fn start(&mut self, tid: u32) {
            let fork = Record::Fork { pid: 1, tid, parent_pid: 1, parent_tid: 1 };
            self.write(0, Entry::Record(fork));
        }

        fn run(&mut self, tid: u32, cpu: usize, time: u64, samples: u64) {
            self.write(cpu, Entry::Switch { tid, switch: Switch::In });
            self.time += time;
            self.coverage.add_sample(tid, cpu, EVENT, samples * PERIOD);
        }

        fn sleep(&mut self, tid: u32, cpu: usize) {
            self.write(cpu, Entry::Switch { tid, switch: Switch::Blocked });
            self.time += 12_345;
        }

        fn exit(&mut self, tid: u32, cpu: usize) {
            self.write(cpu, Entry::Record(Record::Exit { pid: 1, tid }));
        }

        fn whole_thread(&mut self, tid: u32, time: u64, samples: u64) {
            self.start(tid);
            self.run(tid, 0, time, samples);
            self.exit(tid, 0);
        }
    }

    #[test]
    fn the_time_of_threads_without_a_sample_adds_up_once() {
        for events in [1, 2] {
            let mut recording = Recording { events, ..Recording::new() };
            for tid in [2, 3].repeat(5) {
                recording.whole_thread(tid, 400, 0);
            }
            assert_eq!(recording.unsampled, 4000);
        }
    }

    #[test]
    fn the_time_on_each_cpu_counts_and_waits_do_not() {
        let mut recording = Recording::new();
        recording.start(2);
        for cpu in [0, 1, 2, 3, 0, 1, 2, 3] {
            recording.run(2, cpu, 250, 0);
            recording.sleep(2, cpu);
        }
        recording.run(2, 0, 1000, 1);
        recording.exit(2, 0);
        assert_eq!((recording.unsampled, recording.coverage.balance), (2000, 0));
    }

    #[test]
    fn a_thread_that_is_older_than_the_recording_adds_nothing() {
        let mut recording = Recording::new();
        recording.run(1, 0, 1900, 1);
        recording.sleep(1, 0);
        recording.run(1, 0, 50, 0);
        recording.exit(1, 0);
        assert_eq!(recording.coverage.balance, 0);
    }

    #[test]
    fn a_sample_that_one_thread_got_for_the_time_of_another_is_not_counted_twice() {
        let mut recording = Recording::new();
        recording.whole_thread(2, 500, 1);
        recording.whole_thread(3, 500, 0);
        recording.whole_thread(4, 500, 0);
        assert_eq!(recording.unsampled, 0);
        recording.whole_thread(5, 500, 0);
        assert_eq!(recording.unsampled, 1000);
    }

    #[test]
    fn whole_intervals_in_the_kernel_are_not_taken_for_the_ends_of_threads() {
        let mut recording = Recording::new();
        recording.whole_thread(2, 9_100, 1);
        assert_eq!((recording.unsampled, recording.coverage.balance), (0, 100));
    }

    #[test]
    fn a_long_thread_with_more_samples_than_time_does_not_hide_later_threads() {
        let mut recording = Recording::new();
        recording.whole_thread(2, 80_000, 100);
        for tid in 3..13 {
            recording.whole_thread(tid, 500, 0);
        }
        assert_eq!(recording.unsampled, 4000);
    }

    #[test]
    fn many_such_threads_hide_only_a_few_intervals() {
        let mut recording = Recording::new();
        for _ in 0..1000 {
            recording.whole_thread(2, 80_000, 100);
        }
        for _ in 0..1000 {
            recording.whole_thread(3, 500, 0);
        }
        assert_eq!(recording.unsampled, 484_000);
    }

    #[test]
    fn only_one_of_a_threads_two_events_counts() {
        let mut coverage = Coverage::new(Some(PERIOD));
        assert!(coverage.add_sample(1, 0, Some(1), PERIOD));
        assert!(!coverage.add_sample(1, 0, Some(2), PERIOD));
        assert!(coverage.add_sample(1, 1, Some(3), PERIOD));
    }
}
