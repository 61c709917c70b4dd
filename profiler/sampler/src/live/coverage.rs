//! Making each moment of a thread's CPU time count exactly once.
//!
//! A thread has an event on each CPU, and each takes its first sample only after a whole interval. So a short
//! thread may get none, and every thread ends with some time that no sample covers. On the other hand, a thread
//! that starts while the events are being opened can both inherit an event and get its own.

use std::collections::VecDeque;

use hashbrown::HashMap;
use perf_records::Record;

/// The two final counts of a thread that has two events are at most so many apart.
const REMEMBERED_ENDS: usize = 32;

pub struct Coverage {
    /// `None` unless the event is a clock. Only a clock gives final counts.
    period: Option<u64>,
    /// By thread, and then by CPU.
    threads: HashMap<u32, HashMap<usize, Sampled>>,
    /// For each CPU, the threads of its last final counts.
    last_ended: HashMap<usize, VecDeque<u32>>,
    /// The count of ended threads that is in no observation yet. It can be negative, because an old kernel
    /// lets related threads swap their events, and so one can get a sample for the other's time.
    balance: i64,
    total: u64,
}

struct Sampled {
    /// The event whose samples count.
    event: Option<u64>,
    weight: u64,
}

impl Coverage {
    pub fn new(period: Option<u64>) -> Self {
        Self { period, threads: HashMap::new(), last_ended: HashMap::new(), balance: 0, total: 0 }
    }

    /// The weight of all samples, duplicates included, and of all that [`end`](Self::end) has returned.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn follow(&mut self, record: &Record) {
        match record {
            // The id may have been an earlier thread's.
            Record::Fork { tid, .. } => _ = self.threads.remove(tid),
            // A thread's final counts come after this.
            Record::Exit { tid, .. } if self.period.is_none() => _ = self.threads.remove(tid),
            _ => {}
        }
    }

    /// Returns false for a duplicate.
    pub fn add_sample(&mut self, tid: u32, cpu: usize, event: Option<u64>, weight: u64) -> bool {
        self.total += weight;
        let on_cpus = self.threads.entry(tid).or_default();
        let sampled = on_cpus.entry(cpu).or_insert(Sampled { event, weight: 0 });
        if sampled.event != event {
            return false;
        }
        sampled.weight += weight;
        true
    }

    /// A thread's event has ended at `count`. Returns the time that no sample covers, whenever that has
    /// added up to a whole interval.
    pub fn end(&mut self, tid: u32, cpu: usize, count: u64) -> Option<u64> {
        let period = self.period?;
        let last_ended = self.last_ended.entry(cpu).or_default();
        if last_ended.contains(&tid) {
            return None;
        }
        last_ended.push_front(tid);
        last_ended.truncate(REMEMBERED_ENDS);

        let mut sampled = 0;
        if let Some(on_cpus) = self.threads.get_mut(&tid) {
            sampled = on_cpus.remove(&cpu).map_or(0, |counted| counted.weight);
            if on_cpus.is_empty() {
                self.threads.remove(&tid);
            }
        }

        // Whole intervals without a sample have other causes, such as time in the kernel that may not be sampled.
        let missing = count as i64 - sampled as i64;
        self.balance += missing.min((count % period) as i64);
        if self.balance < period as i64 {
            return None;
        }
        self.balance -= period as i64;
        self.total += period;
        Some(period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENT: Option<u64> = Some(1);

    #[test]
    fn the_time_of_threads_without_a_sample_adds_up() {
        let mut coverage = Coverage::new(Some(1000));
        let unsampled: u64 = (0..10).filter_map(|tid| coverage.end(tid, 0, 400)).sum();
        assert_eq!(unsampled, 4000);
    }

    #[test]
    fn a_sample_that_one_thread_got_for_the_time_of_another_is_not_counted_twice() {
        let mut coverage = Coverage::new(Some(1000));
        coverage.add_sample(1, 0, EVENT, 1000);
        let ended = [1, 2, 3].map(|tid| coverage.end(tid, 0, 500));
        assert_eq!(ended, [None; 3]);
        assert_eq!(coverage.end(4, 0, 500), Some(1000));
    }

    #[test]
    fn whole_intervals_in_the_kernel_are_not_taken_for_the_ends_of_threads() {
        let mut coverage = Coverage::new(Some(1000));
        coverage.add_sample(1, 0, EVENT, 1000);
        assert_eq!(coverage.end(1, 0, 9_100), None);
    }

    #[test]
    fn only_one_of_a_threads_two_events_counts() {
        let mut coverage = Coverage::new(Some(1000));
        assert!(coverage.add_sample(1, 0, Some(1), 1000));
        assert!(!coverage.add_sample(1, 0, Some(2), 1000));
        assert!(coverage.add_sample(1, 1, Some(3), 1000));

        for _ in 0..2 {
            assert_eq!([coverage.end(1, 0, 1600), coverage.end(2, 0, 300)], [None; 2]);
        }
        assert_eq!(coverage.end(3, 0, 100), Some(1000));
    }
}
