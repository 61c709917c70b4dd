//! The one way in which we own a file.
//!
//! The host may close our descriptor and reuse its number, lower its file size limit, or fill the disk,
//! and anyone may plant something at our path in `/tmp`. So every write first checks that the
//! descriptor is still our file and that the write cannot raise `SIGXFSZ`, and a write that falls short
//! is taken back. Nothing is followed, overwritten or waited on.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::descriptor::out_of_the_way;
use crate::limits::check_file_size;

#[derive(Debug)]
pub struct OwnedFile {
    /// Closed only while it is still ours.
    file: ManuallyDrop<File>,
    path: PathBuf,
    /// The device and the inode.
    identity: (u64, u64),
    appends: bool,
}

impl OwnedFile {
    /// Creates `perftramp-PID-RANDOM.EXTENSION` in `directory`.
    pub fn create_in(directory: &Path, extension: &str) -> io::Result<Self> {
        let prefix = format!("perftramp-{}-", std::process::id());
        // tempfile has thread-local state, which the C library must be able to allocate.
        if crate::allocator::ran_out() {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let made = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(extension)
            .make_in(directory, create)?;
        let (file, path) = made.keep()?;
        Self::adopt(file, path)
    }

    /// Creates `path`, or takes over this user's plain file there, and opens it for appending.
    /// `clean` may first rewrite a file that is not empty.
    pub fn claim(path: PathBuf, clean: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Self> {
        let file = match create(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // SAFETY: geteuid has no preconditions.
                let user = unsafe { libc::geteuid() };
                let file = open_existing(&path, |found| found.nlink() == 1 && found.uid() == user)?;
                if file.metadata()?.len() > 0 {
                    clean(&file)?;
                }
                file
            }
            created => created?,
        };
        let mut owned = Self::adopt(file, path)?;
        owned.appends = true;
        set_appending(&owned.file)?;
        Ok(owned)
    }

    fn adopt(file: File, path: PathBuf) -> io::Result<Self> {
        let identity = identity(&file.metadata()?);
        Ok(Self { file: ManuallyDrop::new(out_of_the_way(file)?), path, identity, appends: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file, for use straight after it was opened or written.
    pub fn file(&self) -> &File {
        &self.file
    }

    fn metadata_if_ours(&self) -> Option<Metadata> {
        self.file.metadata().ok().filter(|found| identity(found) == self.identity)
    }

    /// Makes sure that the descriptor is our file, reopening it if need be, and returns its length.
    fn check(&mut self) -> io::Result<u64> {
        let found = match self.metadata_if_ours() {
            Some(found) => found,
            None => {
                let file = out_of_the_way(open_existing(&self.path, |found| {
                    identity(found) == self.identity
                })?)?;
                if self.appends {
                    set_appending(&file)?;
                }
                self.file = ManuallyDrop::new(file);
                self.file.metadata()?
            }
        };
        if found.nlink() == 0 {
            return Err(io::Error::other(
                "it was deleted; call perftramp.activate() to write it again",
            ));
        }
        Ok(found.len())
    }

    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.check()?;
        check_file_size(offset + bytes.len() as u64)?;
        self.file.write_all_at(bytes, offset)
    }

    /// Extends a new file with zeros. Returns whether its blocks are reserved in such a way that a
    /// store to a mapping of it cannot raise `SIGBUS` on a full disk. File systems that copy on write,
    /// or that may lie over one, cannot promise that.
    pub fn extend_to(&mut self, length: u64) -> io::Result<bool> {
        check_file_size(length)?;
        let descriptor = self.file.as_raw_fd();
        // SAFETY: an all-zero statfs is valid, and fstatfs fills it in.
        let system = unsafe {
            let mut system: libc::statfs = std::mem::zeroed();
            libc::fstatfs(descriptor, &mut system);
            system.f_type
        };
        let in_place =
            [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC, libc::TMPFS_MAGIC].contains(&system);
        // SAFETY: fallocate takes plain values.
        if in_place && unsafe { libc::fallocate(descriptor, 0, 0, length.cast_signed()) } == 0 {
            return Ok(true);
        }
        self.file.set_len(length).map(|()| false)
    }

    /// Removes a file that turned out to be of no use.
    pub fn remove(self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// Appends everything or nothing.
impl Write for OwnedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.check()?;
        check_file_size(length + bytes.len() as u64)?;
        let written = self.file.write(bytes)?;
        if written == bytes.len() {
            return Ok(written);
        }
        // Unless another writer has added to it meanwhile, the torn record is the file's end.
        if self.file.metadata()?.len() == length + written as u64 {
            self.file.set_len(length)?;
        }
        Err(io::Error::from_raw_os_error(libc::ENOSPC))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for OwnedFile {
    fn drop(&mut self) {
        if self.metadata_if_ours().is_some() {
            // SAFETY: the descriptor is still ours, and is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) }
        }
    }
}

pub fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path)
}

/// Opens a plain file that `accept` takes. It looks before opening too, since merely opening a FIFO or
/// a device has effects.
fn open_existing(path: &Path, accept: impl Fn(&Metadata) -> bool) -> io::Result<File> {
    let check = |found: Metadata| match found.is_file() && accept(&found) {
        true => Ok(()),
        false => Err(io::Error::other(
            "a link, a special file or someone else's file is in the way; remove it",
        )),
    };
    check(path.symlink_metadata()?)?;
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).write(true).custom_flags(flags).open(path)?;
    check(file.metadata()?).map(|()| file)
}

fn set_appending(file: &File) -> io::Result<()> {
    // SAFETY: fcntl takes plain values here.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_APPEND) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
