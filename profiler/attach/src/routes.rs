//! Choosing the thread to stop, and the route by which it gets a request served. The sender looks at the
//! threads in rounds, and the less desirable choices become available in later rounds.
//!
//! | Route | Thread | What the thread does |
//! |---|---|---|
//! | pending call | the main thread, at any instruction | It calls `Py_AddPendingCall`, and later serves the request between two bytecodes. |
//! | direct | the only thread, while it sleeps | It takes the GIL, serves the request, and continues its sleep. |
//! | helper thread | any thread that holds no lock of the C library | It starts a thread, which waits for the GIL and serves the request. |

use crate::arch::Route;
use crate::mailbox_layout::HelperThread;

/// From this round on, a helper thread is started although a pending call may still work, and any thread but a
/// sleeping main thread may be stopped.
const ROUND_FOR_MORE_THREADS: usize = 20;
/// From this round on, a sleeping main thread may be stopped although there are other threads. And where a
/// pending call may never run, a running main thread may start the helper thread.
pub const ROUND_FOR_LAST_RESORT: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ThreadState {
    Running,
    /// It waits for an event, and was in the same call in the round before.
    Asleep,
    /// It waits for an event, perhaps only for a moment.
    BrieflyAsleep,
    /// It waits for the GIL, a mutex, or a lock of the C library.
    WaitingForLock,
    /// It is blocked in a transfer that a detour can complete, and has been seen to make progress.
    Transferring,
    /// It is blocked in any other call that a stop could change. It is never stopped.
    Uninterruptible,
}

/// What the threads are doing in one round.
pub struct Round {
    pub number: usize,
    pub main_thread: u32,
    pub threads: Vec<(u32, ThreadState)>,
    /// False if the main thread can run Python code for ever without serving a pending call.
    pub can_rely_on_pending_call: bool,
}

impl Round {
    pub fn state_of(&self, thread: u32) -> Option<ThreadState> {
        self.threads.iter().find(|&&(id, _)| id == thread).map(|&(_, state)| state)
    }

    /// Any thread can call `mmap`, wherever it is.
    pub fn thread_to_map_mailbox(&self) -> Option<u32> {
        self.take_turns(|thread, state| match state {
            ThreadState::Running | ThreadState::WaitingForLock => true,
            ThreadState::Asleep | ThreadState::BrieflyAsleep => {
                thread != self.main_thread
                    || self.is_alone()
                    || self.number >= ROUND_FOR_LAST_RESORT
            }
            ThreadState::Transferring => self.number >= ROUND_FOR_MORE_THREADS,
            ThreadState::Uninterruptible => false,
        })
    }

    pub fn choose_route(
        &self,
        helper: HelperThread,
        has_pending_call: bool,
    ) -> Option<(u32, Route)> {
        let main = self.state_of(self.main_thread);
        let is_late = self.number >= ROUND_FOR_MORE_THREADS;
        // The first round cannot tell which threads are asleep.
        if self.number == 0 {
            return None;
        } else if helper == HelperThread::Waiting {
            // Native code can serve pending calls without ever releasing the GIL to the helper thread.
            let can_queue = main == Some(ThreadState::Running) && !has_pending_call;
            return can_queue.then_some((self.main_thread, Route::PendingCall));
        } else if let [(thread, ThreadState::Asleep)] = self.threads[..] {
            return Some((thread, Route::Direct));
        } else if helper == HelperThread::NotAllowed && main == Some(ThreadState::Asleep) {
            return Some((self.main_thread, Route::Direct));
        }
        let can_use_main = match main {
            Some(ThreadState::Running | ThreadState::WaitingForLock) => true,
            Some(ThreadState::BrieflyAsleep) => self.is_alone(),
            Some(ThreadState::Transferring) => is_late,
            _ => false,
        };

        // The pending call keeps every other round, since the attempt to queue it can fail each time.
        if self.number % 2 == 1
            && helper == HelperThread::Absent
            && let Some(thread) = self.thread_to_try_besides_pending_call()
        {
            return Some((thread, Route::HelperThread));
        }
        if can_use_main && !has_pending_call {
            return Some((self.main_thread, Route::PendingCall));
        }

        let is_only_main = self.is_alone() && main.is_some();
        if is_only_main || (can_use_main && !is_late) || helper != HelperThread::Absent {
            return None;
        }
        let can_stop_running = is_late || self.other_sleeping_thread().is_none();
        let thread = self.take_turns(|thread, state| match state {
            ThreadState::Asleep | ThreadState::BrieflyAsleep if thread == self.main_thread => {
                self.number >= ROUND_FOR_LAST_RESORT
            }
            _ if thread == self.main_thread => false,
            ThreadState::Asleep => true,
            ThreadState::Running => can_stop_running,
            ThreadState::BrieflyAsleep | ThreadState::Transferring => is_late,
            ThreadState::WaitingForLock | ThreadState::Uninterruptible => false,
        });
        Some((thread?, Route::HelperThread))
    }

    fn thread_to_try_besides_pending_call(&self) -> Option<u32> {
        let needs_last_resort =
            !self.can_rely_on_pending_call && self.number >= ROUND_FOR_LAST_RESORT;
        if needs_last_resort && self.state_of(self.main_thread) == Some(ThreadState::Running) {
            Some(self.main_thread)
        } else if self.number >= ROUND_FOR_MORE_THREADS {
            self.other_sleeping_thread()
        } else {
            None
        }
    }

    fn other_sleeping_thread(&self) -> Option<u32> {
        for &(thread, state) in &self.threads {
            if thread != self.main_thread && state == ThreadState::Asleep {
                return Some(thread);
            }
        }
        None
    }

    fn is_alone(&self) -> bool {
        self.threads.len() == 1
    }

    /// Successive rounds try each usable thread in turn. Those that are not running come first, because
    /// stopping them delays no work.
    fn take_turns(&self, is_usable: impl Fn(u32, ThreadState) -> bool) -> Option<u32> {
        let mut usable: Vec<_> =
            self.threads.iter().filter(|&&(thread, state)| is_usable(thread, state)).collect();
        usable.sort_by_key(|(_, state)| *state == ThreadState::Running);
        usable.into_iter().cycle().nth(self.number).map(|&(thread, _)| thread)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleeping_thread_is_tried_if_no_pending_call_can_be_queued() {
        let route_in = |number| {
            let threads = vec![(1, ThreadState::Running), (2, ThreadState::Asleep)];
            let round = Round { number, main_thread: 1, threads, can_rely_on_pending_call: true };
            round.choose_route(HelperThread::Absent, false)
        };

        assert_eq!(route_in(1), Some((1, Route::PendingCall)));
        assert_eq!(route_in(ROUND_FOR_MORE_THREADS), Some((1, Route::PendingCall)));
        assert_eq!(route_in(ROUND_FOR_MORE_THREADS + 1), Some((2, Route::HelperThread)));
    }
}
