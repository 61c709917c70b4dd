//! Dividing a thread's life into the time that it ran, waited for a CPU, and was blocked.
//!
//! The scheduler counts the first two exactly, and the third is the rest. So the totals are right however short
//! the waits are. Polls only decide which stack gets the time: each kind goes to the nearest stack at which the thread
//! is seen in that state, and so to each stack in proportion to the time spent there.
//!
//! On a busy machine, the rest holds two more things: a wait for a CPU that has not ended yet, and time that a
//! hypervisor has taken from the running thread. So it counts as blocked only up to the length of those intervals
//! between polls in which the thread can have been blocked.

use remote_process::Scheduling;

/// Nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub running: u64,
    pub ready: u64,
    pub blocked: u64,
}

/// What a poll has found out about a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seen {
    Blocked,
    /// It is runnable, but may have been blocked since the poll before.
    Runnable,
    RunnableThroughout,
}

pub struct ThreadClock {
    /// When the counting began, and the scheduler's totals then.
    start: u64,
    at_start: Scheduling,
    elapsed: u64,
    /// The totals since then, and the part of each that a stack has got.
    total: Times,
    attributed: Times,
    /// The time in which it has turned out to be in none of the three states.
    stolen: u64,
}

impl ThreadClock {
    pub fn new(start: u64, at_start: Scheduling) -> Self {
        Self {
            start,
            at_start,
            elapsed: 0,
            total: Times::default(),
            attributed: Times::default(),
            stolen: 0,
        }
    }

    /// `scheduling` and `seen` must be from just after `time`. Without the scheduler's totals, all the time since the
    /// last update goes to the present state.
    pub fn update(&mut self, time: u64, scheduling: Option<Scheduling>, seen: Seen) {
        let interval = time.saturating_sub(self.start + self.elapsed);
        self.elapsed += interval;
        match scheduling {
            Some(now) => {
                self.total.running = now.running.saturating_sub(self.at_start.running);
                self.total.ready = now.ready.saturating_sub(self.at_start.ready);
            }
            None if seen == Seen::Blocked => {}
            None => self.total.running += interval,
        }

        self.start_early_enough();

        // The rest is an upper limit, so one that was lower before still holds for the time until then.
        let most_newly_blocked = if seen == Seen::RunnableThroughout { 0 } else { interval };
        self.total.blocked = self.rest().min(self.total.blocked + most_newly_blocked);
        // Only now are the scheduler's totals complete.
        if seen == Seen::Blocked {
            self.stolen += self.unexplained();
        }
    }

    /// A wait for a CPU that was under way at the start enters the totals whole. The counting then has to start as
    /// early as that wait did, or the thread's next blocked time would be shorter by the difference.
    fn start_early_enough(&mut self) {
        let excess = (self.total.running + self.total.ready).saturating_sub(self.elapsed);
        let shift = excess.min(self.start);
        self.start -= shift;
        self.elapsed += shift;
    }

    /// From the start of the counting to the last update.
    pub fn elapsed(&self) -> u64 {
        self.elapsed
    }

    fn rest(&self) -> u64 {
        self.elapsed.saturating_sub(self.total.running + self.total.ready + self.stolen)
    }

    fn unexplained(&self) -> u64 {
        self.rest() - self.total.blocked
    }

    /// The scheduler's last totals will never be read, so a wait for a CPU that they lack is added here.
    pub fn end(&mut self) {
        self.total.ready += self.unexplained();
    }

    /// The time that no stack has got yet.
    pub fn unattributed(&self) -> Times {
        let total = self.total;
        let attributed = self.attributed;
        Times {
            running: total.running.saturating_sub(attributed.running),
            ready: total.ready.saturating_sub(attributed.ready),
            blocked: total.blocked.saturating_sub(attributed.blocked),
        }
    }

    /// A thread that has been woken looks blocked until it gets a CPU. Returns how much of the last `most` of
    /// blocked time that was taken has turned out to be such a wait for a CPU.
    pub fn take_back_blocked(&mut self, most: u64) -> u64 {
        let excess = self.attributed.blocked.saturating_sub(self.total.blocked).min(most);
        self.attributed.blocked -= excess;
        excess
    }

    /// Takes all of one kind of time that no stack has got yet.
    pub fn take(&mut self, kind: fn(&mut Times) -> &mut u64) -> u64 {
        let unattributed = *kind(&mut self.unattributed());
        *kind(&mut self.attributed) += unattributed;
        unattributed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_that_no_poll_has_seen_go_to_the_next_one_that_is_seen() {
        let totals = |running, ready| Some(Scheduling { running, ready, turns: 1 });
        let mut clock = ThreadClock::new(1000, totals(50, 5).unwrap());
        clock.update(1100, totals(70, 15), Seen::Runnable);
        clock.update(1200, totals(90, 15), Seen::Blocked);
        assert_eq!(clock.take(|times| &mut times.blocked), 150);
        clock.update(1300, totals(90, 15), Seen::Blocked);
        assert_eq!(clock.unattributed(), Times { running: 40, ready: 10, blocked: 100 });
    }

    #[test]
    fn a_wait_for_a_cpu_after_waking_is_not_counted_twice() {
        let totals = |ready| Some(Scheduling { running: 0, ready, turns: 1 });
        let mut clock = ThreadClock::new(0, Scheduling::default());
        clock.update(100, totals(0), Seen::Blocked);
        let blocked = clock.take(|times| &mut times.blocked);
        clock.update(100, totals(30), Seen::Runnable);
        assert_eq!(
            (blocked - clock.take_back_blocked(blocked), clock.unattributed().ready),
            (70, 30)
        );
    }

    #[test]
    fn a_wait_that_ended_long_before_a_poll_is_not_lengthened_by_later_waits_for_a_cpu() {
        let totals = |running, ready| Some(Scheduling { running, ready, turns: 1 });
        let mut clock = ThreadClock::new(0, Scheduling::default());
        clock.update(490, totals(0, 0), Seen::Blocked);
        clock.update(560, totals(0, 0), Seen::Runnable);
        clock.update(570, totals(4, 66), Seen::RunnableThroughout);
        clock.update(620, totals(4, 66), Seen::RunnableThroughout);
        clock.end();
        assert_eq!(clock.unattributed(), Times { running: 4, ready: 116, blocked: 500 });
    }

    #[test]
    fn a_wait_for_a_cpu_from_before_the_start_does_not_shorten_a_later_wait() {
        let totals = |running, ready| Some(Scheduling { running, ready, turns: 1 });
        let mut clock = ThreadClock::new(1000, Scheduling::default());
        clock.update(1014, totals(4, 70), Seen::Runnable);
        clock.update(1020, totals(4, 70), Seen::Blocked);
        clock.update(1514, totals(4, 70), Seen::Blocked);
        assert_eq!(clock.unattributed().blocked, 500);
    }

    #[test]
    fn time_that_is_stolen_from_a_running_thread_does_not_go_to_its_next_wait() {
        let totals = |running| Some(Scheduling { running, ready: 0, turns: 1 });
        let mut clock = ThreadClock::new(0, Scheduling::default());
        clock.update(3000, totals(2750), Seen::RunnableThroughout);
        clock.update(3005, totals(2750), Seen::Blocked);
        clock.update(3500, totals(2750), Seen::Blocked);
        assert_eq!(clock.unattributed(), Times { running: 2750, ready: 0, blocked: 500 });
    }

    #[test]
    fn a_wait_for_a_cpu_before_the_threads_end_does_not_go_to_its_last_wait() {
        let totals = Some(Scheduling { running: 0, ready: 0, turns: 1 });
        let mut clock = ThreadClock::new(0, Scheduling::default());
        clock.update(495, totals, Seen::Blocked);
        clock.update(500, totals, Seen::Runnable);
        clock.update(570, totals, Seen::RunnableThroughout);
        clock.end();
        assert_eq!(clock.unattributed(), Times { running: 0, ready: 70, blocked: 500 });
    }
}
