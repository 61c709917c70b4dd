//! Reading the forks in a recording while perf is still writing it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::format::{DATA_START, EXIT, FORK, Head, OPAQUE, pid_in, u64_at};

pub struct ForkReader {
    path: PathBuf,
    /// The offset of the next record, once perf has written the header.
    offset: Option<u64>,
}

impl ForkReader {
    pub fn new(path: PathBuf) -> Self {
        Self { path, offset: None }
    }

    /// The processes that were forked, and did not exit, in the records that are new since the last call.
    /// perf writes only when a buffer is half full, so this can be long after the fork.
    pub fn new_processes(&mut self) -> BTreeSet<u32> {
        let (mut forked, mut exited) = (BTreeSet::new(), BTreeSet::new());
        // Any error means that the rest cannot be read yet.
        _ = self.read_new_records(|head, body| {
            let is_main_thread = pid_in(body) == u64_at(body, 8) as u32;
            forked.extend(head.is_fork(body).then(|| pid_in(body)));
            exited.extend((head.kind == EXIT && is_main_thread).then(|| pid_in(body)));
        });
        &forked - &exited
    }

    /// Calls `visit` for each fork and each exit.
    fn read_new_records(&mut self, mut visit: impl FnMut(Head, &[u8])) -> io::Result<()> {
        let file = File::open(&self.path)?;
        if self.offset.is_none() {
            let mut start = [0; 8];
            file.read_exact_at(&mut start, DATA_START as u64)?;
            self.offset = Some(u64::from_le_bytes(start)).filter(|&it| it != 0);
        }
        let Some(offset) = &mut self.offset else { return Ok(()) };
        let (end, mut file) = (file.metadata()?.len(), BufReader::new(file));
        file.seek(SeekFrom::Start(*offset))?;
        loop {
            let head = Head::read(&mut file)?;
            if *offset + head.record_size() > end || OPAQUE.contains(&head.kind) {
                return Ok(());
            } else if [FORK, EXIT].contains(&head.kind) {
                let mut body = vec![0; head.body_size.into()];
                file.read_exact(&mut body)?;
                visit(head, &body);
            } else {
                file.seek_relative(head.body_size.into())?;
            }
            *offset += head.record_size();
        }
    }
}
