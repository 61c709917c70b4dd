//! The registry of names: which trampoline each has, and telling perf about it.
//!
//! A trampoline is never freed and never gets another name. Before it is handed out, its name is in
//! every file that is open, so that a sudden death loses nothing.

mod debugger;
mod modes;
mod tag;
mod trampolines;
mod tree;

use std::path::PathBuf;

use parking_lot::{Mutex, MutexGuard};

pub use self::debugger::DebuggerNames;
pub use self::tag::Tag;
use self::trampolines::Trampolines;
use self::tree::Tree;
use crate::cpython::Python;
use crate::files::{Output, Record, Shape};
use crate::memory::{Address, Backing};
use crate::problem::{Kind, Problem, Topic};
use crate::settings::{Backend, Settings};
use protocol::names::Name;

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    settings: None,
    sets: Vec::new(),
    outputs: Outputs { map: None, dump: None, map_is_owed: false },
});

/// The GIL already keeps threads apart, and nobody lets go of it while holding this lock. So we never
/// wait, which a fork could make endless: the lock is found taken only in the child of a process that
/// forked, without the GIL, in the middle of a registration.
pub fn lock() -> Result<MutexGuard<'static, Registry>, Problem> {
    let cause =
        "the process forked while another thread was running Python; fork with the GIL held";
    REGISTRY.try_lock().ok_or_else(|| Problem::new(Kind::Interpreter, cause))
}

pub struct Registry {
    /// Those in force, or last in force.
    settings: Option<Settings>,
    /// One for each flavor that has been used, and those that have been retired.
    sets: Vec<Trampolines>,
    outputs: Outputs,
}

/// Each stays open once opened, until it fails or the process forks.
#[derive(Default)]
struct Outputs {
    map: Option<Output>,
    dump: Option<Output>,
    /// In a forked child that has needed no map so far.
    map_is_owed: bool,
}

/// What to do when the map cannot be made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Insist {
    OnEveryFile,
    /// An image is enough.
    OnNames,
}

pub struct Summary {
    pub settings: Option<Settings>,
    pub names: usize,
    pub nodes: usize,
    /// Flat mode's copies, and how much of its budget they take.
    pub copies: usize,
    pub flat_mb: usize,
    pub map: Option<PathBuf>,
    pub dump: Option<PathBuf>,
    /// With the files of the tree.
    pub images: Vec<PathBuf>,
    pub missing: Option<Problem>,
}

impl Registry {
    /// Gets ready to name code under `settings`, or in mixed mode if theirs cannot work. On failure
    /// the earlier settings stand.
    pub fn select(
        &mut self,
        py: Python,
        settings: Settings,
        insist: Insist,
    ) -> Result<Tag, Problem> {
        // The dump must be known to perf before any code is mapped.
        let unopened = match self.open_output(&settings) {
            Err(problem)
                if insist == Insist::OnEveryFile || settings.flavor.backend == Backend::JitDump =>
            {
                return Err(problem);
            }
            opened => opened.err(),
        };
        let lost = |set: &Trampolines| set.serves(settings.flavor) && set.missing_file().is_some();
        let (lost, known) = (self.sets.iter().position(lost), self.sets.len());
        self.retire(lost, true);
        let earlier = self.settings.replace(settings);
        let prepared = self.prepare(py).and_then(|backing| {
            unopened
                .map_or(Ok(()), |problem| go_on_without_output(problem, backing == Backing::Image))
        });
        prepared.and_then(|()| self.tag()).inspect_err(|_| {
            self.settings = earlier;
            if lost.is_some() {
                self.sets.iter_mut().skip(known).for_each(|set| set.retired = true);
                self.retire(lost, false);
            }
        })
    }

    fn retire(&mut self, set: Option<usize>, retired: bool) {
        if let Some(set) = set.and_then(|index| self.sets.get_mut(index)) {
            set.retired = retired;
        }
    }

    fn tag(&mut self) -> Result<Tag, Problem> {
        let set = self.current()?.1;
        let (flavor, parity) = (set.flavor, set.copies.as_ref().is_some_and(|it| it.parity));
        Ok(Tag::of(self.sets.iter().take_while(|set| !set.serves(flavor)).count(), flavor, parity))
    }

    fn current(&mut self) -> Result<(&Settings, &mut Trampolines, &mut Option<Output>), Problem> {
        let inactive = || Problem::new(Kind::Setting, "not activated");
        let settings = self.settings.as_ref().ok_or_else(inactive)?;
        if !self.sets.iter().any(|set| set.serves(settings.flavor)) {
            self.sets.push(Trampolines::new(settings.flavor));
        }
        let set =
            self.sets.iter_mut().find(|set| set.serves(settings.flavor)).ok_or_else(inactive)?;
        Ok((settings, set, self.outputs.of(settings.flavor.backend)))
    }

    /// Lets go of the parent's files in a forked child. With `active`, sees to the child's own.
    pub fn after_fork(&mut self, active: bool) -> Result<(), Problem> {
        self.outputs = Outputs::default();
        self.sets.iter_mut().for_each(Trampolines::start_afresh);
        let Some(settings) = self.settings.clone().filter(|_| active) else { return Ok(()) };
        // Images name all that the child has inherited, so one that goes on to `exec` needs no file.
        let in_images = !self.sets.iter().any(Trampolines::has_anonymous);
        if settings.flavor.backend == Backend::Map && in_images {
            self.outputs.map_is_owed = true;
            return Ok(());
        }
        self.open_output(&settings)
    }

    /// Opens the back end's file, unless it is open and still there, and writes all earlier names.
    fn open_output(&mut self, settings: &Settings) -> Result<(), Problem> {
        let backend = settings.flavor.backend;
        self.outputs.map_is_owed &= backend != Backend::Map;
        let place = self.outputs.of(backend);
        place.take_if(|output| !output.path().exists());
        if place.is_none() {
            let mut output = Output::open(backend, &settings.directory)?;
            for set in self.sets.iter().filter(|set| set.flavor.backend == backend) {
                set.write_to(&mut output)?;
            }
            *place = Some(output);
        }
        Ok(())
    }

    /// The trampoline for `name` under the current settings. An error means that perf could not be told
    /// of a new name, and will not be told of later ones.
    pub fn trampoline_for(&mut self, name: &Name) -> Result<Address, Problem> {
        let (settings, set, _) = self.current()?;
        if set.records().len() < settings.max_names as usize || set.find(name).is_some() {
            return self.register(name);
        }
        let shared = Name::of_marker(protocol::names::Marker::TooManyNames)
            .ok_or_else(Problem::out_of_memory)?;
        if set.find(&shared).is_none() {
            name_limit(settings.max_names).note();
        }
        self.register(&shared)
    }

    fn register(&mut self, name: &Name) -> Result<Address, Problem> {
        if let Some(address) = self.current()?.1.find(name) {
            return Ok(address);
        }
        self.open_owed_map()?;
        let (settings, set, place) = self.current()?;
        let (record, in_image) = set.add(name, &settings.directory)?;
        write_name(place, set, record, set.shape(), in_image).map(|()| record.address)
    }

    /// Call this before making a new name.
    fn open_owed_map(&mut self) -> Result<(), Problem> {
        if !self.outputs.map_is_owed {
            return Ok(());
        }
        let settings = self.current()?.0.clone();
        self.open_output(&settings).or_else(|problem| go_on_without_output(problem, true))
    }

    /// Those in force, or last in force.
    pub fn settings(&self) -> Option<&Settings> {
        self.settings.as_ref()
    }

    pub fn summary(&self) -> Summary {
        let path = |output: &Option<Output>| output.as_ref().map(|output| output.path().to_owned());
        let flavor = self.settings.as_ref().map(|settings| settings.flavor);
        let current = self.sets.iter().find(|set| flavor.is_some_and(|flavor| set.serves(flavor)));
        let copies = current.and_then(|set| set.copies.as_ref());
        Summary {
            copies: copies.map_or(0, |copies| copies.records().len()),
            flat_mb: copies.map_or(0, |copies| copies.memory.filling.megabytes()),
            settings: self.settings.clone(),
            names: current.map_or(0, |set| set.records().len()),
            nodes: current.and_then(|set| set.tree.as_ref()).map_or(0, Tree::len),
            map: path(&self.outputs.map),
            dump: path(&self.outputs.dump),
            images: self
                .sets
                .iter()
                .filter(|set| !set.retired)
                .flat_map(Trampolines::files)
                .cloned()
                .collect(),
            missing: current.and_then(Trampolines::missing_file),
        }
    }
}

impl Outputs {
    fn of(&mut self, backend: Backend) -> &mut Option<Output> {
        match backend {
            Backend::Map => &mut self.map,
            Backend::JitDump => &mut self.dump,
        }
    }
}

/// Writes a new name of `set` to the output in `place`, which is closed if that fails.
fn write_name(
    place: &mut Option<Output>,
    set: &Trampolines,
    record: Record,
    shape: Shape,
    in_image: bool,
) -> Result<(), Problem> {
    match place.as_mut().map(|output| output.append(&[record], shape)) {
        Some(Ok(())) => Ok(()),
        Some(Err(problem)) => {
            *place = None;
            set.missing_file().map_or(Ok(()), Err)?;
            go_on_without_output(problem, in_image && set.flavor.backend == Backend::Map)
        }
        None if in_image => Ok(()),
        None => {
            let text = "neither an image nor the map can be written; see perftramp.status()";
            Err(Problem::new(Kind::System, text))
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
    let text = format!("{limit} functions have been named; raise PERFTRAMP_MAX_NAMES to name more");
    Problem::new(Kind::Setting, text)
        .so("New ones share the name py::<too many names>.")
        .about(Topic::NameLimit)
}
