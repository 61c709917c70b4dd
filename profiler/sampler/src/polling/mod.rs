//! Sampling by reading `/proc` and the interpreter's memory, for what the kernel's samples cannot show: threads
//! that wait, and suspended tasks and greenlets. Where perf events are refused, it gives running threads too.
//!
//! The program is never paused. Each kind of poll has a thread of its own, which sends its samples to
//! the [`Poller`].

mod collected;
mod diagnostics;
mod idle;
mod kernel_time;
mod native_calls;
mod polled_thread;
mod processes;
mod short_threads;
mod tasks;
mod thread_clock;
mod threads;
mod wait_reader;
mod wakeups;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use log::debug;
use profile::{FrameId, Frames, Profile};

use self::collected::{Batch, Collected, Summary};
pub use self::collected::{Found, RunningTime, Settings};
pub use self::diagnostics::{PollDiagnostic, Subject};
use self::native_calls::NativeCallPoll;
use self::processes::{Poll, Processes};
use self::tasks::{TaskCounts, TaskPoll};
use self::threads::ThreadPoll;
pub use self::wait_reader::waiting_for;
use crate::scheduling;

pub struct Poller {
    collected: Arc<Mutex<Collected>>,
    /// This has a channel of its own, because a poll can hold the lock for a long time.
    batches: Receiver<Batch>,
    /// For each of the poll's frames, its id in the caller's table.
    frame_ids: Vec<FrameId>,
    has_polled: Arc<AtomicBool>,
    /// The channel takes the ids of processes. The thread ends when it is closed.
    running: Option<(Sender<u32>, JoinHandle<()>)>,
}

impl Poller {
    /// One for each kind of poll that `settings` need. In labels, files in `folder` get relative paths.
    pub fn start_all(settings: Settings, folder: &str) -> Vec<Self> {
        let mut pollers = Vec::new();
        let tasks = TaskCounts::default();
        if settings.waits {
            let tasks = tasks.clone();
            pollers.push(Self::start(settings, folder, || TaskPoll::new(tasks)));
        }
        if settings.waits || settings.running == RunningTime::NotSampled {
            pollers.push(Self::start(settings, folder, || ThreadPoll::new(tasks)));
        }
        pollers
    }

    /// It polls a process only for a while after each [`add_process`](Self::add_process).
    pub fn for_native_calls(settings: Settings) -> Self {
        Self::start(settings, "", NativeCallPoll::default)
    }

    fn start<P: Poll>(
        settings: Settings,
        folder: &str,
        make_poll: impl FnOnce() -> P + Send + 'static,
    ) -> Self {
        let collected = Arc::new(Mutex::new(Collected::new(folder)));
        let (pid_sender, pids) = mpsc::channel();
        let (batch_sender, batches) = mpsc::channel();

        let shared = Arc::clone(&collected);
        let has_polled = Arc::<AtomicBool>::default();
        let shared_has_polled = Arc::clone(&has_polled);
        let start = perf_records::now();
        let thread = thread::spawn(move || {
            // On a busy CPU, a poll would otherwise wait until the program's burst of work has ended.
            if let Err(error) = scheduling::ask_for_short_slice() {
                debug!("polling keeps the default time slice: {error}");
            }
            poll_until_stopped(
                Processes::new(make_poll(), settings, start),
                &shared,
                &batch_sender,
                &pids,
                &shared_has_polled,
            );
        });
        Self {
            collected,
            batches,
            frame_ids: Vec::new(),
            has_polled,
            running: Some((pid_sender, thread)),
        }
    }

    fn collected(&self) -> std::sync::MutexGuard<'_, Collected> {
        self.collected.lock().expect("no holder panics")
    }

    /// The first poll takes longest, because it finds the interpreter and loads its libraries.
    pub fn has_polled(&self) -> bool {
        self.has_polled.load(Relaxed)
    }

    pub fn add_process(&self, pid: u32) {
        if let Some((pids, _)) = &self.running {
            _ = pids.send(pid);
        }
    }

    pub fn stop(&mut self) {
        if let Some((pids, thread)) = self.running.take() {
            drop(pids);
            thread.join().expect("polling does not panic");
        }
    }

    /// What is new since the last call. Its frames are added to `frames`, which must be the same table each time.
    pub fn take(&mut self, frames: &mut Frames) -> Found {
        let mut found = Found::default();
        for batch in self.batches.try_iter() {
            batch.add_to(&mut found, &mut self.frame_ids, frames);
        }
        found
    }

    /// Adds the time in the kernel and the holders of the GIL to `profile`.
    pub fn add_totals_to(&self, profile: &mut Profile) {
        let summary = &self.collected().summary;
        summary.running.add_time_in_kernel(profile);
        profile.about.gil_holders.extend(summary.gil_holders.clone());
    }

    pub fn diagnostics(&self) -> Vec<PollDiagnostic> {
        self.collected().summary.diagnostics.clone()
    }

    /// Forgets the totals so far.
    pub fn clear_totals(&self) {
        let summary = &mut self.collected().summary;
        *summary =
            Summary { diagnostics: std::mem::take(&mut summary.diagnostics), ..Summary::default() };
    }
}

/// The work of a poll's thread. It ends when the sender of `pids` is dropped.
fn poll_until_stopped<P: Poll>(
    mut processes: Processes<P>,
    collected: &Mutex<Collected>,
    batches: &Sender<Batch>,
    pids: &Receiver<u32>,
    has_polled: &AtomicBool,
) {
    let lock = || collected.lock().expect("no holder panics");
    let send_batch = |collected: &mut Collected| {
        if let Some(batch) = collected.take_batch() {
            _ = batches.send(batch);
        }
    };

    let mut next_poll = Instant::now();
    loop {
        let pause = next_poll.saturating_duration_since(Instant::now());
        let message = if processes.has_work() {
            pids.recv_timeout(pause)
        } else {
            pids.recv().map_err(Into::into)
        };
        match message {
            Ok(pid) => processes.add(pid),
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                let mut collected = lock();
                next_poll = Instant::now() + processes.poll(&mut collected);
                send_batch(&mut collected);
                has_polled.store(true, Relaxed);
            }
        }
    }

    let mut collected = lock();
    processes.finish(&mut collected);
    send_batch(&mut collected);
}
