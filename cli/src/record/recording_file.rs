//! The perf.data file of one run, and the files that its processes make. They are removed at the end, unless
//! the user asked to keep them or the profile could not be written.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::leftovers::FilesOfRun;
use crate::output::{cannot_write, resolve_for_replacing};
use crate::scratch;
use crate::text::{quoted, tell};

pub struct RecordingFile {
    pub path: PathBuf,
    /// The files of the processes that we started, and of their descendants.
    pub program_files: FilesOfRun,
    /// The file that `--keep-data` names.
    destination: Option<PathBuf>,
    folder: TempDir,
}

impl RecordingFile {
    pub fn new(keep_as: Option<&Path>) -> Result<Self> {
        let destination = keep_as
            .map(|it| resolve_for_replacing(it).map_err(|error| cannot_write(it, error)))
            .transpose()?;
        let folder = match destination.as_deref().and_then(Path::parent) {
            Some(parent) => scratch::folder_in(parent, ".perftramp-")
                .map_err(|error| cannot_write(parent, error))?,
            None => scratch::folder("recording")?,
        };
        let path = folder.path().join("perf.data");
        Ok(Self { path, program_files: FilesOfRun::new(), destination, folder })
    }

    /// Moves the recording to the file that `--keep-data` names. Call this once it is known to have samples.
    pub fn save_if_requested(&mut self) -> Result<()> {
        if let Some(destination) = &self.destination {
            fs::rename(&self.path, destination)
                .map_err(|error| cannot_write(destination, error))?;
            self.path.clone_from(destination);
            self.program_files.keep();
        }
        Ok(())
    }

    /// Keeps all the files, so that the user can try again, and says where they are.
    pub fn keep_after_error(&mut self) {
        self.folder.disable_cleanup(self.path.starts_with(self.folder.path()));
        self.program_files.keep();
        tell(format_args!(
            "the recording has been kept; read it with `perftramp report {}`",
            quoted(&self.path)
        ));
    }
}
