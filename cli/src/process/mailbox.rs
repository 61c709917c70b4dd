//! The memory through which we talk to the stub in the process. It is mapped once, at an address that
//! later runs know, and stays, since a pending call that points to it can come at any later time.
//!
//! We write `wanted` last, and the stub acts only while that differs from `started`. So a request is
//! served once, however many routes it was sent by, and can be withdrawn until it has started.

use std::ffi::CStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::handle::Process;

/// The library's entry point; see `runtime/src/c_api.rs`.
pub const SERVE: &str = "_perftramp_serve";
/// The kernel puts programs and mappings of its own choice far from here.
pub const ADDRESS: u64 = 0x6a5c_0e7f_0000;
/// How the mailbox of every version of this program starts.
const MAGIC: [u8; 4] = *b"pftr";
pub const TEXT: usize = 4096;

/// The addresses of the functions that the stub calls.
#[repr(C)]
pub struct Functions {
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
    pub add_pending_call: u64,
    pub is_initialized: u64,
    pub this_thread_state: u64,
    pub gil_holder_state: u64,
    /// 3.6 makes the GIL only with its second Python thread, and no other thread may enter before.
    pub has_gil: u64,
    pub create_thread: u64,
    pub this_thread: u64,
    pub detach_thread: u64,
    pub take_gil: u64,
    pub release_gil: u64,
}

#[repr(C)]
pub struct Layout {
    /// [`MAGIC`], and a checksum of the stub that uses this mailbox.
    version: u64,
    /// The process that the request is for. A forked child inherits the rest, and must not act on it.
    pub owner: u64,
    /// The serial numbers of requests.
    pub wanted: u64,
    pub started: u64,
    pub finished: u64,
    /// Whether a pending call of ours is in the interpreter's queue.
    pub queued: u64,
    /// The stub sets this when the function that we made a thread call has returned.
    pub returned: u64,
    /// Whether the process has more than one thread.
    pub has_threads: u64,
    /// One of the values of [`Helper`].
    pub helper: u64,
    /// Whether names are enabled only for as long as `perftramp record` runs. The stub copies it from
    /// `wants_temporary` when a request changes something, so that a forked child inherits the truth.
    pub is_temporary: u64,
    pub wants_temporary: u64,
    /// Of `serve`, as an `int`.
    pub result: u64,
    /// If set, `reply` is the text of `dlerror`.
    pub cannot_load: u64,
    /// Zero if the stub is to load `library` and look `symbol` up.
    pub serve: u64,
    pub functions: Functions,
    pub symbol: [u8; 32],
    pub library: [u8; TEXT],
    pub request: [u8; 2 * TEXT],
    pub reply: [u8; TEXT],
}

/// The state of the thread that the stub starts to wait for the GIL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Helper {
    Absent,
    Waiting,
    /// `pthread_create` has failed.
    CannotStart,
    /// The interpreter has no GIL yet, so only its one thread may enter it.
    NotAllowed,
}

pub struct Request<'a> {
    pub words: &'a [u8],
    pub is_temporary: bool,
    /// The library's entry point, or else the path to load it from.
    pub serve: Option<u64>,
    pub library: &'a Path,
    pub functions: &'a Functions,
}

pub struct Mailbox<'a>(&'a Process);

/// The address of a field.
macro_rules! at {
    ($field:ident) => {
        ADDRESS + offset_of!(Layout, $field) as u64
    };
}

pub const RETURNED: u64 = at!(returned);

impl<'a> Mailbox<'a> {
    /// `None` if it has not been mapped yet. Call this before writing anything to the process: it fails
    /// if another version of this program has been there, whose stub may still be in use.
    pub fn find(process: &'a Process, stub: &[u8]) -> Result<Option<Self>> {
        let (pid, end) = (process.pid, ADDRESS + size_of::<Layout>() as u64);
        let mut mappings = process.mappings()?.into_iter().map(|it| it.addresses);
        let Some(found) = mappings.find(|it| it.start < end && ADDRESS < it.end) else {
            return Ok(None);
        };
        let (mailbox, mut checksum) = (Self(process), flate2::Crc::new());
        checksum.update(stub);
        let ours = u64::from(u32::from_le_bytes(MAGIC)) | u64::from(checksum.sum()) << 32;
        let version = Some(&found)
            .filter(|it| it.start == ADDRESS)
            .and_then(|_| mailbox.get(at!(version)).ok());
        ensure!(
            version.is_none_or(|it| it == ours || !it.to_le_bytes().starts_with(&MAGIC)),
            "process {pid} was attached to by another version of perftramp; use that version, or \
             restart the process"
        );
        ensure!(
            version == Some(ours)
                || (version == Some(0) && found.end - end < 4096 && found.end >= end),
            "process {pid} uses the address {ADDRESS:#x}, which attaching needs; start it with \
             `perftramp run`"
        );
        mailbox.set(at!(version), ours)?;
        let owner = process.own_pid().into();
        if mailbox.get(at!(owner))? != owner {
            [at!(wanted), at!(started), at!(finished), at!(helper)]
                .into_iter()
                .try_for_each(|place| mailbox.set(place, 0))?;
            mailbox.set(at!(owner), owner)?;
        }
        Ok(Some(mailbox))
    }

    /// Asks for `request` to be served. The mailbox must not be busy.
    pub fn post(&self, request: &Request) -> Result<()> {
        let library = request.library.as_os_str().as_bytes();
        ensure!(
            library.len() < TEXT && request.words.len() < 2 * TEXT,
            "the PERFTRAMP_* variables or the library's path are too long; shorten them"
        );
        for (place, text) in [
            (at!(symbol), SERVE.as_bytes()),
            (at!(library), library),
            (at!(request), request.words),
        ] {
            self.0.write(place, &[text, b"\0"].concat())?;
        }
        let functions = std::ptr::from_ref(request.functions).cast();
        // SAFETY: `Functions` is made of whole words, with no padding.
        self.0.write(at!(functions), unsafe {
            std::slice::from_raw_parts(functions, size_of::<Functions>())
        })?;
        if self.helper()? != Helper::Waiting {
            self.forget_helper()?;
        }
        [
            (at!(cannot_load), 0),
            (at!(wants_temporary), request.is_temporary.into()),
            (at!(serve), request.serve.unwrap_or(0)),
            (at!(wanted), self.get(at!(started))? + 1),
        ]
        .into_iter()
        .try_for_each(|(place, value)| self.set(place, value))
    }

    /// Withdraws a request that has not started.
    pub fn withdraw(&self) -> Result<()> {
        self.set(at!(wanted), 0)
    }

    /// Whether a request is being served.
    pub fn is_busy(&self) -> Result<bool> {
        Ok(self.get(at!(finished))? != self.get(at!(started))?)
    }

    /// The number of requests that have been served.
    pub fn served(&self) -> Result<u64> {
        self.get(at!(finished))
    }

    pub fn is_queued(&self) -> Result<bool> {
        Ok(self.get(at!(queued))? != 0)
    }

    pub fn helper(&self) -> Result<Helper> {
        let (value, all) =
            (self.get(at!(helper))?, [Helper::Waiting, Helper::CannotStart, Helper::NotAllowed]);
        Ok(all.into_iter().find(|&it| it as u64 == value).unwrap_or(Helper::Absent))
    }

    pub fn forget_helper(&self) -> Result<()> {
        self.set(at!(helper), Helper::Absent as u64)
    }

    /// For an interpreter that may have been restarted, which empties its queue.
    pub fn forget_queued(&self) -> Result<()> {
        self.set(at!(queued), 0)
    }

    pub fn is_temporary(&self) -> Result<bool> {
        Ok(self.get(at!(is_temporary))? != 0)
    }

    pub fn make_permanent(&self) -> Result<()> {
        self.set(at!(is_temporary), 0)
    }

    pub fn has_returned(&self) -> Result<bool> {
        Ok(self.get(RETURNED)? != 0)
    }

    /// Call this while the thread is stopped, so that a thread that is alone cannot start another.
    pub fn prepare_call(&self, has_threads: bool) -> Result<()> {
        self.set(at!(has_threads), has_threads.into())?;
        self.set(RETURNED, 0)
    }

    /// The result and the text of the request that was served last.
    pub fn answer(&self) -> Result<(i32, String)> {
        let mut bytes = [0; TEXT];
        self.0.read(at!(reply), &mut bytes)?;
        let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy();
        Ok(match self.get(at!(cannot_load))? {
            0 => (self.get(at!(result))? as i32, text.into()),
            _ => (
                -1,
                format!("it cannot load the library: {text}; install a build that it can load"),
            ),
        })
    }

    fn get(&self, address: u64) -> Result<u64> {
        self.0.read_word(address)
    }

    fn set(&self, address: u64, value: u64) -> Result<()> {
        self.0.write(address, &value.to_ne_bytes())
    }
}
