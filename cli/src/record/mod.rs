//! Recording a command or a running process. A [`Run`] is prepared (`preparation`), and then turns records into
//! a profile as they arrive (`live`). `session` adds checkpoints and outputs to that.

mod checkpoints;
mod dry_run;
mod interpreter;
mod kept_data;
mod live;
mod options;
#[allow(unsafe_code)]
mod paused_child;
mod plan;
mod preparation;
mod run;
mod running;
mod session;
mod settings;
mod temporary_names;

pub use self::live::Needs;
pub use self::options::{Options, Target};
pub use self::run::{Run, exit_status};
pub use self::session::record;
