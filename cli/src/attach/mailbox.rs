//! The memory through which we talk to the stub in the process. It is mapped once, at an address that
//! later runs know, and stays, since a pending call that points to it can come at any later time.
//!
//! We write `wanted` last, and the stub acts only while that differs from `started`. So a request is
//! served once, however many routes it was sent by, and can be taken back until it has started.

use std::ffi::CStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::process::Process;
use super::target::{Functions, Target};

/// The library's entry point; see `runtime/src/c_api.rs`.
pub const SERVE: &str = "_perftramp_serve";
/// The kernel puts programs and mappings of its own choice far from here.
pub const ADDRESS: u64 = 0x6a5c_0e7f_0000;
const MAGIC: u64 = u64::from_le_bytes(*b"pftramp1");
pub const TEXT: usize = 4096;

#[repr(C)]
pub struct Layout {
    magic: u64,
    /// The serial numbers of requests.
    pub wanted: u64,
    pub started: u64,
    pub finished: u64,
    /// Whether a pending call of ours is in the interpreter's queue.
    pub queued: u64,
    /// The stub sets this when the function that we made a thread call has returned.
    pub returned: u64,
    /// The frame of the detour that is queueing it.
    pub frame: u64,
    /// Whether the process has more than one thread.
    pub has_threads: u64,
    /// The stub sets this when it has started a thread to serve the request.
    pub has_helper: u64,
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

pub struct Mailbox<'a>(&'a Process);

/// The address of a field.
macro_rules! at {
    ($field:ident) => {
        ADDRESS + offset_of!(Layout, $field) as u64
    };
}

pub const RETURNED: u64 = at!(returned);

impl<'a> Mailbox<'a> {
    /// `None` if it has not been mapped yet.
    pub fn find(process: &'a Process) -> Result<Option<Self>> {
        let end = ADDRESS + size_of::<Layout>() as u64;
        let mut mappings = process.mappings()?.into_iter().map(|it| it.addresses);
        let Some(found) = mappings.find(|it| it.start < end && ADDRESS < it.end) else {
            return Ok(None);
        };
        let mailbox = Self(process);
        let is_exact = found == (ADDRESS..end.next_multiple_of(super::x86_64::PAGE));
        ensure!(
            is_exact && [0, MAGIC].contains(&mailbox.get(at!(magic))?),
            "process {} uses the address {ADDRESS:#x}, which attaching needs; start it with \
             `perftramp run`",
            process.pid
        );
        mailbox.set(at!(magic), MAGIC).map(|()| Some(mailbox))
    }

    /// Asks for `request` to be served. The mailbox must not be busy.
    pub fn post(&self, target: &Target, library: &Path, request: &[u8]) -> Result<()> {
        let library = library.as_os_str().as_bytes();
        ensure!(
            library.len() < TEXT && request.len() < 2 * TEXT,
            "the PERFTRAMP_* variables or the library's path are too long; shorten them"
        );
        for (place, text) in
            [(at!(symbol), SERVE.as_bytes()), (at!(library), library), (at!(request), request)]
        {
            self.0.write(place, &[text, b"\0"].concat())?;
        }
        self.0.write(at!(functions), target.functions.as_bytes())?;
        [
            (at!(cannot_load), 0),
            (at!(has_threads), (self.0.threads().len() > 1).into()),
            (at!(has_helper), 0),
            (at!(serve), target.serve.unwrap_or(0)),
            (at!(wanted), self.get(at!(started))? + 1),
        ]
        .into_iter()
        .try_for_each(|(place, value)| self.set(place, value))
    }

    /// Takes back a request that has not started.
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

    pub fn has_helper(&self) -> Result<bool> {
        Ok(self.get(at!(has_helper))? != 0)
    }

    pub fn has_returned(&self) -> Result<bool> {
        Ok(self.get(RETURNED)? != 0)
    }

    pub fn expect_return(&self) -> Result<()> {
        self.set(RETURNED, 0)
    }

    /// For when the call that was to queue one has been abandoned.
    pub fn forget_queued(&self) -> Result<()> {
        self.set(at!(queued), 0)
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
        let mut bytes = [0; 8];
        self.0.read(address, &mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }

    fn set(&self, address: u64, value: u64) -> Result<()> {
        self.0.write(address, &value.to_ne_bytes())
    }
}
