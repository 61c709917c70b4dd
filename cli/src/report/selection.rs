//! The options that choose what of a profile is shown. They apply to every format.

use std::collections::BTreeSet;

use common::text::{quoted, some_of};
use profile::{
    CodeKind, Detail, Frame, FrameId, Frames, Kind, Labels, Profile, Thread, package_of,
};

const SUGGESTIONS: usize = 3;
const LISTED_PROCESSES: usize = 10;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "What to show")]
pub struct Selection {
    /// Also show the interpreter's own C functions between Python calls, and show full paths
    #[arg(long, conflicts_with = "python_only")]
    all_frames: bool,
    /// Show only Python frames
    #[arg(long)]
    python_only: bool,
    /// Also show the time in which threads and tasks only waited for work, or for a busy event loop
    #[arg(long)]
    idle: bool,
    /// Charge the time in libraries to the line of your code that called them. If your code is installed like a
    /// library, name its package
    #[arg(long, value_name = "PACKAGE", num_args = 0..=1, require_equals = true)]
    my_code: Option<Option<String>>,
    /// Show each package as one frame
    #[arg(long, value_name = "GROUP")]
    by: Option<Group>,
    /// Keep only the stacks through a frame that has TEXT in its label; may be repeated
    #[arg(long, value_name = "TEXT")]
    focus: Vec<String>,
    /// Charge the frames that have TEXT in their label, or are in that package, to their callers; may be repeated
    #[arg(long, value_name = "TEXT")]
    hide: Vec<String>,
    /// Keep only the threads that have NAME in their name, or have that id; may be repeated
    #[arg(long, value_name = "NAME")]
    thread: Vec<String>,
    /// Keep only this process; may be repeated
    #[arg(long, value_name = "PID")]
    process: Vec<u32>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Group {
    Package,
}

/// For each frame, whether it has one of the `texts` in its label or is in the package of that name.
fn matching_frames(profile: &Profile, labels: &Labels, texts: &[String]) -> Vec<bool> {
    let matches = |frame, id| {
        let label = if profile.about.hides_lines { labels.function(id) } else { labels.frame(id) };
        texts.iter().any(|text| label.contains(text) || package_of(frame, &profile.about) == text)
    };
    profile.frames.iter().zip(0..).map(|(frame, id)| matches(frame, id)).collect()
}

fn is_thread_called(thread: &Thread, name: &str) -> bool {
    thread.name.contains(name)
        || name.parse() == Ok(thread.tid)
        || (name == "MainThread" && thread.tid == thread.pid)
}

impl Selection {
    pub fn detail(&self) -> Detail {
        match (self.all_frames, self.python_only) {
            (true, _) => Detail::All,
            (_, true) => Detail::Python,
            _ => Detail::WithoutCallHelpers,
        }
    }

    pub fn has_full_paths(&self) -> bool {
        self.all_frames
    }

    pub fn shows_my_code(&self) -> bool {
        self.my_code.is_some()
    }

    /// The same frames, and no filter.
    pub fn without_filters(&self) -> Self {
        let Self { all_frames, python_only, idle, .. } = *self;
        Self { all_frames, python_only, idle, ..Self::default() }
    }

    /// The part of a profile that is shown, if that is less than what a file would store.
    pub fn without_idle_time(&self, profile: &Profile) -> Option<Profile> {
        if self.idle { None } else { profile.without_idle_time() }
    }

    fn filters(&self) -> impl Iterator<Item = &'static str> {
        let given = [
            ("--my-code", self.my_code.is_some()),
            ("--by", self.by.is_some()),
            ("--focus", !self.focus.is_empty()),
            ("--hide", !self.hide.is_empty()),
            ("--thread", !self.thread.is_empty()),
            ("--process", !self.process.is_empty()),
        ];
        given.into_iter().filter(|&(_, is_given)| is_given).map(|(flag, _)| flag)
    }

    fn drops_samples(&self) -> bool {
        !self.focus.is_empty() || self.chooses_threads()
    }

    pub fn chooses_threads(&self) -> bool {
        !(self.thread.is_empty() && self.process.is_empty())
    }

    /// The profile in the chosen [`detail`](Self::detail). Pass the result to
    /// [`mismatch`](Self::mismatch) and [`apply`](Self::apply).
    pub fn view(&self, profile: &Profile) -> Profile {
        let mut view = profile.view(self.detail());
        view.about.my_package = self.my_code.clone().flatten().or(view.about.my_package);
        view
    }

    /// If a filter matches nothing in any of the `views`, returns the message that says so.
    pub fn mismatch(&self, views: &[&Profile]) -> Option<String> {
        self.mismatch_of_frames(views)
            .or_else(|| self.mismatch_of_threads(views))
            .or_else(|| self.mismatch_of_packages(views))
    }

    fn mismatch_of_frames(&self, views: &[&Profile]) -> Option<String> {
        if self.focus.is_empty() && self.hide.is_empty() {
            return None;
        }
        let labels: Vec<_> =
            views.iter().map(|view| Labels::new(view, self.has_full_paths())).collect();
        let has_match = |text: &String| {
            views.iter().zip(&labels).any(|(view, labels)| {
                matching_frames(view, labels, std::slice::from_ref(text)).contains(&true)
            })
        };

        for (flag, texts) in [("--focus", &self.focus), ("--hide", &self.hide)] {
            let Some(text) = texts.iter().find(|text| !has_match(text)) else { continue };
            let frames = views.iter().flat_map(|view| view.frames.iter());
            let names = frames.flat_map(|frame| {
                [&*frame.name, frame.name.rsplit('.').next().unwrap_or_default()]
            });
            return Some(format!(
                "{flag} {} matches no frame; the nearest are {}",
                quoted(text),
                nearest(text, names.chain(packages_in(views)))
            ));
        }
        None
    }

    fn mismatch_of_threads(&self, views: &[&Profile]) -> Option<String> {
        let threads = || views.iter().flat_map(|view| &view.threads);
        for name in &self.thread {
            if !threads().any(|thread| is_thread_called(thread, name)) {
                let names = nearest(name, threads().map(|thread| &*thread.name));
                let name = quoted(name);
                return Some(format!("--thread {name} matches no thread; the nearest are {names}"));
            }
        }

        let pids: BTreeSet<_> = threads().map(|thread| thread.pid).collect();
        let missing = self.process.iter().find(|&pid| !pids.contains(pid))?;
        let pids = some_of(pids, LISTED_PROCESSES);
        Some(format!("--process {missing} matches no process; there are {pids}"))
    }

    fn mismatch_of_packages(&self, views: &[&Profile]) -> Option<String> {
        let needs_kinds = self.my_code.is_some() || self.by.is_some();
        if needs_kinds && views.iter().any(|view| !view.knows_my_code()) {
            let text = "the paths in this file are too short to tell your code from libraries; name your \
                        package, as in --my-code=shop, or use a pprof file from `perftramp record`";
            return Some(text.to_owned());
        }

        let Some(my_package) = &self.my_code else { return None };
        if let Some(name) = my_package
            && !packages_in(views).any(|package| package == name)
        {
            let nearest = nearest(name, packages_in(views));
            let name = quoted(name);
            let among =
                if self.python_only { " among the frames that --python-only keeps" } else { "" };
            return Some(format!(
                "--my-code={name} matches no package{among}; the nearest are {nearest}"
            ));
        }
        if !views.iter().any(|view| view.code_kinds().contains(&CodeKind::Mine)) {
            let text = "--my-code matches no frame, because all the Python code is in installed packages \
                        or the standard library; name your package, as in --my-code=shop";
            return Some(text.to_owned());
        }
        None
    }

    pub fn apply(&self, view: Profile) -> Profile {
        if self.filters().next().is_none() {
            return view;
        }

        let labels = Labels::new(&view, self.has_full_paths());
        let is_focus = matching_frames(&view, &labels, &self.focus);
        let mut frames = view.frames.clone();
        let shown = self.shown_frames(&view, &labels, &mut frames);
        let rest = if self.my_code.is_some() { "[not my code]" } else { "[hidden frames]" };
        let rest = frames.intern(Frame::category(rest));

        let rewrite = |frames: &mut Frames, stack: &mut Vec<FrameId>| {
            if !self.focus.is_empty() && !stack.iter().any(|&id| is_focus[id as usize]) {
                return false;
            }

            let had_python = stack.iter().any(|&id| frames[id].is_python());
            *stack = stack.iter().filter_map(|&id| shown[id as usize]).collect();
            if self.by.is_some() {
                stack.dedup();
            }
            // The only native frames that `--my-code` keeps are the user's compiled code.
            let is_code = |frame: &Frame| {
                frame.is_python() || (self.my_code.is_some() && frame.kind == Kind::Native)
            };
            let has_code = stack.iter().any(|&id| is_code(&frames[id]));
            if stack.is_empty() || (!has_code && (had_python || self.my_code.is_some())) {
                // A test's id stays the root.
                let has_test = stack.first().is_some_and(|&root| frames[root].kind == Kind::Test);
                stack.insert(usize::from(has_test), rest);
            }
            true
        };
        let same_ids: Vec<_> = view.frames.ids().collect();
        let mut selected =
            view.rewritten(frames, &same_ids, |thread| self.keeps_thread(thread), rewrite);

        selected.about.filters.extend(self.filters().map(String::from));
        if self.drops_samples() {
            let percent =
                100.0 * selected.total().weight as f64 / view.total().weight.max(1) as f64;
            let note = format!("the filters have kept {percent:.1}% of the profile");
            selected.about.notes.push(note);
            if !view.gil_holders().is_empty() {
                let note = "the holders of the GIL are known only for the whole profile; leave out the filters to see them";
                selected.about.notes.push(note.to_owned());
            }
            selected.about.gil_holders.clear();
        }
        selected
    }

    /// For each frame of the `view`, the one that is shown in its place, if any. Those of packages are added to `frames`.
    fn shown_frames(
        &self,
        view: &Profile,
        labels: &Labels,
        frames: &mut Frames,
    ) -> Vec<Option<FrameId>> {
        let is_hidden = matching_frames(view, labels, &self.hide);
        let shown = view.frames.ids().map(|id| {
            let frame = &view.frames[id];
            match labels.kind(id) {
                // Without these, a wait would look like work, and a stack that is cut short would look whole.
                _ if matches!(frame.kind, Kind::Waiting | Kind::Category) => Some(id),
                _ if is_hidden[id as usize] => None,
                CodeKind::Other if self.my_code.is_some() && frame.kind == Kind::Thread => None,
                CodeKind::Other => Some(id),
                kind if self.my_code.is_some() && kind != CodeKind::Mine => None,
                kind if self.by.is_some() => {
                    group_of(frame, kind, view).map(|group| frames.intern(group))
                }
                _ => Some(id),
            }
        });
        shown.collect()
    }

    fn keeps_thread(&self, thread: &Thread) -> bool {
        let has_process = self.process.is_empty() || self.process.contains(&thread.pid);
        let has_name =
            self.thread.is_empty() || self.thread.iter().any(|name| is_thread_called(thread, name));
        has_process && has_name
    }
}

/// The package of each frame.
fn packages_in<'a>(views: &'a [&'a Profile]) -> impl Iterator<Item = &'a str> {
    views.iter().flat_map(|view| view.frames.iter().map(|frame| package_of(frame, &view.about)))
}

/// The frame that stands for the whole package. The interpreter's and the system's native code has none, unless
/// there is no caller to take its time.
fn group_of(frame: &Frame, kind: CodeKind, profile: &Profile) -> Option<Frame> {
    let is_installed = profile.about.in_installed_package(&frame.file).is_some();
    let kind = if kind == CodeKind::Native && is_installed { CodeKind::Package } else { kind };
    // Our own library works for the function that it was called from.
    let is_ours = frame.file.ends_with("/perftramp/_native.so");
    let is_shown = !(is_ours || matches!(kind, CodeKind::Native | CodeKind::Kernel))
        || !profile.about.has_callers;
    if !is_shown {
        return None;
    }
    Some(Frame::new(Kind::Python, package_of(frame, &profile.about), kind.words()))
}

fn nearest<'a>(text: &str, names: impl Iterator<Item = &'a str>) -> String {
    let text = text.to_lowercase();
    let mut names = Vec::from_iter(names.filter(|name| !name.is_empty()).collect::<BTreeSet<_>>());
    names.sort_by_cached_key(|name| {
        (-1000.0 * strsim::jaro_winkler(&text, &name.to_lowercase())) as i32
    });
    names.into_iter().take(SUGGESTIONS).map(quoted).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use profile::{About, Builder, Sample};

    use super::*;

    #[test]
    fn a_stack_with_only_compiled_code_of_the_users_package_is_theirs() {
        let about = About { my_package: Some("shop".into()), ..About::default() };
        let mut builder = Builder::new(about, Detail::All, false);
        let frames = [
            Frame::new(Kind::Python, "run", "/env/lib/python3.9/runpy.py"),
            Frame::new(Kind::Native, "total", "/env/lib/python3.9/site-packages/shop/cart.so"),
        ];
        let frames = frames.map(|frame| builder.profile.frames.intern(frame)).to_vec();
        builder.add(&mut Sample { frames, weight: 1, ..Sample::default() });

        let selection = Selection { my_code: Some(Some("shop".into())), ..Selection::default() };
        let view = selection.apply(builder.profile);

        let (&stack, _) = view.by_stack().first().unwrap();
        let names: Vec<_> =
            view.stacks.innermost_first(stack).map(|id| &*view.frames[id].name).collect();
        assert_eq!(names, ["total"]);
    }

    #[test]
    fn a_package_that_is_not_found_may_have_been_hidden_by_python_only() {
        let mut view = Profile::default();
        view.frames.intern(Frame::new(Kind::Python, "run", "/env/lib/python3.9/runpy.py"));

        for python_only in [false, true] {
            let my_code = Some(Some("shop".into()));
            let selection = Selection { my_code, python_only, ..Selection::default() };
            let message = selection.mismatch(&[&view]).unwrap();
            assert_eq!(message.contains("--python-only"), python_only, "{message}");
        }
    }
}
