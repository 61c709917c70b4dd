//! The perf.data of one run, and the files that its processes make. They go at the end, unless the
//! user wants them or the result could not be written from them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::leftovers::FilesOfRun;
use crate::output::{cannot_write, replaceable};
use crate::scratch;
use crate::text::{quoted, tell};

pub struct RecordingFile {
    pub path: PathBuf,
    /// The files of the processes that we started, and of their descendants.
    pub program_files: FilesOfRun,
    /// Where the user wants the recording.
    home: Option<PathBuf>,
    folder: TempDir,
}

impl RecordingFile {
    pub fn new(keep_as: Option<&Path>) -> Result<Self> {
        let home = keep_as
            .map(|it| replaceable(it).map_err(|error| cannot_write(it, error)))
            .transpose()?;
        let folder = match home.as_deref().and_then(Path::parent) {
            Some(parent) => scratch::folder_in(parent, ".perftramp-")
                .map_err(|error| cannot_write(parent, error))?,
            None => scratch::folder("recording")?,
        };
        let path = folder.path().join("perf.data");
        Ok(Self { path, program_files: FilesOfRun::new(), home, folder })
    }

    /// The recording is whole, and has samples.
    pub fn accept(&mut self) -> Result<()> {
        if let Some(home) = &self.home {
            fs::rename(&self.path, home).map_err(|error| cannot_write(home, error))?;
            self.path.clone_from(home);
            self.program_files.keep();
        }
        Ok(())
    }

    pub fn rescue(&mut self) {
        self.folder.disable_cleanup(self.path.starts_with(self.folder.path()));
        self.program_files.keep();
        tell(format_args!(
            "the recording is kept; read it with `perftramp report {}`",
            quoted(&self.path)
        ));
    }
}
