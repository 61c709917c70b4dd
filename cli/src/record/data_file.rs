//! The perf.data of one run, and the files that its processes make. They go at the end, unless the
//! user wants them or the result could not be written from them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::output::{cannot_write, replaceable};
use crate::text::{quoted, tell};
use crate::{leftovers, perf};

pub struct DataFile {
    pub path: PathBuf,
    /// The processes that we started, and their descendants.
    pub processes: BTreeSet<u32>,
    /// Where the user wants the recording.
    home: Option<PathBuf>,
    folder: TempDir,
}

impl DataFile {
    pub fn new(keep_as: Option<&Path>) -> Result<Self> {
        let home = keep_as
            .map(|it| replaceable(it).map_err(|error| cannot_write(it, error)))
            .transpose()?;
        let mut builder = tempfile::Builder::new();
        let folder = match home.as_deref().and_then(Path::parent) {
            Some(parent) => builder.prefix(".perftramp-").tempdir_in(parent),
            None => builder.prefix("perftramp-recording-").tempdir(),
        };
        let folder = folder.map_err(perf::no_scratch)?;
        Ok(Self { path: folder.path().join("perf.data"), processes: BTreeSet::new(), home, folder })
    }

    /// The recording is whole, and has samples.
    pub fn accept(&mut self) -> Result<()> {
        if let Some(home) = &self.home {
            fs::rename(&self.path, home).map_err(|error| cannot_write(home, error))?;
            self.path.clone_from(home);
            self.processes.clear();
        }
        Ok(())
    }

    pub fn rescue(&mut self) {
        self.folder.disable_cleanup(self.path.starts_with(self.folder.path()));
        self.processes.clear();
        tell(format_args!(
            "the recording is kept; read it with `perftramp report {}`",
            quoted(&self.path)
        ));
    }
}

impl Drop for DataFile {
    fn drop(&mut self) {
        leftovers::remove(|pid| self.processes.contains(&pid));
    }
}
