//! Finding the files that callgrind and the runtime have written for each program.
//!
//! Both name their files by the process id. So after an `exec` the new program would overwrite those of the old
//! one, and its trampolines have the same addresses with other meanings. An [`ExecWatcher`] moves the old files
//! away while valgrind is still loading the new program.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use protocol::files::FileKind;

/// The name of callgrind's own files. It appends `.PID`, and also `.PART` to all but a process's last file.
pub const FILE_STEM: &str = "counts";

/// What one process has run from its start or an `exec`, until its end or the next `exec`.
pub struct Program {
    pub pid: u32,
    /// It is known only for a program that has called `exec`.
    pub parent: Option<u32>,
    pub counts: Vec<PathBuf>,
    /// There is none if it has called no Python function.
    pub jitdump: Option<PathBuf>,
}

pub struct ExecWatcher {
    inotify: Arc<Inotify>,
    watch: WatchDescriptor,
    thread: JoinHandle<Execs>,
}

pub struct Execs {
    /// The programs that an `exec` has ended, in that order.
    pub programs: Vec<Program>,
    /// Why the later ones have been missed, if they have.
    pub error: Option<io::Error>,
}

/// What the name of one of callgrind's files says.
struct CountsName {
    pid: u32,
    /// callgrind makes this file empty when it starts a program, and fills it when the process ends.
    is_last: bool,
}

impl CountsName {
    fn parse(name: &str) -> Option<Self> {
        let mut words = name.strip_prefix(FILE_STEM)?.strip_prefix('.')?.split('.');
        let pid = words.next()?.parse().ok()?;
        Some(Self { pid, is_last: words.next().is_none() })
    }
}

impl ExecWatcher {
    pub fn start(folder: &Path) -> io::Result<Self> {
        let inotify = Arc::new(Inotify::init(InitFlags::IN_CLOEXEC)?);
        let watch = inotify.add_watch(folder, AddWatchFlags::IN_CLOSE_WRITE)?;

        let (events, folder) = (Arc::clone(&inotify), folder.to_owned());
        let thread = thread::spawn(move || {
            let mut programs = Vec::new();
            let error = move_files_after_each_exec(&events, &folder, &mut programs).err();
            Execs { programs, error }
        });
        Ok(Self { inotify, watch, thread })
    }

    pub fn finish(self) -> Execs {
        // If the folder has been removed, the watch has gone with it.
        _ = self.inotify.rm_watch(self.watch);
        self.thread.join().expect("the watcher does not panic")
    }
}

/// This returns when the watch has been removed.
fn move_files_after_each_exec(
    inotify: &Inotify,
    folder: &Path,
    ended: &mut Vec<Program>,
) -> io::Result<()> {
    // For each process, the names of the files that its current program has finished.
    let mut written = HashMap::<u32, Vec<String>>::new();
    loop {
        let events = match inotify.read_events() {
            Err(Errno::EINTR) => continue,
            events => events?,
        };
        for event in events {
            if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                return Ok(());
            }
            if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                let message = "the queue of file events overflowed; try a less busy machine";
                return Err(io::Error::other(message));
            }
            let name = event.name.unwrap_or_default().to_string_lossy().into_owned();
            let Some(CountsName { pid, is_last }) = CountsName::parse(&name) else { continue };

            if !is_last {
                written.entry(pid).or_default().push(name);
            } else if let Some(names) = written.remove(&pid)
                && fs::metadata(folder.join(name))?.len() == 0
            {
                let own_folder = folder.join(format!("program-{}", ended.len()));
                ended.push(move_files(pid, &names, folder, &own_folder)?);
            }
        }
    }
}

fn move_files(pid: u32, names: &[String], from: &Path, to: &Path) -> io::Result<Program> {
    fs::create_dir(to)?;
    let move_file = |name: &str| fs::rename(from.join(name), to.join(name)).map(|()| to.join(name));

    let counts = names.iter().map(|name| move_file(name)).collect::<io::Result<_>>()?;
    let jitdump = match move_file(&FileKind::JitDump.name(pid, "")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        moved => Some(moved?),
    };
    Ok(Program { pid, parent: remote_process::parent(pid), counts, jitdump })
}

/// The last program of each process.
pub fn left_in(folder: &Path) -> io::Result<Vec<Program>> {
    let mut counts = BTreeMap::<u32, Vec<PathBuf>>::new();
    let mut jitdumps = HashMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(CountsName { pid, .. }) = CountsName::parse(&name) {
            counts.entry(pid).or_default().push(entry.path());
        } else if let Some((FileKind::JitDump, pid)) = FileKind::parse(&name) {
            jitdumps.insert(pid, entry.path());
        }
    }

    let programs = counts.into_iter().map(|(pid, counts)| Program {
        pid,
        parent: None,
        counts,
        jitdump: jitdumps.remove(&pid),
    });
    Ok(programs.collect())
}
