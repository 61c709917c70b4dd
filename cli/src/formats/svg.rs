//! A flame graph, drawn by inferno, with a colour for each kind of frame.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};

use super::folded;
use crate::profile::{Frame, Kind, Profile};

const LONGEST_TITLE: usize = 90;
/// About one pixel. Narrower frames would make the graph taller and larger without being visible.
const NARROWEST_PERCENT: f64 = 0.1;

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut palette = PaletteMap::default();
    // inferno looks up its root frame, "all", under the empty name.
    palette.insert("", Color { r: 205, g: 205, b: 205 });
    for shown in &profile.frames {
        palette.insert(folded::label(shown), colour(&shown.frame));
    }
    let mut options = Options::default();
    options.palette_map = Some(&mut palette);
    options.bgcolors = Some(BackgroundColor::Flat(Color { r: 252, g: 252, b: 250 }));
    options.title = match profile.title.char_indices().nth(LONGEST_TITLE) {
        Some((end, _)) => format!("{}...", &profile.title[..end]),
        None => profile.title.clone(),
    };
    let legend = "Python is blue, native code yellow, the kernel red";
    options.subtitle = Some(format!("{}. {legend}.", profile.summary()));
    options.count_name = if profile.is_time() { "samples" } else { "events" }.to_owned();
    // With the root at the bottom, a program with deep imports would open on an empty screen.
    options.direction = Direction::Inverted;
    options.min_width = NARROWEST_PERCENT;
    options.text_truncate_direction = TextTruncateDirection::Right;
    from_lines(&mut options, folded::lines(profile).iter().map(String::as_str), out)
}

/// The shade depends on the name, so that neighbours differ and a function looks the same in every graph.
fn colour(frame: &Frame) -> Color {
    let hash = frame.name.bytes().fold(0_u32, |sum, byte| sum.wrapping_mul(31) ^ u32::from(byte));
    let shade = (hash % 37) as u8;
    let (r, g, b) = match frame.kind {
        Kind::Python => (115 + shade, 170 + shade, 240),
        Kind::Native | Kind::Category => (240, 195 + shade, 85 + shade),
        Kind::Kernel => (240, 105 + shade, 95 + shade),
        Kind::Thread => (205, 205, 205),
    };
    Color { r, g, b }
}
