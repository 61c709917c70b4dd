//! The registry of names: which trampoline each has, and telling perf about it.
//!
//! A trampoline is never freed and never gets another name. Before it is handed out, its name is in
//! every file that is open, so that a sudden death loses nothing.

mod debugger;
mod trampolines;

use std::path::PathBuf;

use parking_lot::{Mutex, MutexGuard};

use self::trampolines::Trampolines;
use crate::files::Output;
use crate::memory::{Address, Backing};
use crate::name::Name;
use crate::problem::{Kind, Problem, Topic};
use crate::settings::{Backend, Settings};

/// Stands for a [`Flavor`](crate::settings::Flavor) on code objects and in the gate. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Tag(pub u32);

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { settings: None, sets: Vec::new(), map: None, dump: None });

/// The GIL already keeps threads apart, and nobody lets go of it while holding this lock. So we never
/// wait, which a fork could make endless: the lock is taken only in the child of a process that forked,
/// without the GIL, in the middle of a registration.
pub fn lock() -> Result<MutexGuard<'static, Registry>, Problem> {
    let cause =
        "the process forked while another thread was running Python; fork with the GIL held";
    REGISTRY.try_lock().ok_or_else(|| Problem::new(Kind::Interpreter, cause))
}

pub struct Registry {
    /// Those of the latest activation.
    settings: Option<Settings>,
    /// One for each flavor that has been used.
    sets: Vec<Trampolines>,
    /// Each stays open once opened, until it fails or the process forks.
    map: Option<Output>,
    dump: Option<Output>,
}

/// What to do when the map or the dump cannot be made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Insist {
    OnEveryFile,
    /// An image is enough.
    OnNames,
}

pub struct Summary {
    pub settings: Option<Settings>,
    pub names: usize,
    pub map: Option<PathBuf>,
    pub dump: Option<PathBuf>,
    pub images: Vec<PathBuf>,
}

impl Registry {
    /// Gets ready to name code under `settings`. On failure the earlier settings stand.
    pub fn select(&mut self, settings: Settings, insist: Insist) -> Result<Tag, Problem> {
        let flavor = settings.flavor;
        let index = self.sets.iter().position(|set| set.flavor == flavor).unwrap_or_else(|| {
            self.sets.push(Trampolines::new(flavor));
            self.sets.len() - 1
        });
        // The dump must be known to perf before any code is mapped.
        let unopened = match self.open_output(&settings) {
            Err(problem) if insist == Insist::OnEveryFile || flavor.backend == Backend::JitDump => {
                return Err(problem);
            }
            opened => opened.err(),
        };
        let set = self.sets.get_mut(index).ok_or_else(Problem::out_of_memory)?;
        let backing = set.memory.prepare(b"", &settings.directory)?;
        if let Some(problem) = unopened {
            go_on_without_output(problem, backing == Backing::Image)?;
        }
        self.settings = Some(settings);
        // There are only a few flavors.
        Ok(Tag(index as u32 + 1))
    }

    /// Lets go of the parent's files in a forked child. With `active`, starts the child's own.
    pub fn after_fork(&mut self, active: bool) -> Result<(), Problem> {
        (self.map, self.dump) = (None, None);
        self.sets.iter_mut().for_each(|set| set.memory.start_afresh());
        let Some(settings) = self.settings.clone().filter(|_| active) else { return Ok(()) };
        let has_image = settings.flavor.backend == Backend::Map && settings.flavor.image;
        self.open_output(&settings).or_else(|problem| go_on_without_output(problem, has_image))
    }

    /// Opens the back end's file, if it is not open, and writes all earlier names into it.
    fn open_output(&mut self, settings: &Settings) -> Result<(), Problem> {
        let backend = settings.flavor.backend;
        let place = if backend == Backend::Map { &mut self.map } else { &mut self.dump };
        if place.is_none() {
            let mut output = Output::open(backend, &settings.directory)?;
            for set in self.sets.iter().filter(|set| set.flavor.backend == backend) {
                output.append(set.records(), &set.memory.trampoline)?;
            }
            *place = Some(output);
        }
        Ok(())
    }

    /// The trampoline for `name` under the current settings. An error means that perf could not be told
    /// of a new name, and will not be told of later ones.
    pub fn trampoline_for(&mut self, name: &Name) -> Result<Address, Problem> {
        let settings = self.settings.as_ref().ok_or_else(Problem::out_of_memory)?;
        let set = self
            .sets
            .iter_mut()
            .find(|set| set.flavor == settings.flavor)
            .ok_or_else(Problem::out_of_memory)?;
        if let Some(address) = set.find(name) {
            return Ok(address);
        }
        let shared;
        let name = if set.records().len() < settings.max_names as usize {
            name
        } else {
            shared = Name::marker("<too many names>").ok_or_else(Problem::out_of_memory)?;
            if let Some(address) = set.find(&shared) {
                return Ok(address);
            }
            name_limit(settings.max_names).note();
            &shared
        };

        let (record, in_image) = set.add(name, &settings.directory)?;
        let is_map = settings.flavor.backend == Backend::Map;
        let place = if is_map { &mut self.map } else { &mut self.dump };
        match place.as_mut().map(|output| output.append(&[record], &set.memory.trampoline)) {
            Some(Ok(())) => {}
            Some(Err(problem)) => {
                *place = None;
                go_on_without_output(problem, in_image && is_map)?;
            }
            None if in_image => {}
            None => {
                return Err(Problem::new(
                    Kind::System,
                    "neither an image nor the map can be written; see perftramp.status()",
                ));
            }
        }
        Ok(record.address)
    }

    pub fn summary(&self) -> Summary {
        let path = |output: &Option<Output>| output.as_ref().map(|output| output.path().to_owned());
        let flavor = self.settings.as_ref().map(|settings| settings.flavor);
        Summary {
            settings: self.settings.clone(),
            names: self
                .sets
                .iter()
                .filter(|set| Some(set.flavor) == flavor)
                .map(|set| set.records().len())
                .sum(),
            map: path(&self.map),
            dump: path(&self.dump),
            images: self.sets.iter().flat_map(|set| set.memory.images.clone()).collect(),
        }
    }
}

fn go_on_without_output(problem: Problem, has_image: bool) -> Result<(), Problem> {
    if !has_image {
        return Err(problem);
    }
    problem.so("Going on without the map; perf reads names from the image.").note();
    Ok(())
}

fn name_limit(limit: u32) -> Problem {
    Problem::new(
        Kind::Setting,
        format_args!("{limit} functions have been named; raise PERFTRAMP_MAX_NAMES to name more"),
    )
    .so("New ones share the name py::<too many names>.")
    .about(Topic::NameLimit)
}
