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

/// A new thread that still lived at its turn, and has ended before the next poll.
#[derive(Clone, Copy)]
pub struct ShortThread {
    /// Whether the poll has found out what it was doing.
    pub was_read: bool,
    /// The time that its own clock has counted.
    pub counted: u64,
}

impl NewThreads {
    /// The whole time that each of the `short` threads that were read stands for. Only a blocked one gets all of it,
    /// because the CPU time of threads is measured in other ways.
    pub fn time_of_each(&self, short: &[ShortThread], until_next_poll: u64) -> u64 {
        let listed = (self.missed + short.len()) as u64;
        let mut estimate = listed * (self.since_poll_before + until_next_poll) / 2;
        let mut read = 0;
        for thread in short {
            if thread.was_read {
                read += 1;
            } else {
                estimate = estimate.saturating_sub(thread.counted);
            }
        }
        estimate.checked_div(read).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: ShortThread = ShortThread { was_read: true, counted: 500 };
    const UNREAD: ShortThread = ShortThread { was_read: false, counted: 300 };

    fn time_of_each(missed: usize, short: &[ShortThread]) -> u64 {
        let new = NewThreads { since_poll_before: 800, missed, ..NewThreads::default() };
        new.time_of_each(short, 1200)
    }

    #[test]
    fn a_thread_that_one_poll_sees_counts_for_half_the_time_to_each_neighbour() {
        assert_eq!(time_of_each(0, &[READ]), 1000);
    }

    #[test]
    fn it_does_not_get_the_time_of_others_that_have_counted_less() {
        let briefly_running = ShortThread { was_read: true, counted: 50 };
        assert_eq!(time_of_each(0, &[READ, briefly_running]), 1000);
    }

    #[test]
    fn those_that_were_read_stand_for_the_missed_ones() {
        assert_eq!(time_of_each(50, &[READ; 10]), 6 * 1000);
    }

    #[test]
    fn the_time_of_a_thread_that_could_not_be_read_counts_once() {
        assert_eq!(time_of_each(0, &[READ, UNREAD]) + UNREAD.counted, 2 * 1000);
        assert_eq!(time_of_each(0, &[UNREAD]), 0);
    }
}
