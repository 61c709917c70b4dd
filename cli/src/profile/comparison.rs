//! What has changed between two profiles, and whether chance can explain it.

use anyhow::{Result, ensure};
use hashbrown::HashMap;

use super::{About, Counts, FrameId, Labels, Profile, matching};

/// A difference within this many standard deviations of the sampling is noise. It is high because a profile has
/// hundreds of functions, each of which could pass it by chance.
const DEVIATIONS: f64 = 4.0;
/// Two runs of one program on a shared machine can differ by this part of their time, and a function's share by
/// this part of that share.
const TIME_NOISE: f64 = 0.25;
const SHARE_NOISE: f64 = 0.1;

pub struct Comparison {
    /// Its two threads are the two profiles.
    pub profile: Profile,
    pub labels: Labels,
    /// Each function's self time. The largest change is first.
    pub functions: Vec<(FrameId, Change)>,
    pub total: Change,
}

/// Each pair is before and after.
#[derive(Clone, Copy)]
pub struct Change {
    pub weights: [u64; 2],
    pub percents: [f64; 2],
    pub is_noise: bool,
}

impl Change {
    fn new(weights: [u64; 2], totals: [Counts; 2]) -> Self {
        let sides = [0, 1];
        let (own, whole) = (weights.map(|it| it as f64), totals.map(|it| it.weight.max(1) as f64));
        let samples = totals.map(|it| it.samples.max(1) as f64);
        let (shares, growth) = (sides.map(|it| own[it] / whole[it]), own[1] - own[0]);
        // The number of a function's samples has a Poisson distribution, and their share a binomial one.
        let time_variance: f64 = sides.map(|it| own[it] * whole[it] / samples[it]).iter().sum();
        let pooled = (shares[0] * samples[0] + shares[1] * samples[1]) / (samples[0] + samples[1]);
        let share_variance = pooled * (1.0 - pooled) * (1.0 / samples[0] + 1.0 / samples[1]);
        let beyond_chance = growth.abs() - DEVIATIONS * time_variance.sqrt();
        let share_limit =
            DEVIATIONS * share_variance.sqrt() + SHARE_NOISE * shares[0].min(shares[1]);
        let has_share_changed = (shares[1] - shares[0]) * growth.signum() > share_limit;
        let is_real =
            beyond_chance > if has_share_changed { 0.0 } else { TIME_NOISE * own[0].min(own[1]) };
        Self { weights, percents: shares.map(|it| 100.0 * it), is_noise: !is_real }
    }

    pub fn growth(&self) -> f64 {
        self.weights[1] as f64 - self.weights[0] as f64
    }
}

impl Comparison {
    pub fn new(mut before: Profile, mut after: Profile, has_full_paths: bool) -> Result<Self> {
        take_unit_of(&after.about, &mut before);
        take_unit_of(&before.about, &mut after);
        let (old, new) = (kind_of(&before.about), kind_of(&after.about));
        ensure!(
            old == new,
            "the first profile has {old}, and the second {new}; record both with the same options"
        );
        let mut profile = matching::side_by_side(&before, &after);
        let of_both = |list: fn(&About) -> &Vec<String>| {
            let sides = [("before", &before.about), ("after", &after.about)].into_iter();
            sides
                .flat_map(|(side, about)| list(about).iter().map(move |it| format!("{side}: {it}")))
                .collect()
        };
        (profile.about.warnings, profile.about.notes) =
            (of_both(|it| &it.warnings), of_both(|it| &it.notes));
        profile.about.title = match before.about.title == after.about.title {
            true => format!("{}, before and after", after.about.title),
            false => format!("from {} to {}", before.about.title, after.about.title),
        };
        let (labels, totals) =
            (Labels::new(&profile, has_full_paths), [before.total(), after.total()]);
        let mut own = HashMap::<_, [u64; 2]>::new();
        for (&(side, stack), counts) in &profile.counts {
            let frames = profile.stacks.innermost_first(stack);
            let in_python = frames
                .clone()
                .find(|&id| !profile.about.has_callers || profile.frames[id].is_python());
            in_python
                .or(frames.last())
                .into_iter()
                .for_each(|id| own.entry(id).or_default()[side as usize] += counts.weight);
        }
        let mut functions: Vec<_> =
            own.into_iter().map(|(id, weights)| (id, Change::new(weights, totals))).collect();
        functions.sort_by_key(|&(id, it)| {
            (std::cmp::Reverse(it.weights[0].abs_diff(it.weights[1])), labels.function(id))
        });
        Ok(Self {
            total: Change::new(totals.map(|it| it.weight), totals),
            profile,
            labels,
            functions,
        })
    }

    /// The first function, or else the whole profile, that has grown beyond noise by more than that part of the
    /// first profile. Also returns that part.
    pub fn growth_above(&self, percent: f64) -> Option<(&str, f64)> {
        let functions =
            self.functions.iter().map(|(id, change)| (self.labels.function(*id), change));
        let real =
            functions.chain([("the whole profile", &self.total)]).filter(|it| !it.1.is_noise);
        real.map(|(name, change)| {
            (name, 100.0 * change.growth() / self.total.weights[0].max(1) as f64)
        })
        .find(|it| it.1 > percent)
    }

    /// A line such as "from 1.20 s to 1.80 s of CPU time: +50.0%".
    pub fn summary(&self) -> String {
        let ([before, after], about) = (self.total.weights, &self.profile.about);
        let unit = match &*about.event {
            _ if self.profile.is_time() => format!("of {}", about.kind_of_time()),
            "" => "samples".to_owned(),
            event => format!("{event} events"),
        };
        let (growth, noise) = (
            100.0 * self.total.growth() / before.max(1) as f64,
            if self.total.is_noise { ", within noise" } else { "" },
        );
        format!(
            "from {} to {} {unit}: {growth:+.1}%{noise}",
            self.amount(before as f64),
            self.amount(after as f64)
        )
    }

    pub fn amount(&self, weight: f64) -> String {
        if self.profile.is_time() {
            format!("{:.3} s", weight / 1e9)
        } else {
            format!("{weight:.0}")
        }
    }
}

/// Folded stacks have only counts, so they are taken to have the `other` profile's event and rate.
fn take_unit_of(other: &About, profile: &mut Profile) {
    if profile.about.event.is_empty() && !other.event.is_empty() {
        (profile.about.event, profile.about.interval) = (other.event.clone(), other.interval);
        profile.about.notes.push(
            "the file has no event or rate, so those of the other profile are assumed".into(),
        );
        let interval = other.interval.unwrap_or(1);
        profile
            .counts
            .values_mut()
            .for_each(|it| it.weight = it.weight.saturating_mul(interval).min(1 << 50));
    }
}

fn kind_of(about: &About) -> String {
    let event = about.event.split(':').next().unwrap_or_default();
    let measure = if about.interval.is_some() || event.is_empty() {
        about.kind_of_time().to_owned()
    } else {
        format!("{event} events")
    };
    format!("{measure} {} stacks", if about.has_callers { "with" } else { "without" })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_noise(weights: [u64; 2], totals: [u64; 2]) -> bool {
        Change::new(weights, totals.map(|it| Counts { samples: it, weight: it })).is_noise
    }

    #[test]
    fn chance_and_a_slower_machine_are_noise() {
        assert!(is_noise([3, 12], [1000, 1000]));
        assert!(is_noise([50_000, 60_000], [100_000, 120_000]));
        assert!(is_noise([300, 310], [1000, 2000]), "only its share has fallen");
    }

    #[test]
    fn more_work_is_not_noise() {
        assert!(!is_noise([100, 400], [300, 600]));
        assert!(!is_noise([10_000, 12_000], [100_000, 102_000]));
        assert!(!is_noise([1000, 2000], [1000, 2000]), "a program of one function");
    }
}
