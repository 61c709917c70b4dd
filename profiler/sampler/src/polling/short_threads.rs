//! Estimating the time of threads that live for less than the interval between two polls.
//!
//! Most of them start and end unseen, and those that one poll lists are a sample of them all. So each of these counts
//! for half the time to the polls before and after, however short its own life is. A poll takes time too, and some end
//! before their turn. Those that it has read stand for them as well.

use hashbrown::HashSet;

/// The threads that one poll was the first to list. All times are nanoseconds.
#[derive(Default)]
pub struct NewThreads {
    pub ids: HashSet<u32>,
    pub since_poll_before: u64,
    /// How many of them had ended before their turn.
    pub missed: usize,
}

/// One of the other new threads, which has ended before the next poll.
#[derive(Clone, Copy)]
pub struct ShortThread {
    /// Whether the poll has found out what it was doing.
    pub was_read: bool,
    /// The time that its own clock has counted.
    pub counted: u64,
}

impl NewThreads {
    /// The time that each of the `short` threads that were read gets in addition to what it has counted.
    pub fn time_to_add(&self, short: &[ShortThread], until_next_poll: u64) -> u64 {
        let listed = (self.missed + short.len()) as u64;
        let estimate = listed * (self.since_poll_before + until_next_poll) / 2;
        let counted = short.iter().map(|thread| thread.counted).sum();
        let read = short.iter().filter(|thread| thread.was_read).count() as u64;
        estimate.saturating_sub(counted).checked_div(read).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: ShortThread = ShortThread { was_read: true, counted: 300 };
    const UNREAD: ShortThread = ShortThread { was_read: false, counted: 300 };

    fn new_threads(listed: u32, missed: usize) -> NewThreads {
        NewThreads { ids: (0..listed).collect(), since_poll_before: 800, missed }
    }

    #[test]
    fn a_thread_that_one_poll_sees_counts_for_half_the_time_to_each_neighbour() {
        assert_eq!(new_threads(1, 0).time_to_add(&[READ], 1200), 1000 - 300);
    }

    #[test]
    fn only_the_short_threads_stand_for_the_missed_ones() {
        let added = new_threads(100, 50).time_to_add(&[READ; 10], 1200);
        assert_eq!(10 * (added + READ.counted), 60 * 1000);
    }

    #[test]
    fn the_time_of_a_thread_that_could_not_be_read_counts_once() {
        let added = new_threads(2, 0).time_to_add(&[READ, UNREAD], 1200);
        assert_eq!(added + READ.counted + UNREAD.counted, 2 * 1000);
        assert_eq!(new_threads(1, 0).time_to_add(&[UNREAD], 1200), 0);
    }
}
